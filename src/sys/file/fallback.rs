//! Platforms with no non-blocking file operations.

use std::fs::File;
use std::io;
use std::path::Path;

use super::{CachedFile, ReadMode};

pub(crate) fn open_cached(_: &Path) -> io::Result<Option<CachedFile>> {
    Ok(None)
}

pub(crate) fn detect_read_mode(_: &File) -> ReadMode {
    ReadMode::Blocking
}

pub(crate) fn read_cached(_: &File, _: ReadMode, _: &mut [u8], _: Option<u64>) -> Option<usize> {
    None
}

pub(crate) fn is_close_cheap(_: &File, _: bool) -> bool {
    false
}
