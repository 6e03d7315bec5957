//! The standard streams. Each test swaps them, and so has a process of its own.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsFd;

use futures::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use handbell::io::{stderr, stdin, stdout};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::ioctl_fionbio;
use rustix::stdio::{dup2_stderr, dup2_stdin, dup2_stdout};

use crate::common::run_in_subprocess;
use crate::{SHORT_DELAY, TempDir, assert_waits, make_pattern, run};

/// Runs `test` in its own process, and restores the harness's output afterwards.
fn run_isolated(test: impl Future<Output = io::Result<()>>) {
    run_in_subprocess(|| {
        let saved =
            [io::stdout().as_fd(), io::stderr().as_fd()].map(|fd| fd.try_clone_to_owned().unwrap());
        let result = handbell::block_on(test);
        dup2_stdout(&saved[0]).unwrap();
        dup2_stderr(&saved[1]).unwrap();
        result.unwrap();
    });
}

/// The master and slave sides of a new terminal.
fn open_terminal() -> io::Result<(File, File)> {
    use rustix::pty::{OpenptFlags, grantpt, openpt, ptsname, unlockpt};
    let master = openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY)?;
    grantpt(&master)?;
    unlockpt(&master)?;
    let slave = rustix::fs::open(
        ptsname(&master, Vec::new())?,
        OFlags::RDWR | OFlags::NOCTTY,
        rustix::fs::Mode::empty(),
    )?;
    Ok((master.into(), slave.into()))
}

async fn check_input(mut writer: impl Write) -> io::Result<()> {
    let mut buf = [0; 5];
    let mut first = stdin();
    assert_waits(first.read(&mut buf)).await;
    assert!(!fcntl_getfl(io::stdin())?.contains(OFlags::NONBLOCK));
    writer.write_all(b"left\nnext\n")?;
    // The cancelled read has taken nothing, and neither handle reads ahead.
    stdin().read_exact(&mut buf).await?;
    assert_eq!(&buf, b"left\n");
    first.read_exact(&mut buf).await?;
    assert_eq!(&buf, b"next\n");
    Ok(())
}

/// Writes until `output` is full, and then the rest while a thread reads.
async fn check_output(
    mut output: impl AsyncWrite + Unpin,
    mut reader: impl Read + Send + 'static,
) -> io::Result<()> {
    let sent = Vec::from_iter(make_pattern(1 << 20).into_iter().map(|byte| b'a' + byte % 26));
    let mut rest = &sent[..];
    while let Ok(written) = handbell::time::timeout(SHORT_DELAY, output.write(rest)).await {
        rest = &rest[written?..];
        assert!(!rest.is_empty());
    }
    assert!(!(fcntl_getfl(io::stdout())? | fcntl_getfl(io::stderr())?).contains(OFlags::NONBLOCK));
    let mut received = vec![0; sent.len()];
    let reader = std::thread::spawn(move || reader.read_exact(&mut received).map(|()| received));
    output.write_all(rest).await?;
    assert!(reader.join().unwrap()? == sent);
    Ok(())
}

#[test]
fn stdin_reads_a_pipe_until_eof() {
    run_isolated(async {
        let (reader, writer) = io::pipe()?;
        dup2_stdin(reader)?;
        check_input(writer).await?;
        assert_eq!(stdin().read(&mut [0]).await?, 0);
        Ok(())
    });
}

#[test]
fn stdin_reads_a_terminal() {
    run_isolated(async {
        let (master, slave) = open_terminal()?;
        dup2_stdin(slave)?;
        check_input(&master).await
    });
}

#[test]
fn stdout_waits_for_a_full_pipe_without_blocking() {
    run_isolated(async {
        let (reader, writer) = io::pipe()?;
        dup2_stdout(writer)?;
        check_output(stdout(), reader).await
    });
}

#[test]
fn stderr_waits_for_a_full_terminal_without_blocking() {
    run_isolated(async {
        let (master, slave) = open_terminal()?;
        dup2_stderr(slave)?;
        check_output(stderr(), master).await
    });
}

#[test]
fn file_is_copied_to_a_file_with_no_flush() {
    run_isolated(async {
        let directory = TempDir::new("stdio");
        let (from, to, sent) =
            (directory.0.join("in"), directory.0.join("out"), make_pattern(1 << 20));
        fs::write(&from, &sent)?;
        dup2_stdin(File::open(from)?)?;
        dup2_stdout(File::create(&to)?)?;
        let mut all = Vec::new();
        stdin().read_to_end(&mut all).await?;
        stdout().write_all(&all).await?;
        assert!(fs::read(to)? == sent);
        Ok(())
    });
}

#[test]
fn pending_read_does_not_delay_exit() {
    run_in_subprocess(|| {
        run(async {
            let (reader, writer) = io::pipe()?;
            dup2_stdin(reader)?;
            std::mem::forget(writer);
            assert_waits(handbell::spawn(async { stdin().read(&mut [0]).await })).await;
            Ok(())
        });
    });
}

#[test]
fn handle_that_outlives_a_loop_registers_with_the_next() {
    run_in_subprocess(|| {
        let (reader, mut writer) = io::pipe().unwrap();
        dup2_stdin(&reader).unwrap();
        let mut input = stdin();
        for _ in 0..2 {
            run(async {
                assert_waits(input.read(&mut [0])).await;
                writer.write_all(b"x")?;
                input.read_exact(&mut [0]).await
            });
        }
    });
}

#[test]
fn stdin_does_not_block_after_another_process_clears_o_nonblock() {
    run_isolated(async {
        let ((pipe, _writer), (_master, terminal)) = (io::pipe()?, open_terminal()?);
        for input in [pipe.as_fd(), terminal.as_fd()] {
            ioctl_fionbio(input, true)?;
            dup2_stdin(input)?;
            let channel = handbell::Channel::new(io::stdin())?;
            let mut handle = stdin();
            assert_waits(handle.read(&mut [0])).await;
            ioctl_fionbio(input, false)?;
            assert_waits(handle.read(&mut [0])).await;
            assert_waits(stdin().read(&mut [0])).await;
            assert_eq!(channel.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
            assert_waits(channel.read_with(|fd| Ok(rustix::io::read(fd, &mut [0])?))).await;
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn stdout_waits_for_a_full_terminal_that_cannot_be_reopened() {
    run_isolated(async {
        let (master, slave) = open_terminal()?;
        rustix::fs::fchmod(&slave, rustix::fs::Mode::empty())?;
        // SAFETY: no preconditions. As root, this drops the capability to override the mode.
        unsafe { libc::setfsuid(65534) };
        assert!(
            File::open(rustix::termios::ttyname(&slave, Vec::new())?.to_str().unwrap()).is_err()
        );
        dup2_stdout(slave)?;
        check_output(stdout(), master).await
    });
}

#[test]
fn stdout_waits_for_a_full_named_fifo_without_blocking() {
    run_isolated(async {
        let directory = TempDir::new("fifo");
        let path = directory.0.join("fifo");
        assert!(std::process::Command::new("mkfifo").arg(&path).status()?.success());
        let reader = File::options().read(true).write(true).open(&path)?;
        dup2_stdout(File::create(path)?)?;
        check_output(stdout(), reader).await
    });
}

#[test]
fn concurrent_long_lines_to_a_file_do_not_interleave() {
    run_isolated(async {
        let directory = TempDir::new("lines");
        dup2_stdout(File::create(directory.0.join("out"))?)?;
        let lines = ["a", "b"].map(|letter| letter.repeat(10_000) + "\n");
        let tasks = lines.clone().map(|line| {
            handbell::spawn(async move {
                for _ in 0..500 {
                    stdout().write_all(line.as_bytes()).await.unwrap();
                }
            })
        });
        futures::future::try_join_all(tasks).await?;
        let output = fs::read_to_string(directory.0.join("out"))?;
        let count_line = |line| output.split_inclusive('\n').filter(|&other| other == line).count();
        assert_eq!(lines.each_ref().map(|line| count_line(line.as_str())), [500, 500]);
        Ok(())
    });
}

#[test]
fn handles_follow_dup2_and_do_not_keep_the_old_file_open() {
    run_isolated(async {
        let (mut input, mut output) = (stdin(), stdout());
        let mut previous_output: Option<io::PipeReader> = None;
        for byte in *b"ab" {
            let ((input_reader, mut writer), (reader, output_writer)) = (io::pipe()?, io::pipe()?);
            dup2_stdin(input_reader)?;
            dup2_stdout(output_writer)?;
            if let Some(previous) = previous_output.replace(reader) {
                assert_eq!(io::read_to_string(previous)?, "a");
            }
            output.write_all(&[byte]).await?;
            writer.write_all(&[byte])?;
            let mut buf = [0];
            input.read_exact(&mut buf).await?;
            assert_eq!(buf, [byte]);
            assert_waits(input.read(&mut buf)).await;
        }
        Ok(())
    });
}

#[test]
fn stdin_reports_eof_only_at_a_real_one() {
    use rustix::termios::{OptionalActions, SpecialCodeIndex, tcgetattr, tcsetattr};
    run_isolated(async {
        // With `VMIN` set to 0, a read of an empty terminal returns 0.
        let (mut master, slave) = open_terminal()?;
        let mut settings = tcgetattr(&slave)?;
        master.write_all(b"\x04")?;
        dup2_stdin(&slave)?;
        assert_eq!(stdin().read(&mut [0]).await?, 0);
        settings.make_raw();
        settings.special_codes[SpecialCodeIndex::VMIN] = 0;
        tcsetattr(&slave, OptionalActions::Now, &settings)?;
        assert_waits(stdin().read(&mut [0])).await;
        master.write_all(b"x")?;
        assert_eq!(stdin().read(&mut [0]).await?, 1);
        Ok(())
    });
}

#[test]
fn write_that_need_not_wait_works_when_fds_are_exhausted() {
    run_isolated(async {
        let (mut reader, writer) = io::pipe()?;
        dup2_stdout(writer)?;
        let _open_files = crate::exhaust_fds();
        stdout().write_all(b"x").await?;
        reader.read_exact(&mut [0])
    });
}

#[test]
fn channel_on_a_duplicate_of_stdin_does_not_trust_o_nonblock() {
    run_isolated(async {
        let (pipe, _writer) = io::pipe()?;
        ioctl_fionbio(&pipe, true)?;
        dup2_stdin(&pipe)?;
        let channel = handbell::Channel::new(pipe)?;
        ioctl_fionbio(io::stdin(), false)?;
        assert_eq!(channel.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        Ok(())
    });
}

/// Another writer can fill the FIFO between a poll and a write, so the write itself must not block.
#[test]
#[cfg(target_os = "linux")]
fn stdout_writes_to_a_named_fifo_through_a_nonblocking_description() {
    run_isolated(async {
        let directory = TempDir::new("shared-fifo");
        let path = directory.0.join("fifo");
        assert!(std::process::Command::new("mkfifo").arg(&path).status()?.success());
        let reader = File::options().read(true).write(true).open(&path)?;
        dup2_stdout(File::create(&path)?)?;
        // A write to a blocking description would have to stop at `PIPE_BUF`.
        let capacity = rustix::pipe::fcntl_getpipe_size(&reader)?;
        assert_eq!(stdout().write(&vec![0; 2 * capacity]).await?, capacity);
        assert!(!fcntl_getfl(io::stdout())?.contains(OFlags::NONBLOCK));
        drop(reader);
        assert_eq!(stdout().write(b"x").await.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
        Ok(())
    });
}
