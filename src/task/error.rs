//! Why a task ended without an output, and how its panics are kept from affecting other code.

use std::any::Any;
use std::error::Error;
use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Poll;
use std::{fmt, io};

use crate::event_loop::{EventLoop, Failure, Kind};
use crate::util::{SourceLocation, report_error, suppress_panic};

/// The task panicked, or it was cancelled: aborted, or dropped with its loop.
pub struct JoinError {
    /// `None` if it was cancelled.
    panic: Option<Box<Failure>>,
}

impl JoinError {
    pub(super) const CANCELLED: Self = Self { panic: None };

    #[cold]
    pub(super) fn from_panic(location: SourceLocation, payload: Box<dyn Any + Send>) -> Self {
        Self { panic: Some(Box::new(Failure::from_panic(Kind::Task, location, payload))) }
    }

    /// Reports a panic that no handle is left to return.
    #[cold]
    pub(super) fn report_unjoined(self) {
        match (self.panic, EventLoop::current()) {
            (Some(failure), Some(event_loop)) => event_loop.supervisor().record_failure(*failure),
            (Some(failure), None) => report_error(failure),
            (None, _) => {}
        }
    }

    /// Whether the task was aborted, or dropped with its loop.
    pub fn is_cancelled(&self) -> bool {
        self.panic.is_none()
    }

    /// Whether the task panicked, while it was polled or dropped.
    pub fn is_panic(&self) -> bool {
        self.panic.is_some()
    }

    /// The panic's payload, for [`std::panic::resume_unwind`].
    ///
    /// # Panics
    ///
    /// If the task was cancelled.
    #[track_caller]
    pub fn into_panic(self) -> Box<dyn Any + Send> {
        self.try_into_panic().expect("the task did not panic")
    }

    /// The panic's payload.
    ///
    /// # Errors
    ///
    /// The error itself, if the task was cancelled.
    pub fn try_into_panic(self) -> Result<Box<dyn Any + Send>, Self> {
        self.panic.and_then(|failure| failure.into_panic().ok()).ok_or(Self::CANCELLED)
    }
}

/// Polls a task's future, or cancels it if there is no `poll`. Unless that returns `Pending`, calls
/// `drop_future` exactly once. The first panic in either becomes the result.
#[inline(always)]
pub(super) fn poll_to_completion<T>(
    location: SourceLocation,
    poll: Option<impl FnOnce() -> Poll<T>>,
    drop_future: impl Fn() + Copy,
) -> Poll<Result<T, JoinError>> {
    let polled = catch_unwind(AssertUnwindSafe(|| {
        // The future is dropped during the unwinding, so that its guards see `thread::panicking`.
        let guard = DropGuard::new(drop_future, suppress_panic);
        let polled = poll.map_or(Poll::Ready(None), |poll| poll().map(Some));
        DropGuard::dismiss(guard);
        polled
    }));
    let output = match polled {
        Ok(Poll::Pending) => return Poll::Pending,
        Ok(Poll::Ready(output)) => output,
        Err(payload) => return Poll::Ready(Err(JoinError::from_panic(location, payload))),
    };
    Poll::Ready(match catch_unwind(AssertUnwindSafe(drop_future)) {
        Ok(()) if let Some(output) = output => Ok(output),
        Ok(()) => Err(JoinError::CANCELLED),
        Err(payload) => {
            suppress_panic(|| drop(output));
            Err(JoinError::from_panic(location, payload))
        }
    })
}

/// Drops a result that no handle has taken. Reports the task's panic, or one from the destructor.
#[inline]
pub(super) fn drop_unjoined_result<T>(result: Result<T, JoinError>, location: SourceLocation) {
    let dropped = result.and_then(|output| {
        catch_unwind(AssertUnwindSafe(|| drop(output)))
            .map_err(|payload| JoinError::from_panic(location, payload))
    });
    dropped.unwrap_or_else(JoinError::report_unjoined);
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.panic {
            Some(failure) => failure.fmt(f),
            None => f.write_str("the task was cancelled"),
        }
    }
}

impl fmt::Debug for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinError({self})")
    }
}

impl Error for JoinError {}

impl From<JoinError> for io::Error {
    fn from(error: JoinError) -> Self {
        Self::other(error)
    }
}
