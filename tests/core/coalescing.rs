//! Timers that are close together share a wake-up.

use std::time::Duration;

use handbell::EventLoop;

use crate::common::assert_best_at_most;
use crate::support::*;

#[test]
fn dense_long_timers_share_wake_ups_by_default() {
    // The deadlines span 99.9 ms, and batches are at least the slack of 1 ms apart.
    assert_best_at_most(100, || {
        let (event_loop, wakeup_counts) = (create_real_loop(), Log::new());
        // A timer has that slack if 100 ms remain when the loop's next iteration inserts it.
        let start = event_loop.now() + ms(200);
        for when in (0..1000).map(|n| start + Duration::from_micros(100 * n)) {
            event_loop.run_at(when, move |event_loop| {
                assert!(event_loop.now() >= when);
                wakeup_counts.push(event_loop.stats().wakeups);
            });
        }
        event_loop.run_until(|| wakeup_counts.len() == 1000);
        let wakeup_counts = wakeup_counts.take();
        wakeup_counts[999] - wakeup_counts[0]
    });
}

#[test]
fn timer_slack_lets_sparse_timers_share_wake_ups() {
    let event_loop = TestLoop::new(EventLoop::builder().timer_slack(ms(50)));
    let start = event_loop.now();
    for n in 1..=40 {
        event_loop.run_at(start + ms(n), move |event_loop| {
            assert!(event_loop.now() >= start + ms(n));
            if n == 40 {
                event_loop.quit();
            }
        });
    }
    event_loop.run().unwrap();
    assert_eq!(event_loop.stats().timers_fired, 40);
    assert!(event_loop.stats().turns <= 2, "{:?}", event_loop.stats());
}

#[test]
fn invalid_timer_slack_is_rejected() {
    let slack = |slack| EventLoop::builder().timer_slack(slack);
    for settings in [slack(Duration::MAX), slack(ms(1)).busy_poll(ms(1))] {
        assert_eq!(settings.build().unwrap_err().kind(), std::io::ErrorKind::InvalidInput);
    }
}
