//! Files and path watching.

#![cfg(feature = "fs")]

#[path = "../common/mod.rs"]
mod common;

#[cfg(target_os = "linux")]
mod cache;
mod files;
#[cfg(target_os = "linux")]
mod fuse;
mod ordering;
#[cfg(target_os = "linux")]
mod watch;

use std::io;
use std::path::{Path, PathBuf};

/// Runs `test` on a loop, under a watchdog, with an empty directory on the build's filesystem.
#[track_caller]
fn run_test(test: impl AsyncFnOnce(&Path) -> io::Result<()>) {
    run_test_in(env!("CARGO_TARGET_TMPDIR"), test);
}

#[track_caller]
fn run_test_in(parent: &str, test: impl AsyncFnOnce(&Path) -> io::Result<()>) {
    let _watchdog = common::start_watchdog();
    let name = format!("handbell-{}-{:?}", std::process::id(), std::thread::current().id());
    let directory = std::mem::DropGuard::new(PathBuf::from(parent).join(name), |directory| {
        let _ = std::fs::remove_dir_all(directory);
    });
    std::fs::create_dir_all(&*directory).unwrap();
    handbell::block_on(test(&directory)).unwrap();
}

fn generate_bytes(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}
