//! Allocation in steady state, and memory after a burst.

use futures::FutureExt;
use handbell::sync::{CancellationToken, Notify, Semaphore, mpsc};

use crate::common::{count_allocations, get_live_bytes};

/// Asserts that `burst` leaves less than `limit` bytes allocated.
#[track_caller]
fn assert_retains_under(limit: isize, burst: impl FnOnce()) {
    let before = get_live_bytes();
    burst();
    let retained = get_live_bytes() - before;
    assert!(retained < limit, "{retained} bytes retained");
}

/// Queues 20,000 waiters, and cancels all but the first.
fn queue_and_cancel<F: Future>(create: impl Fn() -> F) -> impl Sized {
    let mut futures = Vec::from_iter((0..20_000).map(|_| Box::pin(create())));
    futures.iter_mut().for_each(|future| assert!(future.now_or_never().is_none()));
    futures.swap_remove(0)
}

#[test]
fn channel_shrinks_after_a_burst_even_if_it_never_empties() {
    let (sender, mut receiver) = mpsc::unbounded_channel();
    let send_burst = || (0..200_000_u64).for_each(|index| sender.send(index).unwrap());
    assert_retains_under(20_000, || {
        send_burst();
        (0..199_990).for_each(|index| assert_eq!(receiver.try_recv(), Ok(index)));
    });
    assert_retains_under(20_000, || {
        send_burst();
        assert_eq!(receiver.recv_many(&mut Vec::new(), 200_000).now_or_never(), Some(200_000));
    });
}

#[test]
fn large_capacity_allocates_nothing_in_advance() {
    let mut channel = None;
    assert_retains_under(512, || channel = Some(mpsc::channel::<[u8; 1024]>(1 << 40)));
}

#[test]
fn steady_traffic_does_not_allocate() {
    let (sender, mut receiver) = mpsc::channel(100);
    let mut fill_and_drain = || {
        (0..100).for_each(|_| sender.try_send([0_u8; 512]).unwrap());
        assert!(sender.send([0; 512]).now_or_never().is_none());
        while receiver.recv().now_or_never().is_some() {}
    };
    fill_and_drain();
    assert_eq!(count_allocations(fill_and_drain), 0);
}

#[test]
fn wait_lists_shrink_behind_a_waiter_that_stays() {
    let (semaphore, notify, token) = (Semaphore::new(0), Notify::new(), CancellationToken::new());
    let mut oldest_waiters = None;
    assert_retains_under(8192, || {
        oldest_waiters = Some((
            queue_and_cancel(|| semaphore.acquire()),
            queue_and_cancel(|| notify.notified()),
            queue_and_cancel(|| token.cancelled()),
        ));
    });
}

#[test]
fn dropped_tokens_are_freed_and_their_descendants_stay_linked() {
    let root = CancellationToken::new();
    let mut leaf = root.child_token();
    assert_retains_under(4096, || {
        drop(Vec::from_iter((0..20_000).map(|_| root.child_token())));
        (0..20_000).for_each(|_| leaf = leaf.child_token());
    });
    root.cancel();
    assert!(leaf.is_cancelled());
}
