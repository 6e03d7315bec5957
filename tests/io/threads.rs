//! Loop threads and the pool.

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use handbell::{EventLoop, EventLoopPool, EventLoopThread, Interest, Remote};

use crate::common::{count_open_fds, count_threads, run_in_subprocess, start_watchdog};
use crate::{assert_waits, run, wait_until};

fn call_on_loop<T: Send + 'static>(remote: &Remote, function: fn() -> T) -> T {
    let (sender, receiver) = mpsc::channel();
    remote.run_in_loop(move |_| sender.send(function()).unwrap()).unwrap();
    receiver.recv().unwrap()
}

fn get_thread_name() -> String {
    thread::current().name().unwrap().into()
}

/// Registers a callback that returns an error.
fn watch_with_failing_callback(event_loop: &EventLoop) {
    let always_ready = std::fs::File::open("/dev/null").unwrap();
    event_loop
        .watch(always_ready, Interest::READABLE, |_, _| Err(ErrorKind::InvalidData.into()))
        .unwrap();
}

#[test]
fn init_has_run_on_the_named_thread_when_spawn_returns() {
    let _watchdog = start_watchdog();
    let (sender, receiver) = mpsc::channel();
    let worker = EventLoopThread::spawn("worker-7", move |_| {
        sender.send(get_thread_name()).map_err(io::Error::other)
    })
    .unwrap();
    assert_eq!(receiver.try_recv().unwrap(), "worker-7");
    assert_eq!(call_on_loop(worker.remote(), get_thread_name), "worker-7");
}

#[test]
fn drop_runs_the_calls_sent_before_it() {
    let _watchdog = start_watchdog();
    let worker = EventLoopThread::spawn("worker", |_| Ok(())).unwrap();
    let (remote, (sender, receiver)) = (worker.remote().clone(), mpsc::channel());
    for call in 0..10_000 {
        let sender = sender.clone();
        remote.queue_in_loop(move |_| sender.send(call).unwrap()).unwrap();
    }
    drop(worker);
    assert!(receiver.try_iter().eq(0..10_000));
    assert!(remote.queue_in_loop(|_| ()).is_err());
}

#[test]
fn failure_to_start_reaches_the_caller() {
    let _watchdog = start_watchdog();
    assert_eq!(
        EventLoopThread::spawn("worker", |_| Err(ErrorKind::InvalidData.into()))
            .unwrap_err()
            .kind(),
        ErrorKind::InvalidData
    );
    assert_eq!(
        EventLoopThread::spawn("a\0b", |_| Ok(())).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
    assert!(EventLoopThread::builder().pin_to(usize::MAX).spawn(|_| Ok(())).is_err());
    let payload =
        catch_unwind(|| EventLoopThread::spawn("worker", |_| panic!("test panic"))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"test panic"));
}

#[test]
fn callback_error_reaches_the_owner() {
    run(async {
        let mut worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
        assert_waits(worker.finished()).await;
        worker.remote().run_in_loop(watch_with_failing_callback).unwrap();
        worker.finished().await;
        assert!(worker.is_finished());
        assert_eq!(worker.stop().unwrap_err().kind(), ErrorKind::InvalidData);
        Ok(())
    });
}

#[test]
fn callback_panic_resumes_in_the_owner_on_drop() {
    let _watchdog = start_watchdog();
    let worker = EventLoopThread::spawn("worker", |_| Ok(())).unwrap();
    worker.remote().run_in_loop(|_| panic!("test panic")).unwrap();
    let payload = catch_unwind(AssertUnwindSafe(|| drop(worker))).unwrap_err();
    assert_eq!(payload.downcast_ref(), Some(&"test panic"));
}

#[test]
fn join_waits_for_the_loop_to_quit_itself() {
    let _watchdog = start_watchdog();
    let (sender, receiver) = mpsc::channel();
    let init = move |event_loop: &EventLoop| {
        event_loop.run_after(crate::SHORT_DELAY, move |event_loop| {
            sender.send(()).unwrap();
            event_loop.quit();
        });
        Ok(())
    };
    EventLoopThread::spawn("worker", init).unwrap().join().unwrap();
    receiver.try_recv().unwrap();
}

#[test]
fn thread_dropped_by_its_own_loop_stops() {
    let _watchdog = start_watchdog();
    let worker = EventLoopThread::spawn("worker", |_| Ok(())).unwrap();
    let (remote, (sender, receiver)) = (worker.remote().clone(), mpsc::channel());
    let drop_self = move |_: &EventLoop| {
        drop(worker);
        sender.send(()).unwrap();
    };
    remote.run_in_loop(drop_self).unwrap();
    receiver.recv().unwrap();
    wait_until(|| remote.queue_in_loop(|_| ()).is_err());
}

#[test]
#[cfg(target_os = "linux")]
fn thousand_threads_leave_no_fd_or_thread() {
    run_in_subprocess(|| {
        let before = (count_open_fds(), count_threads());
        for _ in 0..1000 {
            drop(EventLoopThread::spawn("worker", |_| Ok(())).unwrap());
        }
        assert_eq!(count_open_fds(), before.0);
        // A joined thread stays listed for a moment.
        wait_until(|| count_threads() == before.1);
    });
}

#[test]
fn pool_selects_loops_round_robin_and_by_hash() {
    let _watchdog = start_watchdog();
    let started = Arc::new(Mutex::new(Vec::new()));
    let log = Arc::clone(&started);
    let init = move |_: &EventLoop, index| {
        log.lock().unwrap().push(format!("{index} {}", get_thread_name()));
        Ok(())
    };
    let pool = EventLoopPool::builder().threads(3).name("io").spawn(init).unwrap();
    assert_eq!(*started.lock().unwrap(), ["0 io-0", "1 io-1", "2 io-2"]);
    assert_eq!(
        [(); 4].map(|()| call_on_loop(pool.next_loop(), get_thread_name)),
        ["io-0", "io-1", "io-2", "io-0"]
    );
    assert_eq!(
        [7, 7, 8].map(|hash| call_on_loop(pool.loop_for_hash(hash), get_thread_name)),
        ["io-1", "io-1", "io-2"]
    );
    let loops = pool.loops().to_vec();
    drop(pool);
    assert!(loops.iter().all(|remote| remote.queue_in_loop(|_| ()).is_err()));
}

#[test]
fn pool_has_a_loop_per_core_by_default_and_rejects_zero() {
    let _watchdog = start_watchdog();
    assert_eq!(
        EventLoopPool::new().unwrap().loops().len(),
        thread::available_parallelism().unwrap().get()
    );
    assert_eq!(
        EventLoopPool::builder().threads(0).spawn(|_, _| Ok(())).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );
}

#[test]
fn pool_reports_the_failed_loop_and_the_others_keep_running() {
    run(async {
        let mut pool = EventLoopPool::builder().threads(3).spawn(|_, _| Ok(()))?;
        pool.loops()[1].run_in_loop(watch_with_failing_callback).unwrap();
        assert_eq!(pool.any_finished().await, 1);
        assert_eq!(call_on_loop(&pool.loops()[2], get_thread_name), "handbell-2");
        assert_eq!(pool.stop().unwrap_err().kind(), ErrorKind::InvalidData);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn pinned_pool_takes_the_allowed_cpus_round_robin() {
    use crate::get_cpus;
    let _watchdog = start_watchdog();
    let pool = EventLoopPool::builder().threads(3).pin(true).spawn(|_, _| Ok(())).unwrap();
    for (remote, cpu) in pool.loops().iter().zip(get_cpus().into_iter().cycle()) {
        assert_eq!(call_on_loop(remote, get_cpus), [cpu]);
    }
}

#[test]
fn quitting_thread_runs_every_call_that_its_remote_accepted() {
    let _watchdog = start_watchdog();
    for _ in 0..20 {
        let worker = EventLoopThread::spawn("worker", |_| Ok(())).unwrap();
        let (sender, receiver) = mpsc::channel();
        worker.remote().quit();
        let send_call = |_: &_| {
            let sender = sender.clone();
            worker.remote().queue_in_loop(move |_| sender.send(()).unwrap()).is_ok()
        };
        let accepted_count = (0..10_000).take_while(send_call).count();
        worker.join().unwrap();
        assert_eq!(receiver.try_iter().count(), accepted_count);
    }
}
