//! Transferring a channel to the loop, with a callback for each kind of event.

use std::os::fd::AsFd;
use std::panic::Location;
use std::{fmt, io};

use super::Channel;
use crate::event_loop::EventLoop;
use crate::reactor::channels::ChannelId;
use crate::reactor::interest::Interest;
use crate::sys::fd::{clear_transient_error, has_unread_input};

type Callback<T> = Option<Box<dyn FnMut(&EventLoop, &Channel<T>) -> io::Result<()>>>;

/// A [`Channel`] with a separate callback for each kind of event, before the loop takes it.
///
/// For one event the callbacks run in the order close, error, read, write, and stop if one closes
/// the channel. All are level-triggered: each is called in every iteration while its condition
/// holds. A hang-up or a permanent error that has no callback removes the channel, once its input is
/// read. A transient error, such as an ICMP refusal of a datagram, is returned by the next read.
///
/// ```
/// use handbell::{Channel, EventLoop};
///
/// let event_loop = EventLoop::new()?;
/// let (reader, writer) = std::io::pipe()?;
/// drop(writer);
/// Channel::new(reader)?
///     .callbacks()
///     .on_read(|_, reader| reader.try_read(&mut [0; 64]).map(|len| println!("{len} bytes")))
///     .on_close(|event_loop, reader| {
///         reader.close();
///         event_loop.quit();
///         Ok(())
///     })
///     .watch()?;
/// event_loop.run()?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "no callback is called until `watch`"]
pub struct Callbacks<T> {
    channel: Channel<T>,
    dispatcher: Dispatcher<T>,
}

struct Dispatcher<T> {
    read: Callback<T>,
    write: Callback<T>,
    error: Callback<T>,
    close: Callback<T>,
    /// The input reached EOF with no close callback, and only write interest keeps the channel open.
    is_half_closed: bool,
}

impl<T: AsFd + 'static> Channel<T> {
    /// Starts to transfer this channel to the loop, with a callback for each kind of event.
    pub fn callbacks(self) -> Callbacks<T> {
        let dispatcher =
            Dispatcher { read: None, write: None, error: None, close: None, is_half_closed: false };
        Callbacks { channel: self, dispatcher }
    }
}

impl<T: AsFd + 'static> Callbacks<T> {
    /// Calls `f` while there is input or EOF to read. Urgent data counts if the channel's interest
    /// includes [`PRIORITY`](Interest::PRIORITY).
    pub fn on_read(
        mut self,
        f: impl FnMut(&EventLoop, &Channel<T>) -> io::Result<()> + 'static,
    ) -> Self {
        self.dispatcher.read = Some(Box::new(f));
        self
    }

    /// Calls `f` while the fd is writable. [Disable writing](Channel::disable_writing) while there is
    /// nothing to write.
    pub fn on_write(
        mut self,
        f: impl FnMut(&EventLoop, &Channel<T>) -> io::Result<()> + 'static,
    ) -> Self {
        self.dispatcher.write = Some(Box::new(f));
        self
    }

    /// Calls `f` while an error is pending. It should take the error, or close the channel.
    pub fn on_error(
        mut self,
        f: impl FnMut(&EventLoop, &Channel<T>) -> io::Result<()> + 'static,
    ) -> Self {
        self.dispatcher.error = Some(Box::new(f));
        self
    }

    /// Calls `f` once the peer has hung up or shut down its write half, and no input remains. It
    /// should close the channel, or disable reading. On a file or a terminal, it is called once
    /// [`try_read`](Channel::try_read) has returned zero.
    pub fn on_close(
        mut self,
        f: impl FnMut(&EventLoop, &Channel<T>) -> io::Result<()> + 'static,
    ) -> Self {
        self.dispatcher.close = Some(Box::new(f));
        self
    }

    /// Transfers the channel to the loop. It waits for the events that have callbacks, except any
    /// that were disabled on the channel beforehand.
    ///
    /// # Errors
    ///
    /// `NotFound` if the channel is closed, or the OS error if it cannot be registered.
    #[track_caller]
    pub fn watch(self) -> io::Result<ChannelId> {
        let Self { channel, mut dispatcher } = self;
        let interest = channel.interest();
        let interest = match (&dispatcher.read, &dispatcher.write) {
            (Some(_), Some(_)) => interest,
            (Some(_), None) => interest.without(Interest::WRITABLE),
            (None, Some(_)) => interest.without(Interest::READABLE | Interest::PRIORITY),
            // A hang-up is reported as readable, and input that is never read must not spin the loop.
            (None, None) => interest.without(Interest::WRITABLE | Interest::PRIORITY).edge(),
        };
        let event_loop = EventLoop::current().ok_or_else(ChannelId::not_found)?;
        channel.register_callback(
            &event_loop,
            interest,
            Location::caller(),
            move |event_loop, channel| dispatcher.dispatch(event_loop, channel),
        )
    }
}

impl<T: AsFd + 'static> Dispatcher<T> {
    fn dispatch(&mut self, event_loop: &EventLoop, channel: &Channel<T>) -> io::Result<()> {
        let ready = channel.ready();
        let is_drained = (ready.is_closed() || ready.is_error())
            && (self.read.is_none() || !has_unread_input(channel.as_fd()));
        let input = Interest::READABLE | Interest::PRIORITY;
        let any = input | Interest::WRITABLE;
        let run = |callback: &mut Callback<T>, occurred: bool, required: Interest| match callback {
            // An earlier callback may have closed the channel, or changed its interest.
            Some(callback) if occurred && channel.interest().intersects(required) => {
                channel.ignore_would_block(|| callback(event_loop, channel))
            }
            _ => Ok(()),
        };
        run(&mut self.close, ready.is_closed() && is_drained, any)?;
        run(&mut self.error, ready.is_error(), any)?;
        run(&mut self.read, ready.is_readable() || ready.is_priority(), input)?;
        run(&mut self.write, ready.is_writable(), Interest::WRITABLE)?;
        // Files and terminals have no event for EOF.
        run(&mut self.close, channel.access.take_eof() && !ready.is_closed(), any)?;

        let has_unhandled_close = ready.is_closed() && self.close.is_none();
        let has_unhandled_error = ready.is_error()
            && self.error.is_none()
            && !(ready.is_closed() && self.close.is_some())
            // A datagram socket survives an error, such as an ICMP refusal.
            && (ready.is_closed() || channel.interest().is_none() || !clear_transient_error(channel.as_fd()));
        if is_drained && (has_unhandled_error || has_unhandled_close && ready.is_hang_up()) {
            channel.close();
        } else if is_drained && has_unhandled_close || self.is_half_closed {
            self.is_half_closed = channel.interest().is_writable();
            if self.is_half_closed { channel.disable_reading()? } else { channel.close() }
        }
        Ok(())
    }
}

impl<T: fmt::Debug> fmt::Debug for Callbacks<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callbacks").field("channel", &self.channel).finish_non_exhaustive()
    }
}
