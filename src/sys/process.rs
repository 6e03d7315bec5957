//! Waiting for child processes.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions, waitpid};

/// Reaps `pid` without blocking. `None` while it runs; an error if other code has reaped it.
pub(crate) fn try_reap(pid: Pid) -> Option<rustix::io::Result<ExitStatus>> {
    let result = waitpid(Some(pid), WaitOptions::NOHANG).transpose()?;
    Some(result.map(|(_, status)| ExitStatus::from_raw(status.as_raw())))
}

/// Sends `SIGKILL` to the child `pid`, and to the process group that it leads, if any.
///
/// The group can outlive its leader, so this works for a child that has exited too. It does nothing
/// once the child has been reaped, because `pid` may then have been reused.
pub(crate) fn kill_with_group(pid: Pid) {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    if process::waitid(WaitId::Pid(pid), options).is_ok() {
        // `ESRCH` if the child leads no group, and `EPERM` if it has changed its user.
        let _ = process::kill_process_group(pid, Signal::KILL);
        let _ = process::kill_process(pid, Signal::KILL);
    }
}

cfg_select! {
    target_os = "linux" => {
        /// Opens an fd that becomes readable when `pid` exits.
        pub(crate) fn open_exit_fd(pid: Pid) -> io::Result<OwnedFd> {
            Ok(process::pidfd_open(pid, process::PidfdFlags::empty())?)
        }
    }
    any(
        target_vendor = "apple",
        target_os = "freebsd",
        target_os = "netbsd",
        target_os = "openbsd"
    ) => {
        /// Opens an fd that becomes readable when `pid` exits.
        #[expect(unsafe_code)]
        pub(crate) fn open_exit_fd(pid: Pid) -> io::Result<OwnedFd> {
            use rustix::event::kqueue::{self, Event, EventFilter, EventFlags, ProcessEvents};

            // Children do not inherit a kqueue, so it needs no close-on-exec flag.
            let queue = kqueue::kqueue()?;
            let filter = EventFilter::Proc { pid, flags: ProcessEvents::EXIT };
            let exit = Event::new(filter, EventFlags::ADD, std::ptr::null_mut());
            let no_events: &mut [Event] = &mut [];
            // SAFETY: the event refers to no fd.
            unsafe { kqueue::kevent(&queue, &[exit], no_events, Some(std::time::Duration::ZERO)) }?;
            Ok(queue)
        }
    }
    _ => {
        /// This platform has no fd that reports the exit of a process.
        pub(crate) fn open_exit_fd(_: Pid) -> io::Result<OwnedFd> {
            Err(io::ErrorKind::Unsupported.into())
        }
    }
}
