//! Sending and receiving many datagrams per system call.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::{RecvBatch, UdpSocket};
use crate::Interest;
use crate::net::ToSocketAddrs;
use crate::sys::{socket, udp_offload};
use crate::task::budget;

/// The largest UDP payloads: 65,535 bytes, less the headers that the IP length field counts.
const MAX_PAYLOAD_V4: usize = 65_507;
const MAX_PAYLOAD_V6: usize = 65_527;

/// Batched transfers. On Linux they use segmentation offload (GSO and GRO); where it is not
/// available, they transfer the same datagrams with one system call each.
///
/// ```
/// use handbell::net::{RecvBatch, UdpSocket};
///
/// handbell::block_on(async {
///     let sender = UdpSocket::bind("127.0.0.1:0")?;
///     let receiver = UdpSocket::bind("127.0.0.1:0")?;
///     sender.send_segments_to(&[0; 3000], 1200, receiver.local_addr()?).await?;
///
///     let (mut batch, mut lengths) = (RecvBatch::new(), Vec::new());
///     while lengths.len() < 3 {
///         receiver.recv_batch(&mut batch).await?;
///         lengths.extend(batch.iter().map(|(datagram, _source)| datagram.len()));
///     }
///     assert_eq!(lengths, [1200, 1200, 600]);
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
impl UdpSocket {
    /// Sends `data` to `addr` as datagrams of `segment_size` bytes; the last may be shorter. Empty
    /// `data` sends nothing.
    ///
    /// # Errors
    ///
    /// `InvalidInput`, with nothing sent, if `segment_size` is 0 or a datagram would exceed UDP's
    /// maximum size. Otherwise as for [`send_to`](#method.send_to), possibly after some datagrams.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, some of the leading datagrams may have been sent.
    #[doc(alias = "gso", alias = "sendmmsg")]
    pub async fn send_segments_to(
        &self,
        mut data: &[u8],
        segment_size: usize,
        addr: impl ToSocketAddrs,
    ) -> io::Result<()> {
        let addr = self.resolve_first(addr).await?;
        let checked = check_segment_size(data, segment_size, addr);
        if checked.is_err() || data.is_empty() {
            budget::consume_budget().await;
            return checked;
        }
        while !data.is_empty() {
            let len =
                self.channel.write_with(|fd| send_prefix(fd, data, segment_size, addr)).await?;
            data = &data[len..];
        }
        Ok(())
    }

    /// Like [`send_segments_to`](Self::send_segments_to), without waiting. Returns the number of
    /// bytes sent, which ends at a datagram boundary and is less than `data.len()` only if the send
    /// buffer became full.
    ///
    /// # Errors
    ///
    /// `WouldBlock` if no datagram could be sent, and as for `send_segments_to`.
    pub fn try_send_segments_to(
        &self,
        data: &[u8],
        segment_size: usize,
        addr: SocketAddr,
    ) -> io::Result<usize> {
        check_segment_size(data, segment_size, addr)?;
        let mut sent = 0;
        while sent < data.len() {
            let send = |fd: &_| send_prefix(fd, &data[sent..], segment_size, addr);
            match self.channel.try_io(Interest::WRITABLE, send) {
                Ok(len) => sent += len,
                Err(error) if error.kind() == ErrorKind::WouldBlock && sent > 0 => break,
                Err(error) => return Err(error),
            }
        }
        Ok(sent)
    }

    /// Waits for at least one datagram, replaces the contents of `batch`, and returns the number of
    /// datagrams in it. No datagram is truncated.
    ///
    /// The first call enables GRO on the socket. The other receive methods still return one datagram
    /// each. GRO belongs to the kernel's socket, so other readers of its fd, or of a duplicate, must
    /// use `recv_batch` too.
    ///
    /// # Errors
    ///
    /// As for [`recv`](Self::recv). `batch` is then empty.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no datagram is lost.
    #[doc(alias = "gro", alias = "recvmmsg")]
    pub async fn recv_batch(&self, batch: &mut RecvBatch) -> io::Result<usize> {
        batch.clear();
        self.channel.read_with(|socket| self.kind.gro.recv_batch(socket, batch)).await
    }

    /// Like [`recv_batch`](Self::recv_batch), but returns `WouldBlock` instead of waiting.
    pub fn try_recv_batch(&self, batch: &mut RecvBatch) -> io::Result<usize> {
        self.channel.try_io(Interest::READABLE, |socket| self.kind.gro.recv_batch(socket, batch))
    }
}

fn check_segment_size(data: &[u8], segment_size: usize, addr: SocketAddr) -> io::Result<()> {
    let limit = if addr.ip().to_canonical().is_ipv4() { MAX_PAYLOAD_V4 } else { MAX_PAYLOAD_V6 };
    if segment_size == 0 || segment_size.min(data.len()) > limit {
        let message = format!("segment_size must be between 1 and {limit}, got {segment_size}");
        return Err(io::Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(())
}

/// Sends at least one leading datagram of the non-empty `data`, and returns the bytes sent.
fn send_prefix(
    socket: impl AsFd,
    data: &[u8],
    segment_size: usize,
    addr: SocketAddr,
) -> io::Result<usize> {
    let segment_count = (MAX_PAYLOAD_V4 / segment_size).clamp(1, udp_offload::MAX_SEGMENTS);
    let data = &data[..data.len().min(segment_count * segment_size)];
    // With two or more segments in `data`, `segment_size` fits in 16 bits.
    if data.len() > segment_size
        && udp_offload::send_segments(&socket, data, segment_size as u16, addr)?
    {
        return Ok(data.len());
    }
    let mut sent = 0;
    for datagram in data.chunks(segment_size) {
        match socket::send_to(&socket, datagram, addr) {
            Ok(len) => sent += len,
            Err(error) if error.kind() == ErrorKind::WouldBlock && sent > 0 => break,
            Err(error) => return Err(error),
        }
    }
    Ok(sent)
}
