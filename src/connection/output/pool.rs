//! A loop's empty queues, which active connections borrow, so that steady traffic does not allocate.

use super::{Output, Segment};

/// The maximum memory in a loop's spare queues.
const MAX_POOL_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(in crate::connection) struct OutputPool {
    #[expect(clippy::vec_box, reason = "a connection holds its queue by one pointer")]
    spare: Vec<Box<Output>>,
    allocated_bytes: usize,
}

impl OutputPool {
    #[inline]
    pub(in crate::connection) fn take(&mut self) -> Box<Output> {
        let output = self.spare.pop();
        output
            .inspect(|output| self.allocated_bytes -= output.allocated_bytes())
            .unwrap_or_default()
    }

    /// Takes back an empty queue, whose last write was `last_write_len` bytes.
    #[inline]
    pub(in crate::connection) fn recycle(
        &mut self,
        mut output: Box<Output>,
        last_write_len: usize,
    ) {
        (output.largest_send, output.throttle_baseline) = (0, None);
        // Buffers that a burst has enlarged must not displace the many small ones.
        if self.allocated_bytes + output.allocated_bytes() > MAX_POOL_BYTES / 2
            && output.tail.capacity() > 4 * last_write_len.max(128)
        {
            output.tail = Vec::new();
        }
        if self.allocated_bytes + output.allocated_bytes() <= MAX_POOL_BYTES {
            self.allocated_bytes += output.allocated_bytes();
            self.spare.push(output);
        }
    }
}

impl Output {
    #[inline]
    fn allocated_bytes(&self) -> usize {
        size_of::<Self>() + self.tail.capacity() + self.segments.capacity() * size_of::<Segment>()
    }
}
