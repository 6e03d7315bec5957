//! An fd that is registered with a loop, and the operations that callbacks and tasks share.

mod callbacks;
mod ready;
mod registration;
mod watch;

use std::cell::Cell;
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::panic::Location;

pub use callbacks::Callbacks;
pub(crate) use registration::Registration;

use crate::event_loop::EventLoop;
use crate::reactor::channels::ChannelId;
use crate::reactor::interest::{Interest, Ready};
use crate::sys::fd::FdAccess;
use crate::util::SourceLocation;

/// An fd of any kind, registered with this thread's loop.
///
/// A task can await a channel that it owns, with [`read_with`](Self::read_with) and similar methods.
/// Or the loop can own it and run callbacks: see [`EventLoop::watch`] and
/// [`callbacks`](Self::callbacks). Dropping it deregisters the fd, and then drops `T`.
///
/// ```
/// use std::io::{Read, Write};
/// use std::os::unix::net::UnixStream;
/// use handbell::Channel;
///
/// handbell::block_on(async {
///     let (mut writer, reader) = UnixStream::pair()?;
///     let reader = Channel::new(reader)?;
///     writer.write_all(b"ping")?;
///     let mut buf = [0; 8];
///     let len = reader.read_with(|mut socket| socket.read(&mut buf)).await?;
///     assert_eq!(&buf[..len], b"ping");
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
pub struct Channel<T> {
    // Declared first, so that the fd is deregistered before it is closed.
    registration: Registration,
    io: T,
    access: FdAccess,
}

thread_local! {
    /// The channel whose `try_` method last returned `WouldBlock` during the current callback.
    static LAST_BLOCKED: Cell<Option<ChannelId>> = const { Cell::new(None) };
}

impl<T: AsFd> Channel<T> {
    /// Registers `io` with this thread's loop, and makes it non-blocking.
    ///
    /// A file that is also the process's stdin, stdout or stderr keeps its flags, because the shell
    /// and `println!` share them. The channel's own methods still never block on it; calls made
    /// directly on [`get_ref`](Self::get_ref) may. Regular files and `/dev/null` are always ready.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if the fd has a channel on this loop, or the OS error if it is closed.
    ///
    /// # Panics
    ///
    /// If the thread has no loop.
    #[track_caller]
    pub fn new(io: T) -> io::Result<Self> {
        Self::register(&EventLoop::expect_current(), io, Location::caller(), FdAccess::for_owned_fd)
    }

    /// Registers an fd that is known to be open and non-blocking, without a system call.
    #[track_caller]
    #[cfg(feature = "io")]
    pub(crate) fn register_nonblocking(io: T, location: SourceLocation) -> io::Result<Self> {
        Self::register(&EventLoop::expect_current(), io, location, |_| Ok(FdAccess::nonblocking()))
    }

    fn register(
        event_loop: &EventLoop,
        io: T,
        location: SourceLocation,
        create_access: impl FnOnce(BorrowedFd<'_>) -> io::Result<FdAccess>,
    ) -> io::Result<Self> {
        let fd = io.as_fd();
        let registration = Registration::new(event_loop, fd, location)?;
        let access = create_access(fd)?;
        Ok(Self { registration, io, access })
    }

    /// Reads the available input, without waiting. `Ok(0)` means EOF.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if no input is available, which a callback may propagate with `?`.
    pub fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.try_operation(Interest::READABLE, || self.access.read(self.io.as_fd(), buf))
    }

    /// Writes as much as fits, without waiting. It never raises `SIGPIPE` on a socket.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if there is no buffer space, which a callback may propagate with `?`.
    pub fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        self.try_operation(Interest::WRITABLE, || self.access.write(self.io.as_fd(), buf))
    }

    /// Runs `op`, which should make one call that reads or writes, according to `interest`.
    ///
    /// # Errors
    ///
    /// Those of `op`. A callback may propagate its `WouldBlock` with `?`.
    pub fn try_io<R>(
        &self,
        interest: Interest,
        mut op: impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        self.try_operation(interest, || self.run_nonblocking(interest, &mut op))
    }

    #[inline(always)]
    fn run_nonblocking<R>(
        &self,
        directions: Interest,
        op: &mut impl FnMut(&T) -> io::Result<R>,
    ) -> io::Result<R> {
        // Each stack frame that spans a system call costs a mispredicted return, so `op` is called here.
        let _guard = self.access.prepare_operation(self.io.as_fd(), directions.0)?;
        (*op)(&self.io)
    }

    #[inline]
    fn try_operation<R>(
        &self,
        directions: Interest,
        mut op: impl FnMut() -> io::Result<R>,
    ) -> io::Result<R> {
        let result = loop {
            match op() {
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                result => break result,
            }
        };
        let would_block = result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        self.registration
            .with_entry(|entry| entry.readiness().record_attempt(directions, would_block));
        if would_block {
            LAST_BLOCKED.set(Some(self.id()));
            // The missing OS code distinguishes it from the error of a direct system call.
            return Err(ErrorKind::WouldBlock.into());
        }
        result
    }
}

impl<T> Channel<T> {
    /// The id that identifies this channel to its loop.
    pub fn id(&self) -> ChannelId {
        self.registration.id()
    }

    /// The fd's owner. There is no `&mut T`, because that could close a registered fd.
    pub fn get_ref(&self) -> &T {
        &self.io
    }

    /// Deregisters the fd, and returns it. It stays non-blocking.
    pub fn into_inner(self) -> T {
        self.io
    }

    /// Deregisters the fd, as [`EventLoop::unwatch`] does. The fd is closed when the channel is
    /// dropped, which for a callback's channel is when the callback returns.
    pub fn close(&self) {
        self.registration.close();
    }

    /// The last events that a poll reported, and when. In a callback, they are why it was called.
    pub fn ready(&self) -> Ready {
        self.registration.last_event()
    }

    /// The events that the channel waits for; `NONE` once it is closed. An awaited channel starts
    /// with `READABLE | WRITABLE`.
    pub fn interest(&self) -> Interest {
        self.registration.interest()
    }

    /// Changes the events that the channel waits for. Tasks that await another direction wait until
    /// it is enabled again.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::set_interest`].
    pub fn set_interest(&self, interest: Interest) -> io::Result<()> {
        self.registration.set_interest(interest)
    }

    /// Adds `READABLE` to the interest.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::set_interest`].
    pub fn enable_reading(&self) -> io::Result<()> {
        self.set_interest(self.interest() | Interest::READABLE)
    }

    /// Removes `READABLE` from the interest.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::set_interest`].
    pub fn disable_reading(&self) -> io::Result<()> {
        self.set_interest(self.interest().without(Interest::READABLE))
    }

    /// Adds `WRITABLE` to the interest.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::set_interest`].
    pub fn enable_writing(&self) -> io::Result<()> {
        self.set_interest(self.interest() | Interest::WRITABLE)
    }

    /// Removes `WRITABLE` from the interest.
    ///
    /// # Errors
    ///
    /// As for [`EventLoop::set_interest`].
    pub fn disable_writing(&self) -> io::Result<()> {
        self.set_interest(self.interest().without(Interest::WRITABLE))
    }

    /// Names the channel for [`EventLoop::dump`].
    pub fn set_name(&self, name: impl Into<String>) {
        EventLoop::try_with_current(|event_loop| event_loop.name_channel(self.id(), name));
    }

    /// As [`Registration::record_transfer`].
    #[cfg(feature = "net")]
    pub(crate) fn record_transfer(&self, direction: Interest, is_short: bool) -> bool {
        self.registration.record_transfer(direction, is_short)
    }
}

impl<T: AsFd> AsFd for Channel<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.io.as_fd()
    }
}

impl<T: fmt::Debug> fmt::Debug for Channel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Channel")
            .field("io", &self.io)
            .field("interest", &self.interest())
            .finish_non_exhaustive()
    }
}
