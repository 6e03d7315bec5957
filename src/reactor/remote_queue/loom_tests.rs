//! Every interleaving of a loop and its senders, explored by loom.
//!
//! A wake, a call, a timer and a quit from another thread are each one `push`. loom fails a test in
//! which the loop blocks forever, and one that leaks an `Arc`.

use std::sync::atomic::Ordering::Relaxed;

use loom::sync::{Arc, Condvar, Mutex};
use loom::thread::{self, JoinHandle};

use super::{RemoteQueue, Unpark};

/// Models the poller: a wake-up ends the current wait, or the next one.
#[derive(Default)]
struct MockPoller {
    is_woken: Mutex<bool>,
    changed: Condvar,
    /// A std atomic, so that counting adds no ordering and no interleavings.
    wake_count: std::sync::atomic::AtomicUsize,
}

impl Unpark for Arc<MockPoller> {
    fn unpark(&self) {
        self.wake_count.fetch_add(1, Relaxed);
        *self.is_woken.lock().unwrap() = true;
        self.changed.notify_one();
    }
}

impl MockPoller {
    fn wait(&self) {
        let mut is_woken = self.is_woken.lock().unwrap();
        while !std::mem::take(&mut *is_woken) {
            is_woken = self.changed.wait(is_woken).unwrap();
        }
    }

    /// A non-blocking poll, which also consumes a wake-up.
    fn poll(&self) {
        *self.is_woken.lock().unwrap() = false;
    }
}

/// Uses the queue in the same order as `EventLoop`.
struct MockLoop<T> {
    queue: Arc<RemoteQueue<Vec<T>, Arc<MockPoller>>>,
    poller: Arc<MockPoller>,
    received: Vec<T>,
}

impl<T: Send + 'static> MockLoop<T> {
    fn new() -> Self {
        let poller = Arc::new(MockPoller::default());
        let queue = Arc::new(RemoteQueue::new(Vec::new(), Arc::clone(&poller)));
        Self { queue, poller, received: Vec::new() }
    }

    /// Starts a thread that pushes each item, and returns how many were accepted.
    fn send<const N: usize>(&self, items: [T; N]) -> JoinHandle<usize> {
        let queue = Arc::clone(&self.queue);
        let push = move |item| usize::from(queue.push(|batch| batch.push(item)));
        thread::spawn(move || items.into_iter().map(push).sum())
    }

    fn run_iteration(&mut self, wait: fn(&MockPoller)) {
        if !self.queue.is_notified() && self.queue.park() {
            wait(&self.poller);
            self.queue.cancel_park();
        }
        self.receive();
    }

    fn receive(&mut self) {
        if self.queue.is_notified() {
            self.queue.drain(|batch| self.received.append(batch));
        }
    }

    fn run_until(&mut self, count: usize) {
        while self.received.len() < count {
            self.run_iteration(MockPoller::wait);
        }
    }
}

/// Bounds preemptions, since three threads have too many interleavings to explore on every run.
fn check_bounded_model(test: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound.get_or_insert(3);
    model.check(test);
}

#[test]
fn items_from_one_sender_arrive_in_order() {
    loom::model(|| {
        let mut event_loop = MockLoop::new();
        let sender = event_loop.send([1, 2]);
        event_loop.run_until(2);
        assert_eq!(event_loop.received, [1, 2]);
        assert_eq!(sender.join().unwrap(), 2);
    });
}

#[test]
fn items_from_two_senders_all_arrive() {
    check_bounded_model(|| {
        let mut event_loop = MockLoop::new();
        let senders = [event_loop.send([1]), event_loop.send([2])];
        event_loop.run_until(2);
        event_loop.received.sort_unstable();
        assert_eq!(event_loop.received, [1, 2]);
        assert_eq!(senders.map(|sender| sender.join().unwrap()), [1, 1]);
    });
}

#[test]
fn push_is_not_lost_when_another_event_ends_the_wait() {
    loom::model(|| {
        let mut event_loop = MockLoop::new();
        let sender = event_loop.send([1]);
        event_loop.run_iteration(MockPoller::poll);
        event_loop.queue.with_batch(Vec::shrink_to_fit);
        event_loop.run_until(1);
        sender.join().unwrap();
    });
}

#[test]
fn host_that_waits_between_iterations_is_woken() {
    loom::model(|| {
        let mut event_loop = MockLoop::new();
        let sender = event_loop.send([1, 2]);
        while event_loop.received.len() < 2 {
            if !event_loop.queue.park() {
                event_loop.poller.unpark();
            }
            event_loop.poller.wait();
            event_loop.queue.cancel_park();
            event_loop.poller.poll();
            event_loop.receive();
        }
        sender.join().unwrap();
    });
}

#[test]
fn only_one_sender_wakes_a_parked_loop() {
    loom::model(|| {
        let event_loop = MockLoop::new();
        assert!(event_loop.queue.park());
        let senders = [event_loop.send([1]), event_loop.send([2])];
        assert_eq!(senders.map(|sender| sender.join().unwrap()), [1, 1]);
        assert_eq!(event_loop.poller.wake_count.load(Relaxed), 1);
    });
}

#[test]
fn no_sender_wakes_a_running_loop() {
    loom::model(|| {
        let mut event_loop = MockLoop::new();
        let sender = event_loop.send([1, 2]);
        event_loop.receive();
        sender.join().unwrap();
        event_loop.receive();
        assert_eq!(
            (event_loop.received, event_loop.poller.wake_count.load(Relaxed)),
            (vec![1, 2], 0)
        );
    });
}

#[test]
fn push_that_races_with_close_is_delivered_or_rejected() {
    loom::model(|| {
        let mut event_loop = MockLoop::new();
        let item = Arc::new(());
        let sender = event_loop.send([Arc::clone(&item), Arc::clone(&item)]);
        event_loop.run_iteration(MockPoller::poll);
        event_loop.received.extend(event_loop.queue.close().expect("it was open"));
        assert_eq!(sender.join().unwrap(), event_loop.received.len());
        assert_eq!(Arc::strong_count(&item), 1 + event_loop.received.len());
        assert_eq!(Arc::strong_count(&event_loop.poller), 1, "a sender keeps the waker's fd open");
    });
}

#[test]
fn waker_outlives_a_wake_up_that_races_with_close() {
    loom::model(|| {
        let event_loop = MockLoop::new();
        assert!(event_loop.queue.park());
        let sender = event_loop.send([1]);
        let undrained = event_loop.queue.close().expect("it was open");
        drop(event_loop);
        assert_eq!(sender.join().unwrap(), undrained.len());
    });
}

#[test]
fn destructor_of_a_rejected_item_may_push_again() {
    struct PushOnDrop(Arc<RemoteQueue<Vec<PushOnDrop>, Arc<MockPoller>>>);

    impl Drop for PushOnDrop {
        fn drop(&mut self) {
            assert!(!self.0.push(|_| {}));
        }
    }

    loom::model(|| {
        let event_loop = MockLoop::new();
        let sender = event_loop.send([PushOnDrop(Arc::clone(&event_loop.queue))]);
        drop(event_loop.queue.close());
        sender.join().unwrap();
    });
}
