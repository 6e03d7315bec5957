//! A rustls session on a non-blocking socket.

use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use bytes::{BufMut, BytesMut};
use rustix::net::RecvFlags;
use rustls::pki_types::ServerName;
use rustls::{ClientConfig, ClientConnection, Connection, ServerConfig, ServerConnection};

use crate::connection::input::READ_BYTES;
use crate::connection::transport::{Received, ignore_would_block};
use crate::sys::socket;
use crate::util::suppress_panic;

/// The maximum plaintext length of a record.
const RECORD_BYTES: usize = 16 << 10;
/// With the remainder of a partial record, this much ciphertext decrypts to at most `READ_BYTES`.
const CIPHERTEXT_READ_BYTES: usize = READ_BYTES - RECORD_BYTES;
/// The plaintext that is encrypted for one system call.
const ENCRYPT_BYTES: usize = 4 * RECORD_BYTES;
/// The initial size of rustls's buffer for an incomplete record or handshake message.
const MIN_INPUT_BUFFER_BYTES: usize = 4 << 10;
/// The maximum size of that buffer.
const MAX_INPUT_BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
pub(crate) enum TlsConfig {
    Server(Arc<ServerConfig>),
    Client(Arc<ClientConfig>, ServerName<'static>),
}

pub(crate) struct TlsSession {
    rustls: Connection,
    /// The length of the records that rustls held after the last blocked write.
    pending_bytes: u64,
    /// The ciphertext read since the last plaintext or the end of the handshake. It estimates the
    /// input that rustls holds, which rustls does not report.
    incomplete_bytes: usize,
    /// The length of the `close_notify` record, once it is queued.
    close_notify_bytes: u64,
}

impl TlsSession {
    pub(in crate::connection) fn new(config: &TlsConfig) -> io::Result<Self> {
        let rustls = match config.clone() {
            TlsConfig::Server(config) => ServerConnection::new(config).map(Connection::from),
            TlsConfig::Client(config, name) => ClientConnection::new(config, name).map(Into::into),
        };
        let mut rustls = rustls.map_err(|error| io::Error::new(ErrorKind::InvalidInput, error))?;
        rustls.set_buffer_limit(Some(ENCRYPT_BYTES));
        Ok(Self { rustls, pending_bytes: 0, incomplete_bytes: 0, close_notify_bytes: 0 })
    }

    pub(super) fn rustls(&self) -> &Connection {
        &self.rustls
    }

    /// Reads the socket once, and appends the plaintext to `buffer`.
    // Not inlined, so that plaintext connections do not pay for the large stack frame.
    #[inline(never)]
    pub(in crate::connection) fn receive(
        &mut self,
        socket: BorrowedFd<'_>,
        buffer: &mut BytesMut,
    ) -> io::Result<Received> {
        // rustls would read the socket in 4 KiB pieces.
        let mut storage = [MaybeUninit::uninit(); CIPHERTEXT_READ_BYTES];
        let mut ciphertext: &[u8] = &[];
        let result = rustix::net::recv(socket, &mut storage, RecvFlags::DONTWAIT);
        let result = result.map_err(Into::into).map(|((filled, _), count)| {
            ciphertext = filled;
            count
        });
        let mut received = Received::from_recv(result, CIPHERTEXT_READ_BYTES)?;
        if received.is_eof {
            let message = "the peer closed the connection without sending TLS close_notify";
            return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
        while !ciphertext.is_empty() && !received.is_eof {
            let progress = (buffer.len(), self.is_handshaking());
            let read_len = self.rustls.read_tls(&mut ciphertext)?;
            let result = self.process_records(buffer);
            self.take_plaintext(buffer);
            self.incomplete_bytes = if progress == (buffer.len(), self.is_handshaking()) {
                (self.incomplete_bytes + read_len).min(MAX_INPUT_BUFFER_BYTES)
            } else {
                0
            };
            // After an error, rustls has queued an alert for the peer.
            received.is_eof = result.inspect_err(|_| drop(self.flush(socket)))?;
        }
        Ok(received)
    }

    /// Returns true once the peer has sent `close_notify`.
    fn process_records(&mut self, buffer: &mut BytesMut) -> io::Result<bool> {
        let was_handshaking = self.is_handshaking();
        // The handshake calls user code, such as a certificate resolver.
        let state = catch_unwind(AssertUnwindSafe(|| self.rustls.process_new_packets()))
            .map_err(|payload| {
                suppress_panic(|| drop(payload));
                io::Error::other("a callback of the TLS configuration panicked")
            })?
            .map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
        if let (Connection::Server(server), true) = (&mut self.rustls, was_handshaking)
            && let Some(early_data) = server.early_data()
        {
            // It stays buffered until the handshake completes, which rules out a replay.
            ignore_would_block(append_all(early_data, buffer))?;
        }
        Ok(state.peer_has_closed())
    }

    fn take_plaintext(&mut self, buffer: &mut BytesMut) {
        let mut reader = self.rustls.reader();
        while let Ok(chunk @ [_, ..]) = reader.fill_buf() {
            buffer.extend_from_slice(chunk);
            let len = chunk.len();
            reader.consume(len);
        }
    }

    /// Encrypts and writes until the socket is full. Returns the plaintext bytes accepted.
    pub(crate) fn send(
        &mut self,
        socket: BorrowedFd<'_>,
        slices: &[IoSlice<'_>],
    ) -> io::Result<usize> {
        let (mut total, mut slices) = (0, slices);
        // The number of accepted bytes in `slices[0]`.
        let mut offset = 0;
        self.flush(socket)?;
        while let ([first, ..], false) = (slices, self.has_pending_records()) {
            let accepted = match (offset, slices) {
                (0, [_, _, ..]) => self.rustls.writer().write_vectored(slices)?,
                _ => self.rustls.writer().write(&first[offset..])?,
            };
            (total, offset) = (total + accepted, offset + accepted);
            while let Some(first) = slices.first().filter(|first| first.len() <= offset) {
                (offset, slices) = (offset - first.len(), &slices[1..]);
            }
            self.flush(socket)?;
        }
        Ok(total)
    }

    /// Writes pending records until the socket is full. Returns the number of bytes written.
    #[inline]
    pub(crate) fn flush(&mut self, socket: BorrowedFd<'_>) -> io::Result<usize> {
        let (mut writer, mut total) = (RecordWriter { socket, unwritten_bytes: 0 }, 0);
        while self.has_pending_records() && writer.unwritten_bytes == 0 {
            total += self.rustls.write_tls(&mut writer)?;
        }
        self.pending_bytes = writer.unwritten_bytes as u64;
        Ok(total)
    }

    pub(crate) fn queue_close_notify(&mut self) {
        if self.close_notify_bytes == 0 {
            let get_len = |rustls: &mut Connection| {
                rustls.process_new_packets().map_or(0, |state| state.tls_bytes_to_write() as u64)
            };
            let len_before = get_len(&mut self.rustls);
            self.rustls.send_close_notify();
            self.close_notify_bytes = get_len(&mut self.rustls) - len_before;
        }
    }

    #[inline]
    pub(crate) fn is_handshaking(&self) -> bool {
        self.rustls.is_handshaking()
    }

    #[inline]
    pub(crate) fn has_pending_records(&self) -> bool {
        self.rustls.wants_write()
    }

    pub(crate) fn pending_bytes(&self) -> u64 {
        self.pending_bytes
    }

    /// The approximate memory in rustls's buffers, beyond what every session has.
    #[inline]
    pub(crate) fn buffered_bytes(&self) -> usize {
        self.pending_bytes as usize + self.incomplete_bytes.saturating_sub(MIN_INPUT_BUFFER_BYTES)
    }

    pub(crate) fn close_notify_bytes(&self) -> u64 {
        self.close_notify_bytes
    }
}

fn append_all(mut source: impl Read, buffer: &mut BytesMut) -> io::Result<usize> {
    io::copy(&mut source, &mut buffer.writer()).map(|count| count as usize)
}

/// Writes records without `SIGPIPE`, and counts the bytes that did not fit.
struct RecordWriter<'a> {
    socket: BorrowedFd<'a>,
    unwritten_bytes: usize,
}

impl Write for RecordWriter<'_> {
    fn write(&mut self, record: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(record)])
    }

    fn write_vectored(&mut self, records: &[IoSlice<'_>]) -> io::Result<usize> {
        let written = ignore_would_block(match records {
            [record] => socket::send(self.socket, record),
            _ => socket::send_vectored(self.socket, records),
        })?;
        self.unwritten_bytes = records.iter().map(|record| record.len()).sum::<usize>() - written;
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
