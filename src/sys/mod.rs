//! Platform code: system calls, and the differences between backends. It names no loop type.

pub(crate) mod affinity;
pub(crate) mod cache;
mod events;
pub(crate) mod fallback;
pub(crate) mod fd;
mod fd_calls;
#[cfg(feature = "fs")]
pub(crate) mod file;
pub(crate) mod fork;
#[cfg(feature = "fs")]
pub(crate) mod path_monitor;
#[cfg(feature = "process")]
pub(crate) mod process;
pub(crate) mod process_local;
#[cfg(feature = "process")]
pub(crate) mod pty;
mod shared_file;
#[cfg(feature = "process")]
pub(crate) mod signal;
#[cfg(all(feature = "net", target_os = "linux"))]
mod sigpipe;
#[cfg(feature = "net")]
pub(crate) mod socket;
#[cfg(feature = "net")]
mod socket_unix;
#[cfg(feature = "net")]
pub(crate) mod splice;
#[cfg(feature = "net")]
pub(crate) mod stream;
pub(crate) mod tsc;
#[cfg(feature = "net")]
pub(crate) mod udp_offload;

cfg_select! {
    all(target_os = "linux", not(mio_unsupported_force_poll_poll)) => {
        mod epoll;
        pub(crate) use epoll::{Backend, DeadlineTimer, PollWaker};
    }
    _ => {
        mod portable;
        pub(crate) use portable::{Backend, DeadlineTimer, PollWaker};
    }
}

impl std::task::Wake for PollWaker {
    fn wake(self: std::sync::Arc<Self>) {
        self.wake_poller();
    }
}

pub(crate) use events::{Events, INTERNAL_TOKEN, query_readiness};

const HAS_KQUEUE: bool = cfg!(any(
    target_vendor = "apple",
    target_os = "dragonfly",
    target_os = "freebsd",
    target_os = "netbsd",
    target_os = "openbsd"
));
