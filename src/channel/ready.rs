//! Awaiting a [`Channel`].
//!
//! An awaited fd is edge-triggered, and is registered with the poller only once a task has to wait.
//! The operation is tried first; `WouldBlock` marks its direction as blocked until the next event.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::task::{Context, Poll, ready};

use super::{Channel, Registration};
use crate::event_loop::EventLoop;
use crate::reactor::channels::ChannelId;
use crate::reactor::interest::Interest;
use crate::reactor::readiness::EventCount;
use crate::sys::query_readiness;
use crate::task::budget;
use crate::util::WaiterId;

impl<T: AsFd> Channel<T> {
    /// Waits until a read would not block. Any number of tasks may wait at once.
    ///
    /// A channel's first wait takes one iteration of the loop even if input is available. To check
    /// without waiting, use [`try_read`](Self::try_read) or [`try_io`](Self::try_io).
    ///
    /// # Errors
    ///
    /// `NotFound` if the channel is closed or its loop has been dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: it consumes no input.
    pub async fn readable(&self) -> io::Result<()> {
        let mut waiter = Waiter::for_future(self, Interest::READABLE);
        poll_fn(|cx| waiter.poll_ready(cx)).await
    }

    /// Waits until a write would not block. Errors and cancel safety are as for
    /// [`readable`](Self::readable).
    pub async fn writable(&self) -> io::Result<()> {
        let mut waiter = Waiter::for_future(self, Interest::WRITABLE);
        poll_fn(|cx| waiter.poll_ready(cx)).await
    }

    /// Calls `op` until it returns something other than `WouldBlock`, waiting for input between calls.
    ///
    /// # Errors
    ///
    /// Those of `op`, and `NotFound` if the channel is closed or its loop has been dropped.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe if `op` makes one call: it completes in the poll in which that call succeeds.
    pub async fn read_with<R>(&self, mut op: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        let mut waiter = Waiter::for_future(self, Interest::READABLE);
        poll_fn(|cx| waiter.poll_operation(cx, &mut op)).await
    }

    /// As [`read_with`](Self::read_with), but waits until the fd is writable.
    pub async fn write_with<R>(&self, mut op: impl FnMut(&T) -> io::Result<R>) -> io::Result<R> {
        let mut waiter = Waiter::for_future(self, Interest::WRITABLE);
        poll_fn(|cx| waiter.poll_operation(cx, &mut op)).await
    }

    /// The poll form of [`readable`](Self::readable). Every task that has polled it is woken.
    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Waiter::for_poll(self, Interest::READABLE).poll_ready(cx)
    }

    /// The poll form of [`writable`](Self::writable).
    pub fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Waiter::for_poll(self, Interest::WRITABLE).poll_ready(cx)
    }

    /// The poll form of [`read_with`](Self::read_with).
    #[inline]
    pub fn poll_read_with<R>(
        &self,
        cx: &mut Context<'_>,
        mut op: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        Waiter::for_poll(self, Interest::READABLE).poll_operation(cx, &mut op)
    }

    /// The poll form of [`write_with`](Self::write_with).
    #[inline]
    pub fn poll_write_with<R>(
        &self,
        cx: &mut Context<'_>,
        mut op: impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        Waiter::for_poll(self, Interest::WRITABLE).poll_operation(cx, &mut op)
    }
}

/// One wait for one direction of a channel.
struct Waiter<'a, T> {
    channel: &'a Channel<T>,
    direction: Interest,
    /// It lives across polls, and so can store a `WaiterId`.
    is_future: bool,
    id: Option<WaiterId>,
    /// The channel's event count when this last had to wait.
    waiting_since: Option<EventCount>,
}

impl<'a, T: AsFd> Waiter<'a, T> {
    fn for_future(channel: &'a Channel<T>, direction: Interest) -> Self {
        Self { channel, direction, is_future: true, id: None, waiting_since: None }
    }

    fn for_poll(channel: &'a Channel<T>, direction: Interest) -> Self {
        Self { channel, direction, is_future: false, id: None, waiting_since: None }
    }

    #[inline(always)]
    fn poll_operation<R>(
        &mut self,
        cx: &mut Context<'_>,
        op: &mut impl FnMut(&T) -> io::Result<R>,
    ) -> Poll<io::Result<R>> {
        let (registration, direction) = (&self.channel.registration, self.direction);
        let may_proceed = registration.with_entry(|entry| {
            entry.readiness().begin_attempt(direction) && entry.interest().intersects(direction)
        });
        if may_proceed != Some(false) {
            ready!(self.poll_budget(cx));
            may_proceed.ok_or_else(ChannelId::not_found)?;
            loop {
                match self.channel.run_nonblocking(direction, op) {
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) if error.kind() == ErrorKind::Interrupted => {}
                    result => return Poll::Ready(result),
                }
            }
            registration.with_entry(|entry| entry.readiness().record_attempt(direction, true));
        }
        self.register_waker(cx)?;
        Poll::Pending
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let result = self.check_ready();
        if let Ok(false) = result {
            self.register_waker(cx)?;
            return Poll::Pending;
        }
        self.poll_budget(cx).map(|()| result.map(drop))
    }

    /// Each direction is a separate resource for the budget.
    #[inline(always)]
    fn poll_budget(&self, cx: &mut Context<'_>) -> Poll<()> {
        let Channel { registration, access, .. } = self.channel;
        if self.direction.is_readable() {
            budget::poll_spend(cx, registration)
        } else {
            budget::poll_spend(cx, access)
        }
    }

    fn check_ready(&self) -> io::Result<bool> {
        let (id, direction) = (self.channel.id(), self.direction);
        let event_loop = EventLoop::current().ok_or_else(ChannelId::not_found)?;
        let channels = event_loop.channels();
        let cached = channels.with_entry(id, |entry| {
            let is_ready = entry.readiness().poll_ready(direction, self.waiting_since);
            let is_enabled = entry.interest().intersects(direction);
            (if is_enabled { is_ready } else { Some(false) }, entry.is_unregistered(direction))
        });
        let is_ready = match cached.ok_or_else(ChannelId::not_found)? {
            (Some(is_ready), _) => return Ok(is_ready),
            // A first reader usually has to wait, and registering reports input that is already there.
            (None, true) if direction.is_readable() => channels.start_first_wait(id, direction)?,
            // The caller may have used the fd directly since the last event, so ask the kernel.
            (None, _) => !query_readiness(self.channel.as_fd(), direction.0)?.is_empty(),
        };
        if !is_ready {
            channels.with_entry(id, |entry| entry.readiness().record_not_ready(direction));
        }
        Ok(is_ready)
    }

    #[inline]
    fn register_waker(&mut self, cx: &Context<'_>) -> io::Result<()> {
        let event_loop = EventLoop::current().ok_or_else(ChannelId::not_found)?;
        let (channel, id) = (self.channel.id(), self.is_future.then_some(&mut self.id));
        let event_count = event_loop.channels().add_waiter(
            &event_loop,
            channel,
            self.direction,
            cx.waker(),
            id,
        )?;
        self.waiting_since = Some(event_count);
        Ok(())
    }
}

impl<T> Drop for Waiter<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(id) = self.id {
            remove_waiter(&self.channel.registration, self.direction, id);
        }
    }
}

#[cold]
fn remove_waiter(registration: &Registration, direction: Interest, id: WaiterId) {
    registration.with_entry(|entry| entry.waiters().remove(direction, id));
}
