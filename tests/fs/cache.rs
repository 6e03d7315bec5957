//! Reads in each state of the page cache.

use std::io;
use std::num::NonZeroU64;
use std::os::unix::fs::FileExt;
use std::path::Path;

use futures::io::BufReader;
use futures::{AsyncReadExt, FutureExt};
use handbell::fs::{self, File};
use handbell::spawn;
use rustix::fs::{Advice, fadvise};

use crate::common::{count_system_calls, run_in_subprocess};
use crate::{generate_bytes, run_test, run_test_in};

/// Asserts that each way to read `path` gives `expected`. `prepare` runs before each.
async fn assert_reads(path: &Path, expected: &[u8], prepare: impl Fn()) -> io::Result<()> {
    prepare();
    assert!(fs::read(path).await? == expected, "read of {path:?}");

    let (mut file, mut bytes) = (File::open(path).await?, vec![0; expected.len() + 10]);
    prepare();
    let count = file.read_at(&mut bytes, 0).await?;
    assert!(bytes[..count] == *expected, "read_at of {path:?}");

    bytes.clear();
    prepare();
    file.read_to_end(&mut bytes).await?;
    assert!(bytes == expected, "read_to_end of {path:?}");
    Ok(())
}

#[test]
fn cached_uncached_and_partly_cached_reads_give_the_same_bytes() {
    run_test(async |directory| {
        for len in [0, 1, 4096, 4097, 300_000, 1 << 20, (1 << 20) + 1] {
            let (path, expected) = (directory.join(len.to_string()), generate_bytes(len));
            std::fs::write(&path, &expected)?;
            let file = std::fs::File::open(&path)?;
            file.sync_all()?;
            assert_reads(&path, &expected, || {}).await?;

            // Without readahead, a read caches only the pages that it touches.
            fadvise(&file, 0, None, Advice::Random)?;
            for cached_range in [0..0, 0..4096, len / 2..len, 0..len / 2] {
                let prepare = || {
                    fadvise(&file, 0, None::<NonZeroU64>, Advice::DontNeed).unwrap();
                    let mut buf = vec![0; cached_range.len()];
                    file.read_at(&mut buf, cached_range.start as u64).unwrap();
                };
                assert_reads(&path, &expected, prepare).await?;
            }
        }
        Ok(())
    });
}

#[test]
fn proc_sys_and_devices_give_the_same_bytes_as_std() {
    run_test(async |_| {
        // Their reported sizes are 0 or 4096, whatever they contain.
        for path in ["/proc/version", "/proc/self/cmdline", "/sys/class/net/lo/mtu", "/dev/null"] {
            assert_reads(Path::new(path), &std::fs::read(path)?, || {}).await?;
        }
        Ok(())
    });
}

#[test]
fn tmpfs_which_refuses_nowait_gives_the_same_bytes() {
    run_test_in("/dev/shm", async |directory| {
        let (path, expected) = (directory.join("file"), generate_bytes(300_000));
        fs::write(&path, &expected).await?;
        assert_reads(&path, &expected, || {}).await
    });
}

#[test]
fn cached_reads_yield_to_other_tasks() {
    run_test(async |directory| {
        let path = directory.join("file");
        fs::write(&path, generate_bytes(1000)).await?;
        let mut file = File::open(&path).await?;
        for method in 0..3 {
            let other_task = spawn(async {});
            for _ in 0..1000 {
                match method {
                    0 => fs::read(&path).await.map(drop)?,
                    1 => file.read_exact_at(&mut [0], 0).await?,
                    _ => file.read_exact(&mut [0]).await?,
                }
            }
            assert!(other_task.is_finished(), "method {method} did not yield");
        }
        Ok(())
    });
}

/// Whether `path` is on a filesystem that is known to serve cached reads with `RWF_NOWAIT`.
fn supports_nowait(path: &Path) -> io::Result<bool> {
    let filesystem = rustix::fs::statfs(path)?.f_type;
    let is_known = [libc::EXT4_SUPER_MAGIC, libc::XFS_SUPER_MAGIC].contains(&(filesystem as _));
    if !is_known {
        eprintln!("skipped: filesystem type {filesystem:#x} is not ext4 or XFS");
    }
    Ok(is_known)
}

/// Counts the reads that `f` makes, and its other system calls except those of the allocator.
fn count_reads(f: impl FnOnce()) -> (usize, usize) {
    let mut calls = count_system_calls(f);
    let mut take_count = |number| calls.remove(&format!("call {number}")).unwrap_or(0);
    let read_count = take_count(libc::SYS_preadv2);
    for number in
        [libc::SYS_brk, libc::SYS_madvise, libc::SYS_mmap, libc::SYS_mprotect, libc::SYS_munmap]
    {
        take_count(number);
    }
    (read_count, calls.values().sum())
}

#[test]
fn cached_reads_complete_on_the_calling_thread() {
    run_in_subprocess(|| {
        run_test(async |directory| {
            let path = directory.join("file");
            fs::write(&path, generate_bytes(4096)).await?;
            let file = File::open(&path).await?;
            if !supports_nowait(&path)? {
                return Ok(());
            }
            let read_at = || {
                let result = futures::executor::block_on(file.read_at(&mut [0; 4096], 0));
                assert_eq!(result.unwrap(), 4096);
            };
            assert_eq!(count_reads(read_at), (1, 0));

            // A concurrent mount or rename, or the expiry of a mount id, fails an attempt. A job on
            // the pool may also end before its first poll, so only the system calls are proof.
            let mut consecutive_count = 0;
            for _ in 0..1000 {
                fs::read(&path).await?;
                let (read_count, _) = count_reads(|| drop(fs::read(&path).now_or_never()));
                consecutive_count = if read_count > 0 { consecutive_count + 1 } else { 0 };
                if consecutive_count == 10 {
                    break;
                }
            }
            assert_eq!(consecutive_count, 10);
            Ok(())
        });
    });
}

#[test]
fn sequential_read_makes_one_system_call_per_buffer() {
    run_in_subprocess(|| {
        run_test(async |directory| {
            let (path, expected) = (directory.join("file"), generate_bytes(1 << 20));
            fs::write(&path, &expected).await?;
            if !supports_nowait(&path)? {
                return Ok(());
            }
            // `BufReader` bypasses a buffer that is no larger than the read.
            for (capacity, expected_count) in [(0, 256), (64 << 10, 16)] {
                let mut reader = BufReader::with_capacity(capacity, File::open(&path).await?);
                let mut bytes = vec![0; expected.len()];
                let counts = count_reads(|| {
                    for block in bytes.chunks_mut(4096) {
                        futures::executor::block_on(reader.read_exact(block)).unwrap();
                    }
                });
                assert_eq!(counts, (expected_count, 0));
                assert!(bytes == expected);
            }
            Ok(())
        });
    });
}
