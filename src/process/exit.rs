//! A child's pid and exit status.

use std::cell::Cell;
use std::io;
use std::process::ExitStatus;

use rustix::process::{Pid, Signal, kill_process};

use super::orphans::{REAP_BACKOFF, reap_in_background};
use crate::sys::fork::PollerFd;
use crate::sys::process::{kill_with_group, open_exit_fd, try_reap};
use crate::task::budget;
use crate::util::SourceLocation;
use crate::{Channel, time};

/// A child of this process. Until it is reaped, its pid cannot be reused.
#[derive(Debug)]
pub(super) struct Process {
    pub(super) pid: Pid,
    /// `Some` once the child has been reaped. An error means that other code reaped it.
    exit_status: Cell<Option<rustix::io::Result<ExitStatus>>>,
}

impl Process {
    pub(super) fn new(pid: Pid) -> Self {
        Self { pid, exit_status: Cell::new(None) }
    }

    pub(super) fn try_wait(&self) -> io::Result<Option<ExitStatus>> {
        self.exit_status.set(self.exit_status.get().or_else(|| try_reap(self.pid)));
        Ok(self.exit_status.get().transpose()?)
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.try_wait(), Ok(None))
    }

    /// Does nothing once the child has exited.
    pub(super) fn signal(&self, signal: Signal) -> io::Result<()> {
        if self.is_running() {
            kill_process(self.pid, signal)?;
        }
        Ok(())
    }

    /// Kills the child and the process group that it leads, unless the child has been reaped.
    pub(super) fn kill_with_group(&self) {
        if self.exit_status.get().is_none() {
            kill_with_group(self.pid);
        }
    }

    pub(super) async fn wait(&self, location: SourceLocation) -> io::Result<ExitStatus> {
        budget::consume_budget().await;
        let register = |fd| Channel::register_nonblocking(PollerFd::new(fd)?, location);
        if self.is_running()
            && let Ok(exit_fd) = open_exit_fd(self.pid).and_then(register)
            // kqueue does not report an exit that precedes the registration.
            && self.is_running()
        {
            exit_fd.readable().await?;
        }
        // The first attempt nearly always succeeds. Polling is the fallback for `EMFILE`, and for
        // kqueue, which can report the exit shortly before the child can be reaped.
        let mut backoff = REAP_BACKOFF;
        loop {
            match self.try_wait()? {
                Some(status) => return Ok(status),
                None => time::sleep(backoff.next_delay()).await,
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() {
            reap_in_background(self.pid);
        }
    }
}
