//! An open file that a `File` shares with its jobs on the pool.

use std::fs::File;
use std::io::{self, ErrorKind, Seek};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use super::write_order::{DetachGuard, WriteOrder};
use crate::sys::file::{self as sys, ReadMode};
use crate::task::{Unblock, budget, unblock};

/// The most bytes that are copied on the loop's thread for one unit of budget.
pub(super) const MAX_INLINE_READ: usize = 128 << 10;

pub(super) struct Handle {
    /// `None` only while the handle is being consumed.
    file: Option<File>,
    /// Detecting the mode may block, so the first job does it.
    mode: OnceLock<ReadMode>,
    is_seekable: bool,
    /// The number of writes and truncations that have been started.
    write_count: AtomicUsize,
    write_order: WriteOrder<()>,
}

impl Handle {
    pub(super) fn new(file: File, mode: Option<ReadMode>) -> Arc<Self> {
        // Querying the position sends no request on a network or FUSE mount.
        let is_seekable = mode.is_some_and(|mode| mode != ReadMode::Blocking)
            || (&file).stream_position().is_ok();
        Arc::new(Self {
            file: Some(file),
            mode: mode.map_or_else(OnceLock::new, OnceLock::from),
            is_seekable,
            write_count: AtomicUsize::new(0),
            write_order: WriteOrder::new(),
        })
    }

    #[inline]
    pub(super) fn file(&self) -> &File {
        self.file.as_ref().expect("the file is present until the handle is consumed")
    }

    /// `Blocking` also while a read would have to wait for a cancelled write.
    #[inline]
    pub(super) fn mode(&self) -> ReadMode {
        self.mode
            .get()
            .copied()
            .filter(|_| !self.has_detached_write())
            .unwrap_or(ReadMode::Blocking)
    }

    #[inline]
    pub(super) fn has_detached_write(&self) -> bool {
        !self.write_order.find_detached(&()).is_empty()
    }

    #[inline]
    pub(super) fn is_seekable(&self) -> bool {
        self.is_seekable
    }

    #[inline]
    pub(super) fn write_count(&self) -> usize {
        self.write_count.load(Relaxed)
    }

    /// Starts `job` on the pool, after cancelled writes. The file stays open until it returns.
    pub(super) fn start_job<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&File) -> T + Send + 'static,
    ) -> Unblock<T> {
        let handle = Arc::clone(self);
        let job = move || handle.run_job(job);
        // A write to a pipe or a terminal may itself be waiting for this job to read.
        if self.is_seekable { self.write_order.start_job(&(), job) } else { unblock(job) }
    }

    /// Like `start_job`, for a job that modifies the file. Once the guard is dropped, later jobs
    /// wait for this one.
    pub(super) fn start_write<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce(&File) -> T + Send + 'static,
    ) -> (Unblock<T>, DetachGuard<'_, ()>) {
        self.write_count.fetch_add(1, Relaxed);
        let handle = Arc::clone(self);
        self.write_order.start_write((), move || handle.run_job(job))
    }

    fn run_job<T>(&self, job: impl FnOnce(&File) -> T) -> T {
        self.mode.get_or_init(|| sys::detect_read_mode(self.file()));
        job(self.file())
    }

    /// Closes the file on the pool, unless a cancelled read still uses it.
    pub(super) async fn close(self: Arc<Self>) {
        if self.has_detached_write() {
            self.start_job(|_| ()).await;
        }
        unblock(move || drop(Arc::into_inner(self).and_then(|mut handle| handle.file.take())))
            .await;
    }

    /// Returns the file, or a duplicate if a job still uses it.
    pub(super) fn into_file(self: Arc<Self>) -> io::Result<File> {
        match Arc::try_unwrap(self) {
            Ok(mut handle) => Ok(handle.file.take().expect("the handle is consumed only once")),
            Err(handle) => handle.file().try_clone(),
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // On a network or FUSE mount, `close` waits for the server.
        if let Some(file) = self.file.take()
            && (self.mode() == ReadMode::Blocking
                || !sys::is_close_cheap(&file, self.write_count() > 0))
        {
            super::drop_on_pool(file);
        }
    }
}

/// Reads cached data until `buf` is full or the file ends. Both variants hold the number of bytes
/// read; `Err` means that the remainder needs a blocking read.
///
/// The caller spends the budget for the first chunk.
#[inline]
pub(super) async fn fill_from_cache(
    file: &File,
    mode: ReadMode,
    buf: &mut [u8],
    offset: u64,
) -> Result<usize, usize> {
    let mut filled = 0;
    while filled < buf.len() {
        if filled > 0 {
            budget::consume_budget().await;
        }
        let end = buf.len().min(filled + MAX_INLINE_READ);
        match sys::read_cached(file, mode, &mut buf[filled..end], Some(offset + filled as u64)) {
            Some(0) => break,
            Some(count) => filled += count,
            None => return Err(filled),
        }
    }
    Ok(filled)
}

pub(super) fn retry_interrupted<T>(mut call: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match call() {
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}
