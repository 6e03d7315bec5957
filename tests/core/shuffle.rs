//! Seeded shuffling of the execution order.

use std::collections::BTreeSet;

use handbell::task::yield_now;
use handbell::{EventLoop, Interest};

use crate::support::*;

fn create_shuffled_loop(seed: u64) -> TestLoop {
    TestLoop::new(EventLoop::builder().virtual_time(true).shuffle(seed))
}

fn record_task_order(event_loop: TestLoop, count: u32) -> Vec<u32> {
    let order = Log::new();
    for n in 0..count {
        event_loop.spawn(async move {
            order.push(n);
            yield_now().await;
            order.push(n);
        });
    }
    event_loop.run_for(HOUR);
    order.take()
}

fn record_channel_order(event_loop: TestLoop, count: u32) -> Vec<u32> {
    let order = Log::new();
    for n in 0..count {
        event_loop
            .watch(create_readable_pair().0, Interest::READABLE, move |_, socket| {
                order.push(n);
                socket.close();
                Ok(())
            })
            .unwrap();
    }
    event_loop.run_iterations(1);
    order.take()
}

#[test]
fn seed_determines_a_permutation_of_the_default_order() {
    for record_order in [record_task_order, record_channel_order] {
        let mut first = record_order(create_shuffled_loop(7), 12);
        assert_eq!(first, record_order(create_shuffled_loop(7), 12));
        assert_ne!(first, record_order(create_shuffled_loop(8), 12));
        let mut unshuffled = record_order(create_virtual_loop(), 12);
        assert_ne!(first, unshuffled);
        first.sort();
        unshuffled.sort();
        assert_eq!(first, unshuffled);
    }
}

#[test]
fn every_permutation_is_produced_by_some_seed() {
    for record_order in [record_task_order, record_channel_order] {
        let orders = (0..100).map(|seed| record_order(create_shuffled_loop(seed), 3)[..3].to_vec());
        let orders: BTreeSet<_> = orders.collect();
        for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
            assert!(orders.contains(&order[..]), "no seed produced {order:?}");
        }
    }
}

#[test]
fn shuffling_keeps_the_order_of_timers_and_calls() {
    let event_loop = create_shuffled_loop(3);
    let order = Log::new();
    for n in 0..10 {
        event_loop.queue_in_loop(move |_| order.push(n));
        event_loop.run_after(ms(1), move |_| order.push(10 + n));
    }
    event_loop.run_for(HOUR);
    assert_eq!(order.take(), Vec::from_iter(0..20));
}
