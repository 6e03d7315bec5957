//! Errors that name the operation that failed.

use std::error::Error;
use std::fmt::{self, Display};
use std::io;

/// Formats `error` as "cannot `action` `subject`: ...". The result has the kind of `error`, and
/// returns it from `source`.
#[cold]
pub(crate) fn add_context(action: &str, subject: impl Display, error: io::Error) -> io::Error {
    wrap_error(format!("cannot {action} {subject}: {error}"), error)
}

/// Returns an error that displays `message`, with the kind of `source`.
pub(crate) fn wrap_error(message: String, source: io::Error) -> io::Error {
    io::Error::new(source.kind(), ContextError { message, source })
}

struct ContextError {
    message: String,
    source: io::Error,
}

impl Display for ContextError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

/// `unwrap` and a failing `main` print this form, and `message` already describes `source`.
impl fmt::Debug for ContextError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, f)
    }
}

impl Error for ContextError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.source)
    }
}
