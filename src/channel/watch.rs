//! Transferring a channel to the loop, with one callback for all its events.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, RawFd};
use std::panic::Location;

use super::{Channel, LAST_BLOCKED};
use crate::event_loop::EventLoop;
use crate::reactor::channels::ChannelId;
use crate::reactor::interest::Interest;
use crate::sys::fd::FdAccess;
use crate::util::SourceLocation;

impl EventLoop {
    /// Takes ownership of `io`, and calls `f` in every iteration in which it is ready for an event in
    /// `interest`, has hung up or has an error. It is made non-blocking as by [`Channel::new`].
    ///
    /// The watch lasts until [`unwatch`](Self::unwatch) or [`Channel::close`], or until `f`
    /// [fails](Self::on_failure). EOF is reported in every iteration, so `f` must then close the
    /// channel or disable reading. `WouldBlock` from the channel's own `try_` methods is not a failure.
    ///
    /// ```
    /// use std::io::Write;
    /// use handbell::{EventLoop, Interest};
    ///
    /// let event_loop = EventLoop::new()?;
    /// let (reader, mut writer) = std::io::pipe()?;
    /// event_loop.watch(reader, Interest::READABLE, |event_loop, reader| {
    ///     let mut buf = [0; 64];
    ///     match reader.try_read(&mut buf)? {
    ///         0 => event_loop.quit(),
    ///         len => println!("received {}", buf[..len].escape_ascii()),
    ///     }
    ///     Ok(())
    /// })?;
    /// writer.write_all(b"ping")?;
    /// drop(writer);
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the fd has a channel on this loop, or the OS error if it is closed or
    /// cannot be registered.
    #[track_caller]
    pub fn watch<T: AsFd + 'static>(
        &self,
        io: T,
        interest: Interest,
        f: impl FnMut(&Self, &Channel<T>) -> io::Result<()> + 'static,
    ) -> io::Result<ChannelId> {
        let location = Location::caller();
        let channel = Channel::register(self, io, location, FdAccess::for_owned_fd)?;
        channel.register_callback(self, interest, location, f)
    }

    /// As [`watch`](Self::watch), for an fd that other code owns, such as a C library. The loop never
    /// closes it or changes its flags.
    ///
    /// # Errors
    ///
    /// As for [`watch`](Self::watch).
    ///
    /// # Safety
    ///
    /// If `fd` is open, it must stay open until the watch ends, and the channel must not be used for
    /// I/O after that.
    #[expect(unsafe_code)]
    #[track_caller]
    pub unsafe fn watch_raw(
        &self,
        fd: RawFd,
        interest: Interest,
        f: impl FnMut(&Self, &Channel<BorrowedFd<'static>>) -> io::Result<()> + 'static,
    ) -> io::Result<ChannelId> {
        if fd < 0 {
            return Err(rustix::io::Errno::BADF.into());
        }
        // SAFETY: the caller keeps it open. If it is already closed, the next call is its only use.
        let (fd, location) = (unsafe { BorrowedFd::borrow_raw(fd) }, Location::caller());
        let access = FdAccess::for_borrowed_fd(fd)?;
        Channel::register(self, fd, location, |_| Ok(access))?
            .register_callback(self, interest, location, f)
    }
}

impl<T: 'static> Channel<T> {
    /// Transfers the channel to the loop.
    pub(crate) fn register_callback(
        self,
        event_loop: &EventLoop,
        interest: Interest,
        location: SourceLocation,
        mut f: impl FnMut(&EventLoop, &Self) -> io::Result<()> + 'static,
    ) -> io::Result<ChannelId> {
        let id = self.id();
        let callback =
            move |event_loop: &EventLoop| self.ignore_would_block(|| f(event_loop, &self));
        event_loop.channels().set_callback(id, interest, location, Box::new(callback))?;
        Ok(id)
    }

    /// Runs a callback, and treats a `WouldBlock` from this channel's `try_` methods as success.
    #[inline]
    pub(super) fn ignore_would_block(&self, f: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        LAST_BLOCKED.set(None);
        f().or_else(|error| {
            let is_own = LAST_BLOCKED.get() == Some(self.id())
                && error.kind() == ErrorKind::WouldBlock
                && error.raw_os_error().is_none();
            if is_own { Ok(()) } else { Err(error) }
        })
    }
}
