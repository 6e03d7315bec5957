//! Errors, reentrancy, and the methods that the model does not call.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::FutureExt;
use handbell::sync::mpsc::error::SendTimeoutError;
use handbell::sync::{CancellationToken, Semaphore, mpsc, oneshot};
use handbell::{EventLoop, spawn};

use crate::common::start_watchdog;
use crate::run_test;

#[track_caller]
fn assert_panics_with<T>(expected: &str, call: impl FnOnce() -> T) {
    let payload = catch_unwind(AssertUnwindSafe(|| drop(call()))).unwrap_err();
    let message = payload.downcast_ref::<String>().map(String::as_str);
    let message = message.or_else(|| payload.downcast_ref::<&str>().copied()).unwrap();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn invalid_arguments_panic_with_the_value() {
    assert_panics_with("got 0", || mpsc::channel::<()>(0));
    assert_panics_with("got 18446744073709551615", || Semaphore::new(usize::MAX));
    assert_panics_with("add 2 permits", || Semaphore::new(Semaphore::MAX_PERMITS).add_permits(2));
    let (left, right) = (Semaphore::new(1), Semaphore::new(1));
    assert_panics_with("different semaphores", || {
        left.try_acquire().unwrap().merge(right.try_acquire().unwrap());
    });
    assert_eq!((left.available_permits(), right.available_permits()), (1, 1));
}

#[test]
fn send_on_a_closed_channel_returns_the_message() {
    let (sender, _) = mpsc::unbounded_channel();
    let error = sender.send("message").unwrap_err();
    assert_eq!(error.to_string(), "cannot send: the mpsc channel's receiver is closed");
    assert_eq!(error.0, "message");
}

#[test]
fn send_timeout_returns_the_message() {
    run_test(async {
        let ((sender, receiver), timeout) = (mpsc::channel(1), Duration::from_millis(1));
        assert_eq!(sender.send_timeout(1, timeout).await, Ok(()));
        assert_eq!(sender.send_timeout(2, timeout).await, Err(SendTimeoutError::Timeout(2)));
        drop(receiver);
        assert_eq!(sender.send_timeout(3, timeout).await, Err(SendTimeoutError::Closed(3)));
    });
}

#[test]
fn permits_split_merge_and_forget() {
    let semaphore = Rc::new(Semaphore::new(10));
    let mut borrowed = semaphore.try_acquire_many(4).unwrap();
    let mut owned = Rc::clone(&semaphore).try_acquire_many_owned(4).unwrap();
    assert!(borrowed.split(5).is_none() && owned.split(5).is_none());
    borrowed.split(1).unwrap().forget();
    owned.split(2).unwrap().forget();
    borrowed.merge(semaphore.try_acquire().unwrap());
    owned.merge(Rc::clone(&semaphore).try_acquire_owned().unwrap());
    assert_eq!((borrowed.num_permits(), owned.num_permits()), (4, 3));
    assert_eq!(semaphore.available_permits(), 0);
    drop((borrowed, owned));
    assert_eq!(semaphore.available_permits(), 7);
}

#[test]
fn callback_and_task_exchange_a_request_and_a_reply() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::new().unwrap();
    let (requests, mut receiver) = mpsc::channel::<(u32, oneshot::Sender<u32>)>(1);
    let (reply_sender, reply) = oneshot::channel();
    event_loop.run_after(Duration::from_millis(1), move |_| {
        requests.try_send((21, reply_sender)).unwrap();
    });
    event_loop.spawn(async move {
        while let Some((number, reply_sender)) = receiver.recv().await {
            reply_sender.send(number * 2).unwrap();
        }
    });
    assert_eq!(event_loop.block_on(reply), Ok(42));
}

#[cfg(feature = "io")]
#[test]
fn receiver_is_a_stream() {
    use futures::StreamExt;

    run_test(async {
        let (sender, receiver) = mpsc::channel(1);
        spawn(async move { (sender.send(1).await, sender.send(2).await) });
        assert_eq!(receiver.collect::<Vec<_>>().await, [1, 2]);
    });
}

#[test]
fn dropping_the_receiver_drops_messages_that_use_the_channel() {
    struct Message(mpsc::UnboundedSender<Option<Message>>);
    impl Drop for Message {
        fn drop(&mut self) {
            assert!(self.0.send(None).is_err());
        }
    }
    let (sender, receiver) = mpsc::unbounded_channel();
    sender.send(Some(Message(sender.clone()))).unwrap();
    drop(receiver);
    assert_eq!(sender.strong_count(), 1);
}

#[test]
fn waker_that_reenters_the_semaphore_cannot_overtake_a_waiter() {
    thread_local! {
        static SEMAPHORE: Rc<Semaphore> = Rc::new(Semaphore::new(0));
        static ACQUIRED: RefCell<Vec<bool>> = const { RefCell::new(Vec::new()) };
    }
    struct AcquiringWaker;
    impl Wake for AcquiringWaker {
        fn wake(self: Arc<Self>) {
            let acquired = SEMAPHORE.with(|semaphore| semaphore.try_acquire().is_ok());
            ACQUIRED.with_borrow_mut(|results| results.push(acquired));
        }
    }
    let (semaphore, waker) = (SEMAPHORE.with(Rc::clone), Waker::from(Arc::new(AcquiringWaker)));
    let mut requests = [(); 3].map(|()| Box::pin(semaphore.acquire()));
    for request in &mut requests {
        assert!(request.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
    }
    semaphore.add_permits(3);
    assert_eq!(ACQUIRED.take(), [false; 3]);
    assert!(requests.into_iter().all(|request| request.now_or_never().is_some()));
}

#[test]
fn deep_token_chain_is_cancelled_without_recursion() {
    run_test(async {
        let mut tokens = vec![CancellationToken::new()];
        (0..100_000).for_each(|index| tokens.push(tokens[index].child_token()));
        let waiter = spawn(tokens[100_000].clone().cancelled_owned());
        let root = tokens[0].clone().drop_guard().disarm();
        assert!(!root.is_cancelled());
        drop(root.drop_guard());
        waiter.await.unwrap();
    });
}

#[test]
fn message_sent_through_a_permit_is_dropped_if_the_receiver_is() {
    let (sender, receiver) = mpsc::channel(2);
    let (permit, owned_permit) = (sender.try_reserve(), sender.clone().try_reserve_owned());
    drop(receiver);
    let message = Rc::new(());
    permit.unwrap().send(Rc::clone(&message));
    owned_permit.unwrap().send(Rc::clone(&message));
    assert_eq!(Rc::strong_count(&message), 1);
}

#[test]
fn failed_send_releases_its_slot_before_its_future_is_dropped() {
    let (sender, mut receiver) = mpsc::channel(1);
    sender.try_send(1).unwrap();
    let mut send = std::pin::pin!(sender.send(2));
    assert!(send.as_mut().now_or_never().is_none());
    assert_eq!(receiver.try_recv(), Ok(1));
    receiver.close();
    assert!(send.as_mut().now_or_never().unwrap().is_err());
    assert_eq!(receiver.recv().now_or_never(), Some(None));
}
