//! `sleep`, `timeout` and `interval`.

use std::future::{pending, ready};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::thread;
use std::time::{Duration, Instant};

use futures::poll;
use handbell::time::{
    self, MissedTickBehavior, interval, interval_at, sleep, sleep_until, timeout, timeout_at,
};

use crate::support::*;
use crate::timers::get_huge_durations;

#[test]
fn sleep_ends_exactly_at_its_deadline() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.block_on(async {
        let timer = sleep(ms(30));
        assert_eq!(timer.deadline(), start + ms(30));
        timer.await;
        assert_eq!(time::now(), start + ms(30));
        sleep_until(start + HOUR).await;
        sleep_until(start).await;
    });
    assert_eq!(event_loop.now(), start + HOUR);
    event_loop.assert_clean();
}

#[test]
fn real_sleep_is_never_early() {
    create_real_loop().block_on(async {
        for micros in [0, 1, 10, 49, 100, 999, 1001, 5000] {
            let (start, duration) = (Instant::now(), Duration::from_micros(micros));
            sleep(duration).await;
            assert!(start.elapsed() >= duration);
        }
    });
}

#[test]
fn sleeps_and_callback_timers_share_one_order() {
    let event_loop = create_virtual_loop();
    let log = Log::new();
    for n in [3, 1, 5] {
        event_loop.spawn(async move {
            sleep(ms(n)).await;
            log.push(n);
        });
        event_loop.run_after(ms(n + 1), move |_| log.push(n + 1));
    }
    event_loop.run_for(HOUR);
    assert_eq!(log.take(), [1, 2, 3, 4, 5, 6]);
}

#[test]
fn zero_sleep_yields_for_one_iteration() {
    let event_loop = create_virtual_loop();
    let count = leak_cell(0);
    event_loop.spawn(async move {
        while increment(count) < 1000 {
            sleep(Duration::ZERO).await;
        }
    });
    event_loop.run_iterations(3);
    assert_eq!(count.get(), 3);
}

#[test]
fn dropped_sleep_frees_its_timer_immediately() {
    let event_loop = create_virtual_loop();
    event_loop.block_on(async {
        let mut timer = sleep(HOUR);
        assert!(poll!(&mut timer).is_pending());
        assert_eq!(event_loop.stats().timers, 1);
        drop(timer);
        assert_eq!(event_loop.stats().timers, 0);
    });
}

#[test]
fn reset_moves_a_sleep_before_and_after_it_has_fired() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.block_on(async {
        let mut timer = sleep(HOUR);
        assert!(poll!(&mut timer).is_pending());
        timer.reset(start + ms(5));
        (&mut timer).await;
        assert_eq!(time::now(), start + ms(5));
        timer.reset(start + ms(10));
        assert!(poll!(&mut timer).is_pending());
        // The first timer fires during this sleep, and is not polled.
        sleep(ms(20)).await;
        timer.reset(start + ms(90));
        assert_eq!(timer.deadline(), start + ms(90));
        timer.await;
    });
    assert_eq!(event_loop.now(), start + ms(90));
    event_loop.assert_clean();
}

#[test]
fn sleep_reset_to_the_current_time_before_every_poll_completes() {
    create_real_loop().block_on(async {
        let mut timer = sleep(Duration::ZERO);
        assert!(poll!(&mut timer).is_pending());
        for _ in 0..10 {
            handbell::task::yield_now().await;
            timer.reset(Instant::now());
            if poll!(&mut timer).is_ready() {
                return;
            }
        }
        panic!("the sleep is pending after 10 iterations, although its deadline has passed");
    });
}

#[test]
fn reset_from_outside_the_task_wakes_the_waiting_task_at_the_new_deadline() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let timer = Rc::new(std::cell::RefCell::new(sleep(HOUR)));
    let shared_timer = timer.clone();
    let task = event_loop
        .spawn(std::future::poll_fn(move |cx| Pin::new(&mut *shared_timer.borrow_mut()).poll(cx)));
    event_loop.run_iterations(1);
    timer.borrow_mut().reset(start + ms(5));
    event_loop.block_on(task).unwrap();
    assert_eq!(event_loop.now(), start + ms(5));
}

#[test]
fn sleep_wakes_the_task_that_polled_it_last() {
    let event_loop = create_virtual_loop();
    let mut timer = sleep(ms(5));
    assert!(Pin::new(&mut timer).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    event_loop.block_on(event_loop.spawn(timer)).unwrap();
}

#[test]
fn sleep_can_be_created_before_its_loop() {
    let start = Instant::now();
    let timer = sleep(ms(5));
    create_real_loop().block_on(timer);
    assert!(start.elapsed() >= ms(5));
}

#[test]
fn armed_sleep_can_move_to_another_loop() {
    let event_loop = create_real_loop();
    let mut timer = sleep(HOUR);
    assert!(event_loop.block_on(async { poll!(&mut timer) }).is_pending());
    let other = thread::spawn(move || {
        timer.reset(Instant::now() + ms(2));
        handbell::block_on(timer);
    });
    other.join().unwrap();
    event_loop.run_iterations(2);
    event_loop.assert_clean();
}

#[test]
fn sleep_dropped_on_another_thread_frees_its_timer() {
    let event_loop = create_real_loop();
    let mut timer = sleep(HOUR);
    assert!(event_loop.block_on(async { poll!(&mut timer) }).is_pending());
    thread::spawn(move || drop(timer)).join().unwrap();
    event_loop.run_iterations(2);
    event_loop.assert_clean();
}

#[test]
fn sleep_that_outlives_its_loop_does_not_affect_the_next_loop() {
    let mut orphan = sleep(HOUR);
    assert!(create_real_loop().block_on(async { poll!(&mut orphan) }).is_pending());
    let event_loop = create_virtual_loop();
    let task = event_loop.spawn(sleep(ms(5)));
    event_loop.run_iterations(1);
    drop(orphan);
    event_loop.block_on(task).unwrap();
}

#[test]
fn sleep_polled_without_a_loop_panics_with_an_explanation() {
    let message = catch_panic_message(|| futures::executor::block_on(sleep(ms(50_000))));
    assert!(message.to_lowercase().contains("loop"), "{message}");
}

#[test]
fn timeout_returns_the_output_or_elapses_and_drops_the_future() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.block_on(async {
        assert_eq!(timeout(HOUR, sleep(ms(5))).await, Ok(()));
        let token = Rc::new(());
        let elapsed = timeout_at(start + ms(20), hold_forever(token.clone())).await.unwrap_err();
        assert_eq!(Rc::strong_count(&token), 1);
        assert_eq!(std::io::Error::from(elapsed).kind(), std::io::ErrorKind::TimedOut);
    });
    assert_eq!(event_loop.now(), start + ms(20));
    event_loop.assert_clean();
}

#[test]
fn ready_future_takes_precedence_over_an_expired_timeout() {
    create_virtual_loop().block_on(async {
        assert_eq!(timeout(Duration::ZERO, ready(1)).await, Ok(1));
        assert_eq!(timeout(ms(5), sleep(ms(5))).await, Ok(()));
        assert!(timeout(Duration::ZERO, pending::<()>()).await.is_err());
    });
}

#[test]
fn timeout_elapses_for_a_future_that_exhausts_the_budget() {
    let event_loop = create_real_loop();
    let file = handbell::Channel::new(create_temp_file(b"")).unwrap();
    let busy_loop = async { while file.readable().await.is_ok() {} };
    assert!(event_loop.block_on(timeout(ms(5), busy_loop)).is_err());
}

#[test]
fn huge_sleeps_timeouts_and_intervals_never_elapse() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        let event_loop = create_loop();
        for huge in get_huge_durations() {
            event_loop.block_on(async {
                assert!(sleep(huge).deadline() > time::now() + HOUR);
                assert!(timeout(ms(1), sleep(huge)).await.is_err());
                assert!(timeout(huge, sleep(ms(1))).await.is_ok());
                let mut ticker = interval(huge);
                ticker.tick().await;
                assert!(timeout(ms(1), ticker.tick()).await.is_err());
                ticker.reset();
                assert!(timeout(ms(1), ticker.tick()).await.is_err());
            });
        }
        event_loop.assert_clean();
    }
}

/// Returns the tick times, in ms, of a 10 ms interval that is not polled from 0 to 35 ms.
fn record_ticks_after_gap(behavior: Option<MissedTickBehavior>) -> Vec<u128> {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let mut ticker = interval(ms(10));
    assert_eq!(ticker.period(), ms(10));
    if let Some(behavior) = behavior {
        ticker.set_missed_tick_behavior(behavior);
    }
    assert_eq!(event_loop.block_on(ticker.tick()), start);
    event_loop.advance(ms(35));
    let tick = |_| {
        event_loop.block_on(ticker.tick());
        (event_loop.now() - start).as_millis()
    };
    (0..4).map(tick).collect()
}

#[test]
fn interval_skips_missed_ticks_by_default() {
    assert_eq!(record_ticks_after_gap(None), [35, 40, 50, 60]);
    assert_eq!(record_ticks_after_gap(Some(MissedTickBehavior::Skip)), [35, 40, 50, 60]);
}

#[test]
fn interval_can_burst_to_catch_up() {
    assert_eq!(record_ticks_after_gap(Some(MissedTickBehavior::Burst)), [35, 35, 35, 40]);
}

#[test]
fn interval_can_delay_its_schedule() {
    assert_eq!(record_ticks_after_gap(Some(MissedTickBehavior::Delay)), [35, 45, 55, 65]);
}

#[test]
fn cancelled_tick_is_not_lost_and_reset_restarts_the_period() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.block_on(async {
        let mut ticker = interval_at(start + ms(50), ms(10));
        assert!(timeout(ms(20), ticker.tick()).await.is_err());
        assert_eq!(ticker.tick().await, start + ms(50));
        sleep(ms(3)).await;
        ticker.reset();
        assert_eq!(std::future::poll_fn(|cx| ticker.poll_tick(cx)).await, start + ms(63));
    });
}

#[test]
fn real_interval_ticks_at_multiples_of_its_period() {
    create_real_loop().block_on(async {
        let mut ticker = interval(ms(1));
        let first = ticker.tick().await;
        for _ in 0..20 {
            let tick = ticker.tick().await;
            assert!(tick <= Instant::now());
            assert_eq!((tick - first).as_nanos() % 1_000_000, 0);
        }
    });
}

#[test]
fn reset_on_another_thread_wakes_the_waiting_task_at_the_new_deadline() {
    let event_loop = create_virtual_loop();
    let (start, timer) = (event_loop.now(), Arc::new(Mutex::new(sleep(HOUR))));
    let task = event_loop.spawn({
        let timer = Arc::clone(&timer);
        std::future::poll_fn(move |cx| Pin::new(&mut *timer.lock().unwrap()).poll(cx))
    });
    event_loop.run_iterations(1);
    thread::spawn(move || timer.lock().unwrap().reset(start + ms(5))).join().unwrap();
    event_loop.block_on(timeout(HOUR * 2, task)).unwrap().unwrap();
    assert_eq!(event_loop.now(), start + ms(5));
}

#[test]
fn interval_can_be_reset_to_any_time() {
    let event_loop = create_virtual_loop();
    let (start, mut ticker) = (event_loop.now(), interval(ms(10)));
    let next = |ticker: &mut time::Interval| event_loop.block_on(ticker.tick()) - start;
    ticker.reset_after(ms(3));
    assert_eq!([next(&mut ticker), next(&mut ticker)], [ms(3), ms(13)]);
    ticker.reset_immediately();
    assert_eq!(next(&mut ticker), ms(13));
    ticker.reset_at(start + ms(50));
    assert_eq!([next(&mut ticker), next(&mut ticker)], [ms(50), ms(60)]);
    ticker.reset_after(Duration::MAX);
    assert_eq!(
        (event_loop.block_on(timeout(HOUR, ticker.tick())).ok(), event_loop.next_timeout()),
        (None, None)
    );
}

#[test]
fn future_returned_by_into_inner_has_no_deadline() {
    let event_loop = create_virtual_loop();
    let (start, mut timeout_future) = (event_loop.now(), timeout(ms(1), sleep(HOUR)));
    assert!(event_loop.block_on(&mut timeout_future).is_err());
    event_loop.block_on(timeout_future.into_inner());
    assert_eq!(event_loop.now(), start + HOUR);
}
