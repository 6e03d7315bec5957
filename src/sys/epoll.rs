//! The Linux backend: epoll, with an eventfd for wake-ups and a timerfd for deadlines.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use mio::{Registry, Token};
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::{Events, INTERNAL_TOKEN};

/// mio registers every fd as edge-triggered, and re-arming after each callback would cost a system
/// call. So this calls `epoll_ctl` on the `Registry`'s fd, with the token where mio expects it.
pub(crate) struct Backend;

impl Backend {
    /// The kernel supports level triggering.
    pub(crate) const LEVEL_TRIGGERED: bool = true;
    /// An event disarms the fd, whatever the interest.
    pub(crate) const ONE_SHOT: bool = false;

    /// Adds `fd`, or modifies it if it `is_registered`. False if it is always ready.
    pub(crate) fn register(
        registry: &Registry,
        fd: BorrowedFd<'_>,
        token: Token,
        interest: Events,
        is_registered: bool,
    ) -> io::Result<bool> {
        let mut flags = EventFlags::empty();
        flags.set(EventFlags::IN | EventFlags::RDHUP, interest.contains(Events::READABLE));
        flags.set(EventFlags::OUT, interest.contains(Events::WRITABLE));
        flags.set(EventFlags::PRI, interest.contains(Events::PRIORITY));
        flags.set(EventFlags::ET, interest.contains(Events::EDGE));
        let data = EventData::new_u64(token.0 as u64);
        let result = if is_registered {
            epoll::modify(registry, fd, data, flags)
        } else {
            epoll::add(registry, fd, data, flags)
        };
        match result {
            Ok(()) => Ok(true),
            // epoll rejects regular files, directories and /dev/null.
            Err(Errno::PERM) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }

    pub(crate) fn deregister(registry: &Registry, fd: BorrowedFd<'_>) -> io::Result<()> {
        Ok(epoll::delete(registry, fd)?)
    }
}

/// Ends the current wait, or the next one. Each write to the eventfd is a new edge, so it is never
/// read.
pub(crate) struct PollWaker(mio::Waker);

impl PollWaker {
    pub(crate) fn new(registry: &Registry) -> io::Result<Self> {
        mio::Waker::new(registry, INTERNAL_TOKEN).map(Self)
    }

    pub(crate) fn wake_poller(&self) {
        // mio handles the only possible failure, an overflow of the counter.
        let _ = self.0.wake();
    }

    #[inline]
    pub(crate) fn reset(&self, _: &Registry, _: &mio::Events) -> io::Result<()> {
        Ok(())
    }
}

/// A timerfd, because mio rounds the poll's timeout up to a millisecond. Each expiration is a new
/// edge, so it is never read.
///
/// Creating a timerfd is a third of the cost of creating a loop, so it is created on first use. A
/// cheaper fd reserves a descriptor until then, since the process may have none left by that time.
pub(crate) struct DeadlineTimer {
    reserved_fd: Option<OwnedFd>,
    timerfd: Option<OwnedFd>,
}

impl DeadlineTimer {
    pub(crate) const IS_SUPPORTED: bool = true;

    pub(crate) fn new(registry: &Registry) -> io::Result<Self> {
        Ok(Self { reserved_fd: Some(registry.as_fd().try_clone_to_owned()?), timerfd: None })
    }

    /// Sets it to expire at `expiry`, or disarms it. The time is absolute, so that a preemption
    /// before the system call does not delay it.
    pub(crate) fn set(&mut self, registry: &Registry, expiry: Option<Instant>) -> io::Result<()> {
        let timerfd = match &mut self.timerfd {
            Some(timerfd) => timerfd,
            missing => {
                self.reserved_fd = None;
                let fd = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
                let interest = Events::READABLE | Events::EDGE;
                Backend::register(registry, fd.as_fd(), INTERNAL_TOKEN, interest, false)?;
                missing.insert(fd)
            }
        };
        let it_value = expiry.map(to_monotonic_time).unwrap_or_default();
        let once = Itimerspec { it_interval: Timespec::default(), it_value };
        time::timerfd_settime(timerfd, TimerfdTimerFlags::ABSTIME, &once)?;
        Ok(())
    }
}

/// The value of `CLOCK_MONOTONIC` at `instant`, or a few nanoseconds more.
fn to_monotonic_time(instant: Instant) -> Timespec {
    // `Instant` uses the same clock, but is opaque. Each sample is early by the time between its two
    // readings, so the latest one is the most accurate.
    static ORIGIN: LazyLock<Instant> = LazyLock::new(|| {
        let sample_origin = || {
            let (now, uptime) = (Instant::now(), time::clock_gettime(time::ClockId::Monotonic));
            now - Duration::new(uptime.tv_sec as u64, uptime.tv_nsec as u32)
        };
        sample_origin().max(sample_origin()).max(sample_origin())
    });
    // Zero would disarm the timer.
    let uptime = instant.duration_since(*ORIGIN).max(Duration::from_nanos(1));
    Timespec { tv_sec: uptime.as_secs() as i64, tv_nsec: uptime.subsec_nanos().into() }
}
