//! Suppressing `SIGPIPE` for `splice` and `sendfile`, which have no `MSG_NOSIGNAL`.

use std::{mem, ptr};

use rustix::io::Errno;

/// Runs `write` with `SIGPIPE` blocked, and discards the signal if `write` fails.
///
/// A partial write can raise the signal and still return a count, so `write` must retry until it
/// has written everything or gets an error.
#[expect(unsafe_code)]
pub(super) fn suppress_sigpipe<T>(write: impl FnOnce() -> Result<T, Errno>) -> Result<T, Errno> {
    // SAFETY: a zeroed `sigset_t` or `timespec` is valid, and each pointer is either to a local or
    // an optional null. The thread's signal mask is restored.
    unsafe {
        let (mut sigpipe, mut previous_mask) = mem::zeroed();
        libc::sigemptyset(&mut sigpipe);
        libc::sigaddset(&mut sigpipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &sigpipe, &mut previous_mask);
        let result = write();
        if result.as_ref().is_err_and(|&errno| errno != Errno::AGAIN) {
            libc::sigtimedwait(&sigpipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &previous_mask, ptr::null_mut());
        result
    }
}
