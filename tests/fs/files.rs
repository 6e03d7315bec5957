//! Behavior that does not depend on the platform's caches.

use std::fs::OpenOptions;
use std::io::{Cursor, ErrorKind, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use futures::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt, FutureExt};
use handbell::fs::{self, File};
use handbell::spawn;
use handbell::task::unblock;
use handbell::time::sleep;

use crate::common::Rng;
use crate::{generate_bytes, run_test};

fn create_fifo(path: &Path) {
    assert!(Command::new("mkfifo").arg(path).status().unwrap().success());
}

#[test]
fn errors_name_the_path_or_the_value() {
    run_test(async |directory| {
        let path = directory.join("missing/file");
        // The second attempt finds the negative entry in the kernel's cache.
        for _ in 0..2 {
            for error in [
                fs::read(&path).await.unwrap_err(),
                fs::write(&path, "").await.unwrap_err(),
                File::open(&path).await.unwrap_err(),
                File::create(&path).await.unwrap_err(),
            ] {
                assert_eq!(error.kind(), ErrorKind::NotFound);
                assert!(error.to_string().contains("missing/file"), "{error}");
            }
        }
        assert_eq!(fs::read(directory).await.unwrap_err().kind(), ErrorKind::IsADirectory);
        assert_eq!(fs::read("a\0b").await.unwrap_err().kind(), ErrorKind::InvalidInput);

        let path = directory.join("binary");
        fs::write(&path, [0xff]).await?;
        let error = fs::read_to_string(&path).await.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidData && error.to_string().contains("binary"));

        let mut file = File::open(&path).await?;
        let error = file.read_at(&mut [0], u64::MAX).await.unwrap_err();
        assert!(error.to_string().contains("18446744073709551615"), "{error}");
        let error = file.read_exact_at(&mut [0; 2], 0).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
        assert_eq!(file.write(b"x").await.unwrap_err().raw_os_error(), Some(libc::EBADF));
        Ok(())
    });
}

#[test]
fn loop_keeps_running_while_a_fifo_with_no_writer_is_opened() {
    let test = async |directory: &Path| {
        // The mount is known to be local after this, so only the file's type selects the pool.
        fs::write(directory.join("file"), "").await?;
        fs::read(directory.join("file")).await?;

        for uses_file in [false, true] {
            // A new FIFO, because a child of another test may still hold the previous one open.
            let path = directory.join(format!("fifo-{uses_file}"));
            create_fifo(&path);
            let (reader_path, writer_path) = (path.clone(), path);
            let reader = spawn(async move {
                if !uses_file {
                    return fs::read(reader_path).await;
                }
                let mut bytes = Vec::new();
                File::open(reader_path).await?.read_to_end(&mut bytes).await.map(|_| bytes)
            });
            for _ in 0..10 {
                sleep(Duration::from_millis(1)).await;
            }
            assert!(!reader.is_finished());
            fs::write(writer_path, "data").await?;
            assert_eq!(reader.await.unwrap()?, b"data");
        }
        Ok(())
    };
    run_test(test);
    // A path that crosses a mount point is opened in a different way.
    #[cfg(target_os = "linux")]
    crate::run_test_in("/dev/shm", test);
}

#[test]
fn cancelled_read_loses_no_data() {
    run_test(async |_| {
        let (reader, mut writer) = std::io::pipe()?;
        let mut file = File::from_std(std::os::fd::OwnedFd::from(reader).into());
        assert!(file.read(&mut [0; 64]).now_or_never().is_none());
        writer.write_all(b"abcdef")?;
        drop(writer);
        let (mut head, mut tail) = ([0; 2], Vec::new());
        file.read_exact(&mut head).await?;
        file.read_to_end(&mut tail).await?;
        assert_eq!((&head, &tail[..]), (b"ab", &b"cdef"[..]));
        Ok(())
    });
}

#[test]
fn completed_write_is_in_the_file_without_a_flush() {
    run_test(async |directory| {
        let path = directory.join("file");
        for len in [1, 5 << 20] {
            let bytes = generate_bytes(len);
            File::create(&path).await?.write_all(&bytes).await?;
            assert!(std::fs::read(&path)? == bytes);
        }
        Ok(())
    });
}

#[test]
fn cancelled_write_is_neither_repeated_nor_credited_to_other_data() {
    run_test(async |directory| {
        let path = directory.join("file");
        let mut file = File::create(&path).await?;
        if file.write(b"retried,").now_or_never().is_none() {
            file.flush().await?;
            file.write_all(b"retried,").await?;
        }
        drop(file.write(b"cancelled,").now_or_never());
        file.write_all(b"next").await?;
        assert_eq!(std::fs::read(&path)?, b"retried,cancelled,next");
        Ok(())
    });
}

#[test]
fn positions_survive_conversion_and_appending() {
    run_test(async |directory| {
        let path = directory.join("file");
        fs::write(&path, "0123").await?;
        File::open_with(&path, OpenOptions::new().append(true)).await?.write_all(b"45").await?;

        let mut std_file = std::fs::File::open(&path)?;
        std_file.seek(SeekFrom::Start(2))?;
        let mut file = File::from_std(std_file);
        let count = file.read(&mut [0; 3]).now_or_never().unwrap_or(Ok(0))?;
        assert_eq!(std::io::read_to_string(file.into_std().await?)?, "2345"[count..]);
        Ok(())
    });
}

#[test]
fn random_operations_match_an_in_memory_file() {
    run_test(async |directory| {
        for seed in 0..20 {
            let (path, mut rng) = (directory.join(seed.to_string()), Rng::new(seed));
            let mut options = OpenOptions::new();
            let mut file = File::from_std(options.read(true).write(true).create(true).open(&path)?);
            let mut expected = Cursor::new(Vec::new());
            for _ in 0..60 {
                let (len, offset) = (rng.next_in(1..3000), rng.next_in(0..6000));
                let mut buf = rng.generate_vec(len..len + 1, |rng| rng.next_u64() as u8);
                let position = expected.position();
                match rng.next_in(0..7) {
                    0 => {
                        file.write_all(&buf).await?;
                        expected.write_all(&buf)?;
                    }
                    1 => {
                        assert_eq!(file.write_at(&buf, offset as u64).await?, len);
                        expected.set_position(offset as u64);
                        expected.write_all(&buf)?;
                        expected.set_position(position);
                    }
                    2 => {
                        let count = file.read_at(&mut buf, offset as u64).await?;
                        let tail = expected.get_ref().get(offset..).unwrap_or_default();
                        assert!(buf[..count] == tail[..len.min(tail.len())]);
                    }
                    3 => {
                        let (mut actual, mut bytes) = (Vec::new(), Vec::new());
                        (&mut file).take(len as u64).read_to_end(&mut actual).await?;
                        (&mut expected).take(len as u64).read_to_end(&mut bytes)?;
                        assert!(actual == bytes);
                    }
                    4 => {
                        // A new wrapper's first read goes to the pool, where it can be cancelled.
                        file = File::from_std(file.into_std().await?);
                        let count = file.read(&mut buf).now_or_never().unwrap_or(Ok(0))?;
                        expected.set_position(position + count as u64);
                        assert_eq!(file.stream_position().await?, expected.position());
                    }
                    _ => {
                        let target = rng.choose(&[
                            SeekFrom::Start(offset as u64),
                            SeekFrom::Current(offset as i64 - 3000),
                            SeekFrom::End(-(len as i64)),
                        ]);
                        assert_eq!(file.seek(target).await.ok(), expected.seek(target).ok());
                    }
                }
            }
            assert!(fs::read(&path).await? == *expected.get_ref());
        }
        Ok(())
    });
}

#[test]
fn metadata_operations_run_and_futures_are_send() {
    run_test(async |directory| {
        let path = directory.join("file");
        let future = async move {
            let file = File::create(&path).await?;
            file.set_len(7).await?;
            file.sync_data().await?;
            file.sync_all().await?;
            assert_eq!(file.metadata().await?.len(), 7);
            assert_eq!(File::open(&path).await?.read_at(&mut [0; 9], 0).await?, 7);
            fs::read(&path).await
        };
        assert_eq!(unblock(|| futures::executor::block_on(future)).await?, [0; 7]);
        Ok(())
    });
}
