//! A due timer fires, and its task runs promptly.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::Write;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::{FutureExt, poll};
use handbell::Channel;
use handbell::time::{self, interval, interval_at, sleep, sleep_until};

use super::*;

/// Calls `reschedule` from a `kind` of callback in 100 iterations of 1 ms each.
fn reschedule_in_every_iteration(
    event_loop: &TestLoop,
    kind: CallbackKind,
    mut reschedule: impl FnMut(&EventLoop) + 'static,
) {
    repeat_from(event_loop, kind, move |event_loop| {
        reschedule(event_loop);
        true
    });
    for _ in 0..100 {
        event_loop.advance(ms(1));
        event_loop.run_iterations(1);
    }
}

#[test]
fn timer_rescheduled_to_the_same_deadline_in_every_iteration_fires_on_time() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (deadline, fired) = (event_loop.now() + ms(50), Log::new());
        let timer = event_loop.run_at(deadline, move |event_loop| fired.push(event_loop.now()));
        reschedule_in_every_iteration(&event_loop, kind, move |event_loop| {
            event_loop.reschedule(timer, deadline);
        });
        assert_eq!(fired.take(), [deadline], "{kind:?}");
    }
}

#[test]
fn timer_rescheduled_by_another_thread_in_every_iteration_fires_on_time() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (deadline, fired) = (event_loop.now() + ms(50), Log::new());
        let timer = event_loop.run_at(deadline, move |event_loop| fired.push(event_loop.now()));
        let remote = event_loop.remote();
        reschedule_in_every_iteration(&event_loop, kind, move |_| {
            run_on_other_thread(|| remote.reschedule(timer, deadline)).unwrap();
        });
        assert_eq!(fired.take(), [deadline], "{kind:?}");
    }
}

#[test]
fn timer_rescheduled_to_the_current_time_in_every_iteration_fires() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (start, fired) = (event_loop.now(), Log::new());
        let timer = event_loop.run_after(HOUR, move |event_loop| fired.push(event_loop.now()));
        reschedule_in_every_iteration(&event_loop, kind, move |event_loop| {
            event_loop.reschedule(timer, event_loop.now());
        });
        assert_eq!(fired.len(), 1, "{kind:?}");
        assert!(fired.take_single() <= start + ms(2), "{kind:?}");
    }
}

#[test]
fn sleep_reset_to_the_same_deadline_in_every_iteration_completes_on_time() {
    for kind in CALLBACK_KINDS {
        let event_loop = create_virtual_loop();
        let (deadline, fired) = (event_loop.now() + ms(50), Log::new());
        let timer = Rc::new(RefCell::new(sleep_until(deadline)));
        let awaited = Rc::clone(&timer);
        event_loop.spawn(async move {
            poll_fn(|cx| awaited.borrow_mut().poll_unpin(cx)).await;
            fired.push(time::now());
        });
        reschedule_in_every_iteration(&event_loop, kind, move |_| {
            timer.borrow_mut().reset(deadline);
        });
        assert_eq!(fired.take(), [deadline], "{kind:?}");
    }
}

#[test]
fn past_deadline_is_ready_on_the_first_poll() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        create_loop().block_on(async {
            let past = time::now() - ms(1);
            assert!(poll!(sleep_until(past)).is_ready());
            assert!(poll!(sleep_until(time::now())).is_ready());
            assert!(interval(ms(1000)).tick().now_or_never().is_some());
            assert_eq!(interval_at(past, HOUR).tick().now_or_never(), Some(past));
            let mut timer = sleep(HOUR);
            assert!(poll!(&mut timer).is_pending());
            timer.reset(past);
            assert!(poll!(timer).is_ready());
        });
    }
}

#[test]
fn sleep_whose_duration_passed_before_its_first_poll_is_ready() {
    create_virtual_loop().block_on(async {
        let timer = sleep(ms(5));
        stall(ms(5));
        assert!(poll!(timer).is_ready());
    });
}

#[test]
fn zero_sleep_is_pending_on_the_first_poll() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        create_loop().block_on(async { assert!(poll!(sleep(Duration::ZERO)).is_pending()) });
    }
}

#[test]
fn task_woken_by_a_timer_does_not_wait_behind_the_tasks_that_io_woke() {
    let event_loop = create_virtual_loop();
    let ((socket, mut peer), completed) = (create_socket_pair(), leak_cell(0));
    let socket = Rc::new(Channel::new(socket).unwrap());
    for socket in std::iter::repeat_n(socket, 1000) {
        event_loop.spawn(async move { socket.readable().await.map(|()| increment(completed)) });
    }
    let sleeper = event_loop.spawn(sleep(ms(1)).map(|()| completed.get()));
    event_loop.run_iterations(5);
    peer.write_all(b"x").unwrap();
    event_loop.advance(ms(1));
    let completed_before = event_loop.block_on(sleeper).unwrap();
    assert!(completed_before < 200, "{completed_before} of 1000 I/O tasks ran first");
    event_loop.run_until(|| completed.get() == 1000);
}

#[test]
fn tasks_woken_by_timers_do_not_starve_a_task_that_io_woke() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    let reader = event_loop.spawn(async { Channel::new(socket)?.readable().await });
    for _ in 0..3000 {
        event_loop.spawn(async {
            loop {
                sleep(Duration::ZERO).await;
            }
        });
    }
    event_loop.run_iterations(5);
    peer.write_all(b"x").unwrap();
    event_loop.run_iterations(10);
    assert!(reader.is_finished());
}

#[test]
fn elapsed_uses_the_virtual_clock_and_saturates() {
    create_virtual_loop().block_on(async {
        let start = time::now();
        assert_eq!(time::elapsed(start), Duration::ZERO);
        sleep(HOUR).await;
        assert_eq!(time::elapsed(start), HOUR);
        assert_eq!(time::elapsed(start + HOUR * 2), Duration::ZERO);
    });
}

#[test]
fn elapsed_uses_the_real_clock_without_a_loop() {
    let start = Instant::now() - ms(5);
    assert!([start.elapsed(), time::elapsed(start), start.elapsed()].is_sorted());
}
