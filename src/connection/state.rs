//! The data of a connection. Every idle connection pays for each byte of `Inner`.

use std::cell::{Cell, RefCell};
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;

use bitflags::bitflags;

use super::input::Input;
use super::linger::CloseTimer;
use super::mailbox::Mailbox;
use super::memory::MemoryUsage;
use super::output::Output;
use super::peer::PackedPeer;
use super::reader::ReadState;
use super::stream::StreamState;
use super::tls::TlsSession;
use super::transport::Transport;
use super::writer::WriteState;
use super::{CloseCause, ConnectionSet, Handler};
use crate::reactor::clock::Timestamp;
use crate::util::Event;
use crate::{ChannelId, TimerId};

pub(super) struct Inner {
    pub(super) set: Rc<ConnectionSet>,
    pub(super) channel: ChannelId,
    pub(super) peer: PackedPeer,
    pub(super) flags: Cell<Flags>,
    /// `None` during a call, and after `on_close`.
    pub(super) handler: Cell<Option<Box<dyn Handler>>>,
    pub(super) state: RefCell<State>,
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.set.driver().peers().remove(self.peer);
    }
}

/// The lifecycle of a connection as a whole.
#[derive(Clone, Copy)]
pub(super) struct Flags(u8);

bitflags! {
    impl Flags: u8 {
        /// It is in the driver's queue.
        const SCHEDULED = 1;
        /// The TLS handshake has not succeeded. It stays set after a failure.
        const HANDSHAKING = 1 << 1;
        /// `on_connect` must be called.
        const CONNECT_DUE = 1 << 2;
        /// `on_shutdown` must be called.
        const SHUTDOWN_DUE = 1 << 3;
        /// Handles that are created now are reply handles.
        const REPLYING = 1 << 4;
        const CLOSE_AFTER_REPLIES = 1 << 5;
        /// `on_close` has been called.
        const FINALIZED = 1 << 6;
    }
}

pub(super) struct State {
    /// `None` once the connection is closed.
    pub(super) socket: Option<OwnedFd>,
    pub(super) reader: ReadState,
    pub(super) writer: WriteState,
    /// `None` if the queue is empty.
    pub(super) output: Option<Box<Output>>,
    pub(super) cold: Option<Box<ColdState>>,
    /// When the peer last made progress. Updated only if there is an idle timeout.
    pub(super) active_at: Timestamp,
}

/// State that an idle plaintext connection with a `Handler` does not need.
#[derive(Default)]
#[repr(C)] // The fields that every read and write tests share the first cache line.
pub(super) struct ColdState {
    pub(super) tls: Option<Box<TlsSession>>,
    pub(super) mailbox: Option<Arc<Mailbox>>,
    pub(super) close_timer: Option<Box<CloseTimer>>,
    pub(super) waiters: Option<Rc<Waiters>>,
    pub(super) memory: MemoryUsage,
    pub(super) stream: Option<StreamState>,
    /// Input that the handler has not consumed.
    pub(super) input: Option<Input>,
    /// The bytes that are still to be delivered after `close_after_replies`, or zero.
    pub(super) input_allowance: usize,
    /// The live `Connection` handles that delay `close_after_replies`.
    pub(super) reply_handle_count: usize,
    /// The length of the kernel's send queue at the last idle check.
    pub(super) send_queue_sample: u64,
    pub(super) handshake_timer: Option<TimerId>,
    /// The first failure. A clean close has none.
    pub(super) cause: Option<CloseCause>,
}

impl ColdState {
    /// Whether it belongs to a stream with no memory to account for and no other thread to inform.
    #[inline]
    pub(super) fn is_idle_stream(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.buffer_bytes() == 0)
            && self.tls.as_ref().is_none_or(|tls| tls.buffered_bytes() == 0)
            && self.memory == MemoryUsage::NONE
            && self.mailbox.is_none()
    }
}

#[derive(Default)]
pub(super) struct Waiters {
    pub(super) drained: Event,
    pub(super) closed: Event,
    pub(super) connected: Event,
    pub(super) shutdown: Event,
}

impl State {
    pub(super) fn new(socket: OwnedFd) -> Self {
        Self {
            socket: Some(socket),
            reader: ReadState::default(),
            writer: WriteState::default(),
            output: None,
            cold: None,
            active_at: Timestamp::default(),
        }
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.socket.is_none()
    }

    /// `None` once the connection is closed.
    #[inline]
    pub(super) fn transport(&mut self) -> Option<Transport<'_>> {
        self.transport_and_output().0
    }

    #[inline]
    pub(super) fn transport_and_output(&mut self) -> (Option<Transport<'_>>, Option<&mut Output>) {
        let tls = self.cold.as_mut().and_then(|cold| cold.tls.as_deref_mut());
        let transport = self.socket.as_ref().map(|socket| Transport::new(socket.as_fd(), tls));
        (transport, self.output.as_deref_mut())
    }

    /// The accepted bytes that have not been written to the socket.
    #[inline]
    pub(super) fn queued_bytes(&self) -> u64 {
        let tls = self.writer.is_blocked().then(|| self.tls()).flatten();
        self.output.as_ref().map_or(0, |output| output.len())
            + tls.map_or(0, TlsSession::pending_bytes)
    }

    /// The queued bytes that are in memory, as opposed to files.
    #[inline]
    pub(super) fn buffered_output_bytes(&self) -> usize {
        self.output.as_ref().map_or(0, |output| output.buffered_bytes())
    }

    pub(super) fn cold(&mut self) -> &mut ColdState {
        self.cold.get_or_insert_default()
    }

    #[inline]
    pub(super) fn tls(&self) -> Option<&TlsSession> {
        self.cold.as_ref()?.tls.as_deref()
    }

    #[inline]
    pub(super) fn mailbox(&self) -> Option<&Arc<Mailbox>> {
        self.cold.as_ref()?.mailbox.as_ref()
    }

    #[inline]
    pub(super) fn stream(&mut self) -> Option<&mut StreamState> {
        self.cold.as_mut()?.stream.as_mut()
    }

    #[inline]
    pub(super) fn is_stream(&self) -> bool {
        self.cold.as_ref().is_some_and(|cold| cold.stream.is_some())
    }

    #[inline]
    pub(super) fn close_timer(&mut self) -> Option<&mut CloseTimer> {
        self.cold.as_mut()?.close_timer.as_deref_mut()
    }

    pub(super) fn cause(&self) -> Option<&CloseCause> {
        self.cold.as_ref()?.cause.as_ref()
    }

    /// The cause to report if nothing has failed.
    pub(super) fn clean_cause(&self) -> CloseCause {
        if self.reader.has_peer_closed_first() {
            CloseCause::PeerClosed
        } else {
            CloseCause::Closed
        }
    }

    #[inline]
    pub(super) fn waiters(&self) -> Option<Rc<Waiters>> {
        self.cold.as_ref()?.waiters.clone()
    }

    pub(super) fn has_buffered_input(&self) -> bool {
        self.cold.as_ref().is_some_and(|cold| cold.input.is_some())
    }

    #[inline]
    pub(super) fn take_input(&mut self) -> Input {
        self.cold.as_mut().and_then(|cold| cold.input.take()).unwrap_or_default()
    }

    /// Frees the cold state if none of it is in use.
    #[inline]
    pub(super) fn release_cold_state(&mut self) {
        let Some(cold) = &mut self.cold else { return };
        cold.waiters.take_if(|waiters| Rc::strong_count(waiters) == 1);
        if let ColdState {
            tls: None,
            mailbox: None,
            close_timer: None,
            waiters: None,
            memory: MemoryUsage::NONE,
            stream: None,
            input: None,
            input_allowance: 0,
            reply_handle_count: 0,
            send_queue_sample: 0,
            handshake_timer: None,
            cause: None,
        } = **cold
        {
            self.cold = None;
        }
    }
}
