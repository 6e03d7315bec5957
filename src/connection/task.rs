//! The task that `serve_async` runs for each connection.

use std::io::{self, ErrorKind};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::{Buffer, CloseCause, Connection, Handler, Stream};
use crate::util::add_context;
use crate::util::key::Key;
use crate::{EventLoop, Kind};

/// Spawns the future that `F` returns for the connection's [`Stream`].
pub(crate) struct AsyncHandler<F>(pub(crate) F);

impl<F, Fut> Handler for AsyncHandler<F>
where
    F: FnMut(Stream) -> Fut + 'static,
    Fut: Future<Output = io::Result<()>> + 'static,
{
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        let future = (self.0)(Stream::new(conn));
        let key = conn.set().insert_task(conn);
        let guard = TaskGuard { conn: conn.clone_untracked(), key, is_finished: false };
        let task = ConnectionTask { future, guard };
        let handle = crate::task::spawn_at(task, conn.location());
        conn.set().set_task_handle(key, handle);
        Ok(())
    }

    /// The engine does not deliver input to the handler of a stream.
    fn on_message(&mut self, _: &Connection, _: &mut Buffer) -> io::Result<()> {
        Ok(())
    }

    fn on_shutdown(&mut self, conn: &Connection) -> io::Result<()> {
        conn.notify_stream_of_shutdown();
        Ok(())
    }

    /// No task exists to observe a failed handshake, so it is reported to the loop.
    fn on_close(&mut self, conn: &Connection, cause: CloseCause) {
        match &cause {
            // A health check connects and closes.
            CloseCause::HandshakeFailed(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            CloseCause::HandshakeFailed(_) | CloseCause::HandshakeTimeout(_) => {
                let error = add_context("serve", conn.peer(), cause.into());
                EventLoop::expect_current().supervisor().record_error(
                    Kind::Connection,
                    conn.location(),
                    error,
                );
            }
            _ => {}
        }
    }
}

pin_project! {
    /// An async block would store `future` twice.
    struct ConnectionTask<Fut> {
        #[pin]
        future: Fut,
        guard: TaskGuard,
    }
}

struct TaskGuard {
    conn: Connection,
    key: Key,
    is_finished: bool,
}

impl<Fut: Future<Output = io::Result<()>>> Future for ConnectionTask<Fut> {
    type Output = ();

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let this = self.project();
        match catch_unwind(AssertUnwindSafe(|| this.future.poll(cx))) {
            Ok(Poll::Pending) => return Poll::Pending,
            Ok(Poll::Ready(result)) => this.guard.finish(Ok(result)),
            Err(payload) => this.guard.finish(Err(payload)),
        }
        Poll::Ready(())
    }
}

impl TaskGuard {
    /// On success the connection closes when its `Stream` is dropped. That is normally now, but an
    /// HTTP upgrade moves the stream to another task.
    fn finish(&mut self, result: std::thread::Result<io::Result<()>>) {
        self.is_finished = true;
        let has_failed = self.conn.state().cause().is_some();
        match result {
            Ok(Ok(())) => {}
            // The task has propagated the failure of its connection, perhaps wrapped by a library.
            Ok(Err(error)) if has_failed => {
                self.conn.close_after_failure(CloseCause::HandlerFailed(error))
            }
            _ => EventLoop::with_current(|event_loop| {
                self.conn.record_handler_failure(event_loop, result)
            }),
        }
    }
}

impl Drop for TaskGuard {
    fn drop(&mut self) {
        // The output of a cancelled task may be incomplete, so it must not end with a clean close.
        if !self.is_finished {
            self.conn.flush_and_terminate(CloseCause::Dropped);
        }
        self.conn.set().remove_task(self.key);
    }
}
