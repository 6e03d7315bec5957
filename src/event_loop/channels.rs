//! Dispatching readiness events to channels' wakers and callbacks.

use std::cell::{Cell, RefCell, RefMut};
use std::io;
use std::os::fd::RawFd;
use std::task::Waker;
use std::time::Duration;

use super::{EventLoop, Kind};
use crate::reactor::channels::{ChannelId, ChannelInfo, ChannelRegistry, Entry, shuffle_events};
use crate::reactor::clock::{Clock, Timestamp};
use crate::reactor::interest::{Interest, Ready};
use crate::reactor::poller::{Event, MAX_EVENTS_PER_POLL, Poller};
use crate::reactor::readiness::EventCount;
use crate::util::{Shrink, SourceLocation, WaiterId};

/// Owns the channel, and therefore its fd.
type ChannelCallback = Box<dyn FnMut(&EventLoop) -> io::Result<()>>;
pub(crate) type ChannelEntry = Entry<ChannelCallback>;

pub(crate) struct Channels {
    registry: RefCell<ChannelRegistry<ChannelCallback>>,
    /// The events of this iteration's poll that have not been dispatched.
    events: RefCell<Vec<Event>>,
    had_events: Cell<bool>,
    /// Every event from before this time has been polled.
    polled_until: Cell<Timestamp>,
    /// While polls fill the event buffer: when the first of them started, and how many more it takes
    /// until each channel has been reported. The kernel reports ready channels in rotation.
    sweep: Cell<Option<(Timestamp, usize)>>,
    /// The number of polls and sweeps that have reported every ready channel.
    complete_poll_count: Cell<u64>,
    /// The count at which every first wait has had its channel's existing input reported.
    first_waits_end: Cell<u64>,
}

impl EventLoop {
    /// Changes the events that a channel waits for. It takes effect immediately: an event from this
    /// iteration's poll that no longer matches is not delivered.
    ///
    /// # Errors
    ///
    /// `NotFound` if the channel is closed or belongs to another loop, or the OS error. The interest
    /// is then unchanged.
    pub fn set_interest(&self, channel: ChannelId, interest: Interest) -> io::Result<()> {
        let channels = &self.core.channels;
        let previous = channels.registry.borrow_mut().set_interest(channel, interest)?;
        log!(Trace, "fd {}: interest set to {interest:?}", channels.get_fd(channel));
        if channels.with_entry(channel, |entry| entry.waiters().is_empty()) == Some(false) {
            channels.wake_waiters(self, channel, interest.without(previous));
        }
        Ok(())
    }

    /// Removes a channel immediately: its callback is never called again, and tasks that await it
    /// get an error. What the loop owned is dropped now, or when its running callback returns.
    /// Returns false if the channel is closed or belongs to another loop.
    pub fn unwatch(&self, channel: ChannelId) -> bool {
        let Some(mut entry) = self.core.channels.registry.borrow_mut().remove(channel) else {
            return false;
        };
        log!(Trace, "fd {}: channel removed", entry.fd());
        if !entry.waiters().is_empty() {
            let wakers = entry.waiters().take(Interest::READABLE | Interest::WRITABLE);
            self.supervisor().wake_all(Kind::Channel, entry.location(), wakers);
        }
        true
    }

    /// Names a channel for [`dump`](Self::dump). Returns false if it is closed.
    pub fn name_channel(&self, channel: ChannelId, name: impl Into<String>) -> bool {
        let name = name.into();
        self.core.channels.registry.borrow_mut().set_name(channel, name)
    }
}

impl Channels {
    pub(super) fn new(poller: Poller) -> Self {
        let registry = RefCell::new(ChannelRegistry::new(poller));
        Self {
            registry,
            events: RefCell::default(),
            had_events: Cell::new(false),
            polled_until: Cell::default(),
            sweep: Cell::new(None),
            complete_poll_count: Cell::new(0),
            first_waits_end: Cell::new(0),
        }
    }

    /// Polls for events, waiting at most `timeout`. Returns whether there are any to dispatch.
    pub(super) fn poll(&self, clock: &Clock, timeout: Option<Duration>) -> io::Result<bool> {
        let start = clock.last_reading();
        if self.registry.borrow_mut().poll(timeout, &mut self.events.borrow_mut())? {
            self.record_complete_poll(start);
        } else if !self.events.borrow().is_empty() {
            self.record_partial_poll(start);
        }
        let event_count = self.events.borrow().len();
        log!(Trace, "poll: {event_count} events");
        Ok(event_count > 0)
    }

    fn record_complete_poll(&self, start: Timestamp) {
        self.polled_until.set(start);
        self.sweep.set(None);
        self.complete_poll_count.update(|count| count + 1);
    }

    #[cold]
    fn record_partial_poll(&self, start: Timestamp) {
        match self.sweep.take().unwrap_or((start, self.len() / MAX_EVENTS_PER_POLL + 1)) {
            (sweep_start, 0) => self.record_complete_poll(sweep_start),
            (sweep_start, remaining) => self.sweep.set(Some((sweep_start, remaining - 1))),
        }
    }

    /// Whether every channel has been polled since `time`.
    pub(super) fn has_polled_since(&self, time: Timestamp) -> bool {
        self.len() == 0 || time <= self.polled_until.get()
    }

    /// The poll count that covers the channels whose first wait has started so far. Their input may be
    /// older than the last poll, which could not report it.
    pub(crate) fn capture_first_waits_end(&self) -> u64 {
        self.first_waits_end.get()
    }

    pub(super) fn has_completed_polls(&self, poll_count: u64) -> bool {
        self.len() == 0 || poll_count <= self.complete_poll_count.get()
    }

    /// Delivers the polled events, and returns whether there were any. `woken_at` is the real time
    /// after the poll, if that is known.
    #[inline]
    pub(super) fn dispatch_events(
        &self,
        event_loop: &EventLoop,
        woken_at: Option<Timestamp>,
    ) -> bool {
        let has_events = !self.events.borrow().is_empty();
        self.had_events.set(has_events);
        if has_events {
            let polled_at = event_loop.clock().virtual_now().or(woken_at);
            self.dispatch_all(event_loop, polled_at.unwrap_or_else(Timestamp::now));
        }
        has_events
    }

    fn dispatch_all(&self, event_loop: &EventLoop, polled_at: Timestamp) {
        let mut events = self.events.take();
        event_loop.metrics().events.add(events.len() as u64);
        if let Some(rng) = event_loop.rng() {
            shuffle_events(&mut events, rng);
        }
        for &event in &events {
            let mut registry = self.registry.borrow_mut();
            let Some((id, entry)) = registry.record_event(event, polled_at) else { continue };
            let (ready, location) = (entry.readiness().last_event(), entry.location());
            // The only waiter is nearly always a single reader.
            let reader = ready.is_readable().then(|| entry.waiters().take_first_reader()).flatten();
            let has_other_waiters = !entry.waiters().is_empty();
            let has_callback = entry.callback().is_some();
            drop(registry);
            log!(Trace, "fd {}: {ready:?}", self.get_fd(id));
            if let Some(reader) = reader {
                event_loop.supervisor().catch_panic(Kind::Channel, location, || reader.wake());
            }
            if has_other_waiters {
                self.wake_waiters(event_loop, id, ready.directions());
            }
            if has_callback {
                self.run_callback(event_loop, id, location, ready);
            }
        }
        events.clear();
        self.events.replace(events);
    }

    /// The callback is moved out of its entry while it runs, so that it can change any channel.
    #[inline]
    fn run_callback(
        &self,
        event_loop: &EventLoop,
        id: ChannelId,
        location: SourceLocation,
        ready: Ready,
    ) {
        let Some(mut callback) = self.with_entry(id, |entry| entry.callback().take()).flatten()
        else {
            return;
        };
        let supervisor = event_loop.supervisor();
        let result = supervisor.run_callback(Kind::Channel, location, || {
            if !ready.is_empty() {
                callback(event_loop)?;
            }
            self.registry.borrow_mut().rearm(id)
        });
        match result {
            Some(Ok(())) if let Some(entry) = self.registry.borrow_mut().find(id) => {
                *entry.callback() = Some(callback);
                return;
            }
            Some(Err(error)) => supervisor.record_error(Kind::Channel, location, error),
            _ => {}
        }
        event_loop.unwatch(id);
        supervisor.drop_user_value(Kind::Channel, location, callback);
    }

    fn wake_waiters(&self, event_loop: &EventLoop, id: ChannelId, directions: Interest) {
        let taken =
            self.with_entry(id, |entry| (entry.location(), entry.waiters().take(directions)));
        if let Some((location, wakers)) = taken {
            event_loop.supervisor().wake_all(Kind::Channel, location, wakers);
        }
    }

    /// Adds an open fd, which must stay open until the channel is removed.
    pub(crate) fn insert(&self, fd: RawFd, location: SourceLocation) -> io::Result<ChannelId> {
        let id = self.registry.borrow_mut().insert(fd, location)?;
        log!(Trace, "fd {fd}: channel added at {location}");
        Ok(id)
    }

    /// Transfers a channel to the loop. On failure the callback is dropped, which removes it.
    pub(crate) fn set_callback(
        &self,
        id: ChannelId,
        interest: Interest,
        location: SourceLocation,
        callback: ChannelCallback,
    ) -> io::Result<()> {
        let mut registry = self.registry.borrow_mut();
        let entry = registry.watch(id, interest, location)?;
        *entry.callback() = Some(callback);
        drop(registry);
        log!(Trace, "fd {}: watched with interest {interest:?}", self.get_fd(id));
        Ok(())
    }

    /// Calls `f`, which must not run user code, with an open channel's entry.
    #[inline]
    pub(crate) fn with_entry<R>(
        &self,
        id: ChannelId,
        f: impl FnOnce(&mut ChannelEntry) -> R,
    ) -> Option<R> {
        self.registry.borrow_mut().find(id).map(f)
    }

    /// Makes the channel's next event in `direction` wake `waker`, and returns its event count.
    /// `waiter_id` is `None` for a `poll_` method, which has nowhere to store one.
    pub(crate) fn add_waiter(
        &self,
        event_loop: &EventLoop,
        id: ChannelId,
        direction: Interest,
        waker: &Waker,
        waiter_id: Option<&mut Option<WaiterId>>,
    ) -> io::Result<EventCount> {
        let waker = waker.clone();
        let mut registry = self.registry.borrow_mut();
        let entry = registry.find(id).ok_or_else(ChannelId::not_found)?;
        let needs_sweep = waiter_id.is_none()
            && entry.waiters().start_sweep(direction, || event_loop.clock().now());
        let swept = needs_sweep.then(|| Vec::from_iter(entry.waiters().take(direction)));
        let replaced = entry.waiters().insert(direction, waker, waiter_id);
        let mut result = Ok(entry.readiness().event_count());
        if entry.needs_registration(direction) {
            result = registry.register_waiter(id, direction).and(result);
        }
        drop(registry);
        drop(replaced);
        if let Some(swept) = swept {
            swept.into_iter().for_each(Waker::wake);
        }
        result
    }

    /// As [`ChannelRegistry::register_waiter`], for a channel that may already be ready.
    pub(crate) fn start_first_wait(&self, id: ChannelId, direction: Interest) -> io::Result<bool> {
        // A sweep that is in progress can end without reporting the channel.
        let poll_count = 1 + u64::from(self.sweep.get().is_some());
        self.first_waits_end.set(self.complete_poll_count.get() + poll_count);
        self.registry.borrow_mut().register_waiter(id, direction)
    }

    pub(crate) fn poller(&self) -> RefMut<'_, Poller> {
        RefMut::map(self.registry.borrow_mut(), ChannelRegistry::poller)
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.registry.borrow().len()
    }

    /// Whether the last iteration dispatched any event.
    pub(super) fn had_events(&self) -> bool {
        self.had_events.get()
    }

    pub(crate) fn list(&self) -> Vec<(ChannelId, ChannelInfo)> {
        self.registry.borrow().list().collect()
    }

    pub(super) fn remove_all(&self, event_loop: &EventLoop) {
        for (id, info) in self.list() {
            event_loop
                .supervisor()
                .run_callback(Kind::Channel, info.location, || event_loop.unwatch(id));
        }
    }

    pub(super) fn for_each_container(&self, f: &mut impl FnMut(&mut dyn Shrink)) {
        f(self.registry.borrow_mut().storage());
    }

    /// For log messages. It is -1 if the channel is closed.
    fn get_fd(&self, id: ChannelId) -> RawFd {
        self.with_entry(id, |entry| entry.fd()).unwrap_or(-1)
    }
}
