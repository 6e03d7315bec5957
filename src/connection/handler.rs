//! The `Handler` trait, and the calls to it.

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use super::state::Flags;
use super::{Buffer, CloseCause, Connection, duplicate_error};
use crate::{EventLoop, Failure, Kind};

/// The protocol and the state of one connection, over TCP, a Unix socket or TLS. It stays on its
/// loop's thread.
///
/// Only the loop calls these methods, never from inside one another or from a method of
/// [`Connection`]. If one returns an error or panics, the connection [closes](Connection::close),
/// `on_close` receives that as the cause, and the loop [reports it](crate::EventLoop::on_failure)
/// and continues. After a panic, the queued output is followed by a reset instead of EOF, so that the
/// peer can detect an incomplete reply. A Unix socket has no reset, and TLS omits `close_notify`
/// after either kind of failure.
///
/// ```
/// use std::io;
/// use handbell::tcp::{Buffer, Connection, Handler};
///
/// /// Echoes each line with its number.
/// struct LineCounter(u64);
///
/// impl Handler for LineCounter {
///     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
///         while let Some(end) = input.iter().position(|&byte| byte == b'\n') {
///             self.0 += 1;
///             conn.send(format!("{} ", self.0))?;
///             conn.send(input.split_to(end + 1))?;
///         }
///         Ok(())
///     }
/// }
/// ```
#[expect(unused_variables, reason = "the names are documentation")]
pub trait Handler: 'static {
    /// Input has arrived. Bytes that are left in `input` are passed again with more input, or after
    /// [`resume_reading`](Connection::resume_reading).
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()>;

    /// The connection is established, including any TLS handshake. This is the first call. If the
    /// handshake fails, the only call is `on_close`.
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        Ok(())
    }

    /// Reading has been [resumed](Connection::resume_reading). This is called even if no input is
    /// buffered, and before `on_message` receives any that is.
    fn on_resume(&mut self, conn: &Connection) -> io::Result<()> {
        Ok(())
    }

    /// The peer will send no more. `input` holds the bytes that were never consumed.
    ///
    /// The default is [`close_after_replies`](Connection::close_after_replies).
    fn on_eof(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        conn.close_after_replies();
        Ok(())
    }

    /// The output queue, of `queued` bytes, has exceeded the high-water mark. This is not called
    /// again until the queue has drained.
    fn on_high_water(&mut self, conn: &Connection, queued: u64) -> io::Result<()> {
        Ok(())
    }

    /// All output has been written to the socket. Send the next part of a long stream from here.
    fn on_write_complete(&mut self, conn: &Connection) -> io::Result<()> {
        Ok(())
    }

    /// The [server](crate::tcp::TcpServer::shutdown) or the client is shutting down, and the
    /// connection must close within the shutdown's timeout.
    ///
    /// The default is [`close_after_replies`](Connection::close_after_replies). A handler whose
    /// output never ends should call [`close`](Connection::close) instead.
    fn on_shutdown(&mut self, conn: &Connection) -> io::Result<()> {
        conn.close_after_replies();
        Ok(())
    }

    /// The connection has ended, and its fd is closed. This is called exactly once, even if the loop
    /// is dropped, and then the handler is dropped.
    fn on_close(&mut self, conn: &Connection, cause: CloseCause) {}
}

impl Connection {
    /// Calls `method`, and closes the connection if it fails. Returns false if it failed.
    #[inline]
    pub(super) fn call_handler(
        &self,
        event_loop: &EventLoop,
        method: impl FnOnce(&mut dyn Handler) -> io::Result<()>,
    ) -> bool {
        let slot = &self.inner().handler;
        let Some(mut handler) = slot.take() else { return true };
        let result = catch_unwind(AssertUnwindSafe(|| method(&mut *handler)));
        slot.set(Some(handler));
        let succeeded = matches!(result, Ok(Ok(())));
        if !succeeded {
            self.record_handler_failure(event_loop, result);
        }
        succeeded
    }

    /// Like `call_handler`, for a method in which cloned handles are reply handles.
    #[inline]
    pub(super) fn call_replying_handler(
        &self,
        event_loop: &EventLoop,
        method: impl FnOnce(&mut dyn Handler) -> io::Result<()>,
    ) -> bool {
        self.replace_flag(Flags::REPLYING, true);
        let succeeded = self.call_handler(event_loop, method);
        self.replace_flag(Flags::REPLYING, false);
        succeeded
    }

    /// Reports the error or panic of a handler or a connection's task, and closes the connection.
    #[cold]
    pub(super) fn record_handler_failure(
        &self,
        event_loop: &EventLoop,
        result: thread::Result<io::Result<()>>,
    ) {
        let cause = match result {
            Ok(Ok(())) => return,
            Ok(Err(error)) if self.is_refused_send(&error) => return,
            Ok(Err(error)) => {
                let copy = duplicate_error(&error);
                event_loop.supervisor().record_error(Kind::Connection, self.location(), copy);
                CloseCause::HandlerFailed(error)
            }
            Err(payload) => {
                let failure = Failure::from_panic(Kind::Connection, self.location(), payload);
                let message = failure.to_string();
                event_loop.supervisor().record_failure(failure);
                CloseCause::HandlerPanicked(message)
            }
        };
        self.close_after_failure(cause);
    }

    /// Delivers the queued output, and marks it as incomplete for the peer: TLS omits `close_notify`,
    /// and plain TCP ends with a reset. An earlier cause takes precedence.
    pub(super) fn close_after_failure(&self, cause: CloseCause) {
        let mut state = self.state();
        // A `Handler` returns an error to reject a peer, which expects the reply and then EOF.
        let is_rejection = matches!(cause, CloseCause::HandlerFailed(_)) && !state.is_stream();
        let ends_with_reset = !is_rejection && state.tls().is_none() && !self.is_unix();
        state.writer.mark_incomplete(ends_with_reset);
        if !state.is_closed() && state.cause().is_none() {
            state.cold().cause = Some(cause);
        }
        drop(state);
        self.close();
    }

    /// Whether `error` only propagates a send that was refused because the connection had failed or
    /// was closing. That is not a failure of the handler, and must not discard the remaining input.
    fn is_refused_send(&self, error: &io::Error) -> bool {
        self.apply_remote_commands();
        let mut state = self.state();
        // A task drops its stream as it returns, which is after any send that it made.
        let is_closed_by_drop = state.stream().is_some_and(|stream| stream.is_closed_by_drop());
        error.kind() == ErrorKind::BrokenPipe
            && (state.writer.is_stopped() || state.reader.is_closing() && !is_closed_by_drop)
    }
}
