//! A connection's output queue.

mod pool;
mod segment;
mod shared;

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IoSlice};
use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;

pub(super) use pool::OutputPool;
pub(super) use segment::Segment;
pub(super) use shared::SharedBuffers;

use super::transport::Transport;
use crate::sys::socket::MAX_BUFFERS;

/// Copied output is split into chunks of this size, so that memory is freed as they are written.
const CHUNK_BYTES: usize = 256 << 10;
/// The maximum that one flush writes, so that a fast peer cannot monopolize the loop.
pub(super) const MAX_FLUSH_BYTES: usize = 2 << 20;
/// The cost of an open file toward the output limit. The default limit allows 512 files.
const FILE_COST: usize = 128 << 10;

/// Output in write order: the segments, none of which is empty, and then the tail.
#[derive(Default)]
pub(super) struct Output {
    /// The destination of copied output. Its first `tail_offset` bytes have been written.
    tail: Vec<u8>,
    tail_offset: usize,
    /// The unwritten bytes in memory, and in files.
    buffered_bytes: usize,
    file_bytes: u64,
    /// The cost of the segment slots and the open files.
    overhead: usize,
    /// The cost of the largest send since the queue was empty.
    largest_send: usize,
    /// The queue's length at the first read above the high-water mark.
    throttle_baseline: Option<u64>,
    segments: VecDeque<Segment>,
    /// The part of `buffered_bytes` in `Shared` segments.
    shared_bytes: usize,
    external_count: usize,
    /// Each open file, with its number of segments. The output limit keeps this short.
    open_files: Vec<(RawFd, usize)>,
}

impl Output {
    #[inline]
    pub(super) fn len(&self) -> u64 {
        self.buffered_bytes as u64 + self.file_bytes
    }

    #[inline]
    pub(super) fn buffered_bytes(&self) -> usize {
        self.buffered_bytes
    }

    /// The resources that the queue holds, in bytes.
    #[inline]
    pub(super) fn cost(&self) -> usize {
        self.buffered_bytes + self.overhead
    }

    #[inline]
    pub(super) fn largest_send(&self) -> usize {
        self.largest_send
    }

    /// The cost that counts toward the output limit.
    #[inline]
    pub(super) fn backlog(&self) -> usize {
        self.cost().saturating_sub(self.largest_send)
    }

    /// Returns the bytes that only this queue holds, and the bytes in shared buffers.
    pub(super) fn memory_usage(&self) -> (usize, usize) {
        let unused_bytes = self.tail.capacity() - self.unwritten_tail().len();
        let slot_bytes = self.segments.capacity() * size_of::<Segment>();
        (self.buffered_bytes - self.shared_bytes + unused_bytes + slot_bytes, self.shared_bytes)
    }

    /// Whether the queue has grown by another `high_water` since the first read above it. A peer
    /// whose input does not make the queue grow is never throttled.
    #[inline]
    pub(super) fn is_throttling(&self, high_water: u64) -> bool {
        self.throttle_baseline
            .is_some_and(|baseline| self.len() > baseline.saturating_add(high_water))
    }

    #[inline]
    pub(super) fn record_read(&mut self, high_water: u64) {
        if self.len() > high_water {
            self.throttle_baseline.get_or_insert(self.len());
        }
    }

    /// Lowers the baseline as the queue drains, so that one large send does not disable throttling.
    pub(super) fn record_flush(&mut self, high_water: u64) {
        let len = self.len();
        self.throttle_baseline = (self.throttle_baseline.filter(|_| len > high_water))
            .map(|baseline| baseline.min(len.saturating_add(high_water)));
    }

    #[inline]
    pub(super) fn copy(&mut self, data: &[u8]) {
        if self.tail.len() + data.len() <= CHUNK_BYTES {
            self.buffered_bytes += data.len();
            self.largest_send = self.largest_send.max(data.len());
            self.tail.extend_from_slice(data);
        } else {
            self.copy_in_chunks(data);
        }
    }

    /// Copies `data` if it fits in the tail's capacity, and the queue's cost stays below `max_cost`.
    #[inline]
    pub(super) fn try_extend(&mut self, data: &[u8], max_cost: usize) -> bool {
        let fits = data.len() <= self.tail.capacity() - self.tail.len()
            && self.cost() + data.len() < max_cost;
        if fits {
            self.buffered_bytes += data.len();
            self.largest_send = self.largest_send.max(data.len());
            self.tail.extend_from_slice(data);
        }
        fits
    }

    #[inline(never)]
    fn copy_in_chunks(&mut self, data: &[u8]) {
        self.seal_tail();
        let old_cost = self.cost();
        let (chunks, remainder) = data.as_chunks::<CHUNK_BYTES>();
        chunks.iter().for_each(|chunk| self.push_segment(Segment::Owned(chunk[..].into(), 0)));
        self.buffered_bytes += remainder.len();
        self.tail.extend_from_slice(remainder);
        self.largest_send = self.largest_send.max(self.cost() - old_cost);
    }

    /// Appends a segment, which must not be empty.
    pub(super) fn push(&mut self, segment: Segment) {
        self.seal_tail();
        let old_cost = self.cost();
        self.push_segment(segment);
        self.largest_send = self.largest_send.max(self.cost() - old_cost);
    }

    /// Appends a queue of which nothing has been written.
    pub(super) fn append(&mut self, later: Self) {
        let largest_send = self.largest_send.max(later.largest_send);
        later.segments.into_iter().for_each(|segment| self.push(segment));
        self.copy(&later.tail);
        self.largest_send = largest_send;
    }

    pub(super) fn into_segments(self) -> VecDeque<Segment> {
        self.segments
    }

    fn push_segment(&mut self, segment: Segment) {
        self.overhead += size_of::<Segment>();
        if let Segment::File(file, _) = &segment {
            self.file_bytes += segment.len();
            if let Some(index) = self.find_open_file(file) {
                self.open_files[index].1 += 1;
            } else {
                self.open_files.push((file.as_raw_fd(), 1));
                self.overhead += FILE_COST;
            }
        } else {
            self.buffered_bytes += segment.len() as usize;
            self.external_count += usize::from(matches!(segment, Segment::External(_)));
        }
        // Doubling would waste megabytes for each stalled receiver of a broadcast.
        if self.segments.len() == self.segments.capacity() && self.segments.len() >= 1024 {
            self.segments.reserve_exact(self.segments.len() / 4);
        }
        self.segments.push_back(segment);
    }

    fn find_open_file(&self, file: &File) -> Option<usize> {
        self.open_files.iter().position(|&(fd, _)| fd == file.as_raw_fd())
    }

    /// Moves the tail's contents to a segment.
    fn seal_tail(&mut self) {
        let len = self.unwritten_tail().len();
        if len == 0 {
            return;
        }
        let segment = if len > CHUNK_BYTES / 2 {
            Segment::Owned(mem::take(&mut self.tail).into(), self.tail_offset)
        } else {
            Segment::Owned(self.unwritten_tail().into(), 0)
        };
        self.tail.clear();
        self.tail_offset = 0;
        self.buffered_bytes -= len;
        self.push_segment(segment);
    }

    #[inline]
    fn unwritten_tail(&self) -> &[u8] {
        &self.tail[self.tail_offset..]
    }

    /// Converts the `External` segments, which have to wait for the peer, to `Shared` ones.
    pub(super) fn share_segments(
        &mut self,
        buffers: &Arc<SharedBuffers>,
        released: &mut Vec<Segment>,
    ) {
        let mut segments = self.segments.iter_mut().rev();
        while self.external_count > 0
            && let Some(segment) = segments.next()
        {
            if let Segment::External(bytes) = segment {
                self.external_count -= 1;
                self.shared_bytes += bytes.len();
                let shared = buffers.share(bytes);
                released.push(mem::replace(segment, shared));
            }
        }
    }

    /// Writes until the queue is empty or the socket is full, and returns the number of bytes.
    /// Written segments are moved to `released`, because dropping them can run user code.
    #[inline]
    pub(super) fn write_to(
        &mut self,
        transport: &mut Transport<'_>,
        released: &mut Vec<Segment>,
    ) -> io::Result<usize> {
        if !self.segments.is_empty() {
            return self.write_segments(transport, released);
        }
        let sent = transport.send(self.unwritten_tail())?;
        self.advance_tail(sent);
        Ok(sent)
    }

    fn write_segments(
        &mut self,
        transport: &mut Transport<'_>,
        released: &mut Vec<Segment>,
    ) -> io::Result<usize> {
        let mut total = 0;
        while self.len() > 0 && total < MAX_FLUSH_BYTES {
            let (sent, has_space) = match self.segments.front() {
                Some(Segment::File(file, range)) => {
                    let len = (range.end - range.start).min(MAX_FLUSH_BYTES as u64) as usize;
                    let sent = transport.send_file(file, range.start, len)?;
                    (sent, sent > 0)
                }
                _ if self.segments.len() < 16 => self.write_buffers::<16>(transport)?,
                _ => self.write_buffers::<MAX_BUFFERS>(transport)?,
            };
            self.advance(sent, released);
            total += sent;
            if !has_space {
                break;
            }
        }
        Ok(total)
    }

    /// Makes one call with up to `N` buffers that precede any file. Returns the number of bytes
    /// written, and whether that is all of them.
    fn write_buffers<const N: usize>(
        &self,
        transport: &mut Transport<'_>,
    ) -> io::Result<(usize, bool)> {
        let buffers =
            self.segments.iter().map(Segment::as_slice).chain([Some(self.unwritten_tail())]);
        let mut slices = [IoSlice::new(&[]); N];
        let (mut slice_count, mut total) = (0, 0);
        for buffer in buffers.map_while(|buffer| buffer).take(N).filter(|buffer| !buffer.is_empty())
        {
            // macOS rejects a call for more than 2 GiB.
            let buffer = &buffer[..buffer.len().min(MAX_FLUSH_BYTES - total)];
            slices[slice_count] = IoSlice::new(buffer);
            (slice_count, total) = (slice_count + 1, total + buffer.len());
            if total == MAX_FLUSH_BYTES {
                break;
            }
        }
        let sent = transport.send_vectored(&slices[..slice_count])?;
        Ok((sent, sent == total))
    }

    fn advance(&mut self, mut count: usize, released: &mut Vec<Segment>) {
        while let Some(front) = self.segments.front_mut() {
            let step = front.len().min(count as u64) as usize;
            front.advance(step);
            count -= step;
            match front {
                Segment::File(..) => self.file_bytes -= step as u64,
                _ => self.buffered_bytes -= step,
            }
            if let Segment::Shared(..) = front {
                self.shared_bytes -= step;
            }
            let Some(segment) = self.segments.pop_front_if(|front| front.len() == 0) else {
                return;
            };
            self.release_segment(segment, released);
        }
        self.advance_tail(count);
    }

    fn release_segment(&mut self, segment: Segment, released: &mut Vec<Segment>) {
        self.overhead -= size_of::<Segment>();
        match &segment {
            Segment::Owned(..) => return,
            Segment::External(_) => self.external_count -= 1,
            Segment::Shared(..) => {}
            Segment::File(file, _) => {
                if let Some(index) = self.find_open_file(file) {
                    self.open_files[index].1 -= 1;
                    if self.open_files[index].1 == 0 {
                        self.open_files.swap_remove(index);
                        self.overhead -= FILE_COST;
                    }
                }
                return;
            }
        }
        released.push(segment);
    }

    #[inline]
    fn advance_tail(&mut self, count: usize) {
        self.buffered_bytes -= count;
        self.tail_offset += count;
        if self.tail_offset == self.tail.len() {
            self.tail.clear();
            self.tail_offset = 0;
        }
    }
}
