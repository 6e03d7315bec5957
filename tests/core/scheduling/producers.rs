//! Producers cannot outrun the loop, and accepted work runs in order.

use std::io::Write;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use handbell::time::sleep;
use handbell::{EventLoopThread, Remote};

use super::*;
use crate::common::{leak_value, start_watchdog};

const MAX_WAITING_TASKS: usize = 50_000;

/// Sends `job` to a loop, as a call or as the closure of a spawn.
fn send_job(remote: &Remote, as_spawn: bool, job: impl FnOnce() + Send + 'static) {
    if as_spawn {
        let create_future = || {
            job();
            async {}
        };
        remote.spawn(create_future).unwrap();
    } else {
        remote.queue_in_loop(|_| job()).unwrap();
    }
}

/// Starts a loop thread that blocks in a callback until the returned sender is dropped.
fn spawn_blocked_thread() -> (EventLoopThread, mpsc::Sender<()>) {
    let thread = EventLoopThread::spawn("blocked", |_| Ok(())).unwrap();
    let (sender, receiver) = mpsc::channel();
    thread.remote().queue_in_loop(move |_| _ = receiver.recv()).unwrap();
    (thread, sender)
}

#[test]
#[cfg(feature = "net")]
fn handler_that_spawns_a_task_per_message_keeps_the_run_queue_bounded() {
    use handbell::tcp::{Buffer, Connection, Handler, TcpServer};

    const INPUT_BYTES: u32 = 32 << 20;

    struct SpawningHandler(&'static std::cell::Cell<u32>, Log<usize>);

    impl Handler for SpawningHandler {
        fn on_message(&mut self, _: &Connection, input: &mut Buffer) -> std::io::Result<()> {
            let (completed, message_count) = (self.0, input.len() / 16);
            drop(input.split_to(message_count * 16));
            (0..message_count).for_each(|_| _ = handbell::spawn(async { increment(completed) }));
            self.1.push(EventLoop::with_current(EventLoop::stats).tasks);
            Ok(())
        }
    }

    let event_loop = create_real_loop();
    let (completed, task_counts) = (leak_cell(0), Log::new());
    let server = TcpServer::bind("127.0.0.1:0").unwrap();
    let server = server.serve(move || SpawningHandler(completed, task_counts)).unwrap();
    let mut client = std::net::TcpStream::connect(server.local_addr()).unwrap();
    let writer = thread::spawn(move || client.write_all(&vec![0; INPUT_BYTES as usize]));
    event_loop.run_until(|| completed.get() == INPUT_BYTES / 16);
    writer.join().unwrap().unwrap();
    let peak = task_counts.take().into_iter().max().unwrap();
    assert!(peak < MAX_WAITING_TASKS, "{peak} tasks were waiting");
}

#[test]
fn run_queue_stays_bounded_when_any_callback_spawns_in_every_iteration() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        repeat_from(&event_loop, kind, |event_loop| {
            (0..5000).for_each(|_| _ = event_loop.spawn(async {}));
            true
        });
        for _ in 0..30 {
            event_loop.run_iterations(1);
            let task_count = event_loop.stats().tasks;
            assert!(task_count < MAX_WAITING_TASKS, "{kind:?}: {task_count} tasks are waiting");
        }
    }
}

#[test]
fn flood_from_another_thread_does_not_delay_a_sleep() {
    for as_spawn in [false, true] {
        let event_loop = create_virtual_loop();
        let (remote, run_count) = (event_loop.remote(), leak_value(AtomicU32::new(0)));
        let count_during_sleep = run_as_task(&event_loop, async move {
            let job = || {
                run_count.fetch_add(1, SeqCst);
                stall(Duration::from_micros(4));
            };
            run_on_other_thread(|| (0..150_000).for_each(|_| send_job(&remote, as_spawn, job)));
            sleep(ms(1)).await;
            run_count.load(SeqCst)
        });
        assert!(count_during_sleep < 10_000, "as_spawn={as_spawn}: {count_during_sleep} jobs ran");
        event_loop.run_until(|| run_count.load(SeqCst) == 150_000);
    }
}

#[test]
fn fd_callbacks_run_between_the_batches_of_a_flood() {
    for as_spawn in [false, true] {
        let event_loop = create_virtual_loop();
        let (remote, run_count) = (event_loop.remote(), leak_value(AtomicU32::new(0)));
        let samples = Log::new();
        repeat_from(&event_loop, CallbackKind::Channel, move |_| {
            samples.push(run_count.load(SeqCst));
            true
        });
        let job = || _ = run_count.fetch_add(1, SeqCst);
        run_on_other_thread(|| (0..50_000).for_each(|_| send_job(&remote, as_spawn, job)));
        event_loop.run_until(|| run_count.load(SeqCst) == 50_000);
        samples.push(50_000);
        let samples = samples.take();
        assert!(samples.windows(2).all(|pair| pair[1] - pair[0] < 10_000), "{samples:?}");
    }
}

#[test]
fn calls_and_spawns_from_one_thread_run_in_the_order_they_were_sent() {
    let event_loop = create_virtual_loop();
    let (remote, (sender, receiver)) = (event_loop.remote(), mpsc::channel());
    run_on_other_thread(|| {
        for index in 0..20_000 {
            let sender = sender.clone();
            send_job(&remote, index % 3 == 0, move || sender.send(index).unwrap());
        }
        remote.quit();
    });
    event_loop.run().unwrap();
    assert!(receiver.try_iter().eq(0..20_000), "jobs were lost or reordered");
}

#[test]
fn timer_cancelled_behind_a_flood_before_its_deadline_never_fires() {
    let event_loop = create_virtual_loop();
    let remote = event_loop.remote();
    let timer = event_loop.run_after(ms(5), |_| panic!("cancelled"));
    run_on_other_thread(|| {
        (0..30_000).for_each(|_| send_job(&remote, false, || {}));
        remote.cancel(timer).unwrap();
        remote.quit();
    });
    event_loop.advance(ms(10));
    event_loop.run().unwrap();
    event_loop.assert_clean();
}

#[test]
fn every_spawn_sent_before_quit_has_its_closure_called() {
    let (_watchdog, (thread, blocker)) = (start_watchdog(), spawn_blocked_thread());
    let call_count = Arc::new(AtomicU32::new(0));
    for call_count in std::iter::repeat_n(Arc::clone(&call_count), 5000) {
        send_job(thread.remote(), true, move || _ = call_count.fetch_add(1, SeqCst));
    }
    thread.remote().quit();
    drop(blocker);
    thread.join().unwrap();
    assert_eq!(call_count.load(SeqCst), 5000);
}

#[test]
fn call_sent_to_a_stopping_thread_runs_or_is_rejected() {
    let (_watchdog, (thread, blocker)) = (start_watchdog(), spawn_blocked_thread());
    let (remote, run_count) = (thread.remote().clone(), leak_value(AtomicU32::new(0)));
    remote.quit();
    let send_call = |_: &u32| remote.queue_in_loop(|_| _ = run_count.fetch_add(1, SeqCst)).is_ok();
    let mut accepted_count = (0..20_000).take_while(send_call).count();
    drop(blocker);
    accepted_count += (0..200_000).take_while(send_call).count();
    thread.join().unwrap();
    assert_eq!(run_count.load(SeqCst) as usize, accepted_count);
}
