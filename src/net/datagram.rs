//! The generic datagram socket.

use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::task::{Context, Poll};

use super::socket::SocketKind;
use super::udp::{CoalescedDatagramsError, GroState};
use super::{Socket, StdDatagram};
use crate::Interest;
use crate::sys::socket::{self, RecvMode};

/// A datagram socket: a [`UdpSocket`](super::UdpSocket) or a [`UnixDatagram`](super::UnixDatagram).
pub type DatagramSocket<T> = Socket<T, Datagram>;

/// The [`SocketKind`] of a [`DatagramSocket`].
#[derive(Default)]
#[expect(missing_debug_implementations)]
pub struct Datagram {
    /// Never enabled on a Unix socket.
    pub(super) gro: GroState,
}

impl<T: StdDatagram> SocketKind<T> for Datagram {
    fn detect(socket: &T) -> io::Result<Self> {
        Ok(Self { gro: GroState::detect(socket) })
    }
}

/// Sending and receiving. A `try_` method returns `WouldBlock` where its async form would wait, and
/// a `poll_` method returns `Pending`; otherwise they have the async form's errors.
impl<T: StdDatagram> Socket<T, Datagram> {
    /// Sends one datagram to the connected peer.
    ///
    /// # Errors
    ///
    /// If the socket is not connected, the datagram is too large, or the peer refused an earlier
    /// datagram.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: if the future is dropped, nothing was sent.
    pub async fn send(&self, buf: &[u8]) -> io::Result<usize> {
        self.channel.write_with(|socket| socket::send(socket, buf)).await
    }

    /// Like [`send`](Self::send), without waiting.
    pub fn try_send(&self, buf: &[u8]) -> io::Result<usize> {
        self.channel.try_io(Interest::WRITABLE, |socket| socket::send(socket, buf))
    }

    /// The poll form of [`send`](Self::send).
    pub fn poll_send(&self, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.channel.poll_write_with(cx, |socket| socket::send(socket, buf))
    }

    /// Receives one datagram. Bytes that do not fit in `buf` are discarded.
    ///
    /// # Errors
    ///
    /// `ConnectionRefused` if the connected peer refused an earlier datagram.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no datagram is lost.
    pub async fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.read_with(|_| self.receive(buf, RecvMode::Consume)).await
    }

    /// Like [`recv`](Self::recv), without waiting.
    pub fn try_recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.try_io(Interest::READABLE, |_| self.receive(buf, RecvMode::Consume))
    }

    /// The poll form of [`recv`](Self::recv).
    pub fn poll_recv(&self, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        self.channel.poll_read_with(cx, |_| self.receive(buf, RecvMode::Consume))
    }

    /// Like [`recv`](Self::recv), and also returns the source address. Errors and cancel safety are
    /// the same.
    pub async fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, T::Addr)> {
        self.channel.read_with(|_| self.receive_from(buf, RecvMode::Consume)).await
    }

    /// Like [`recv_from`](Self::recv_from), without waiting.
    pub fn try_recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, T::Addr)> {
        self.channel.try_io(Interest::READABLE, |_| self.receive_from(buf, RecvMode::Consume))
    }

    /// The poll form of [`recv_from`](Self::recv_from).
    pub fn poll_recv_from(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, T::Addr)>> {
        self.channel.poll_read_with(cx, |_| self.receive_from(buf, RecvMode::Consume))
    }

    /// Like [`recv`](Self::recv), but leaves the datagram queued. Errors and cancel safety are the
    /// same.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.read_with(|_| self.receive(buf, RecvMode::Peek)).await
    }

    /// Like [`peek`](#method.peek), without waiting.
    pub fn try_peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.channel.try_io(Interest::READABLE, |_| self.receive(buf, RecvMode::Peek))
    }

    /// The poll form of [`peek`](#method.peek).
    pub fn poll_peek(&self, cx: &mut Context<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        self.channel.poll_read_with(cx, |_| self.receive(buf, RecvMode::Peek))
    }

    #[inline]
    fn receive(&self, buf: &mut [u8], mode: RecvMode) -> io::Result<usize> {
        if self.kind.gro.is_enabled() {
            return Ok(self.receive_from(buf, mode)?.0);
        }
        match socket::recv(self, buf, mode) {
            Err(error) if self.is_eof(&error) => Ok(0),
            result => result,
        }
    }

    #[inline]
    pub(super) fn receive_from(
        &self,
        buf: &mut [u8],
        mode: RecvMode,
    ) -> io::Result<(usize, T::Addr)> {
        match self.channel.get_ref().recv_datagram(&self.kind.gro, buf, mode) {
            Err(error) if self.is_eof(&error) => Ok((0, T::make_unspecified_addr()?)),
            result => result,
        }
    }

    /// After `shutdown`, Linux returns 0 from a blocking receive only; otherwise it returns `EAGAIN`.
    #[inline]
    fn is_eof(&self, error: &io::Error) -> bool {
        error.kind() == ErrorKind::WouldBlock && self.channel.ready().is_closed()
    }
}

impl<T: StdDatagram> Socket<T, Datagram> {
    /// Returns the address that the socket is connected to.
    ///
    /// # Errors
    ///
    /// `NotConnected` if it has no peer.
    pub fn peer_addr(&self) -> io::Result<T::Addr> {
        self.channel.get_ref().get_peer_addr()
    }

    /// Deregisters the socket, and returns it as a blocking std socket that any thread can use or
    /// pass to [`from_std`](Self::from_std). Queued datagrams are kept.
    ///
    /// # Errors
    ///
    /// If the socket cannot be made blocking. After [`recv_batch`](super::UdpSocket::recv_batch),
    /// also `ResourceBusy` if the queue holds coalesced datagrams, which a std socket cannot
    /// separate; the inner [`CoalescedDatagramsError`] then returns the socket.
    pub fn into_std(self) -> io::Result<T> {
        if !self.kind.gro.try_disable(self.as_fd())? {
            let error =
                CoalescedDatagramsError::new(self.channel.into_inner().into(), self.kind.gro);
            return Err(io::Error::new(ErrorKind::ResourceBusy, error));
        }
        self.into_blocking()
    }
}
