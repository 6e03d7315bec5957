//! Each runtime's futures yield inside the other's tasks.

use std::cell::Cell;
use std::future::ready;
use std::rc::Rc;
use std::thread;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use handbell::task::yield_now;
use handbell::time;
use tokio::sync::{mpsc, oneshot};
use tokio::task::coop;

use crate::MILLISECOND;
use crate::common::start_watchdog;
use crate::support::{Result, create_builder, run_test};

/// Counts the units of tokio's budget that are available without yielding, up to 1,000.
fn drain_tokio_budget() -> usize {
    (0..1000).take_while(|_| coop::consume_budget().now_or_never().is_some()).count()
}

#[test]
fn ticks_continue_while_a_task_drains_a_tokio_channel() -> Result {
    run_test(async |event_loop| {
        const MESSAGE_COUNT: usize = 4000;
        let (sender, mut receiver) = mpsc::channel(MESSAGE_COUNT);
        (0..MESSAGE_COUNT).try_for_each(|index| sender.try_send(index))?;
        drop(sender);
        let messages_since_tick = Rc::new(Cell::new(0));
        let counter = Rc::clone(&messages_since_tick);
        event_loop.run_every(Duration::from_secs(1) / 60, move |_, _| counter.set(0));
        while receiver.recv().await.is_some() {
            thread::sleep(Duration::from_micros(50));
            messages_since_tick.update(|count| count + 1);
            // A period has at most 334 messages, and the budget allows 128 more.
            assert!(messages_since_tick.get() <= 600);
        }
        Ok(())
    })
}

#[test]
fn each_task_has_its_own_tokio_budget() -> Result {
    run_test(async |_| {
        // The second batch runs inside tokio's wait.
        for _ in 0..2 {
            let spawn_task = |_| handbell::spawn(async { drain_tokio_budget() });
            for task in Vec::from_iter((0..50).map(spawn_task)) {
                assert_eq!(task.await?, 127);
            }
            tokio::time::sleep(MILLISECOND).await;
        }
        Ok(())
    })
}

#[test]
fn tasks_that_stay_within_the_tokio_budget_are_polled_once() -> Result {
    run_test(async |event_loop| {
        let polls_before = event_loop.stats().polls;
        (0..20_000).for_each(|_| drop(handbell::spawn(coop::consume_budget())));
        while event_loop.stats().tasks > 0 {
            yield_now().await;
        }
        let poll_count = event_loop.stats().polls - polls_before;
        assert!(poll_count < 20_100, "{poll_count}");
        Ok(())
    })
}

#[test]
fn callbacks_have_no_tokio_budget_before_or_after_the_tasks() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().build()?;
    let (sender, receiver) = std::sync::mpsc::channel();
    let second_sender = sender.clone();
    event_loop.queue_in_loop(move |_| {
        sender.send(drain_tokio_budget()).unwrap();
        panic!("runs the failure handler");
    });
    event_loop.spawn(async { drain_tokio_budget() });
    event_loop.on_failure(move |_, _| second_sender.send(drain_tokio_budget()).unwrap());
    event_loop.turn(Some(Duration::ZERO))?;
    assert_eq!(Vec::from_iter(receiver.try_iter()), [1000, 1000]);
    assert_eq!(drain_tokio_budget(), 1000);
    Ok(())
}

#[test]
fn ready_handbell_futures_yield_inside_a_tokio_task() -> Result {
    run_test(async |_| {
        let acquire_count = Rc::new(Cell::new(0));
        let counter = Rc::clone(&acquire_count);
        let task = tokio::task::spawn_local(async move {
            let semaphore = handbell::sync::Semaphore::new(1);
            for _ in 0..1_000_000 {
                drop(semaphore.acquire().await);
                counter.update(|count| count + 1);
            }
        });
        while acquire_count.get() == 0 {
            yield_now().await;
        }
        assert!(!task.is_finished(), "{acquire_count:?}");
        Ok(())
    })
}

#[test]
fn a_refusal_by_tokios_budget_does_not_cause_a_timeout() -> Result {
    async fn count_timeouts() -> usize {
        let (senders, receivers): (Vec<_>, Vec<_>) = (0..500).map(|_| oneshot::channel()).unzip();
        let add_timeout = |receiver| time::timeout(20 * MILLISECOND, receiver);
        let mut results = FuturesUnordered::from_iter(receivers.into_iter().map(add_timeout));
        senders.into_iter().for_each(|sender| sender.send(()).unwrap());
        assert!(results.next().await.unwrap().is_ok());
        time::sleep(30 * MILLISECOND).await;
        results.filter(|result| ready(result.is_err())).count().await
    }

    run_test(async |_| {
        assert_eq!(count_timeouts().await, 0);
        assert_eq!(tokio::task::spawn_local(count_timeouts()).await?, 0);
        Ok(())
    })
}

#[test]
fn a_handbell_timeout_elapses_around_a_loop_that_exhausts_the_tokio_budget() -> Result {
    async fn run_until_timeout() -> bool {
        let consume_forever = async {
            loop {
                coop::consume_budget().await;
            }
        };
        time::timeout(MILLISECOND, consume_forever).await.is_err()
    }

    run_test(async |_| {
        assert!(run_until_timeout().await);
        assert!(tokio::task::spawn_local(run_until_timeout()).await?);
        Ok(())
    })
}
