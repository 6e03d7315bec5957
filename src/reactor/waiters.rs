//! The wakers that wait on one channel.

use std::collections::HashMap;
use std::task::Waker;
use std::time::Duration;
use std::{mem, ptr};

use super::clock::Timestamp;
use super::interest::Interest;
use crate::util::{WaitList, WaiterId};

/// Overflow waiters are swept only if there are this many, and at most once per period.
const SWEEP_THRESHOLD: usize = 64;
const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Each array has an element for readers and one for writers.
#[derive(Default)]
pub(crate) struct Waiters {
    /// The common case, one reader and one writer, needs no allocation.
    first: [Option<Waker>; 2],
    overflow: Option<Box<[OverflowWaiters; 2]>>,
}

#[derive(Default)]
struct OverflowWaiters {
    list: WaitList,
    /// A `poll_` method cannot store a `WaiterId`, so it is identified by its waker's two words.
    ids_by_waker: HashMap<(usize, usize), Option<WaiterId>>,
    next_sweep: Timestamp,
}

impl OverflowWaiters {
    #[cold]
    fn insert(&mut self, waker: Waker, id: Option<&mut Option<WaiterId>>) -> Option<Waker> {
        let identity = (waker.data().addr(), ptr::from_ref(waker.vtable()).addr());
        let id = id.unwrap_or_else(|| self.ids_by_waker.entry(identity).or_default());
        if let Some(previous) = id.and_then(|id| self.list.get_mut(id)) {
            return Some(mem::replace(previous, waker));
        }
        *id = Some(self.list.push_back(waker));
        None
    }
}

#[inline]
fn to_index(direction: Interest) -> usize {
    usize::from(direction == Interest::WRITABLE)
}

impl Waiters {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        matches!(self, Self { first: [None, None], overflow: None })
    }

    /// Adds a reader or a writer, and returns the waker that this replaces. A future passes its `id`,
    /// which is set if it becomes an overflow waiter.
    #[inline]
    pub(crate) fn insert(
        &mut self,
        direction: Interest,
        waker: Waker,
        id: Option<&mut Option<WaiterId>>,
    ) -> Option<Waker> {
        match &mut self.first[to_index(direction)] {
            Some(first) if !first.will_wake(&waker) => {
                self.overflow.get_or_insert_default()[to_index(direction)].insert(waker, id)
            }
            first => first.replace(waker),
        }
    }

    pub(crate) fn remove(&mut self, direction: Interest, id: WaiterId) -> Option<Waker> {
        self.overflow.as_mut()?[to_index(direction)].list.remove(id)
    }

    /// Whether all waiters should be woken, to discard stale ones. A caller of a `poll_` method
    /// cannot deregister, but only those that are still waiting register again.
    #[inline]
    pub(crate) fn start_sweep(
        &mut self,
        direction: Interest,
        now: impl FnOnce() -> Timestamp,
    ) -> bool {
        if let Some(overflow) = self.overflow.as_mut().map(|both| &mut both[to_index(direction)])
            && overflow.list.len() >= SWEEP_THRESHOLD
            && let now = now()
            && overflow.next_sweep <= now
        {
            overflow.next_sweep = now.saturating_add(SWEEP_PERIOD);
            return true;
        }
        false
    }

    #[inline]
    pub(crate) fn take_first_reader(&mut self) -> Option<Waker> {
        self.first[to_index(Interest::READABLE)].take()
    }

    /// Removes the waiters for any of `directions`.
    pub(crate) fn take(&mut self, directions: Interest) -> impl Iterator<Item = Waker> + use<> {
        let (mut first, mut rest) = ([None, None], Vec::new());
        for direction in [Interest::READABLE, Interest::WRITABLE] {
            let index = to_index(direction);
            if directions.intersects(direction) {
                first[index] = self.first[index].take();
                if let Some(overflow) = &mut self.overflow {
                    overflow[index].ids_by_waker = HashMap::new();
                    rest.extend(overflow[index].list.take_all());
                }
            }
        }
        first.into_iter().flatten().chain(rest)
    }
}
