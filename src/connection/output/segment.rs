//! One element of an output queue.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::{Bound, Range, RangeBounds};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use bytes::{Buf, Bytes};

use super::shared::SharedBuffer;

/// Up to this size, copying `Bytes` is faster than queuing them.
const MAX_COPIED_BYTES: usize = 128;
/// Up to this size, a range of a file is copied, and holds no fd.
const MAX_COPIED_FILE_BYTES: u64 = 16 << 10;
/// The largest size that a generated file, as in /proc or /sys, reports: zero or one page.
const MAX_NOMINAL_FILE_BYTES: u64 = 64 << 10;
/// The limit on reading a generated file, since some are endless.
const MAX_GENERATED_FILE_BYTES: u64 = 16 << 20;

/// Each `usize` is the offset of the first unwritten byte.
pub(in crate::connection) enum Segment {
    Owned(Box<[u8]>, usize),
    /// Bytes from `send_bytes`. They become `Shared` if a flush leaves them in the queue.
    External(Bytes),
    Shared(Arc<SharedBuffer>, usize),
    File(Arc<File>, Range<u64>),
}

impl Segment {
    /// Validates `range` against the size of `file`.
    pub(in crate::connection) fn from_file(
        file: Arc<File>,
        range: impl RangeBounds<u64>,
    ) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "send_file requires a regular file",
            ));
        }
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => Some(end.saturating_add(1)),
            Bound::Excluded(&end) => Some(end),
            Bound::Unbounded => None,
        };
        let check_range = |size| match end.unwrap_or(size) {
            end if start <= end && end <= size => Ok(start..end),
            end => {
                let message = format!("range {start}..{end} is invalid for a file of {size} bytes");
                Err(io::Error::new(ErrorKind::InvalidInput, message))
            }
        };
        // A file without blocks may be generated on read, so that only reading it gives its size.
        if metadata.blocks() == 0 && metadata.len() <= MAX_NOMINAL_FILE_BYTES {
            let contents = read_prefix(&file, end.unwrap_or(u64::MAX))?;
            let start = check_range(contents.len() as u64)?.start as usize;
            return Ok(Self::Owned(contents[start..].into(), 0));
        }
        let range = check_range(metadata.len())?;
        if range.end - range.start <= MAX_COPIED_FILE_BYTES {
            let mut contents = vec![0; (range.end - range.start) as usize];
            file.read_exact_at(&mut contents, range.start)?;
            return Ok(Self::Owned(contents.into(), 0));
        }
        // If the file is not open for reading, an error during the flush would end the connection.
        file.read_at(&mut [], 0)?;
        Ok(Self::File(file, range))
    }

    pub(super) fn len(&self) -> u64 {
        match self {
            Self::File(_, range) => range.end - range.start,
            _ => self.as_slice().map_or(0, |slice| slice.len() as u64),
        }
    }

    /// The unwritten bytes, unless they are in a file.
    #[inline]
    pub(super) fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Owned(bytes, offset) => Some(&bytes[*offset..]),
            Self::External(bytes) => Some(bytes),
            Self::Shared(buffer, offset) => Some(&buffer.as_slice()[*offset..]),
            Self::File(..) => None,
        }
    }

    /// The bytes, if they should be copied instead of queued. In a blocked queue, memory matters more
    /// than speed, and only a copy that is no larger than a segment saves any.
    #[inline]
    pub(in crate::connection) fn as_copyable(&self, is_blocked: bool) -> Option<&[u8]> {
        let max_len = if is_blocked { size_of::<Self>() } else { MAX_COPIED_BYTES };
        self.as_slice().filter(|slice| slice.len() <= max_len)
    }

    pub(super) fn advance(&mut self, count: usize) {
        match self {
            Self::Owned(_, offset) | Self::Shared(_, offset) => *offset += count,
            Self::External(bytes) => bytes.advance(count),
            Self::File(_, range) => range.start += count as u64,
        }
    }
}

/// Reads `file` from its start to `end` or to EOF, whichever comes first.
fn read_prefix(file: &File, end: u64) -> io::Result<Vec<u8>> {
    let (mut contents, mut chunk) = (Vec::new(), vec![0; MAX_NOMINAL_FILE_BYTES as usize]);
    loop {
        let offset = contents.len() as u64;
        if offset > MAX_GENERATED_FILE_BYTES {
            let message =
                format!("a file of unknown size exceeds {MAX_GENERATED_FILE_BYTES} bytes");
            return Err(io::Error::new(ErrorKind::FileTooLarge, message));
        }
        let len = MAX_NOMINAL_FILE_BYTES.min(end - offset) as usize;
        match file.read_at(&mut chunk[..len], offset)? {
            0 => return Ok(contents),
            count => contents.extend_from_slice(&chunk[..count]),
        }
    }
}
