//! The order of cancelled, concurrent and later operations on one file.

use std::fs::OpenOptions;
use std::io::{self, Read, SeekFrom, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use futures::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, FutureExt};
use handbell::fs::{self, File};
use handbell::spawn;

use crate::run_test;

/// A write of this length is usually still running when the next operation starts. The tests also
/// hold if it is not.
const LONG_WRITE_LEN: usize = 2 << 20;

/// The first operation on the result runs on the pool.
fn create_file(path: &Path, contents: &str) -> io::Result<File> {
    std::fs::write(path, contents)?;
    Ok(File::from_std(OpenOptions::new().read(true).write(true).open(path)?))
}

#[test]
fn cancelled_write_precedes_later_operations() {
    run_test(async |directory| {
        let (path, old) = (directory.join("file"), vec![b'o'; LONG_WRITE_LEN]);
        let offset = LONG_WRITE_LEN as u64 - 1;
        for round in 0..24 {
            // Refills the budget, without which the first poll would not start the write.
            handbell::task::yield_now().await;
            let mut file = create_file(&path, "")?;
            match round % 2 {
                0 => drop(file.write_at(&old, 0).now_or_never()),
                _ => drop(file.write(&old).now_or_never()),
            }
            let mut byte = [0];
            if round % 4 < 2 {
                file.write_at(b"n", offset).await?;
                file.into_std().await?.sync_data()?;
                assert_eq!(std::fs::read(&path)?.last(), Some(&b'n'), "round {round}");
            } else {
                assert_eq!(file.read_at(&mut byte, offset).await?, 1, "round {round}");
            }
        }
        Ok(())
    });
}

#[test]
fn cancelled_whole_file_write_does_not_corrupt_a_later_one() {
    run_test(async |directory| {
        let (path, old) = (directory.join("file"), vec![b'o'; LONG_WRITE_LEN]);
        for round in 0..30 {
            for _ in 0..3 {
                drop(fs::write(&path, &old).now_or_never());
            }
            fs::write(&path, "new").await?;
            assert!(std::fs::read(&path)? == b"new", "round {round}");
        }
        Ok(())
    });
}

#[test]
fn flush_waits_for_a_cancelled_write() {
    run_test(async |directory| {
        let (path, bytes) = (directory.join("file"), vec![1; LONG_WRITE_LEN]);
        for _ in 0..5 {
            let mut file = create_file(&path, "")?;
            drop(file.write(&bytes).now_or_never());
            file.flush().await?;
            assert_eq!(path.metadata()?.len(), LONG_WRITE_LEN as u64);
        }
        Ok(())
    });
}

#[test]
fn cancelled_read_or_seek_does_not_hide_a_later_write() {
    run_test(async |directory| {
        let path = directory.join("file");
        for contents in ["", "old"].repeat(10) {
            let (mut file, mut text) = (create_file(&path, contents)?, String::new());
            if file.read(&mut [0; 8]).now_or_never().is_none() {
                file.metadata().await?;
                file.write_at(b"new", 0).await?;
                file.read_to_string(&mut text).await?;
                assert_eq!(text, "new");
            }
            let mut file = create_file(&path, contents)?;
            drop(file.seek(SeekFrom::End(0)).now_or_never());
            file.metadata().await?;
            file.set_len(9).await?;
            assert_eq!(file.seek(SeekFrom::End(0)).await?, 9);
        }
        Ok(())
    });
}

#[test]
fn pending_read_of_an_unseekable_file_does_not_delay_a_write() {
    run_test(async |_| {
        let (socket, mut peer) = UnixStream::pair()?;
        let (mut file, mut buf) = (File::from_std(OwnedFd::from(socket).into()), [0; 4]);
        assert!(file.read(&mut buf).now_or_never().is_none());
        file.write_all(b"ping").await?;
        file.flush().await?;
        peer.read_exact(&mut buf)?;
        assert_eq!(&buf, b"ping");
        peer.write_all(b"pong")?;
        file.read_exact(&mut buf).await?;
        assert_eq!(&buf, b"pong");
        Ok(())
    });
}

#[test]
fn concurrent_read_neither_repeats_nor_stalls_a_write() {
    run_test(async |directory| {
        let path = directory.join("file");
        let (mut reader, mut writer) = create_file(&path, "")?.split();
        let writer = spawn(async move {
            for byte in 0..50 {
                writer.write_all(&[byte]).await?;
            }
            io::Result::Ok(())
        });
        while !writer.is_finished() {
            assert_eq!(reader.read(&mut [0]).await?, 0);
        }
        writer.await.unwrap()?;
        assert_eq!(std::fs::read(&path)?, Vec::from_iter(0..50));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn close_returns_after_the_fd_is_closed() {
    run_test(async |directory| {
        let path = directory.join("file");
        let mut file = File::create(&path).await?;
        file.write_all(&vec![0; LONG_WRITE_LEN]).await?;
        let link = format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&file));
        let target = std::fs::read_link(&link)?;
        file.close().await?;
        assert_ne!(std::fs::read_link(&link).ok(), Some(target));
        Ok(())
    });
}

#[test]
fn sequential_read_sees_a_write_through_another_handle() {
    run_test(async |directory| {
        let path = directory.join("file");
        std::fs::write(&path, [0; 64])?;
        let (mut file, mut byte) = (File::open(&path).await?, [0]);
        for value in 1..=64 {
            std::fs::File::options().write(true).open(&path)?.write_all(&[value; 64])?;
            file.read_exact(&mut byte).await?;
            assert_eq!(byte, [value]);
        }
        Ok(())
    });
}

#[test]
fn error_of_a_cancelled_write_survives_a_read_and_a_seek() {
    run_test(async |directory| {
        let path = directory.join("file");
        std::fs::write(&path, "data")?;
        // An attempt is void if the job ends before its first poll, so that nothing is cancelled.
        for _ in 0..20 {
            handbell::task::yield_now().await;
            let mut read_only = File::open(&path).await?;
            if read_only.write(b"x").now_or_never().is_none() {
                read_only.read_exact(&mut [0]).await?;
                read_only.seek(SeekFrom::Start(0)).await?;
                let error = read_only.close().await.unwrap_err();
                assert_eq!(error.raw_os_error(), Some(libc::EBADF));
            }
        }
        Ok(())
    });
}
