//! The buffers that a loop reads into, and that handlers and streams borrow.
//!
//! A slice that a handler splits off retains its whole buffer. So a buffer with a retained slice is
//! never reused, and its replacement is no larger than the read that it holds.

use std::{io, mem};

use bytes::BytesMut;

use super::transport::{Received, Transport};

/// A connection's input. Consume it with `split_to`, `split`, `clear` or
/// [`Buf::advance`](bytes::Buf::advance).
///
/// A slice that is split off and stored retains all the input that was passed to the handler with
/// it, but never another connection's. To store a small part of a large message for long, copy it,
/// as with [`Bytes::copy_from_slice`](bytes::Bytes::copy_from_slice).
pub type Buffer = BytesMut;

/// The minimum buffer space for each read.
pub(super) const READ_BYTES: usize = 64 << 10;
/// Up to this size, a copy is negligible beside the system call.
const MAX_CHEAP_COPY_BYTES: usize = 2 << 10;
/// A stream can hold a read buffer across polls. With this many held, reads are copied instead.
const MAX_BORROWED_BUFFERS: usize = 16;
const NEARLY_FULL_BYTES: usize = READ_BYTES / 8 * 7;

/// Input that has been read and not yet consumed.
#[derive(Default)]
pub(super) struct Input {
    pub(super) bytes: BytesMut,
    /// The capacity of the loop's buffer that `bytes` borrows, or zero if `bytes` is owned.
    borrowed_capacity: usize,
    /// The maximum length that the owned buffer has had.
    peak_len: usize,
}

impl Input {
    /// The size of the allocation. `capacity` alone omits a consumed prefix.
    #[inline]
    pub(super) fn allocated_bytes(&self) -> usize {
        self.bytes.capacity().max(self.peak_len).max(self.borrowed_capacity)
    }
}

#[derive(Default)]
pub(super) struct ReadBuffers {
    /// The destination of reads. After a large read it is borrowed as it is, which saves a copy.
    read_buffer: BytesMut,
    /// For copies of other reads: an empty buffer for the sizes up to each power of two.
    spare: [BytesMut; get_size_class(READ_BYTES) + 1],
    /// A handler has retained a slice of `read_buffer`.
    slice_retained: bool,
    /// The number of read buffers that have not been reclaimed.
    borrowed_count: usize,
}

impl ReadBuffers {
    /// Reads once, and appends to `input`. The caller will consume up to `consumed_len` bytes at once.
    #[inline]
    pub(super) fn read(
        &mut self,
        transport: &mut Transport<'_>,
        input: &mut Input,
        consumed_len: usize,
    ) -> io::Result<Received> {
        if input.bytes.len() >= READ_BYTES / 2 {
            input.bytes.reserve(READ_BYTES);
            let result = transport.receive(&mut input.bytes);
            input.peak_len = input.peak_len.max(input.bytes.len());
            return result;
        }
        reserve_exact(&mut self.read_buffer, READ_BYTES);
        let result = transport.receive(&mut self.read_buffer);
        let len = self.read_buffer.len();
        if len == 0 {
            return result;
        }
        let is_transient = !self.slice_retained && self.borrowed_count < MAX_BORROWED_BUFFERS;
        let max_copy_len = if is_transient { MAX_CHEAP_COPY_BYTES } else { NEARLY_FULL_BYTES };
        if !input.bytes.is_empty() || len > READ_BYTES {
            input.bytes.extend_from_slice(&self.read_buffer);
            input.peak_len = input.peak_len.max(input.bytes.len());
        } else if len > max_copy_len || len <= consumed_len {
            (input.bytes, input.borrowed_capacity) = (mem::take(&mut self.read_buffer), READ_BYTES);
            self.borrowed_count += 1;
        } else {
            input.bytes = mem::take(&mut self.spare[get_size_class(len)]);
            reserve_exact(&mut input.bytes, len);
            input.borrowed_capacity = input.bytes.capacity();
            input.bytes.extend_from_slice(&self.read_buffer);
        }
        self.read_buffer.clear();
        result
    }

    /// Takes back a borrowed buffer. Returns the unconsumed bytes, in a proportionate allocation.
    #[inline]
    pub(super) fn reclaim(&mut self, mut input: Input) -> Option<Input> {
        let (len, capacity) = (input.bytes.len(), input.borrowed_capacity);
        if capacity == 0 && len > input.peak_len / 4 {
            return Some(input);
        }
        let unconsumed = (len > 0).then(|| Input {
            bytes: BytesMut::from(&input.bytes[..]),
            borrowed_capacity: 0,
            peak_len: len,
        });
        if capacity != 0 {
            self.borrowed_count -= usize::from(capacity == READ_BYTES);
            input.bytes.clear();
            let is_intact = input.bytes.try_reclaim(capacity) && input.bytes.capacity() == capacity;
            match (is_intact, capacity) {
                (true, READ_BYTES) => self.read_buffer = input.bytes,
                (true, _) => self.spare[get_size_class(capacity)] = input.bytes,
                (false, _) => self.slice_retained |= capacity == READ_BYTES,
            }
        }
        unconsumed
    }
}

/// Unlike `BytesMut::reserve`, this allocates no more than `capacity`. `buffer` must be empty.
#[inline]
fn reserve_exact(buffer: &mut BytesMut, capacity: usize) {
    if buffer.capacity() < capacity {
        *buffer = BytesMut::with_capacity(capacity);
    }
}

#[inline]
const fn get_size_class(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}
