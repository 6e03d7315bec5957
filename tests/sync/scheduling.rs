//! Budget, ordering and cancellation under load.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::FutureExt;
use handbell::sync::{CancellationToken, Notify, Semaphore, mpsc, oneshot};
use handbell::task::yield_now;
use handbell::{EventLoop, spawn};

use crate::common::{Rng, start_watchdog};
use crate::run_test;

#[test]
fn timer_at_60_hz_keeps_ticking_while_a_task_drains_a_bounded_channel() {
    const MESSAGE_COUNT: usize = 6000;
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::new().unwrap();
    let (sender, mut receiver) = mpsc::channel(MESSAGE_COUNT);
    (0..MESSAGE_COUNT).for_each(|index| sender.try_send(index).unwrap());
    drop(sender);

    let count_since_tick = Rc::new(Cell::new(0));
    let count = Rc::clone(&count_since_tick);
    event_loop.run_every(Duration::from_secs(1) / 60, move |_, _| count.set(0));
    let consumer = event_loop.spawn(async move {
        let mut longest_run = 0;
        while receiver.recv().await.is_some() {
            let start = Instant::now();
            while start.elapsed() < Duration::from_micros(50) {}
            count_since_tick.update(|count| count + 1);
            longest_run = longest_run.max(count_since_tick.get());
        }
        longest_run
    });
    // A period holds at most 334 messages, and a slower machine fits fewer.
    let longest_run = event_loop.block_on(consumer).unwrap();
    assert!(longest_run < 1000, "{longest_run} messages between ticks");
}

/// Asserts that another task runs while `operation`, which is always ready, repeats.
async fn assert_yields(name: &str, mut operation: impl AsyncFnMut()) {
    let other_task = spawn(async {});
    for _ in 0..1000 {
        operation().await;
    }
    assert!(other_task.is_finished(), "{name} did not yield");
}

#[test]
fn every_ready_await_spends_budget() {
    run_test(async {
        let (sender, mut receiver) = mpsc::channel(2000);
        assert_yields("send", async || sender.send(0).await.unwrap()).await;
        assert_yields("reserve", async || sender.reserve().await.unwrap().send(0)).await;
        assert_yields("recv", async || _ = receiver.recv().await).await;
        assert_yields("recv_many", async || _ = receiver.recv_many(&mut vec![], 1).await).await;
        assert_yields("limit 0", async || _ = receiver.recv_many(&mut vec![], 0).await).await;
        receiver.close();
        assert_yields("closed", async || sender.closed().await).await;
        assert_yields("failed send", async || _ = sender.send(0).await).await;
        assert_yields("final recv", async || _ = receiver.recv().await).await;

        assert_yields("oneshot", async || {
            let (_, receiver) = oneshot::channel::<()>();
            receiver.await.unwrap_err();
        })
        .await;
        assert_yields("oneshot closed", async || {
            let (mut sender, _) = oneshot::channel::<()>();
            sender.closed().await;
        })
        .await;

        let semaphore = Semaphore::new(1);
        assert_yields("acquire", async || _ = semaphore.acquire().await).await;
        let notify = Notify::new();
        assert_yields("notified", async || {
            notify.notify_one();
            notify.notified().await;
        })
        .await;

        let token = CancellationToken::new();
        token.cancel();
        assert_yields("cancelled", async || token.cancelled().await).await;
        assert_yields("run", async || _ = token.run_until_cancelled(async {}).await).await;
    });
}

#[test]
fn cancellation_stops_a_future_that_exhausts_the_budget() {
    run_test(async {
        let token = CancellationToken::new();
        let task = spawn(token.clone().run_until_cancelled_owned(async {
            let semaphore = Semaphore::new(1);
            for _ in 0..1_000_000 {
                drop(semaphore.acquire().await);
            }
        }));
        yield_now().await;
        token.cancel();
        assert_eq!(task.await.unwrap(), None);
    });
}

#[test]
fn blocked_senders_proceed_in_order() {
    run_test(async {
        let (sender, mut receiver) = mpsc::channel(1);
        for index in 0..1000 {
            let sender = sender.clone();
            spawn(async move { sender.send(index).await.unwrap() });
        }
        drop(sender);
        for index in 0..1000 {
            assert_eq!(receiver.recv().await, Some(index));
        }
        assert_eq!(receiver.recv().await, None);
    });
}

/// Polls `future` for a random number of iterations, and then drops it.
async fn cancel_randomly<F: Future>(rng: &mut Rng, future: F) -> Option<F::Output> {
    let mut future = std::pin::pin!(future);
    for _ in 0..rng.next_in(1..4) {
        if let std::task::Poll::Ready(output) = futures::poll!(&mut future) {
            return Some(output);
        }
        yield_now().await;
    }
    None
}

#[test]
fn random_cancellation_and_budget_refusals_lose_no_message_or_slot() {
    for capacity in [1, 7, 500] {
        run_test(async {
            let (sender, mut receiver) = mpsc::channel(capacity);
            for producer in 0..8 {
                let (sender, mut rng) = (sender.clone(), Rng::new(producer as u64));
                spawn(async move {
                    for sequence in 0..500 {
                        let message = (producer, sequence);
                        while cancel_randomly(&mut rng, sender.send(message)).await.is_none() {}
                    }
                });
            }
            drop(sender);
            let (mut rng, mut counts) = (Rng::new(99), [0; 8]);
            loop {
                match cancel_randomly(&mut rng, receiver.recv()).await {
                    Some(Some((producer, sequence))) => {
                        assert_eq!(sequence, counts[producer]);
                        counts[producer] += 1;
                    }
                    Some(None) => break,
                    None => {}
                }
            }
            assert_eq!((counts, receiver.capacity()), ([500; 8], capacity));
        });
    }
}

#[test]
fn closed_receiver_wakes_when_the_last_assigned_slot_is_cancelled() {
    run_test(async {
        let (sender, mut receiver) = mpsc::channel(1);
        sender.try_send(1).unwrap();
        let mut send = Box::pin(sender.send(2));
        assert!((&mut send).now_or_never().is_none());
        assert_eq!(receiver.try_recv(), Ok(1));
        receiver.close();
        let consumer = spawn(async move { receiver.recv().await });
        yield_now().await;
        drop(send);
        assert_eq!(consumer.await.unwrap(), None);
    });
}
