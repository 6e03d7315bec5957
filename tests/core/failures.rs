//! Every error and panic is reported, and none makes another source lose an event.

use std::future::{pending, poll_fn};
use std::io::{self, ErrorKind, Write};
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;

use handbell::task::TaskGroup;
use handbell::time::sleep;
use handbell::{EventLoop, Interest, Kind};

use crate::support::*;

fn fail_next_iteration(event_loop: &EventLoop, message: &'static str) {
    event_loop
        .watch(create_temp_file(b""), Interest::READABLE, move |_, _| {
            Err(io::Error::other(message))
        })
        .unwrap();
}

#[test]
fn failing_callback_is_removed_and_the_iteration_completes() {
    for panics in [false, true] {
        let event_loop = create_virtual_loop();
        let (log, ticks) = (Log::new(), leak_cell(0));
        for _ in 0..3 {
            event_loop
                .watch(create_readable_pair().0, Interest::READABLE, move |_, socket| {
                    log.push("channel");
                    if log.len() > 1 {
                        return socket.disable_reading();
                    }
                    assert!(!panics, "boom");
                    Err(io::Error::other("boom"))
                })
                .unwrap();
        }
        event_loop.run_after(Duration::ZERO, move |_| log.push("timer"));
        event_loop.queue_in_loop(move |_| log.push("call"));
        event_loop.spawn(async move { log.push("task") });
        event_loop.run_every(ms(10), move |_, _| _ = increment(ticks));
        let message = match panics {
            true => catch_panic_message(|| event_loop.run()),
            false => event_loop.run().unwrap_err().to_string(),
        };
        assert!(message.contains("boom"));
        assert_eq!(log.take(), ["channel", "channel", "channel", "timer", "call", "task"]);
        assert_eq!(event_loop.stats().channels, 2);
        event_loop.run_for(ms(35));
        assert_eq!((ticks.get(), log.len()), (3, 0));
    }
}

#[test]
fn panicking_periodic_timer_is_removed_and_other_timers_run() {
    let event_loop = create_virtual_loop();
    let ticks = leak_cell(0);
    let failing_timer = event_loop.run_every(ms(10), |_, _| panic!("boom"));
    event_loop.run_every(ms(10), move |_, _| _ = increment(ticks));
    assert_eq!(catch_panic_message(|| event_loop.run()), "boom");
    assert_eq!(ticks.get(), 1);
    assert!(!event_loop.cancel(failing_timer));
    event_loop.run_for(ms(25));
    assert_eq!(ticks.get(), 3);
}

#[test]
fn panicking_call_does_not_lose_the_calls_queued_after_it() {
    let event_loop = create_real_loop();
    let (remote, (tx, rx)) = (event_loop.remote(), std::sync::mpsc::channel());
    let other = std::thread::spawn(move || {
        remote.queue_in_loop(|_| panic!("boom")).unwrap();
        remote.queue_in_loop(move |_| tx.send(()).unwrap()).unwrap();
    });
    other.join().unwrap();
    assert_eq!(catch_panic_message(|| event_loop.run()), "boom");
    assert_eq!(rx.try_recv(), Ok(()));
}

#[test]
fn run_returns_the_callbacks_own_error() {
    let event_loop = create_real_loop();
    let error = || io::Error::from_raw_os_error(libc::ENOSPC);
    event_loop.watch(create_temp_file(b""), Interest::READABLE, move |_, _| Err(error())).unwrap();
    assert_eq!(event_loop.run().unwrap_err().kind(), error().kind());
    event_loop.assert_clean();
}

#[test]
fn several_failures_in_one_iteration_are_returned_one_at_a_time_without_blocking() {
    let event_loop = create_real_loop();
    fail_next_iteration(&event_loop, "first");
    event_loop.run_after(Duration::ZERO, |_| panic!("second"));
    event_loop.queue_in_loop(|_| panic!("third"));
    assert!(event_loop.run().unwrap_err().to_string().contains("first"));
    assert_eq!(event_loop.next_timeout(), Some(Duration::ZERO));
    assert_eq!(catch_panic_message(|| event_loop.turn(None)), "second");
    assert_eq!(catch_panic_message(|| event_loop.run()), "third");
    event_loop.run_iterations(2);
}

#[test]
fn quit_does_not_hide_a_failure_of_the_same_iteration() {
    let event_loop = create_real_loop();
    fail_next_iteration(&event_loop, "boom");
    event_loop.queue_in_loop(EventLoop::quit);
    assert!(event_loop.run().is_err());
}

#[test]
fn block_on_panics_when_a_callback_fails_and_the_loop_can_run_again() {
    let event_loop = create_virtual_loop();
    fail_next_iteration(&event_loop, "boom");
    assert!(catch_panic_message(|| event_loop.block_on(sleep(HOUR))).contains("boom"));
    assert_eq!(catch_panic_message(|| event_loop.block_on(async { panic!("own") })), "own");
    event_loop.block_on(sleep(HOUR));
    event_loop.assert_clean();
}

#[test]
fn on_failure_replaces_the_default_and_reports_the_location_of_each_failed_callback() {
    let event_loop = create_virtual_loop();
    let failures = event_loop.collect_failures();
    let (file, denied) = (create_temp_file(b""), ErrorKind::PermissionDenied);
    let first = line!() + 1;
    let id = event_loop.watch(file, Interest::READABLE, move |_, _| Err(denied.into()));
    event_loop.run_after(Duration::ZERO, |_| panic!("timer"));
    event_loop.queue_in_loop(|_| panic!("call"));
    event_loop.spawn(async { panic!("task") });
    event_loop.run_for(HOUR);
    assert!(!event_loop.unwatch(id.unwrap()));
    let mut failures = failures.take();
    let kinds: Vec<_> = failures.iter().map(|failure| failure.kind()).collect();
    assert_eq!(kinds, [Kind::Channel, Kind::Timer, Kind::Call, Kind::Task]);
    for (line, failure) in (first..).zip(&failures) {
        assert_location(failure.location(), line);
        assert_eq!(failure.is_panic(), line != first);
        assert_eq!(failure.error().map(io::Error::kind), (line == first).then_some(denied));
        assert!(failure.to_string().contains(&format!("{}:{line}", file!())), "{failure}");
    }
    assert!(failures.remove(1).into_error().to_string().contains("timer"));
    assert_eq!(failures.remove(0).into_error().kind(), denied);
}

#[test]
fn failures_report_the_caller_of_remote_and_callbacks_methods() {
    let event_loop = create_virtual_loop();
    let (failures, remote) = (event_loop.collect_failures(), event_loop.remote());
    let channel = handbell::Channel::new(create_temp_file(b"")).unwrap();
    let callbacks = channel.callbacks().on_read(|_, _| panic!("channel"));
    let mut lines = vec![line!() + 1];
    callbacks.watch().unwrap();
    let other = std::thread::spawn(move || {
        remote.run_in_loop(|_| panic!("call")).unwrap();
        remote.run_after(ms(1), |_| panic!("timer")).unwrap();
        drop(remote.spawn(|| async { panic!("task") }));
        line!() - 3..line!()
    });
    lines.extend(other.join().unwrap());
    event_loop.run_for(HOUR);
    let mut failures = failures.take();
    failures.sort_by_key(|failure| failure.location().line());
    assert_eq!(failures.len(), 4);
    for (failure, line) in failures.iter().zip(lines) {
        assert_location(failure.location(), line);
    }
}

#[test]
fn handler_can_replace_itself() {
    let event_loop = create_real_loop();
    let log = Log::new();
    event_loop.on_failure(move |event_loop, _| {
        log.push("old");
        event_loop.on_failure(move |_, _| log.push("new"));
    });
    (0..3).for_each(|_| fail_next_iteration(&event_loop, "boom"));
    event_loop.run_iterations(1);
    assert_eq!(log.take(), ["old", "new", "new"]);
}

#[test]
fn panicking_handler_is_removed_and_no_other_failure_is_lost() {
    let event_loop = create_real_loop();
    event_loop.on_failure(|_, _| panic!("handler"));
    (0..2).for_each(|_| fail_next_iteration(&event_loop, "boom"));
    assert_eq!(event_loop.run().unwrap_err().to_string(), "boom");
    assert_eq!(catch_panic_message(|| event_loop.run()), "handler");
    event_loop.run_iterations(2);
}

#[test]
fn handler_that_keeps_causing_failures_does_not_block_the_iteration() {
    fn trigger_failure(event_loop: &EventLoop) {
        let panic_on_drop = run_on_drop(|| panic!("again"));
        let task = event_loop.spawn(async { drop(panic_on_drop) });
        event_loop.queue_in_loop(|_| drop(task));
    }
    let event_loop = create_real_loop();
    let calls = leak_cell(0);
    event_loop.on_failure(move |event_loop, _| {
        increment(calls);
        trigger_failure(event_loop);
    });
    trigger_failure(&event_loop);
    event_loop.run_iterations(3);
    assert!((1..=3).contains(&calls.get()));
}

#[test]
fn would_block_from_the_channels_own_method_is_ignored() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    event_loop
        .watch(socket, Interest::READABLE, |_, socket| {
            loop {
                socket.try_read(&mut [0])?;
            }
        })
        .unwrap();
    event_loop.run_iterations(3);
    assert_eq!(event_loop.stats().channels, 1);
}

#[test]
fn partial_write_all_is_reported_even_after_a_would_block_that_was_handled() {
    for reads_first in [false, true] {
        let event_loop = create_real_loop();
        let (socket, _far) = create_socket_pair();
        event_loop
            .watch(socket, Interest::WRITABLE, move |_, socket| {
                if reads_first {
                    socket.try_read(&mut [0]).unwrap_err();
                }
                socket.get_ref().write_all(&vec![0; 8 << 20])
            })
            .unwrap();
        assert_eq!(event_loop.turn(None).unwrap_err().kind(), ErrorKind::WouldBlock);
        event_loop.assert_clean();
    }
}

#[test]
fn would_block_from_another_channel_is_reported() {
    let event_loop = create_real_loop();
    let ((input, _source), (output, _sink)) = (create_readable_pair(), create_socket_pair());
    let output = handbell::Channel::new(output).unwrap();
    write_until_full(output.get_ref());
    event_loop
        .watch(input, Interest::READABLE, move |_, input| {
            while input.try_read(&mut [0]).is_ok() {}
            output.try_write(b"would be lost").map(drop)
        })
        .unwrap();
    assert_eq!(event_loop.turn(None).unwrap_err().kind(), ErrorKind::WouldBlock);
}

#[test]
fn joined_panic_is_reported_only_to_the_handle() {
    let event_loop = create_real_loop();
    let failures = event_loop.collect_failures();
    let task = event_loop.spawn(async { std::panic::panic_any(7u8) });
    event_loop.run_iterations(2);
    let error = event_loop.block_on(task).unwrap_err();
    assert!(error.is_panic() && !error.is_cancelled());
    assert_eq!(error.into_panic().downcast_ref(), Some(&7u8));
    let error = event_loop.block_on(event_loop.spawn(async { panic!("boom") })).unwrap_err();
    assert!(error.to_string().contains("boom"), "{error}");
    event_loop.run_iterations(1);
    assert_eq!(failures.len(), 0);
}

#[test]
fn unjoined_panic_does_not_stop_the_loop() {
    let event_loop = create_virtual_loop();
    event_loop.spawn(async { panic!("boom") });
    let start = event_loop.now();
    event_loop.run_for(HOUR);
    assert_eq!(event_loop.now(), start + HOUR);
}

#[test]
fn panic_is_reported_when_its_handle_or_group_is_dropped() {
    let event_loop = create_real_loop();
    let failures = event_loop.collect_failures();
    let mut group = TaskGroup::new();
    group.spawn(async { panic!("in a group") });
    let local = event_loop.spawn(async { panic!("local") });
    let remote = event_loop.remote().spawn(|| async { panic!("remote") }).unwrap();
    event_loop.run_iterations(3);
    assert_eq!(failures.len(), 0);
    for handle in [Box::new(group) as Box<dyn std::any::Any>, Box::new(local), Box::new(remote)] {
        drop(handle);
        event_loop.run_iterations(2);
        assert_eq!(failures.take_single().kind(), Kind::Task);
    }
}

#[test]
fn future_that_panics_in_drop_is_caught_and_reported() {
    let event_loop = create_real_loop();
    let failures = event_loop.collect_failures();
    let panic_on_drop = || run_on_drop(|| panic!("in drop"));
    let (finishing, panicking) = (panic_on_drop(), panic_on_drop());
    let aborted = event_loop.spawn(hold_forever(panic_on_drop()));
    aborted.abort();
    let finished = event_loop.spawn(poll_fn(move |_| {
        let _captured = &finishing;
        Poll::Ready(())
    }));
    let panicked = event_loop.spawn(poll_fn(move |_| -> Poll<()> {
        let _captured = &panicking;
        panic!("in poll")
    }));
    let results = [aborted, finished, panicked].map(|task| event_loop.block_on(task));
    let joined = results.iter().filter(|result| matches!(result, Err(e) if e.is_panic())).count();
    assert!(joined + failures.take().len() >= 3);

    event_loop.spawn(async move { panic_on_drop() });
    event_loop.run_iterations(2);
    assert!(failures.take_single().is_panic());
    event_loop.assert_clean();
}

#[test]
fn callback_that_panics_in_drop_does_not_skip_other_callbacks() {
    let event_loop = create_virtual_loop();
    let (failures, log) = (event_loop.collect_failures(), Log::new());
    for _ in 0..2 {
        let [first, second] = [(); 2].map(|()| run_on_drop(|| panic!("in drop")));
        event_loop
            .watch(create_readable_pair().0, Interest::READABLE, move |_, socket| {
                let _captured = &first;
                log.push("channel");
                socket.close();
                Ok(())
            })
            .unwrap();
        event_loop.run_every(ms(1), move |event_loop, id| {
            let _captured = &second;
            log.push("timer");
            event_loop.cancel(id);
        });
    }
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), ["channel", "channel", "timer", "timer"]);
    assert_eq!(failures.len(), 4);
    event_loop.assert_clean();
}

#[test]
fn waker_that_panics_does_not_skip_other_wakers() {
    struct PanicOnWake;
    impl Wake for PanicOnWake {
        fn wake(self: Arc<Self>) {
            panic!("in wake");
        }
    }
    let event_loop = create_virtual_loop();
    let failures = event_loop.collect_failures();
    let waker = Waker::from(Arc::new(PanicOnWake));
    let mut cx = Context::from_waker(&waker);
    let (socket, peer) = create_socket_pair();
    let socket = std::rc::Rc::new(handbell::Channel::new(socket).unwrap());
    let (mut sleep_future, mut task) =
        (Box::pin(sleep(ms(1))), Box::pin(event_loop.spawn(async {})));
    assert!(
        sleep_future.as_mut().poll(&mut cx).is_pending()
            && task.as_mut().poll(&mut cx).is_pending()
    );
    assert!(socket.poll_readable(&mut cx).is_pending());
    let waiter = socket.clone();
    let others = event_loop.spawn(async move { futures::join!(sleep(ms(1)), waiter.readable()) });
    event_loop.run_iterations(1);
    drop(peer);
    event_loop.block_on(others).unwrap().1.unwrap();
    assert_eq!(failures.len(), 3);
}

#[test]
fn panicking_hook_is_removed_and_reported() {
    let event_loop = create_real_loop();
    let failures = event_loop.collect_failures();
    let first = line!() + 1;
    event_loop.before_sleep(|_| panic!("before"));
    event_loop.after_wake(|_| panic!("after"));
    (0..4).for_each(|_| event_loop.turn(Some(ms(5))).unwrap());
    let failures = failures.take();
    assert_eq!(failures.len(), 2);
    for (line, failure) in (first..).zip(failures) {
        assert_eq!(failure.kind(), Kind::Hook);
        assert_location(failure.location(), line);
    }
}

#[test]
fn destructors_that_panic_do_not_interrupt_dropping_the_loop() {
    let event_loop = create_real_loop();
    let dropped = leak_cell(0);
    for _ in 0..2 {
        let [task, timer, call, channel] =
            [(); 4].map(|()| run_on_drop(|| panic!("drop {}", increment(dropped))));
        event_loop.spawn(hold_forever(task));
        event_loop.run_after(HOUR, |_| drop(timer));
        event_loop.queue_in_loop(|_| drop(call));
        let callback = move |_: &EventLoop, _: &_| {
            let _captured = &channel;
            Ok(())
        };
        event_loop.watch(create_socket_pair().0, Interest::NONE, callback).unwrap();
    }
    event_loop.spawn(pending::<()>());
    let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(event_loop)));
    assert_eq!(dropped.get(), 8);
    assert!(EventLoop::new().is_ok());
}
