//! Files: whole-file reads and writes, [`File`], and change notification with [`Watcher`].
//!
//! ```
//! use handbell::fs;
//!
//! let path = std::env::temp_dir().join(format!("greeting-{}", std::process::id()));
//! handbell::block_on(async {
//!     fs::write(&path, "hello").await?;
//!     assert_eq!(fs::read_to_string(&path).await?, "hello");
//!     std::io::Result::Ok(())
//! })?;
//! # std::fs::remove_file(path)?;
//! # std::io::Result::Ok(())
//! ```
//!
//! # Where an operation runs
//!
//! On Linux 5.12 and later, a regular file on ext4, XFS, Btrfs, F2FS or tmpfs is opened and read
//! on the calling thread, as far as its path and data are in the kernel's caches. Everything else
//! runs on the blocking pool: uncached data, writes, FIFOs, devices, `/proc`, network and FUSE
//! mounts, and the first access to each mount. The result is the same either way.
//!
//! For other filesystem calls, pass a closure to [`unblock`].

mod cursor;
mod file;
mod handle;
mod watch_set;
mod watcher;
mod write_order;

use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

pub use file::File;
pub use watch_set::{Event, EventKind};
pub use watcher::Watcher;
use write_order::WriteOrder;

use crate::sys::file::{self as sys, CachedFile};
use crate::task::{budget, unblock};
use crate::util::add_context;

/// A larger file is read on the pool, where the hand-off costs little compared with the copy.
const MAX_INLINE_FILE_SIZE: u64 = 1 << 20;

/// Reads a whole file.
///
/// # Errors
///
/// Those of [`std::fs::read`], with `path` in the message.
///
/// # Cancel safety
///
/// A read that has started on the pool runs to its end, and its data is discarded.
pub async fn read(path: impl AsRef<Path>) -> io::Result<Vec<u8>> {
    let path = path.as_ref();
    read_bytes(path).await.map_err(|error| add_context("read", path.display(), error))
}

/// Reads a whole file as UTF-8. See [`read`].
///
/// # Errors
///
/// Those of [`read`], and `InvalidData` if the file is not valid UTF-8.
pub async fn read_to_string(path: impl AsRef<Path>) -> io::Result<String> {
    let path = path.as_ref();
    String::from_utf8(read(path).await?).map_err(|error| {
        let error = io::Error::new(ErrorKind::InvalidData, error.utf8_error());
        add_context("read", path.display(), error)
    })
}

/// Creates or truncates a file, and writes `contents` to it.
///
/// # Errors
///
/// Those of [`std::fs::write`], with `path` in the message.
///
/// # Cancel safety
///
/// After the first poll, the write runs to its end even if the future is dropped. A later call
/// with the same `path` waits for it.
pub async fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> io::Result<()> {
    // The key includes the process id, because a forked child does not run its parent's jobs.
    static WRITE_ORDER: WriteOrder<(u32, PathBuf)> = WriteOrder::new();

    let (owned_path, contents) = (path.as_ref().to_owned(), contents.as_ref().to_owned());
    let key = (std::process::id(), owned_path.clone());
    let (job, _guard) = WRITE_ORDER.start_write(key, move || std::fs::write(owned_path, contents));
    job.await.map_err(|error| add_context("write", path.as_ref().display(), error))
}

async fn read_bytes(path: &Path) -> io::Result<Vec<u8>> {
    budget::consume_budget().await;
    let mut bytes = Vec::new();
    let Some(CachedFile { mut file, mode, size }) = sys::open_cached(path)? else {
        let path = path.to_owned();
        return unblock(move || {
            let mut file = std::fs::File::open(path)?;
            sys::detect_read_mode(&file);
            file.read_to_end(&mut bytes).map(|_| bytes)
        })
        .await;
    };
    if size <= MAX_INLINE_FILE_SIZE {
        bytes = vec![0; size as usize];
        match handle::fill_from_cache(&file, mode, &mut bytes, 0).await {
            Ok(count) => {
                bytes.truncate(count);
                return Ok(bytes);
            }
            Err(count) => bytes.truncate(count),
        }
    }
    unblock(move || {
        if !bytes.is_empty() {
            file.seek(SeekFrom::Start(bytes.len() as u64))?;
        }
        file.read_to_end(&mut bytes).map(|_| bytes)
    })
    .await
}

/// Runs a destructor that may block.
fn drop_on_pool(value: impl Send + 'static) {
    drop(unblock(move || drop(value)));
}
