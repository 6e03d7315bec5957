//! An error or a panic from user code.

use std::any::Any;
use std::error::Error;
use std::panic::Location;
use std::sync::{Mutex, PoisonError};
use std::{fmt, io};

use crate::util::{SourceLocation, lock};

/// A kind of user code that a loop runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(alias = "CallbackKind")]
#[non_exhaustive]
pub enum Kind {
    /// A channel's callback.
    Channel,
    /// A timer's callback.
    Timer,
    /// A queued call.
    Call,
    /// A task's future.
    Task,
    /// A hook, or the failure handler.
    Hook,
    /// A connection's handler.
    Connection,
    /// The tasks of the loop's tokio runtime. The location is the line that enabled that.
    #[cfg(feature = "tokio")]
    TokioTask,
}

/// An error or a panic from user code, with the line that registered that code.
pub struct Failure {
    kind: Kind,
    location: SourceLocation,
    cause: Cause,
}

enum Cause {
    Error(io::Error),
    /// The mutex only makes the payload `Sync`, which `io::Error` requires.
    Panic(Mutex<Box<dyn Any + Send>>),
}

impl Failure {
    pub(crate) fn from_error(kind: Kind, location: SourceLocation, error: io::Error) -> Self {
        Self { kind, location, cause: Cause::Error(error) }
    }

    pub(crate) fn from_panic(
        kind: Kind,
        location: SourceLocation,
        payload: Box<dyn Any + Send>,
    ) -> Self {
        Self { kind, location, cause: Cause::Panic(Mutex::new(payload)) }
    }

    /// The kind of code that failed.
    pub fn kind(&self) -> Kind {
        self.kind
    }

    /// The line that watched the fd, armed the timer, queued the call or spawned the task.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// Whether it panicked, instead of returning an error.
    pub fn is_panic(&self) -> bool {
        self.error().is_none()
    }

    /// The error that it returned, unless it panicked.
    pub fn error(&self) -> Option<&io::Error> {
        match &self.cause {
            Cause::Error(error) => Some(error),
            Cause::Panic(_) => None,
        }
    }

    /// The error that it returned, or one that describes its panic.
    pub fn into_error(self) -> io::Error {
        match self.cause {
            Cause::Error(error) => error,
            Cause::Panic(_) => io::Error::other(self),
        }
    }

    /// The panic's payload, for [`std::panic::resume_unwind`].
    ///
    /// # Errors
    ///
    /// The error that it returned, if it did not panic.
    pub fn into_panic(self) -> io::Result<Box<dyn Any + Send>> {
        match self.cause {
            Cause::Error(error) => Err(error),
            Cause::Panic(payload) => {
                Ok(payload.into_inner().unwrap_or_else(PoisonError::into_inner))
            }
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Channel => "channel",
            Self::Timer => "timer",
            Self::Call => "call",
            Self::Task => "task",
            Self::Hook => "hook",
            Self::Connection => "connection",
            #[cfg(feature = "tokio")]
            Self::TokioTask => "task of the tokio runtime",
        })
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} from {} ", self.kind, self.location)?;
        match &self.cause {
            Cause::Error(error) => write!(f, "failed: {error}"),
            Cause::Panic(payload) => {
                let payload = lock(payload);
                let text = payload.downcast_ref::<String>().map(String::as_str);
                match text.or_else(|| payload.downcast_ref::<&str>().copied()) {
                    Some(text) => write!(f, "panicked: {text}"),
                    None => f.write_str("panicked"),
                }
            }
        }
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Failure({self})")
    }
}

impl Error for Failure {}
