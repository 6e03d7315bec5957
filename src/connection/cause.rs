//! Close causes, and the errors that are made from them.

use std::error::Error;
use std::fmt;
use std::io::{self, ErrorKind};
use std::time::Duration;

/// Why a connection has closed. If several things failed, the first is the cause.
#[derive(Debug)]
#[non_exhaustive]
pub enum CloseCause {
    /// This side closed first, and the peer received all output.
    Closed,
    /// The peer sent EOF first, and received all output.
    PeerClosed,
    /// This side called `abort`.
    Aborted,
    /// Its server, its client or its loop was dropped.
    Dropped,
    /// A read or a write failed, as when the peer resets the connection. A TLS stream that ends
    /// without `close_notify` gives `UnexpectedEof`.
    Io(io::Error),
    /// The handler returned this error.
    HandlerFailed(io::Error),
    /// The handler panicked with this message.
    HandlerPanicked(String),
    /// The TLS handshake failed. For a protocol error, the inner error is a `rustls::Error`.
    HandshakeFailed(io::Error),
    /// The TLS handshake did not complete within this timeout.
    HandshakeTimeout(Duration),
    /// The unconsumed input exceeded this `input_limit`, in bytes.
    InputLimit(usize),
    /// The queued output exceeded this `output_limit`, in bytes.
    OutputLimit(usize),
    /// The server's buffers exceeded this `memory_limit`, in bytes, and this connection held the most.
    MemoryLimit(usize),
    /// The peer made no progress for the idle timeout.
    IdleTimeout,
    /// A graceful close or a shutdown timed out, so the peer may lack output.
    CloseTimeout,
}

impl CloseCause {
    /// Whether it is [`Closed`](Self::Closed) or [`PeerClosed`](Self::PeerClosed).
    pub fn is_clean(&self) -> bool {
        matches!(self, Self::Closed | Self::PeerClosed)
    }

    /// Like `clone`, which `io::Error` lacks.
    pub(super) fn duplicate(&self) -> Self {
        match *self {
            Self::Closed => Self::Closed,
            Self::PeerClosed => Self::PeerClosed,
            Self::Aborted => Self::Aborted,
            Self::Dropped => Self::Dropped,
            Self::Io(ref error) => Self::Io(duplicate_error(error)),
            Self::HandlerFailed(ref error) => Self::HandlerFailed(duplicate_error(error)),
            Self::HandlerPanicked(ref message) => Self::HandlerPanicked(message.clone()),
            Self::HandshakeFailed(ref error) => Self::HandshakeFailed(duplicate_error(error)),
            Self::HandshakeTimeout(timeout) => Self::HandshakeTimeout(timeout),
            Self::InputLimit(limit) => Self::InputLimit(limit),
            Self::OutputLimit(limit) => Self::OutputLimit(limit),
            Self::MemoryLimit(limit) => Self::MemoryLimit(limit),
            Self::IdleTimeout => Self::IdleTimeout,
            Self::CloseTimeout => Self::CloseTimeout,
        }
    }
}

impl fmt::Display for CloseCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Closed => f.write_str("closed by this side"),
            Self::PeerClosed => f.write_str("closed by the peer"),
            Self::Aborted => f.write_str("aborted by this side"),
            Self::Dropped => f.write_str("its server, client or loop was dropped"),
            Self::Io(error) => error.fmt(f),
            Self::HandlerFailed(error) => write!(f, "the handler failed: {error}"),
            Self::HandlerPanicked(message) => f.write_str(message),
            Self::HandshakeFailed(error) => write!(f, "the TLS handshake failed: {error}"),
            Self::HandshakeTimeout(timeout) => {
                write!(f, "the TLS handshake exceeded handshake_timeout={timeout:?}")
            }
            Self::InputLimit(limit) => {
                write!(f, "unconsumed input exceeded input_limit={limit} bytes")
            }
            Self::OutputLimit(limit) => {
                write!(f, "queued output exceeded output_limit={limit} bytes")
            }
            Self::MemoryLimit(limit) => {
                write!(f, "the server's buffers exceeded memory_limit={limit} bytes")
            }
            Self::IdleTimeout => f.write_str("the idle timeout elapsed"),
            Self::CloseTimeout => f.write_str("the close timeout elapsed"),
        }
    }
}

impl Error for CloseCause {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::HandlerFailed(error) | Self::HandshakeFailed(error) => Some(error),
            Self::Io(error) => error.source(),
            _ => None,
        }
    }
}

impl From<CloseCause> for io::Error {
    fn from(cause: CloseCause) -> Self {
        use CloseCause::*;
        let kind = match cause {
            Io(error) | HandlerFailed(error) => return error,
            HandshakeFailed(ref error) => error.kind(),
            Closed | PeerClosed => ErrorKind::NotConnected,
            Aborted | Dropped => ErrorKind::ConnectionAborted,
            InputLimit(_) | OutputLimit(_) | MemoryLimit(_) => ErrorKind::QuotaExceeded,
            IdleTimeout | CloseTimeout | HandshakeTimeout(_) => ErrorKind::TimedOut,
            HandlerPanicked(_) => ErrorKind::Other,
        };
        Self::new(kind, cause)
    }
}

#[cold]
pub(super) fn make_send_error(cause: Option<&CloseCause>) -> io::Error {
    make_broken_pipe_error("the connection is closed for sending", cause)
}

#[cold]
pub(super) fn make_lost_output_error(cause: Option<&CloseCause>) -> io::Error {
    make_broken_pipe_error("the connection ended with output unsent", cause)
}

fn make_broken_pipe_error(message: &str, cause: Option<&CloseCause>) -> io::Error {
    let message = cause.map_or_else(|| message.into(), |cause| format!("{message}: {cause}"));
    io::Error::new(ErrorKind::BrokenPipe, message)
}

/// Returns an error with the same OS code, or the same kind, message and chain of sources, for a
/// second recipient.
pub(crate) fn duplicate_error(error: &io::Error) -> io::Error {
    match (error.raw_os_error(), error.get_ref()) {
        (Some(code), _) => io::Error::from_raw_os_error(code),
        (None, Some(inner)) => io::Error::new(error.kind(), duplicate_dyn_error(inner)),
        (None, None) => io::Error::new(error.kind(), error.to_string()),
    }
}

/// Preserves the types that this crate can copy, so that callers can still downcast to them.
fn duplicate_dyn_error(error: &(dyn Error + 'static)) -> Box<dyn Error + Send + Sync> {
    #[cfg(feature = "rustls")]
    if let Some(error) = error.downcast_ref::<rustls::Error>() {
        return Box::new(error.clone());
    }
    if let Some(error) = error.downcast_ref::<io::Error>() {
        Box::new(duplicate_error(error))
    } else if let Some(cause) = error.downcast_ref::<CloseCause>() {
        Box::new(cause.duplicate())
    } else {
        let source = error.source().map(duplicate_dyn_error);
        Box::new(ErrorSnapshot { message: error.to_string(), source })
    }
}

/// The message and the sources of an error that cannot be cloned.
struct ErrorSnapshot {
    message: String,
    source: Option<Box<dyn Error + Send + Sync>>,
}

impl fmt::Display for ErrorSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for ErrorSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.message, f)
    }
}

impl Error for ErrorSnapshot {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}
