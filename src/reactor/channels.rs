//! The `ChannelRegistry`: the slab of channels, keyed by `Token` and kept in sync with the poller.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::os::fd::RawFd;
use std::panic::Location;
use std::time::Duration;

use mio::Token;

use super::clock::Timestamp;
use super::interest::Interest;
use super::pending::{self, Phase};
use super::poller::{Event, Poller};
use super::readiness::Readiness;
use super::waiters::Waiters;
use crate::sys::Events;
use crate::util::key::{
    CAPACITY, Generation, GenerationAllocator, KEY_BITS, Key, Versioned, VersionedKey,
};
use crate::util::{PagedSlab, Rng, Shrink, SourceLocation};

/// Identifies a channel. Dropping the id does not close the channel, and an id whose channel is
/// closed refers to nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(VersionedKey);

impl ChannelId {
    #[cold]
    pub(crate) fn not_found() -> io::Error {
        io::Error::new(ErrorKind::NotFound, "the channel is closed or belongs to another loop")
    }

    /// The key, and as much of the generation as fits. The top bit is reserved for the poller.
    #[inline]
    fn to_token(self) -> Token {
        let word = self.0.generation.get() << KEY_BITS | u64::from(self.0.key);
        Token(word as usize & usize::MAX >> 1)
    }
}

/// A channel in a [`Dump`](crate::inspect::Dump).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChannelInfo {
    /// The line that created it.
    pub location: &'static Location<'static>,
    /// From [`EventLoop::name_channel`](crate::EventLoop::name_channel) or
    /// [`Channel::set_name`](crate::Channel::set_name).
    pub name: Option<String>,
    /// Its fd.
    pub fd: RawFd,
    /// The events that it waits for.
    pub interest: Interest,
    /// True if the loop owns it and runs a callback; false if tasks await it.
    pub watched: bool,
}

/// An fd, with the callback `C` or the wakers that wait for it.
pub(crate) struct Entry<C> {
    generation: Generation,
    fd: RawFd,
    location: SourceLocation,
    /// The interest that the user set.
    interest: Interest,
    /// The interest that the poller has. An awaited channel registers only once it has to wait.
    registered: Interest,
    /// The kernel cannot poll this fd, because it never blocks.
    is_always_ready: bool,
    /// The channel has a callback, although `callback` is `None` while that runs.
    is_watched: bool,
    callback: Option<C>,
    waiters: Waiters,
    readiness: Readiness,
}

impl<C> Entry<C> {
    pub(crate) fn fd(&self) -> RawFd {
        self.fd
    }

    pub(crate) fn location(&self) -> SourceLocation {
        self.location
    }

    pub(crate) fn interest(&self) -> Interest {
        self.interest
    }

    pub(crate) fn callback(&mut self) -> &mut Option<C> {
        &mut self.callback
    }

    pub(crate) fn waiters(&mut self) -> &mut Waiters {
        &mut self.waiters
    }

    pub(crate) fn readiness(&mut self) -> &mut Readiness {
        &mut self.readiness
    }

    /// Whether the channel is awaited, and not yet registered for `direction`.
    #[inline]
    pub(crate) fn is_unregistered(&self, direction: Interest) -> bool {
        !self.registered.intersects(direction) && !self.is_watched
    }

    /// Whether a new waiter needs [`ChannelRegistry::register_waiter`].
    #[inline]
    pub(crate) fn needs_registration(&self, direction: Interest) -> bool {
        // At the urgent mark, a pending signal makes a read return `WouldBlock` before more input.
        let is_at_mark = direction.is_readable() && self.readiness.last_event().is_priority();
        let needs_rearm =
            self.is_always_ready || is_at_mark || Poller::needs_rearm(direction.edge());
        self.readiness.needs_event(direction)
            && (self.is_unregistered(direction) || needs_rearm && !self.is_watched)
    }
}

impl<C> Versioned for Entry<C> {
    fn generation(&self) -> Generation {
        self.generation
    }
}

pub(crate) struct ChannelRegistry<C> {
    entries: PagedSlab<Entry<C>>,
    poller: Poller,
    /// A bit for each fd in `entries`. The kernel does not detect every duplicate registration.
    fd_bitmap: Vec<u64>,
    /// The channels whose events are generated here instead of by the kernel.
    always_ready: BTreeSet<ChannelId>,
    generations: GenerationAllocator,
}

impl<C> ChannelRegistry<C> {
    pub(crate) fn new(poller: Poller) -> Self {
        Self {
            entries: PagedSlab::new(),
            poller,
            fd_bitmap: Vec::new(),
            always_ready: BTreeSet::new(),
            generations: GenerationAllocator::default(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(crate) fn poller(&mut self) -> &mut Poller {
        &mut self.poller
    }

    #[inline]
    pub(crate) fn find(&mut self, id: ChannelId) -> Option<&mut Entry<C>> {
        self.entries.find(id.0)
    }

    /// Adds an open fd, without registering it with the poller.
    pub(crate) fn insert(&mut self, fd: RawFd, location: SourceLocation) -> io::Result<ChannelId> {
        self.poller.check_owner()?;
        let (word, bit) = (fd as usize / 64, 1 << (fd % 64));
        self.fd_bitmap.resize(self.fd_bitmap.len().max(word + 1), 0);
        if self.fd_bitmap[word] & bit != 0 {
            let message = format!(
                "fd {fd} already has a channel on this loop; to watch one of handbell's own sockets or pipes, pass the result of its `into_std`"
            );
            return Err(io::Error::new(ErrorKind::AlreadyExists, message));
        }
        if self.len() == CAPACITY {
            let message = format!("a loop holds at most {CAPACITY} channels");
            return Err(io::Error::new(ErrorKind::QuotaExceeded, message));
        }
        let generation = self.generations.allocate();
        let key = self.entries.insert(Entry {
            generation,
            fd,
            location,
            interest: Interest::READABLE | Interest::WRITABLE,
            registered: Interest::NONE,
            is_always_ready: false,
            is_watched: false,
            callback: None,
            waiters: Waiters::default(),
            readiness: Readiness::default(),
        });
        self.fd_bitmap[word] |= bit;
        Ok(ChannelId(VersionedKey { key, generation }))
    }

    pub(crate) fn remove(&mut self, id: ChannelId) -> Option<Entry<C>> {
        let fd = self.find(id)?.fd;
        // This fails only if the fd was closed by other code, which also deregistered it.
        let _ = self.register(id, Interest::NONE);
        self.fd_bitmap[fd as usize / 64] &= !(1 << (fd % 64));
        Some(self.entries.remove(id.0.key))
    }

    /// Registers a channel whose events go to a callback, which the caller then stores.
    pub(crate) fn watch(
        &mut self,
        id: ChannelId,
        interest: Interest,
        location: SourceLocation,
    ) -> io::Result<&mut Entry<C>> {
        let entry = self.register(id, interest)?;
        (entry.interest, entry.location, entry.is_watched) = (interest, location, true);
        Ok(entry)
    }

    /// Returns the previous interest. Setting an edge-triggered interest again re-arms it.
    pub(crate) fn set_interest(&mut self, id: ChannelId, new: Interest) -> io::Result<Interest> {
        self.poller.check_owner()?;
        let mut entry = self.find(id).ok_or_else(ChannelId::not_found)?;
        if entry.is_watched && (entry.interest != new || new.is_edge()) {
            entry = self.register(id, new)?;
        }
        Ok(std::mem::replace(&mut entry.interest, new))
    }

    pub(crate) fn set_name(&mut self, id: ChannelId, name: String) -> bool {
        self.find(id).is_some().then(|| self.entries.set_name(id.0.key, name)).is_some()
    }

    /// Requests an event for when an awaited channel becomes ready in `direction`. Returns true if
    /// it is always ready.
    pub(crate) fn register_waiter(
        &mut self,
        id: ChannelId,
        direction: Interest,
    ) -> io::Result<bool> {
        // Urgent data shortens a read, so readers need that event too.
        let priority = if direction.is_readable() { Interest::PRIORITY } else { Interest::NONE };
        let interest = self.entries[id.0.key].registered | direction | priority;
        Ok(self.register(id, interest.edge())?.is_always_ready)
    }

    /// Renews a watched channel's registration after an event, on backends that require it.
    #[inline]
    pub(crate) fn rearm(&mut self, id: ChannelId) -> io::Result<()> {
        if Poller::needs_rearm(Interest::READABLE)
            && let Some(interest) = self.find(id).map(|entry| entry.interest)
            && Poller::needs_rearm(interest)
        {
            self.register(id, interest)?;
        }
        Ok(())
    }

    /// Registers for exactly `interest`. The poller reports conditions that already hold.
    fn register(&mut self, id: ChannelId, interest: Interest) -> io::Result<&mut Entry<C>> {
        let entry = self.entries.find(id.0).ok_or_else(ChannelId::not_found)?;
        if !entry.is_always_ready {
            let is_pollable =
                self.poller.update(entry.fd, id.to_token(), entry.registered, interest)?;
            entry.is_always_ready = !is_pollable;
        }
        entry.registered = interest;
        if entry.is_always_ready && interest.0.intersects(Events::READ_WRITE) {
            self.always_ready.insert(id);
            pending::set(Phase::Channels);
        } else if self.always_ready.remove(&id) && self.always_ready.is_empty() {
            pending::take(Phase::Channels);
        }
        Ok(entry)
    }

    /// Appends the ready channels' events to `events`, waiting at most `timeout` for one. Returns
    /// whether the kernel had no more.
    pub(crate) fn poll(
        &mut self,
        timeout: Option<Duration>,
        events: &mut Vec<Event>,
    ) -> io::Result<bool> {
        let is_complete = self.poller.poll(timeout, events)?;
        if pending::take(Phase::Channels) {
            self.always_ready.retain(|id| {
                events.push(Event { token: id.to_token(), events: Events::READ_WRITE });
                !self.entries[id.0.key].registered.is_edge()
            });
            if !self.always_ready.is_empty() {
                pending::set(Phase::Channels);
            }
        }
        Ok(is_complete)
    }

    /// Records `event` in its channel's readiness. `None` if that was removed since the poll.
    #[inline]
    pub(crate) fn record_event(
        &mut self,
        event: Event,
        polled_at: Timestamp,
    ) -> Option<(ChannelId, &mut Entry<C>)> {
        let key = to_key(event.token);
        let entry = self.entries.get_mut(key)?;
        let id = ChannelId(VersionedKey { key, generation: entry.generation });
        if id.to_token() != event.token {
            return None;
        }
        // An awaited channel is edge-triggered, so it must record events even while it is paused.
        let all = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        let interest = if entry.is_watched { entry.interest } else { all };
        entry.readiness.record_event(interest.filter(event.events.confirm(entry.fd)), polled_at);
        Some((id, entry))
    }

    /// All channels, with their descriptions.
    pub(crate) fn list(&self) -> impl Iterator<Item = (ChannelId, ChannelInfo)> {
        self.entries.iter().map(|(key, entry)| {
            let Entry { generation, fd, location, interest, is_watched: watched, .. } = *entry;
            let info =
                ChannelInfo { location, name: self.entries.name(key), fd, interest, watched };
            (ChannelId(VersionedKey { key, generation }), info)
        })
    }

    pub(crate) fn storage(&mut self) -> &mut impl Shrink {
        &mut self.entries
    }
}

/// Puts `events` in an order that depends only on `rng`, and not on the kernel.
pub(crate) fn shuffle_events(events: &mut [Event], rng: &Rng) {
    events.sort_unstable_by_key(|event| to_key(event.token));
    rng.shuffle(events);
}

#[inline]
fn to_key(token: Token) -> Key {
    (token.0 % CAPACITY) as Key
}
