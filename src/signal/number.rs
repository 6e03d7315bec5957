//! Signal numbers.

use std::fmt;

use crate::sys::signal as sys;

/// A Unix signal.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Signal(i32);

impl Signal {
    /// Terminal hang-up. By convention, a daemon reloads its configuration.
    pub const HUP: Self = Self(sys::SIGHUP);
    /// Ctrl-C.
    pub const INT: Self = Self(sys::SIGINT);
    /// Ctrl-\\.
    pub const QUIT: Self = Self(sys::SIGQUIT);
    /// Terminates a process immediately. It can be sent, but not watched.
    pub const KILL: Self = Self(sys::SIGKILL);
    /// User-defined.
    pub const USR1: Self = Self(sys::SIGUSR1);
    /// User-defined.
    pub const USR2: Self = Self(sys::SIGUSR2);
    /// A write to a pipe or socket that has no reader.
    pub const PIPE: Self = Self(sys::SIGPIPE);
    /// An `alarm` has expired.
    pub const ALRM: Self = Self(sys::SIGALRM);
    /// A request to terminate.
    pub const TERM: Self = Self(sys::SIGTERM);
    /// A child has exited or been stopped.
    pub const CHLD: Self = Self(sys::SIGCHLD);
    /// Resumes a suspended process.
    pub const CONT: Self = Self(sys::SIGCONT);
    /// Suspends a process. It can be sent, but not watched.
    pub const STOP: Self = Self(sys::SIGSTOP);
    /// Ctrl-Z.
    pub const TSTP: Self = Self(sys::SIGTSTP);
    /// The terminal's size has changed.
    pub const WINCH: Self = Self(sys::SIGWINCH);

    /// The signal with this number. An invalid number causes an error when it is used.
    pub const fn from_raw(number: i32) -> Self {
        Self(number)
    }

    /// Returns the signal number.
    pub const fn as_raw(self) -> i32 {
        self.0
    }
}

impl fmt::Display for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match sys::get_name(self.0) {
            Some(name) => f.pad(name),
            None => write!(f, "signal {}", self.0),
        }
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
