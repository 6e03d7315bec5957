//! The I/O of a connection: a TCP or Unix socket, with or without TLS.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use bytes::BytesMut;

use super::PeerAddr;
use super::tls::TlsSession;
use crate::sys::socket::{self, RecvMode};
use crate::sys::stream::{self, SendQueue};

/// The size of each read of a file that cannot be sent by `sendfile`.
const FILE_COPY_BYTES: usize = 64 << 10;

/// A connected, non-blocking stream socket that is not yet registered with a loop.
pub(crate) struct Socket {
    pub(crate) fd: OwnedFd,
    pub(crate) peer: PeerAddr,
}

impl Socket {
    /// Closes the socket, with a reset if it is TCP.
    pub(crate) fn reject(self) {
        if let PeerAddr::Ip(_) = self.peer {
            stream::reset_tcp(self.fd.as_fd());
        }
    }
}

/// The result of one read.
#[derive(Clone, Copy)]
pub(super) struct Received {
    /// The bytes read from the socket. With TLS this differs from the plaintext length.
    pub(super) socket_bytes: usize,
    /// The read did not fill its buffer.
    pub(super) is_short: bool,
    pub(super) is_eof: bool,
}

impl Received {
    /// Interprets the result of a `recv` into a buffer of `capacity` bytes.
    #[inline]
    pub(super) fn from_recv(result: io::Result<usize>, capacity: usize) -> io::Result<Self> {
        let is_eof = matches!(result, Ok(0));
        let socket_bytes = ignore_would_block(result)?;
        Ok(Self { socket_bytes, is_short: socket_bytes < capacity, is_eof })
    }
}

/// A connection's socket and TLS session, borrowed for an operation. Its writes return the number
/// of bytes accepted, which is zero if the socket is full.
pub(super) struct Transport<'a> {
    socket: BorrowedFd<'a>,
    tls: Option<&'a mut TlsSession>,
}

impl<'a> Transport<'a> {
    #[inline]
    pub(super) fn new(socket: BorrowedFd<'a>, tls: Option<&'a mut TlsSession>) -> Self {
        Self { socket, tls }
    }

    /// Reads once, and appends to `buffer`. With TLS it can append and also return an error.
    #[inline]
    pub(super) fn receive(&mut self, buffer: &mut BytesMut) -> io::Result<Received> {
        if let Some(tls) = &mut self.tls {
            return tls.receive(self.socket, buffer);
        }
        let capacity = buffer.capacity() - buffer.len();
        Received::from_recv(stream::recv_appending(self.socket, buffer), capacity)
    }

    /// Whether the receive queue holds data.
    pub(super) fn has_unread_input(&self) -> io::Result<bool> {
        Ok(ignore_would_block(socket::recv(self.socket, &mut [0], RecvMode::Peek))? > 0)
    }

    pub(super) fn get_unread_bytes(&self) -> usize {
        stream::get_receive_queue_len(self.socket)
    }

    #[inline]
    pub(super) fn send(&mut self, data: &[u8]) -> io::Result<usize> {
        match &mut self.tls {
            Some(tls) => tls.send(self.socket, &[IoSlice::new(data)]),
            None => ignore_would_block(socket::send(self.socket, data)),
        }
    }

    pub(super) fn send_vectored(&mut self, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        match (&mut self.tls, slices) {
            (Some(tls), _) => tls.send(self.socket, slices),
            (None, [slice]) => ignore_would_block(socket::send(self.socket, slice)),
            (None, _) => ignore_would_block(socket::send_vectored(self.socket, slices)),
        }
    }

    /// Sends at most `len` bytes of `file` from `offset`.
    pub(super) fn send_file(&mut self, file: &File, offset: u64, len: usize) -> io::Result<usize> {
        let truncated = || {
            let message = format!("a queued file was truncated: it has no data at offset {offset}");
            Err(io::Error::new(ErrorKind::UnexpectedEof, message))
        };
        if self.tls.is_none()
            && let Some(result) = stream::send_file(self.socket, file, offset, len)
        {
            return if let Ok(0) = result { truncated() } else { ignore_would_block(result) };
        }
        let mut chunk = vec![0; len.min(FILE_COPY_BYTES)];
        match file.read_at(&mut chunk, offset)? {
            0 => truncated(),
            count => self.send(&chunk[..count]),
        }
    }

    /// Writes pending TLS records. Returns the number of bytes written.
    #[inline]
    pub(super) fn flush_records(&mut self) -> io::Result<usize> {
        self.tls.as_mut().map_or(Ok(0), |tls| tls.flush(self.socket))
    }

    /// Whether TLS records are waiting for space in the socket.
    #[inline]
    pub(super) fn has_pending_records(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_pending_records())
    }

    /// Ends the output, with TLS `close_notify` if `is_complete`. Returns false if the socket is
    /// full, in which case it must be called again.
    pub(super) fn send_eof(&mut self, is_complete: bool) -> io::Result<bool> {
        if let (Some(tls), true) = (&mut self.tls, is_complete) {
            tls.queue_close_notify();
        }
        self.flush_records()?;
        if self.has_pending_records() {
            return Ok(false);
        }
        // After a reset `shutdown` returns `ENOTCONN`, and `SO_ERROR` holds the reason.
        socket::shutdown(self.socket, Shutdown::Write)
            .map_err(|error| self.take_error().unwrap_or(error))?;
        Ok(true)
    }

    /// Ends the connection for the peer even if another fd refers to the socket.
    pub(super) fn disconnect(&self) {
        // This fails only if the connection has ended already.
        let _ = socket::shutdown(self.socket, Shutdown::Both);
    }

    /// Resets a TCP connection.
    pub(super) fn reset(&self) {
        stream::reset_tcp(self.socket);
    }

    pub(super) fn take_error(&self) -> Option<io::Error> {
        socket::take_error(self.socket).unwrap_or_else(Some)
    }

    /// Returns the length of the kernel's send queue, or zero if the platform does not report it.
    pub(super) fn get_send_queue_len(&self, queue: SendQueue) -> u64 {
        stream::get_send_queue_len(self.socket, queue).unwrap_or(0)
    }
}

/// Converts `WouldBlock` to a transfer of zero bytes.
#[inline]
pub(super) fn ignore_would_block(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}
