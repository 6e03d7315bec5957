//! The kqueue and poll(2) backends, through mio's portable API. Level triggering is emulated by
//! re-arming after each callback, and deadlines use the poll's timeout.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Instant;

use mio::unix::{SourceFd, pipe};
use mio::{Registry, Token};
use rustix::io::Errno;

use super::fd_calls::get_metadata;
use super::{Events, INTERNAL_TOKEN};

pub(crate) struct Backend;

impl Backend {
    /// The kernel supports level triggering.
    pub(crate) const LEVEL_TRIGGERED: bool = false;
    /// An event disarms the fd, whatever the interest.
    pub(crate) const ONE_SHOT: bool = cfg!(mio_unsupported_force_poll_poll);

    /// Adds `fd`, or modifies it if it `is_registered`. False if it is always ready.
    pub(crate) fn register(
        registry: &Registry,
        fd: BorrowedFd<'_>,
        token: Token,
        interest: Events,
        is_registered: bool,
    ) -> io::Result<bool> {
        let interests = [
            interest.contains(Events::READABLE).then_some(mio::Interest::READABLE),
            interest.contains(Events::WRITABLE).then_some(mio::Interest::WRITABLE),
            #[cfg(target_os = "linux")]
            interest.contains(Events::PRIORITY).then_some(mio::Interest::PRIORITY),
        ];
        let Some(interest) = interests.into_iter().flatten().reduce(mio::Interest::add) else {
            let message = "Interest::PRIORITY is not supported on this platform";
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        };
        // kqueue accepts a regular file, but reports no event at EOF.
        if !is_registered && get_metadata(fd)?.is_file() {
            return Ok(false);
        }
        let source = &mut SourceFd(&fd.as_raw_fd());
        let result = match is_registered.then(|| registry.reregister(source, token, interest)) {
            // mio's poll(2) selector removes an fd once it has reported a hang-up or an error.
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => {
                registry.register(source, token, interest)
            }
            None => registry.register(source, token, interest),
            Some(result) => result,
        };
        match result {
            // kqueue, and epoll outside Linux, reject devices such as /dev/null with these codes.
            Err(error)
                if matches!(
                    Errno::from_io_error(&error),
                    Some(Errno::INVAL | Errno::NODEV | Errno::OPNOTSUPP | Errno::PERM)
                ) =>
            {
                Ok(false)
            }
            result => result.map(|()| true),
        }
    }

    pub(crate) fn deregister(registry: &Registry, fd: BorrowedFd<'_>) -> io::Result<()> {
        let source = &mut SourceFd(&fd.as_raw_fd());
        // mio's poll(2) selector removes an fd that has hung up. A second removal would make it skip
        // the first event of the next fd with that number, so check that it is still registered.
        let is_registered = if Self::ONE_SHOT {
            registry.reregister(source, INTERNAL_TOKEN, mio::Interest::READABLE)
        } else {
            Ok(())
        };
        match is_registered.and_then(|()| registry.deregister(source)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        }
    }
}

/// Ends the current wait, or the next one.
///
/// It is a pipe, because on poll(2) mio's waker loses a wake-up that races with clearing an earlier
/// one. It owns both ends, so that a late write cannot raise `SIGPIPE`.
pub(crate) struct PollWaker(pipe::Sender, pipe::Receiver);

impl PollWaker {
    pub(crate) fn new(registry: &Registry) -> io::Result<Self> {
        let (sender, receiver) = pipe::new()?;
        let source = &mut SourceFd(&receiver.as_raw_fd());
        registry.register(source, INTERNAL_TOKEN, mio::Interest::READABLE)?;
        Ok(Self(sender, receiver))
    }

    pub(crate) fn wake_poller(&self) {
        // A full pipe is already readable.
        let _ = (&self.0).write(&[0]);
    }

    /// Consumes the wake-ups in `events`. The caller checks for remote work afterwards.
    pub(crate) fn reset(&self, registry: &Registry, events: &mio::Events) -> io::Result<()> {
        if events.iter().all(|event| event.token() != INTERNAL_TOKEN) {
            return Ok(());
        }
        // Bytes that remain in the pipe are reported again.
        let _ = (&self.1).read(&mut [0; 64]);
        let source = &mut SourceFd(&self.1.as_raw_fd());
        registry.reregister(source, INTERNAL_TOKEN, mio::Interest::READABLE)
    }
}

/// These backends have no timer fd.
pub(crate) struct DeadlineTimer;

impl DeadlineTimer {
    pub(crate) const IS_SUPPORTED: bool = false;

    pub(crate) fn new(_: &Registry) -> io::Result<Self> {
        Ok(Self)
    }

    pub(crate) fn set(&mut self, _: &Registry, _: Option<Instant>) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}
