//! An open file.

use std::fmt;
use std::fs::{Metadata, OpenOptions};
use std::future::poll_fn;
use std::io::{self, ErrorKind, SeekFrom};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncSeek, AsyncWrite};
use rustix::fs::OFlags;

use super::cursor::Cursor;
use super::handle::{Handle, fill_from_cache, retry_interrupted};
use crate::sys::file::{self as sys, CachedFile};
use crate::task::{budget, unblock};
use crate::util::add_context;

/// An open file, which implements `AsyncRead`, `AsyncWrite` and `AsyncSeek`.
///
/// Nothing is buffered, as in std. A read therefore sees every earlier write by any process. A write
/// completes when the kernel has the data, so it reports its own error, needs no flush, and is not
/// lost when the file is dropped. Each read is a system call and each write is a job on the pool, so
/// wrap the file in a `BufReader` or a `BufWriter` for small ones.
///
/// If closing could block, a drop leaves it to the pool; [`close`](Self::close) waits for it.
///
/// ```no_run
/// # handbell::block_on(async {
/// let file = handbell::fs::File::open("index.db").await?;
/// let mut page = [0; 4096];
/// file.read_exact_at(&mut page, 7 * 4096).await?;
/// # std::io::Result::Ok(()) }).unwrap();
/// ```
///
/// # Cancel safety
///
/// A cancelled read loses no data: the next read returns it. A cancelled write or seek may still
/// take effect, before any later operation. If the next read, write or seek repeats it, it takes
/// effect only once. `flush` waits for a cancelled write, and returns its error.
pub struct File {
    handle: Arc<Handle>,
    cursor: Cursor,
    /// The output of a file that cannot seek, such as a terminal, is independent of its input.
    output_cursor: Option<Box<Cursor>>,
}

impl File {
    /// Opens a file for reading.
    ///
    /// # Errors
    ///
    /// Those of [`std::fs::File::open`], with `path` in the message.
    pub async fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        budget::consume_budget().await;
        let path = path.as_ref();
        match sys::open_cached(path).map_err(|error| add_context("open", path.display(), error))? {
            Some(CachedFile { file, mode, .. }) => {
                rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
                Ok(Self::from_handle(Handle::new(file, Some(mode))))
            }
            None => Self::open_with(path, OpenOptions::new().read(true)).await,
        }
    }

    /// Creates or truncates a file, and opens it for writing.
    ///
    /// # Errors
    ///
    /// Those of [`std::fs::File::create`], with `path` in the message.
    pub async fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::open_with(path, OpenOptions::new().write(true).create(true).truncate(true)).await
    }

    /// Opens a file with `options`, for example to append.
    ///
    /// # Errors
    ///
    /// Those of [`OpenOptions::open`], with `path` in the message.
    pub async fn open_with(path: impl AsRef<Path>, options: &OpenOptions) -> io::Result<Self> {
        let (path, options) = (path.as_ref().to_owned(), options.clone());
        unblock(move || match options.open(&path) {
            Ok(file) => {
                let mode = sys::detect_read_mode(&file);
                Ok(Self::from_handle(Handle::new(file, Some(mode))))
            }
            Err(error) => Err(add_context("open", path.display(), error)),
        })
        .await
    }

    /// Wraps an open file, and continues from its position.
    pub fn from_std(file: std::fs::File) -> Self {
        Self::from_handle(Handle::new(file, None))
    }

    fn from_handle(handle: Arc<Handle>) -> Self {
        let output_cursor = (!handle.is_seekable()).then(Box::default);
        Self { handle, cursor: Cursor::default(), output_cursor }
    }

    /// Closes the file and waits for that, so that its locks are released and it can be executed.
    ///
    /// # Errors
    ///
    /// That of a cancelled write.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, so is the file.
    pub async fn close(mut self) -> io::Result<()> {
        let result = poll_fn(|cx| Pin::new(&mut self).poll_flush(cx)).await;
        self.handle.close().await;
        result
    }

    /// Waits for a cancelled read, write or seek to end, and returns the file.
    ///
    /// # Errors
    ///
    /// That of a cancelled write. Also if a cancelled read has consumed data and the file cannot
    /// seek back, or the fd limit has been reached.
    pub async fn into_std(self) -> io::Result<std::fs::File> {
        if let Some(cursor) = self.output_cursor {
            cursor.finish(&self.handle).await?;
        }
        self.cursor.finish(&self.handle).await?;
        self.handle.into_file()
    }

    /// Reads at `offset`, without using the file position, and returns the number of bytes read.
    /// That is less than `buf.len()` only at the end of the file.
    ///
    /// # Errors
    ///
    /// Those of `pread`, and `InvalidInput` if the range ends past `i64::MAX`.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe, though `buf` may be partly overwritten.
    pub async fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<usize> {
        budget::consume_budget().await;
        check_range(offset, buf.len())?;
        match fill_from_cache(self.handle.file(), self.handle.mode(), buf, offset).await {
            Ok(count) => Ok(count),
            Err(filled) => {
                let (len, offset) = (buf.len() - filled, offset + filled as u64);
                let bytes =
                    self.handle.start_job(move |file| read_range(file, offset, len)).await?;
                buf[filled..][..bytes.len()].copy_from_slice(&bytes);
                Ok(filled + bytes.len())
            }
        }
    }

    /// Like [`read_at`](Self::read_at), but fails with `UnexpectedEof` if `buf` is not filled.
    pub async fn read_exact_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        let (count, len) = (self.read_at(buf, offset).await?, buf.len());
        if count < len {
            let message = format!("cannot read {len} bytes at offset {offset}: EOF after {count}");
            return Err(io::Error::new(ErrorKind::UnexpectedEof, message));
        }
        Ok(())
    }

    /// Writes all of `buf` at `offset`, without using the file position, and returns `buf.len()`.
    ///
    /// # Errors
    ///
    /// Those of `pwrite`, after which part of `buf` may have been written, and `InvalidInput` if
    /// the range ends past `i64::MAX`.
    ///
    /// # Cancel safety
    ///
    /// After the first poll, the write runs to its end even if the future is dropped. Later
    /// operations on this file wait for it.
    pub async fn write_at(&self, buf: &[u8], offset: u64) -> io::Result<usize> {
        check_range(offset, buf.len())?;
        let bytes = buf.to_vec();
        let (job, _guard) = self.handle.start_write(move |file| file.write_all_at(&bytes, offset));
        job.await?;
        Ok(buf.len())
    }

    /// Waits until the data of all completed writes, and the metadata, have reached the device.
    ///
    /// # Errors
    ///
    /// Those of [`std::fs::File::sync_all`].
    pub async fn sync_all(&self) -> io::Result<()> {
        self.handle.start_job(std::fs::File::sync_all).await
    }

    /// Like [`sync_all`](Self::sync_all), but skips metadata that a later read does not need.
    pub async fn sync_data(&self) -> io::Result<()> {
        self.handle.start_job(std::fs::File::sync_data).await
    }

    /// Truncates the file, or extends it with zeros, to `size` bytes.
    ///
    /// # Errors
    ///
    /// Those of [`std::fs::File::set_len`].
    pub async fn set_len(&self, size: u64) -> io::Result<()> {
        let (job, _guard) = self.handle.start_write(move |file| file.set_len(size));
        job.await
    }

    /// Queries the file's metadata.
    ///
    /// # Errors
    ///
    /// Those of [`std::fs::File::metadata`].
    pub async fn metadata(&self) -> io::Result<Metadata> {
        self.handle.start_job(std::fs::File::metadata).await
    }
}

/// The kernel's offsets are signed, and `preadv2` treats -1 as the file position.
#[inline]
fn check_range(offset: u64, len: usize) -> io::Result<()> {
    if offset.saturating_add(len as u64) <= i64::MAX as u64 {
        return Ok(());
    }
    let message = format!("offset + length must be at most i64::MAX, got {offset} + {len}");
    Err(io::Error::new(ErrorKind::InvalidInput, message))
}

/// Reads `len` bytes, or fewer at the end of the file. It blocks.
fn read_range(file: &std::fs::File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let (mut bytes, mut filled) = (vec![0; len], 0);
    while filled < len {
        match retry_interrupted(|| file.read_at(&mut bytes[filled..], offset + filled as u64))? {
            0 => break,
            count => filled += count,
        }
    }
    bytes.truncate(filled);
    Ok(bytes)
}

impl AsyncRead for File {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let Self { handle, cursor, .. } = self.get_mut();
        cursor.poll_read(handle, cx, buf)
    }
}

impl AsyncWrite for File {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { handle, cursor, output_cursor } = self.get_mut();
        output_cursor.as_deref_mut().unwrap_or(cursor).poll_write(handle, cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { cursor, output_cursor, .. } = self.get_mut();
        output_cursor.as_deref_mut().unwrap_or(cursor).poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}

impl AsyncSeek for File {
    fn poll_seek(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        position: SeekFrom,
    ) -> Poll<io::Result<u64>> {
        let Self { handle, cursor, .. } = self.get_mut();
        cursor.poll_seek(handle, cx, position)
    }
}

impl From<std::fs::File> for File {
    fn from(file: std::fs::File) -> Self {
        Self::from_std(file)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.handle.file().as_fd()
    }
}

impl AsRawFd for File {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for File {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("File").field("fd", &self.as_raw_fd()).finish_non_exhaustive()
    }
}
