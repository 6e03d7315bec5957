//! Detects a fork without the system call that `getpid` would cost.

use std::ffi::c_int;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Incremented in the child of each fork.
static FORK_COUNT: AtomicU32 = AtomicU32::new(0);

// SAFETY: this is the POSIX signature, and the only handler is async-signal-safe.
#[expect(unsafe_code)]
unsafe extern "C" {
    safe fn pthread_atfork(prepare: Handler, parent: Handler, child: Handler) -> c_int;
}

type Handler = Option<extern "C" fn()>;

extern "C" fn record_fork() {
    FORK_COUNT.fetch_add(1, Relaxed);
}

/// Identifies the process that created a resource, as distinct from its forked descendants.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ProcessId(u32);

impl ProcessId {
    pub(crate) fn current() -> io::Result<Self> {
        static INSTALL_STATUS: OnceLock<c_int> = OnceLock::new();
        match *INSTALL_STATUS.get_or_init(|| pthread_atfork(None, None, Some(record_fork))) {
            0 => Ok(Self(FORK_COUNT.load(Relaxed))),
            code => Err(io::Error::from_raw_os_error(code)),
        }
    }

    #[inline]
    pub(crate) fn is_current(&self) -> bool {
        self.0 == FORK_COUNT.load(Relaxed)
    }
}

/// Owns a value whose fd is a kqueue, on the platforms that have those. `fork` does not copy a
/// kqueue, so in a child its number may belong to another file, and must not be closed.
pub(crate) struct PollerFd<T> {
    /// `None` only in the destructor.
    value: Option<T>,
    owner: ProcessId,
}

impl<T> PollerFd<T> {
    pub(crate) fn new(value: T) -> io::Result<Self> {
        Ok(Self { value: Some(value), owner: ProcessId::current()? })
    }

    #[inline]
    pub(crate) fn get(&self) -> &T {
        self.value.as_ref().expect("only the destructor takes the value")
    }

    #[inline]
    pub(crate) fn get_mut(&mut self) -> &mut T {
        self.value.as_mut().expect("only the destructor takes the value")
    }
}

impl<T: AsFd> AsFd for PollerFd<T> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.get().as_fd()
    }
}

impl<T> Drop for PollerFd<T> {
    fn drop(&mut self) {
        if super::HAS_KQUEUE && !self.owner.is_current() {
            std::mem::forget(self.value.take());
        }
    }
}
