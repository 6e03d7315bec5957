//! Access to a loop from other threads, through a `Remote` or a waker.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Poll, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures::executor::block_on;
use handbell::task::yield_now;
use handbell::{EventLoop, Remote};

use crate::support::*;

mod wakers;

/// Runs `event_loop` until `f` returns on another thread. No timer can mask a lost wake-up.
fn run_with_other_thread<R: Send>(event_loop: &TestLoop, f: impl FnOnce(&Remote) -> R + Send) -> R {
    let remote = event_loop.remote();
    thread::scope(|scope| {
        let other = scope.spawn(|| {
            let _quit = run_on_drop(|| _ = remote.queue_in_loop(EventLoop::quit));
            f(&remote)
        });
        event_loop.run().unwrap();
        other.join().unwrap()
    })
}

#[test]
fn calls_from_another_thread_run_on_the_loops_thread() {
    let event_loop = create_real_loop();
    let loop_thread_id = thread::current().id();
    assert!(event_loop.remote().is_in_loop_thread());
    run_with_other_thread(&event_loop, |remote| {
        assert!(!remote.is_in_loop_thread());
        let (tx, rx) = mpsc::channel();
        let report = move |_: &EventLoop| tx.send(thread::current().id()).unwrap();
        remote.run_in_loop(report.clone()).unwrap();
        assert_eq!(rx.recv().unwrap(), loop_thread_id);
        remote.queue_in_loop(report).unwrap();
        assert_eq!(rx.recv().unwrap(), loop_thread_id);
    });
}

#[test]
fn on_the_loops_thread_run_in_loop_runs_immediately_and_queue_in_loop_later() {
    let event_loop = create_real_loop();
    let (tx, rx) = mpsc::channel();
    let later = tx.clone();
    event_loop.remote().queue_in_loop(move |_| later.send("later").unwrap()).unwrap();
    event_loop.remote().run_in_loop(move |_| tx.send("now").unwrap()).unwrap();
    assert_eq!(Vec::from_iter(rx.try_iter()), ["now"]);
    event_loop.turn(None).unwrap();
    assert_eq!(Vec::from_iter(rx.try_iter()), ["later"]);
}

#[test]
fn remote_used_on_another_loops_thread_targets_its_own_loop() {
    let event_loop = create_real_loop();
    let loop_thread_id = thread::current().id();
    run_with_other_thread(&event_loop, |remote| {
        let other = create_real_loop();
        assert!(!remote.is_in_loop_thread());
        remote.run_in_loop(move |_| assert_eq!(thread::current().id(), loop_thread_id)).unwrap();
        let thread_id = remote.spawn(|| async { thread::current().id() }).unwrap();
        assert_eq!(other.block_on(thread_id).unwrap(), loop_thread_id);
    });
}

#[test]
fn calls_from_many_threads_all_arrive_in_each_senders_order() {
    const CALLS: u32 = 20_000;
    let event_loop = create_real_loop();
    let counts: &[AtomicU32; 4] = crate::common::leak_value(Default::default());
    run_with_other_thread(&event_loop, |remote| {
        thread::scope(|scope| {
            for count in counts {
                scope.spawn(move || {
                    for n in 0..CALLS {
                        let call = move |_: &EventLoop| assert_eq!(count.fetch_add(1, SeqCst), n);
                        remote.queue_in_loop(call).unwrap();
                    }
                });
            }
        });
    });
    assert!(counts.iter().all(|count| count.load(SeqCst) == CALLS));
}

#[test]
fn closures_of_any_size_and_alignment_run_or_are_dropped_exactly_once() {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(align(64))]
    struct Aligned(u8);

    fn send<T: Copy + PartialEq + Send + 'static>(remote: &Remote, token: &Arc<AtomicU32>, v: T) {
        let (token, expected) = (token.clone(), Box::new(v));
        let call = move |_: &EventLoop| {
            assert!((&raw const v).is_aligned() && v == *expected);
            token.fetch_add(1, SeqCst);
        };
        remote.queue_in_loop(call).unwrap();
    }
    let send_all = |remote: &Remote, token: &Arc<AtomicU32>| {
        send(remote, token, ());
        send(remote, token, 1u8);
        send(remote, token, u128::MAX);
        send(remote, token, [3u64; 3]);
        send(remote, token, [4u64; 500]);
        send(remote, token, Aligned(5));
    };
    let (event_loop, token) = (create_real_loop(), Arc::default());
    run_with_other_thread(&event_loop, |remote| send_all(remote, &token));
    let remote = event_loop.remote();
    thread::scope(|scope| drop(scope.spawn(|| send_all(&remote, &token))));
    send_all(&remote, &token);
    // A loop that a panic drops does not run its calls.
    let drop_by_panic = std::panic::AssertUnwindSafe(move || {
        let _event_loop = event_loop;
        std::panic::resume_unwind(Box::new(()))
    });
    assert!(std::panic::catch_unwind::<_, ()>(drop_by_panic).is_err());
    assert_eq!((token.load(SeqCst), Arc::strong_count(&token)), (6, 1));
}

#[test]
fn quit_does_not_overtake_calls_sent_before_it() {
    let event_loop = create_real_loop();
    let count = Arc::new(AtomicU32::new(0));
    for round in 1..=100 {
        let (remote, sent) = (event_loop.remote(), count.clone());
        let other = thread::spawn(move || {
            for _ in 0..100 {
                let sent = sent.clone();
                remote.queue_in_loop(move |_| _ = sent.fetch_add(1, SeqCst)).unwrap();
            }
            remote.quit();
        });
        event_loop.run().unwrap();
        assert_eq!(count.load(SeqCst), round * 100);
        other.join().unwrap();
    }
}

#[test]
fn quit_that_is_received_late_in_an_iteration_does_not_overtake_calls() {
    let event_loop = create_real_loop();
    let (tx, rx) = mpsc::channel();
    let remote = event_loop.remote();
    event_loop.spawn(async move {
        let send = || {
            remote.queue_in_loop(move |_| tx.send(()).unwrap()).unwrap();
            remote.quit();
        };
        thread::scope(|scope| drop(scope.spawn(send)));
        // This drains the remote queue after the iteration's call phase has ended.
        remote.queue_in_loop(|_| {}).unwrap();
    });
    event_loop.run().unwrap();
    assert_eq!(rx.try_recv(), Ok(()));
}

#[test]
fn timers_from_another_thread_wake_a_loop_that_waits_for_a_later_one() {
    let event_loop = create_real_loop();
    event_loop.run_after(HOUR, |_| {});
    run_with_other_thread(&event_loop, |remote| {
        let (tx, rx) = mpsc::channel();
        let report = move |_: &EventLoop| tx.send(Instant::now()).unwrap();
        let when = Instant::now() + ms(3);
        remote.run_after(ms(3), report.clone()).unwrap();
        assert!(rx.recv().unwrap() >= when);
        remote.run_at(when + ms(5), report.clone()).unwrap();
        assert!(rx.recv().unwrap() >= when + ms(5));
        let periodic = remote.run_every(ms(1), move |event_loop, _| report(event_loop)).unwrap();
        assert_eq!(rx.iter().take(3).count(), 3);
        remote.cancel(periodic).unwrap();
        // This ends only when the callback, and so the last sender, has been dropped.
        rx.iter().for_each(drop);
    });
    assert_eq!(event_loop.stats().timers, 1);
}

#[test]
fn timer_ids_work_on_either_thread_before_the_loop_has_received_the_timer() {
    let event_loop = create_virtual_loop();
    let (start, remote) = (event_loop.now(), event_loop.remote());
    let local = event_loop.run_after(ms(5), |_| panic!("cancelled"));
    let other = thread::spawn(move || {
        remote.cancel(local).unwrap();
        remote.cancel(remote.run_after(Duration::ZERO, |_| panic!("cancelled")).unwrap()).unwrap();
        let cancelled = remote.run_after(ms(1), |_| panic!("cancelled")).unwrap();
        (cancelled, remote.run_after(ms(1), EventLoop::quit).unwrap())
    });
    let (cancelled, rescheduled) = other.join().unwrap();
    assert!(event_loop.cancel(cancelled) && !event_loop.cancel(cancelled));
    assert!(event_loop.reschedule(rescheduled, start + HOUR));
    event_loop.run().unwrap();
    assert_eq!(event_loop.now(), start + HOUR);
    event_loop.assert_clean();
}

#[test]
fn timer_cancelled_from_another_thread_before_its_deadline_never_fires() {
    let event_loop = create_virtual_loop();
    let remote = event_loop.remote();
    let id = event_loop.run_after(ms(5), |_| panic!("cancelled"));
    thread::spawn(move || remote.cancel(id)).join().unwrap().unwrap();
    event_loop.advance(ms(10));
    event_loop.run_iterations(2);
    event_loop.assert_clean();
}

#[test]
fn remote_periodic_callback_receives_the_id_that_run_every_returned() {
    let event_loop = create_virtual_loop();
    let remote = event_loop.remote();
    let (tx, rx) = mpsc::channel();
    let tick = move |event_loop: &EventLoop, id| tx.send((id, event_loop.cancel(id))).unwrap();
    let id = thread::spawn(move || remote.run_every(ms(1), tick)).join().unwrap().unwrap();
    event_loop.run_for(HOUR);
    assert_eq!(Vec::from_iter(rx.try_iter()), [(id, true)]);
}

#[test]
fn remote_spawn_runs_a_future_that_is_not_send_and_reports_its_result() {
    let event_loop = create_real_loop();
    run_with_other_thread(&event_loop, |remote| {
        let task = remote.spawn(|| async {
            let value = Rc::new(7);
            yield_now().await;
            *value
        });
        assert_eq!(block_on(task.unwrap()).unwrap(), 7);
        let task = remote.spawn(|| async { panic!("in the future") }).unwrap();
        assert!(block_on(task).unwrap_err().is_panic());
        let task = remote.spawn(|| -> std::future::Ready<()> { panic!("in the closure") }).unwrap();
        assert!(block_on(task).unwrap_err().is_panic());
        let task = remote.spawn(std::future::pending::<()>).unwrap();
        task.abort();
        assert!(block_on(task).unwrap_err().is_cancelled());
    });
    event_loop.run_iterations(1);
    event_loop.assert_clean();
}

#[test]
fn task_that_waits_on_hundreds_of_remote_handles_is_woken_by_the_last() {
    let event_loop = create_real_loop();
    let spawn =
        |duration| event_loop.remote().spawn(move || handbell::time::sleep(duration)).unwrap();
    let handles = std::iter::repeat_n(HOUR, 300).chain([ms(20)]).map(spawn);
    let first = handbell::time::timeout(ms(20_000), futures::future::select_all(handles));
    assert_eq!(event_loop.block_on(first).unwrap().1, 300);
    assert!(event_loop.stats().turns <= 10);
}

#[test]
fn remote_task_is_cancelled_by_the_loops_drop_whether_or_not_it_started() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    let spawn = || {
        let remote = remote.clone();
        thread::spawn(move || remote.spawn(std::future::pending::<()>)).join().unwrap().unwrap()
    };
    let started = spawn();
    event_loop.run_iterations(2);
    let queued = spawn();
    drop(event_loop);
    let _watchdog = crate::common::start_watchdog();
    assert!([started, queued].into_iter().all(|task| block_on(task).unwrap_err().is_cancelled()));
}

#[test]
fn remote_of_a_dropped_loop_returns_stopped_and_drops_the_closure() {
    let event_loop = create_real_loop();
    let (remote, id) = (event_loop.remote(), event_loop.run_after(HOUR, |_| {}));
    drop(event_loop);
    let next = create_virtual_loop();
    let check = || {
        let token = Arc::new(());
        let token_clone = token.clone();
        let call = move |_: &EventLoop| panic!("{token_clone:?}");
        assert!(remote.run_in_loop(call.clone()).is_err());
        assert!(remote.queue_in_loop(call.clone()).is_err());
        assert!(remote.run_at(Instant::now(), call.clone()).is_err());
        assert!(remote.run_after(ms(1), call.clone()).is_err());
        assert!(remote.run_every(ms(1), move |event_loop, _| call(event_loop)).is_err());
        assert!(remote.cancel(id).is_err() && remote.spawn(|| async {}).is_err());
        remote.quit();
        assert_eq!(Arc::strong_count(&token), 1);
    };
    check();
    thread::scope(|scope| drop(scope.spawn(check)));
    let start = next.now();
    next.run_for(HOUR);
    assert_eq!(next.now(), start + HOUR);
}

#[test]
fn dropping_the_loop_runs_the_calls_that_a_remote_accepted() {
    let event_loop = create_real_loop();
    let (remote, (sender, receiver)) = (event_loop.remote(), std::sync::mpsc::channel());
    let send_call = |number| {
        let sender = sender.clone();
        remote.queue_in_loop(move |_| sender.send(number).unwrap()).unwrap();
    };
    // One iteration receives all of these, and runs only a batch.
    thread::scope(|scope| _ = scope.spawn(|| (0..2000).for_each(send_call)));
    event_loop.run_iterations(1);
    send_call(2000);
    let local_sender = sender.clone();
    event_loop.queue_in_loop(move |_| local_sender.send(-1).unwrap());
    drop(event_loop);
    assert!(receiver.try_iter().eq(0..=2000));
}

#[test]
fn call_that_races_with_the_loops_drop_runs_or_is_refused() {
    for _ in 0..100 {
        let event_loop = create_real_loop();
        let (remote, token, barrier) = (event_loop.remote(), Arc::new(()), Barrier::new(2));
        let (sender, receiver) = std::sync::mpsc::channel();
        let send_call = |_: &u32| {
            let (token, sender) = (token.clone(), sender.clone());
            remote.queue_in_loop(move |_| sender.send(token).unwrap()).is_ok()
        };
        let accepted_count = thread::scope(|scope| {
            let thread = scope.spawn(|| {
                barrier.wait();
                (0..200).filter(send_call).count()
            });
            barrier.wait();
            drop(event_loop);
            thread.join().unwrap()
        });
        assert_eq!(receiver.try_iter().count(), accepted_count);
        assert_eq!(Arc::strong_count(&token), 1);
    }
}
