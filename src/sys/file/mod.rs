//! File operations that complete from the kernel's caches, or report that they would block.

use std::fs::File;

cfg_select! {
    target_os = "linux" => {
        mod linux;
        use linux as platform;
    }
    _ => {
        mod fallback;
        use fallback as platform;
    }
}

pub(crate) use platform::{detect_read_mode, is_close_cheap, open_cached, read_cached};

/// How an open file can be read without blocking.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub(crate) enum ReadMode {
    /// It cannot.
    Blocking,
    /// A regular file on a local disk: with `RWF_NOWAIT`.
    PageCache,
    /// A regular file on tmpfs, which refuses `RWF_NOWAIT`: with a plain read.
    Memory,
}

/// A regular file on a local filesystem, opened read-only with `O_NONBLOCK`.
pub(crate) struct CachedFile {
    pub(crate) file: File,
    pub(crate) mode: ReadMode,
    pub(crate) size: u64,
}
