//! The `TimerQueue`: timers that hold a waker or a callback, in one wheel.

use std::mem::{self, ManuallyDrop};
use std::panic::Location;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, Instant};

use super::clock::Timestamp;
use super::coalescer::{MAX_SLACK_DURATION, TimerCoalescer};
use super::pending::{self, Phase};
use super::timer_wheel::{Link, Node, Nodes, TimerWheel};
use crate::util::key::{Generation, GenerationAllocator, KEY_BITS, Key, Versioned, VersionedKey};
use crate::util::{PagedSlab, Shrink, ShrinkingMap, SourceLocation};

/// Added to a callback timer's key to form its link.
const CALLBACK_OFFSET: Link = 1 << KEY_BITS;
/// Set in the generation of an id that was allocated before its timer had a key.
const REMOTE_BIT: Generation = Generation::new(1 << 63).unwrap();

/// Identifies a timer. Dropping the id does not cancel the timer, and an id whose timer has fired
/// or was cancelled refers to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId(VersionedKey);

impl TimerId {
    /// An id for a timer that another thread is about to send to the loop.
    pub(crate) fn allocate_remote() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self::new(0, REMOTE_BIT | NEXT_ID.fetch_add(1, Relaxed))
    }

    #[inline]
    fn new(key: Key, generation: Generation) -> Self {
        let id = Self(VersionedKey { key, generation });
        if id.is_remote() { Self(VersionedKey { key: 0, generation }) } else { id }
    }

    #[inline]
    pub(crate) fn is_remote(self) -> bool {
        self.0.generation >= REMOTE_BIT
    }
}

/// A timer in a [`Dump`](crate::inspect::Dump).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TimerInfo {
    /// The line that created it.
    pub location: &'static Location<'static>,
    /// From [`EventLoop::name_timer`](crate::EventLoop::name_timer) or
    /// [`Sleep::named`](crate::time::Sleep::named).
    pub name: Option<String>,
    /// When it next fires, or `None` for never.
    pub deadline: Option<Instant>,
    /// The period, if it was created by `run_every`.
    pub period: Option<Duration>,
}

/// A timer's key in one of the two slabs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum TimerKey {
    Waker(Key),
    Callback(Key),
}

struct Timer<T> {
    node: Node,
    location: SourceLocation,
    value: T,
}

impl<C> Versioned for Timer<(Generation, C)> {
    fn generation(&self) -> Generation {
        self.value.0
    }
}

/// Two slabs, so that the entries of sleeps, which are far more numerous, stay small.
struct Slabs<C> {
    wakers: PagedSlab<Timer<Waker>>,
    callbacks: PagedSlab<Timer<(Generation, C)>>,
}

impl<C> Nodes for Slabs<C> {
    #[inline(always)]
    fn node(&mut self, link: Link) -> &mut Node {
        match link.checked_sub(CALLBACK_OFFSET) {
            Some(key) => &mut self.callbacks[key].node,
            None => &mut self.wakers[link].node,
        }
    }
}

pub(crate) struct TimerQueue<C> {
    wheel: TimerWheel<Slabs<C>>,
    coalescer: TimerCoalescer,
    generations: GenerationAllocator,
    /// The keys of the timers that have remote ids.
    remote_keys: ShrinkingMap<Generation, Key>,
    /// A removed sleep whose entry is kept for the next one, which saves two slab operations.
    spare_key: Option<Key>,
}

impl<C> TimerQueue<C> {
    pub(crate) fn new(now: Timestamp, slack: Option<Duration>) -> Self {
        let slabs = Slabs { wakers: PagedSlab::new(), callbacks: PagedSlab::new() };
        Self {
            wheel: TimerWheel::new(slabs, now),
            coalescer: TimerCoalescer::new(slack),
            generations: GenerationAllocator::default(),
            remote_keys: ShrinkingMap::new(),
            spare_key: None,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.wheel.nodes.wakers.len() + self.wheel.nodes.callbacks.len()
            - usize::from(self.spare_key.is_some())
    }

    pub(crate) fn has_callbacks(&self) -> bool {
        self.wheel.nodes.callbacks.len() > 0
    }

    /// Panics if the slab is full. The waker is then leaked, since its destructor is user code.
    #[inline(always)]
    pub(crate) fn insert_waker(
        &mut self,
        deadline: Timestamp,
        location: SourceLocation,
        waker: Waker,
    ) -> Key {
        let waker = ManuallyDrop::new(waker);
        let key = self.spare_key.take().unwrap_or_else(|| self.insert_empty_waker(location));
        let node = self.wheel.link(key, deadline);
        pending::set(Phase::Timers);
        let timer = Timer { node, location, value: ManuallyDrop::into_inner(waker) };
        // The entry holds a no-op waker, so a destructor call would be wasted.
        mem::forget(mem::replace(&mut self.wheel.nodes.wakers[key], timer));
        key
    }

    #[inline(never)]
    fn insert_empty_waker(&mut self, location: SourceLocation) -> Key {
        self.wheel.nodes.wakers.insert(Timer {
            node: Node::UNLINKED,
            location,
            value: Waker::noop().clone(),
        })
    }

    /// Panics as [`insert_waker`](Self::insert_waker) does.
    #[inline(always)]
    pub(crate) fn insert_callback(
        &mut self,
        deadline: Timestamp,
        location: SourceLocation,
        callback: C,
        remote_id: Option<TimerId>,
    ) -> TimerId {
        let callback = ManuallyDrop::new(callback);
        let key = self.wheel.nodes.callbacks.vacant_key();
        let generation =
            remote_id.map_or_else(|| self.generations.allocate(), |id| id.0.generation);
        if remote_id.is_some() {
            self.remote_keys.insert(generation, key);
        }
        let node = self.wheel.link(CALLBACK_OFFSET + key, deadline);
        pending::set(Phase::Timers);
        self.wheel.nodes.callbacks.insert(Timer {
            node,
            location,
            value: (generation, ManuallyDrop::into_inner(callback)),
        });
        TimerId::new(key, generation)
    }

    #[inline(always)]
    pub(crate) fn remove_waker(&mut self, key: Key) -> Waker {
        let wakers = &mut self.wheel.nodes.wakers;
        wakers.remove_name(key);
        let timer = &mut wakers[key];
        let (node, waker) = (timer.node, mem::replace(&mut timer.value, Waker::noop().clone()));
        self.wheel.unlink(node);
        if let Some(previous) = self.spare_key.replace(key) {
            mem::forget(self.wheel.nodes.wakers.remove(previous));
        }
        waker
    }

    #[inline(always)]
    pub(crate) fn remove_callback(&mut self, key: Key) -> C {
        let Timer { node, value: (generation, _), .. } = self.wheel.nodes.callbacks[key];
        self.wheel.unlink(node);
        if generation >= REMOTE_BIT {
            self.remote_keys.remove(&generation);
        }
        self.wheel.nodes.callbacks.remove(key).value.1
    }

    /// The key of a callback timer, unless it has been removed.
    #[inline]
    pub(crate) fn find(&mut self, id: TimerId) -> Option<Key> {
        let key = if id.is_remote() { *self.remote_keys.get(&id.0.generation)? } else { id.0.key };
        self.wheel.nodes.callbacks.find(VersionedKey { key, ..id.0 }).map(|_| key)
    }

    #[inline]
    pub(crate) fn get_callback(&self, key: Key) -> Option<(TimerId, SourceLocation, &C)> {
        let Timer { location, value, .. } = self.wheel.nodes.callbacks.get(key)?;
        Some((TimerId::new(key, value.0), *location, &value.1))
    }

    /// The waker of a timer that has not fired.
    #[inline]
    pub(crate) fn get_waker(&mut self, key: Key) -> Option<&mut Waker> {
        let timer = &mut self.wheel.nodes.wakers[key];
        timer.node.is_linked().then_some(&mut timer.value)
    }

    /// Takes a timer's waker, and leaves a no-op one.
    #[inline]
    pub(crate) fn take_waker(&mut self, key: Key) -> Option<(SourceLocation, Waker)> {
        let timer = self.wheel.nodes.wakers.get_mut(key)?;
        Some((timer.location, mem::replace(&mut timer.value, Waker::noop().clone())))
    }

    /// Arms a timer again, whether or not it has fired. `stays_due` is given its previous deadline, and
    /// returns whether both that and the new one have passed.
    #[inline]
    pub(crate) fn reschedule(
        &mut self,
        timer: TimerKey,
        deadline: Timestamp,
        stays_due: impl FnOnce(Timestamp) -> bool,
    ) {
        let link = match timer {
            TimerKey::Waker(key) => key,
            TimerKey::Callback(key) => CALLBACK_OFFSET + key,
        };
        self.wheel.reschedule(link, deadline, stays_due);
        pending::set(Phase::Timers);
    }

    pub(crate) fn get_waker_deadline(&self, key: Key) -> Timestamp {
        self.wheel.nodes.wakers[key].node.deadline()
    }

    /// Returns whether a timer that holds `waker` and has not expired at `now` has this `deadline`,
    /// or can be postponed to it in place.
    #[inline]
    pub(crate) fn extend_waker(
        &mut self,
        key: Key,
        now: Timestamp,
        deadline: Timestamp,
        waker: &Waker,
    ) -> bool {
        let Timer { node, value, .. } = &mut self.wheel.nodes.wakers[key];
        // A postponed timer keeps the slack of its list, which is too much for a short one.
        let can_extend = now < node.deadline()
            && value.will_wake(waker)
            && node.is_linked()
            && (node.deadline() == deadline || now.saturating_add(MAX_SLACK_DURATION) <= deadline);
        if can_extend {
            node.postpone(deadline);
        }
        can_extend
    }

    pub(crate) fn set_name(&mut self, timer: TimerKey, name: String) {
        match timer {
            TimerKey::Waker(key) => self.wheel.nodes.wakers.set_name(key, name),
            TimerKey::Callback(key) => self.wheel.nodes.callbacks.set_name(key, name),
        }
    }

    /// Allows the timers that were armed since the last call to expire.
    #[inline]
    pub(crate) fn insert_pending_timers(&mut self, now: impl FnOnce() -> Timestamp) {
        if pending::take(Phase::Timers) {
            self.wheel.insert_pending(now);
        }
    }

    /// A lower bound of the deadlines.
    pub(crate) fn earliest_deadline(&self) -> Timestamp {
        self.wheel.earliest_deadline()
    }

    /// As `earliest_deadline`, but exact unless many timers are close together.
    pub(crate) fn find_next_deadline(&mut self) -> Timestamp {
        self.wheel.find_next_deadline()
    }

    /// When an idle loop should wake up: the next deadline, after coalescing.
    pub(crate) fn compute_wake_time(&self) -> Timestamp {
        self.coalescer.compute_wake_time(self.wheel.next_deadline(), || self.wheel.find_slack())
    }

    /// Queues the timers that have expired at `now` for `pop_due`, and returns whether there are any.
    pub(crate) fn collect_due(&mut self, now: Timestamp) -> bool {
        self.wheel.collect_due(now)
    }

    /// The next collected timer and its deadline. It stays in its slab until it is removed.
    #[inline]
    pub(crate) fn pop_due(&mut self) -> Option<(TimerKey, Timestamp)> {
        let (link, deadline) = self.wheel.pop_due()?;
        let key =
            link.checked_sub(CALLBACK_OFFSET).map_or(TimerKey::Waker(link), TimerKey::Callback);
        Some((key, deadline))
    }

    pub(crate) fn record_batch(&mut self, now: Timestamp) {
        self.coalescer.record_batch(now);
    }

    /// All timers, with their descriptions.
    pub(crate) fn list(
        &self,
        get_period: fn(&C) -> Option<Duration>,
    ) -> Vec<(TimerKey, TimerInfo)> {
        let Slabs { wakers, callbacks } = &self.wheel.nodes;
        let describe = |node: Node, location, name, period| {
            let deadline = (node.deadline() != Timestamp::NEVER).then(|| node.deadline().into());
            TimerInfo { location, name, deadline, period }
        };
        let callbacks = callbacks.iter().map(|(key, Timer { node, location, value })| {
            let info = describe(*node, *location, callbacks.name(key), get_period(&value.1));
            (TimerKey::Callback(key), info)
        });
        let wakers =
            wakers.iter().filter(|&(key, _)| Some(key) != self.spare_key).map(|(key, timer)| {
                (TimerKey::Waker(key), describe(timer.node, timer.location, wakers.name(key), None))
            });
        callbacks.chain(wakers).collect()
    }
}

impl<C> Shrink for TimerQueue<C> {
    fn has_excess_capacity(&self) -> bool {
        let Slabs { wakers, callbacks } = &self.wheel.nodes;
        wakers.has_excess_capacity() || callbacks.has_excess_capacity()
    }

    fn shrink(&mut self) {
        if let Some(key) = self.spare_key.take() {
            self.wheel.nodes.wakers.remove(key);
        }
        self.wheel.nodes.wakers.shrink();
        self.wheel.nodes.callbacks.shrink();
    }
}
