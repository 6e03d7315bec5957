//! A first-in first-out list of waiters.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::task::Waker;

/// A list keeps room for this many waiters after a burst.
const RETAINED_CAPACITY: usize = 32;

/// Identifies a waiter within its list. Ids increase in registration order and are never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct WaiterId(NonZeroU64);

/// Waiters in registration order. Cloning, waking and dropping a waker run user code, so the list
/// does none of them: it takes and returns owned values, for use after the caller's borrow ends.
pub(crate) struct WaitList<T = Waker> {
    /// The oldest waiter, if it registered on an empty list. A single waiter does not allocate.
    first: Option<(WaiterId, T)>,
    rest: Option<Box<Overflow<T>>>,
    len: usize,
    last_id: u64,
}

impl<T> WaitList<T> {
    pub(crate) const fn new() -> Self {
        Self { first: None, rest: None, len: 0, last_id: 0 }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Appends a waiter.
    #[inline(always)]
    pub(crate) fn push_back(&mut self, waiter: T) -> WaiterId {
        let id = WaiterId(NonZeroU64::MIN.saturating_add(self.last_id));
        self.last_id += 1;
        self.len += 1;
        match &mut self.first {
            first @ None if self.len == 1 => *first = Some((id, waiter)),
            _ => Overflow::push_back(&mut self.rest, id, waiter),
        }
        id
    }

    /// A waiter that is still in the list.
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: WaiterId) -> Option<&mut T> {
        match &mut self.first {
            Some((first_id, waiter)) if *first_id == id => Some(waiter),
            _ => self.rest.as_mut()?.find_slot(id)?.as_mut(),
        }
    }

    /// Removes the oldest waiter if `predicate`, which may modify it, returns `true`.
    #[inline(always)]
    pub(crate) fn pop_front_if(&mut self, predicate: impl FnOnce(&mut T) -> bool) -> Option<T> {
        let waiter = if self.first.is_some() {
            self.first.take_if(|(_, waiter)| predicate(waiter))?.1
        } else {
            let rest = self.rest.as_mut()?;
            let waiter = rest.0.front_mut()?.1.take_if(predicate)?;
            rest.remove_tombstones(self.len);
            waiter
        };
        self.len -= 1;
        Some(waiter)
    }

    /// The id of the oldest waiter.
    #[inline]
    pub(crate) fn front_id(&self) -> Option<WaiterId> {
        match &self.first {
            Some((id, _)) => Some(*id),
            None => Some(self.rest.as_ref()?.0.front()?.0),
        }
    }

    /// The id of the newest waiter.
    pub(crate) fn back_id(&self) -> Option<WaiterId> {
        let newest = self.rest.as_ref().and_then(|rest| rest.0.back());
        newest.map(|(id, _)| *id).or_else(|| self.front_id())
    }

    /// Removes a waiter. `None` if it has left the list already.
    #[inline]
    pub(crate) fn remove(&mut self, id: WaiterId) -> Option<T> {
        let waiter = match self.first.take_if(|(first_id, _)| *first_id == id) {
            Some((_, waiter)) => waiter,
            None => {
                let rest = self.rest.as_mut()?;
                let waiter = rest.find_slot(id)?.take()?;
                rest.remove_tombstones(self.len);
                waiter
            }
        };
        self.len -= 1;
        Some(waiter)
    }

    /// All waiters, oldest first.
    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        let rest = self.rest.iter_mut().flat_map(|rest| &mut rest.0);
        let first = self.first.iter_mut().map(|(_, waiter)| waiter);
        first.chain(rest.filter_map(|(_, slot)| slot.as_mut()))
    }

    /// Removes all waiters, oldest first.
    pub(crate) fn take_all(&mut self) -> impl Iterator<Item = T> + use<T> {
        self.len = 0;
        let first = self.first.take().map(|(_, waiter)| waiter);
        let rest = self.rest.take().map(|rest| rest.0).unwrap_or_default();
        first.into_iter().chain(rest.into_iter().filter_map(|(_, slot)| slot))
    }
}

impl<T> Default for WaitList<T> {
    fn default() -> Self {
        Self::new()
    }
}

/// Slots sorted by id. A removal leaves a tombstone (`None`), but never at either end.
struct Overflow<T>(VecDeque<(WaiterId, Option<T>)>);

impl<T> Overflow<T> {
    #[inline(never)]
    fn push_back(overflow: &mut Option<Box<Self>>, id: WaiterId, waiter: T) {
        let overflow = overflow.get_or_insert_with(|| Box::new(Self(VecDeque::new())));
        overflow.0.push_back((id, Some(waiter)));
    }

    #[inline(never)]
    fn find_slot(&mut self, id: WaiterId) -> Option<&mut Option<T>> {
        // Ids are consecutive unless tombstones were removed between them.
        let offset = id.0.get().checked_sub(self.0.front()?.0.0.get())? as usize;
        let index = match self.0.get(offset) {
            Some((slot_id, _)) if *slot_id == id => offset,
            _ => self.0.binary_search_by_key(&id, |(slot_id, _)| *slot_id).ok()?,
        };
        Some(&mut self.0[index].1)
    }

    /// Runs after each removal, in amortized constant time. `waiter_count` is the list's length.
    #[inline(never)]
    fn remove_tombstones(&mut self, waiter_count: usize) {
        let slots = &mut self.0;
        while slots.pop_front_if(|(_, slot)| slot.is_none()).is_some() {}
        while slots.pop_back_if(|(_, slot)| slot.is_none()).is_some() {}
        if slots.len() > waiter_count * 2 {
            slots.retain(|(_, slot)| slot.is_some());
        }
        if slots.capacity() > RETAINED_CAPACITY.max(slots.len() * 4) {
            slots.shrink_to(RETAINED_CAPACITY.max(slots.len() * 2));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn list_matches_an_ordered_map_and_bounds_its_capacity() {
        let (mut list, mut expected, mut ids) = (WaitList::new(), BTreeMap::new(), Vec::new());
        let mut seed = 1_u64;
        for step in 0..40_000_usize {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let random = (seed >> 33) as usize;
            let push_weight = if step / 1000 % 2 == 0 { 7 } else { 1 };
            if ids.is_empty() || random % 10 < push_weight {
                ids.push(list.push_back(step));
                expected.insert(ids[ids.len() - 1], step);
            } else if random % 10 == 9 {
                assert_eq!(list.pop_front_if(|_| false), None);
                assert_eq!(list.pop_front_if(|_| true), expected.pop_first().map(|(_, step)| step));
            } else {
                let id = ids.swap_remove(random / 10 % ids.len());
                assert_eq!(list.get_mut(id), expected.get_mut(&id));
                assert_eq!(list.remove(id), expected.remove(&id));
                assert_eq!(list.remove(id), None);
            }
            assert_eq!(list.len(), expected.len());
            assert_eq!(list.front_id().as_ref(), expected.keys().next());
            assert_eq!(list.back_id().as_ref(), expected.keys().next_back());
            let capacity = list.rest.as_ref().map_or(0, |rest| rest.0.capacity());
            assert!(capacity <= RETAINED_CAPACITY.max(8 * (list.len() + 1)), "{capacity}");
            if step % 4500 == 0 {
                assert!(list.iter_mut().eq(expected.values_mut()));
                assert!(list.take_all().eq(std::mem::take(&mut expected).into_values()));
            }
        }
    }
}
