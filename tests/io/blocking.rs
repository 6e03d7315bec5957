//! The blocking pool.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::time::Duration;

use handbell::EventLoop;
use handbell::task::{ThreadPool, spawn_blocking, unblock};
use handbell::time::timeout;

use crate::common::{capture_subprocess_output, count_threads, run_in_subprocess, start_watchdog};
use crate::{SHORT_DELAY, assert_waits, run, wait_until};

#[test]
fn loop_runs_while_a_job_blocks() {
    run(async {
        let (sender, receiver) = mpsc::channel();
        let mut job = spawn_blocking(move || receiver.recv().unwrap());
        assert_waits(&mut job).await;
        sender.send(7).unwrap();
        assert_eq!(job.await.unwrap(), 7);
        Ok(())
    });
}

#[test]
fn handle_returns_the_panic() {
    run(async {
        let error = spawn_blocking(|| panic!("test panic")).await.unwrap_err();
        assert_eq!(error.into_panic().downcast_ref(), Some(&"test panic"));
        Ok(())
    });
}

#[test]
fn jobs_run_concurrently() {
    run(async {
        let barrier = Arc::new(Barrier::new(20));
        let jobs = [(); 20]
            .map(|()| Arc::clone(&barrier))
            .map(|barrier| spawn_blocking(move || barrier.wait().is_leader()));
        let results = futures::future::try_join_all(jobs).await.unwrap();
        assert_eq!(results.into_iter().filter(|&leader| leader).count(), 1);
        Ok(())
    });
}

#[test]
fn job_runs_though_its_handle_and_loop_are_dropped() {
    let (sender, receiver) = mpsc::channel();
    run(async move {
        for sender in vec![sender; 100] {
            spawn_blocking(move || sender.send(()).unwrap());
        }
        Ok(())
    });
    assert_eq!(receiver.iter().count(), 100);
}

#[test]
fn virtual_time_waits_for_a_job() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    event_loop.block_on(async {
        let job = spawn_blocking(|| std::thread::sleep(SHORT_DELAY));
        timeout(Duration::from_secs(3600), job).await.unwrap().unwrap();
        handbell::time::sleep(Duration::from_secs(3600)).await;
    });
}

#[test]
fn virtual_time_advances_after_a_job_completes_without_being_polled() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    event_loop.block_on(async {
        let job = unblock(|| 7);
        handbell::time::sleep(Duration::from_secs(3600)).await;
        assert_eq!(job.await, 7);
    });
}

#[test]
fn virtual_time_waits_for_a_job_whose_future_was_dropped() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    let (sender, receiver) = mpsc::channel();
    drop(unblock(move || {
        std::thread::sleep(SHORT_DELAY);
        sender.send(7).unwrap();
    }));
    event_loop.block_on(handbell::time::sleep(Duration::from_secs(3600)));
    assert_eq!(receiver.try_recv(), Ok(7));
}

#[test]
fn loop_drop_waits_for_detached_and_aborted_running_jobs() {
    let _watchdog = start_watchdog();
    let (started, completed_count) = (Arc::new(Barrier::new(5)), Arc::new(AtomicUsize::new(0)));
    let create_job = || {
        let (started, completed_count) = (Arc::clone(&started), Arc::clone(&completed_count));
        move || {
            started.wait();
            std::thread::sleep(5 * SHORT_DELAY);
            completed_count.fetch_add(1, SeqCst);
        }
    };
    let pool = ThreadPool::new(1, 0).unwrap();
    handbell::block_on(async {
        drop((spawn_blocking(create_job()), unblock(create_job())));
        pool.execute(create_job()).await;
        let aborted = spawn_blocking(create_job());
        started.wait();
        aborted.abort();
    });
    assert_eq!(completed_count.load(SeqCst), 4);
}

#[test]
fn loop_drop_releases_tasks_and_timers_before_it_waits_for_jobs() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::builder().shutdown_timeout(Duration::MAX).build().unwrap();
    let (sender, receiver) = mpsc::channel::<()>();
    let (timer_sender, (result_sender, result)) = (sender.clone(), mpsc::channel());
    spawn_blocking(move || result_sender.send(receiver.iter().count()));
    event_loop.run_after(Duration::from_secs(3600), move |_| drop(timer_sender));
    event_loop.spawn(async move { drop((sender, std::future::pending::<()>().await)) });
    drop(event_loop);
    assert_eq!(result.try_recv(), Ok(0));
}

#[test]
fn jobs_that_exceed_shutdown_timeout_are_reported_and_do_not_delay_exit() {
    let output = capture_subprocess_output(|| {
        let _event_loop = EventLoop::builder().shutdown_timeout(SHORT_DELAY).build().unwrap();
        for _ in 0..3 {
            spawn_blocking(|| std::thread::sleep(Duration::MAX));
        }
    });
    if let Some(output) = output {
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{stderr}");
        assert!(stderr.contains(&format!("abandoned 3 blocking job(s) spawned at {}", file!())));
        assert!(stderr.contains("shutdown_timeout=10ms"), "{stderr}");
    }
}

/// Limits the blocking pool to two threads, and occupies them until the barrier is passed.
fn saturate_pool() -> Arc<Barrier> {
    // SAFETY: no other thread of this subprocess accesses the environment.
    unsafe { std::env::set_var("BLOCKING_MAX_THREADS", "2") };
    let barrier = Arc::new(Barrier::new(3));
    for barrier in [barrier.clone(), barrier.clone()] {
        drop(unblock(move || barrier.wait()));
    }
    barrier
}

#[test]
fn jobs_aborted_before_their_start_never_run() {
    run_in_subprocess(|| {
        let (sender, receiver) = mpsc::channel();
        run(async move {
            let barrier = saturate_pool();
            let spawn_job = |sender: mpsc::Sender<()>| spawn_blocking(move || sender.send(()));
            let mut jobs = Vec::from_iter(vec![sender.clone(); 1000].into_iter().map(spawn_job));
            assert_waits(&mut jobs[0]).await;
            jobs.extend(vec![sender; 1000].into_iter().map(spawn_job));
            jobs.iter().for_each(|job| job.abort());
            // The loop does not run between the aborts and the end of the queue.
            barrier.wait();
            futures::executor::block_on(unblock(|| ()));
            for job in jobs {
                assert!(job.await.unwrap_err().is_cancelled());
            }
            Ok(())
        });
        assert_eq!(receiver.iter().count(), 0);
    });
}

#[test]
fn name_lookup_does_not_wait_for_blocking_jobs() {
    run_in_subprocess(|| {
        run(async {
            let barrier = saturate_pool();
            let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
            handbell::net::TcpStream::connect(("localhost", listener.local_addr()?.port())).await?;
            barrier.wait();
            Ok(())
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn pools_started_from_a_pinned_loop_may_use_every_cpu() {
    use crate::get_cpus;
    run_in_subprocess(|| {
        let allowed = get_cpus();
        let cpu = allowed[0];
        let init = move |event_loop: &EventLoop| {
            assert_eq!(get_cpus().len(), 1);
            assert_eq!(event_loop.block_on(unblock(get_cpus)), allowed);
            assert_eq!(event_loop.block_on(ThreadPool::new(1, 0)?.spawn(get_cpus))?, allowed);
            Ok(())
        };
        handbell::EventLoopThread::builder().pin_to(cpu).spawn(init).unwrap().stop().unwrap();
    });
}

/// Makes thread creation on the calling thread, and on the threads it starts, fail with `EAGAIN`.
#[cfg(target_os = "linux")]
fn deny_thread_creation() {
    let create = |code: u32, jt, k| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let mut filter = [
        create(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        create(libc::BPF_JMP | libc::BPF_JEQ, 2, libc::SYS_clone as u32),
        create(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_clone3 as u32),
        create(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
        create(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EAGAIN as u32),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the program outlives the call, and affects only the calling thread.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn pool_grows_again_after_a_thread_creation_has_failed() {
    run_in_subprocess(|| {
        let submit_without_threads = || {
            deny_thread_creation();
            assert_eq!(ThreadPool::new(2, 0).unwrap_err().kind(), std::io::ErrorKind::WouldBlock);
            handbell::block_on(async { spawn_blocking(|| ()).await }).unwrap_err().to_string()
        };
        let error = std::thread::spawn(submit_without_threads).join().unwrap();
        assert!(error.contains("cannot start thread"), "{error}");
        run(async {
            let barrier = Arc::new(Barrier::new(2));
            let jobs = [barrier.clone(), barrier].map(|barrier| unblock(move || barrier.wait()));
            futures::future::join_all(jobs).await;
            Ok(())
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn sequential_jobs_reuse_one_thread_which_exits_when_idle() {
    run_in_subprocess(|| {
        let (event_loop, thread_count) = (EventLoop::new().unwrap(), count_threads());
        let mut thread_ids = std::collections::HashSet::new();
        for _ in 0..200 {
            thread_ids.insert(event_loop.block_on(unblock(|| std::thread::current().id())));
        }
        // A poll can see the result just before the worker is available again.
        assert!(thread_ids.len() <= 10, "{thread_ids:?}");
        wait_until(|| count_threads() == thread_count);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn job_queued_behind_a_busy_worker_starts_after_a_failed_thread_creation() {
    run_in_subprocess(|| {
        let thread_count = count_threads();
        let (started_sender, started) = mpsc::channel();
        let (sender, receiver) = mpsc::channel();
        let consumer = unblock(move || {
            started_sender.send(()).unwrap();
            receiver.recv().unwrap()
        });
        started.recv().unwrap();
        // There is no loop and no later submission, and the only worker waits for this job.
        let submit_without_threads = move || {
            deny_thread_creation();
            drop(unblock(move || sender.send(7)));
        };
        std::thread::spawn(submit_without_threads).join().unwrap();
        assert_eq!(futures::executor::block_on(consumer), 7);
        wait_until(|| count_threads() == thread_count);
    });
}
