//! A connection's handle for other threads.

use std::fs::File;
use std::mem::DropGuard;
use std::net::SocketAddr;
use std::ops::RangeBounds;
use std::sync::{Arc, MutexGuard};
use std::{fmt, io};

use bytes::Bytes;

use super::cause::{make_lost_output_error, make_send_error};
use super::driver::ConnectionDriver;
use super::mailbox::{CloseRequest, Commands, Mailbox};
use super::output::{Output, Segment};
use super::state::{Flags, State};
use super::{CloseCause, Connection, ConnectionId};
use crate::task::budget;
use crate::{EventLoop, Remote, Stopped};

/// A [`Connection`] for any thread. No method waits for the loop.
///
/// Each send is contiguous in the output. One thread's sends, calls and close requests take effect
/// in order. An accepted send precedes the EOF of any later shutdown or close. A handle that is
/// created during `on_message` is a [reply handle](Connection#reply-handles).
///
/// ```
/// use std::io;
/// use handbell::tcp::{Buffer, Connection, Handler};
///
/// struct Checksum;
///
/// impl Handler for Checksum {
///     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
///         let (conn, job) = (conn.remote(), input.split());
///         std::thread::spawn(move || conn.send([job.iter().fold(0, |sum, byte| sum ^ byte)]));
///         Ok(())
///     }
/// }
/// ```
pub struct RemoteConnection {
    mailbox: Arc<Mailbox>,
    remote: Remote,
    id: ConnectionId,
    peer_addr: SocketAddr,
    output_limit: usize,
    is_reply_handle: bool,
}

impl Connection {
    /// Returns a handle to this connection for other threads.
    pub fn remote(&self) -> RemoteConnection {
        let state = &mut *self.state();
        let mailbox = state.mailbox().cloned().unwrap_or_else(|| {
            let mailbox = Arc::new(state.create_mailbox());
            if !state.is_closed() {
                state.cold().mailbox = Some(Arc::clone(&mailbox));
                self.driver().set_addressable(self, true);
            }
            mailbox
        });
        let is_reply_handle = self.derives_reply_handles();
        if is_reply_handle {
            mailbox.lock().add_reply_handle();
        }
        RemoteConnection {
            mailbox,
            remote: self.set().remote().clone(),
            id: self.id(),
            peer_addr: self.peer_addr(),
            output_limit: self.settings().output_limit,
            is_reply_handle,
        }
    }

    /// Applies the sends and the close request that other threads have queued.
    #[inline]
    pub(super) fn apply_remote_commands(&self) {
        if self.state().mailbox().is_some() {
            self.apply_ready_batch();
        }
    }

    fn apply_ready_batch(&self) {
        let request = self.take_remote_output(&mut self.state(), false);
        match request {
            None => {}
            Some(CloseRequest::Shutdown) => self.shutdown(),
            Some(CloseRequest::Close) => self.close(),
            Some(CloseRequest::Abort) => self.abort(),
            Some(CloseRequest::OutputLimit) => {
                self.terminate(CloseCause::OutputLimit(self.settings().output_limit));
            }
        }
    }

    /// Refuses further sends from other threads, and queues those that were accepted.
    pub(super) fn close_mailbox(&self, state: &mut State) {
        self.take_remote_output(state, true);
    }

    fn take_remote_output(&self, state: &mut State, close: bool) -> Option<CloseRequest> {
        let mailbox = Arc::clone(state.mailbox()?);
        let mut commands = mailbox.lock();
        commands.take_output(close, |output| {
            self.get_output(state).append(output);
            state.writer.record_send();
            state.store_queue_size(&mailbox);
            self.schedule();
        })
    }

    /// Runs the oldest call from `queue_in_loop`, in order with the commands around it.
    fn run_remote_call(&self, mailbox: &Mailbox) {
        self.apply_remote_commands();
        let call = mailbox.lock().start_call();
        self.replace_flag(Flags::REPLYING, true);
        let _guard = DropGuard::new((), |()| {
            self.replace_flag(Flags::REPLYING, false);
            mailbox.lock().finish_call();
            self.apply_remote_commands();
            self.schedule();
        });
        if let (Some(call), false) = (call, self.is_closed()) {
            call(self);
        }
    }
}

impl RemoteConnection {
    /// As [`Connection::send`].
    ///
    /// # Errors
    ///
    /// As for [`Connection::send`]. Output that has not reached the loop counts toward the limit.
    #[track_caller]
    pub fn send(&self, data: impl AsRef<[u8]>) -> io::Result<()> {
        let data = data.as_ref();
        self.push_output(|output| output.copy(data))
    }

    /// As [`Connection::send_bytes`].
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    #[track_caller]
    pub fn send_bytes(&self, data: impl Into<Bytes>) -> io::Result<()> {
        self.send_segment(Segment::External(data.into()))
    }

    /// As [`Connection::send_file`].
    ///
    /// # Errors
    ///
    /// As for [`Connection::send_file`].
    #[track_caller]
    pub fn send_file(
        &self,
        file: impl Into<Arc<File>>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<()> {
        self.send_segment(Segment::from_file(file.into(), range)?)
    }

    /// As [`Connection::drained`], on any executor.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if the connection has failed or closed with output unsent.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn drained(&self) -> io::Result<()> {
        budget::consume_budget().await;
        if self.mailbox.wait_until_drained().await {
            Ok(())
        } else {
            Err(make_lost_output_error(None))
        }
    }

    /// As [`Connection::shutdown`].
    #[track_caller]
    pub fn shutdown(&self) {
        self.push_request(self.mailbox.lock(), CloseRequest::Shutdown);
    }

    /// As [`Connection::close`].
    #[track_caller]
    pub fn close(&self) {
        self.push_request(self.mailbox.lock(), CloseRequest::Close);
    }

    /// As [`Connection::abort`], when the loop applies it.
    #[track_caller]
    pub fn abort(&self) {
        self.push_request(self.mailbox.lock(), CloseRequest::Abort);
    }

    /// As [`Connection::is_open`].
    pub fn is_open(&self) -> bool {
        !self.mailbox.lock().is_closed()
    }

    /// As [`Connection::queued_bytes`].
    pub fn queued_bytes(&self) -> u64 {
        self.mailbox.get_queued_bytes(&self.mailbox.lock())
    }

    /// As [`Connection::id`].
    pub fn id(&self) -> ConnectionId {
        self.id
    }

    /// As [`Connection::peer_addr`].
    pub fn peer_addr(&self) -> SocketAddr {
        self.peer_addr
    }

    /// Queues `f` on the connection's loop, where it has the full [`Connection`]. If the connection
    /// has closed by then, `f` is dropped.
    ///
    /// # Errors
    ///
    /// [`Stopped`] if the loop has been dropped.
    #[track_caller]
    pub fn queue_in_loop(
        &self,
        f: impl FnOnce(&Connection) + Send + 'static,
    ) -> Result<(), Stopped> {
        let mut commands = self.mailbox.lock();
        if !commands.is_detached() {
            commands.push_call(Box::new(f));
        }
        drop(commands);
        let (mailbox, id) = (Arc::clone(&self.mailbox), self.id);
        self.remote.queue_in_loop(move |event_loop| {
            ConnectionDriver::find(event_loop, id).inspect(|conn| conn.run_remote_call(&mailbox));
        })
    }

    #[track_caller]
    fn send_segment(&self, segment: Segment) -> io::Result<()> {
        if let Some(data) = segment.as_copyable(self.queued_bytes() > 0) {
            return self.send(data);
        }
        // A refused segment is dropped after the lock, because its destructor is user code.
        let mut segment = Some(segment);
        self.push_output(|output| {
            segment.take().into_iter().for_each(|segment| output.push(segment))
        })
    }

    #[track_caller]
    fn push_output(&self, push: impl FnOnce(&mut Output)) -> io::Result<()> {
        let mut commands = self.mailbox.lock();
        if commands.is_closed() {
            return Err(make_send_error(None));
        }
        if self.mailbox.get_backlog(&commands) > self.output_limit {
            self.push_request(commands, CloseRequest::OutputLimit);
            return Err(make_send_error(Some(&CloseCause::OutputLimit(self.output_limit))));
        }
        commands.push_output(push);
        self.notify_loop(commands);
        Ok(())
    }

    #[track_caller]
    fn push_request(&self, mut commands: MutexGuard<'_, Commands>, request: CloseRequest) {
        commands.push_request(request);
        self.notify_loop(commands);
    }

    #[track_caller]
    fn notify_loop(&self, mut commands: MutexGuard<'_, Commands>) {
        if commands.replace_loop_notified(true) {
            return;
        }
        drop(commands);
        let (mailbox, id) = (Arc::clone(&self.mailbox), self.id);
        // A loop that is being dropped refuses the call, but still takes the mailbox's output.
        let _ = self.remote.queue_in_loop(move |event_loop| {
            mailbox.lock().replace_loop_notified(false);
            if let Some(conn) = ConnectionDriver::find(event_loop, id) {
                conn.apply_remote_commands();
                conn.schedule();
            }
        });
    }
}

impl Clone for RemoteConnection {
    fn clone(&self) -> Self {
        let find = |event_loop: &EventLoop| ConnectionDriver::find(event_loop, self.id);
        let is_reply_handle = self.is_reply_handle
            || (EventLoop::try_with_current(find).flatten())
                .is_some_and(|conn| conn.derives_reply_handles());
        if is_reply_handle {
            self.mailbox.lock().add_reply_handle();
        }
        let (mailbox, remote) = (Arc::clone(&self.mailbox), self.remote.clone());
        Self { mailbox, remote, is_reply_handle, ..*self }
    }
}

impl Drop for RemoteConnection {
    fn drop(&mut self) {
        if self.is_reply_handle {
            let mut commands = self.mailbox.lock();
            if commands.remove_reply_handle() {
                self.notify_loop(commands);
            }
        }
    }
}

impl fmt::Debug for RemoteConnection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteConnection")
            .field("peer_addr", &self.peer_addr)
            .field("is_open", &self.is_open())
            .finish()
    }
}
