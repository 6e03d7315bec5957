//! The buffer of a batched receive.

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsFd;
use std::{fmt, io};

use crate::sys::socket::RecvMode;
use crate::sys::udp_offload;

/// Exceeds the 16-bit length field of UDP, which also limits a coalesced buffer.
const CAPACITY: usize = 64 << 10;

const UNSPECIFIED_ADDR: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0);

/// The datagrams of one [`UdpSocket::recv_batch`](super::UdpSocket::recv_batch).
///
/// It owns a 64 KiB buffer, which holds a datagram of any size. Reuse it between calls.
pub struct RecvBatch {
    buffer: Box<[u8]>,
    byte_count: usize,
    segment_size: usize,
    source: SocketAddr,
    /// The indices of the segments of `buffer` that are in the batch.
    indices: Range<usize>,
}

impl RecvBatch {
    /// Creates an empty batch.
    pub fn new() -> Self {
        let buffer = vec![0; CAPACITY].into_boxed_slice();
        Self { buffer, byte_count: 0, segment_size: 0, source: UNSPECIFIED_ADDR, indices: 0..0 }
    }

    /// Returns the number of datagrams.
    pub fn len(&self) -> usize {
        self.indices.len()
    }

    /// Returns whether there are no datagrams.
    pub fn is_empty(&self) -> bool {
        self.indices.is_empty()
    }

    /// Returns each datagram with its source address, in the order of arrival.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], SocketAddr)> + Clone {
        self.indices.clone().map(|index| {
            let start = index * self.segment_size;
            (&self.buffer[start..self.byte_count.min(start + self.segment_size)], self.source)
        })
    }

    /// Replaces the contents with at least one datagram. On error the batch is empty.
    #[inline]
    pub(super) fn fill(&mut self, socket: impl AsFd, mode: RecvMode) -> io::Result<()> {
        self.clear();
        let segments = udp_offload::recv_segments(socket, &mut self.buffer, mode)?;
        (self.byte_count, self.segment_size) = (segments.len, segments.segment_size);
        self.source = segments.source.unwrap_or(UNSPECIFIED_ADDR);
        // A datagram may be empty.
        self.indices = 0..segments.len.div_ceil(segments.segment_size.max(1)).max(1);
        Ok(())
    }

    pub(super) fn clear(&mut self) {
        self.indices = 0..0;
    }

    /// Keeps at most the last `count` datagrams.
    pub(super) fn keep_last(&mut self, count: usize) {
        self.indices.start = self.indices.end - count.min(self.len());
    }
}

impl Default for RecvBatch {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for RecvBatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvBatch").field("len", &self.len()).finish_non_exhaustive()
    }
}
