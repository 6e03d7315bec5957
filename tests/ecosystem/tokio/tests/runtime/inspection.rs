//! tokio's tasks in the stats and the stall reports.

use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use handbell::inspect::Stall;
use handbell::{Builder, EventLoop, Kind, time};

use crate::common::{assert_any_attempt, assert_best_at_most};
use crate::support::{Result, create_builder, run_test, run_test_on};
use crate::{MILLISECOND, spawn_busy_task};

fn collect_stalls(builder: Builder, threshold: Duration) -> (Builder, mpsc::Receiver<Stall>) {
    let (sender, receiver) = mpsc::channel();
    (builder.stall_threshold(threshold).on_stall(move |stall| _ = sender.send(*stall)), receiver)
}

#[test]
fn tokio_tasks_are_busy_time_and_tokio_sleeps_are_idle_time() {
    for busy_poll in [Duration::ZERO, Duration::from_secs(3600)] {
        let measure_idle_time = || {
            run_test_on(create_builder().busy_poll(busy_poll), async |event_loop| {
                tokio::spawn(tokio::time::sleep(200 * MILLISECOND)).await.unwrap();
                let before = event_loop.stats();
                tokio::spawn(async { thread::sleep(50 * MILLISECOND) }).await.unwrap();
                let after = event_loop.stats();
                assert!(after.busy - before.busy >= 50 * MILLISECOND, "{before:?} {after:?}");
                before.idle
            })
        };
        // Preemption outside the wait counts as busy time.
        assert_any_attempt(measure_idle_time, |idle| *idle >= 10 * MILLISECOND);
    }
}

#[test]
fn another_thread_sees_the_busy_time_of_a_running_tokio_task() -> Result {
    run_test(async |event_loop| {
        let remote = event_loop.remote();
        let task = tokio::spawn(async move {
            tokio::time::sleep(MILLISECOND).await;
            let sample_stats = move || {
                let before = remote.stats();
                thread::sleep(20 * MILLISECOND);
                (before, remote.stats())
            };
            thread::spawn(sample_stats).join().unwrap()
        });
        let (before, after) = task.await?;
        assert_eq!(after.idle, before.idle);
        assert!(after.busy - before.busy >= 20 * MILLISECOND);
        Ok(())
    })
}

#[test]
fn a_stall_in_a_tokio_task_is_reported_before_and_after_it_returns() {
    for is_busy in [false, true] {
        let (builder, line) = (EventLoop::builder().tokio(true), line!());
        let record_stalls = || {
            let (builder, stalls) = collect_stalls(builder.clone(), 20 * MILLISECOND);
            run_test_on(builder, async |_| {
                if is_busy {
                    spawn_busy_task();
                }
                let task = tokio::spawn(async move {
                    tokio::time::sleep(MILLISECOND).await;
                    // Preemption causes other reports, or makes this discard the expected one.
                    stalls.try_iter().for_each(drop);
                    (stalls.recv_timeout(1000 * MILLISECOND).ok(), stalls)
                });
                let (running, stalls) = task.await.unwrap();
                [running, stalls.try_recv().ok()]
            })
        };
        let is_expected = |stall: Option<Stall>, is_finished| {
            stall.is_some_and(|stall| {
                (stall.kind, stall.finished) == (Kind::TokioTask, is_finished)
                    && (stall.location.file(), stall.location.line()) == (file!(), line)
                    && stall.duration >= 40 * MILLISECOND
            })
        };
        assert_any_attempt(record_stalls, |&[running, finished]| {
            is_expected(running, false) && is_expected(finished, true)
        });
    }
}

#[test]
fn neither_waiting_nor_a_long_series_of_short_polls_is_a_stall() {
    let threshold = 400 * MILLISECOND;
    let record_stalls = || {
        let (builder, stalls) = collect_stalls(create_builder(), threshold);
        run_test_on(builder, async |_| {
            let task = tokio::spawn(async move {
                tokio::time::sleep(threshold + threshold / 4).await;
                let start = Instant::now();
                while start.elapsed() < 2 * threshold {
                    thread::sleep(MILLISECOND);
                    tokio::task::yield_now().await;
                }
            });
            task.await.unwrap();
        });
        Vec::from_iter(stalls.try_iter())
    };
    // A poll that is preempted for longer than `threshold` is a stall.
    assert_any_attempt(record_stalls, Vec::is_empty);
}

#[test]
fn the_watchdog_does_not_wake_an_idle_loop() {
    assert_best_at_most(3, || {
        run_test_on(create_builder().stall_threshold(40 * MILLISECOND), async |event_loop| {
            tokio::spawn(async {}).await.unwrap();
            let before = event_loop.stats().wakeups;
            time::sleep(200 * MILLISECOND).await;
            event_loop.stats().wakeups - before
        })
    });
}
