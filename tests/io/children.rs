//! Child processes.

use std::cell::Cell;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::rc::Rc;

use futures::{AsyncReadExt, AsyncWriteExt, try_join};
use handbell::EventLoop;
use handbell::process::{self, Child};
use handbell::time::sleep;
use rustix::process::{Pid, test_kill_process};

use crate::common::{count_open_fds, count_threads, run_in_subprocess, start_watchdog};
use crate::{SHORT_DELAY, assert_waits, exhaust_fds, make_pattern, run, wait_until};

pub fn create_shell_command(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]);
    command
}

/// A child that runs until its input is closed.
fn spawn_cat() -> io::Result<Child> {
    process::spawn(Command::new("cat").stdin(Stdio::piped()).stdout(Stdio::piped()))
}

/// A zombie still exists.
fn process_exists(pid: u32) -> bool {
    test_kill_process(Pid::from_raw(pid as i32).unwrap()).is_ok()
}

#[test]
fn pipes_transfer_more_than_their_capacity_in_both_directions() {
    run(async {
        let mut child = spawn_cat()?;
        let (mut input, mut output) = (child.stdin.take().unwrap(), child.stdout.take().unwrap());
        let (sent, mut received) = (make_pattern(2 << 20), Vec::new());
        let write = async {
            input.write_all(&sent).await?;
            input.close().await
        };
        try_join!(write, output.read_to_end(&mut received))?;
        assert!(received == sent && child.wait().await?.success());
        assert_eq!(input.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}

#[test]
fn output_reads_both_streams_concurrently() {
    run(async {
        let output = process::output(&mut create_shell_command(
            "head -c 300000 /dev/zero >&2; head -c 200000 /dev/zero; exit 3",
        ))
        .await?;
        assert_eq!(
            (output.stdout.len(), output.stderr.len(), output.status.code()),
            (200_000, 300_000, Some(3))
        );
        Ok(())
    });
}

#[test]
fn stdout_of_one_child_becomes_stdin_of_another() {
    run(async {
        let mut first = process::spawn(create_shell_command("echo left").stdout(Stdio::piped()))?;
        let pipe = Stdio::try_from(first.stdout.take().unwrap())?;
        assert_eq!(
            process::output(create_shell_command("tr e i").stdin(pipe)).await?.stdout,
            b"lift\n"
        );
        Ok(())
    });
}

#[test]
fn missing_program_is_named() {
    run(async {
        let error = process::spawn(&mut Command::new("/no/such/program")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains("/no/such/program"), "{error}");
        Ok(())
    });
}

#[test]
fn wait_can_be_cancelled_and_repeated() {
    run(async {
        let mut child = spawn_cat()?;
        let _input = child.stdin.take();
        assert_waits(child.wait()).await;
        assert_eq!(child.try_wait()?, None);
        child.kill()?;
        let status = child.wait().await?;
        assert_eq!(status.signal(), Some(libc::SIGKILL));
        child.kill()?;
        assert_eq!((child.wait().await?, child.try_wait()?), (status, Some(status)));
        Ok(())
    });
}

#[test]
fn wait_closes_the_input() {
    run(async {
        assert!(spawn_cat()?.wait().await?.success());
        Ok(())
    });
}

#[test]
fn exit_callback_runs_with_or_without_the_handle() {
    let _watchdog = start_watchdog();
    let event_loop = EventLoop::new().unwrap();
    let exit_status = Rc::new(Cell::new(None));
    let record_exit = |child: &Child| {
        let exit_status = Rc::clone(&exit_status);
        child.on_exit(move |event_loop, status| {
            exit_status.set(Some(status.unwrap()));
            event_loop.quit();
        });
    };

    record_exit(&process::spawn(&mut create_shell_command("exit 3")).unwrap());
    event_loop.run().unwrap();
    assert_eq!(exit_status.take().unwrap().code(), Some(3));

    let mut child = spawn_cat().unwrap();
    record_exit(&child);
    let _input = child.stdin.take();
    let child = child.kill_on_drop(true);
    event_loop.run_after(SHORT_DELAY, move |_| drop(child));
    event_loop.run().unwrap();
    assert_eq!(exit_status.take().unwrap().signal(), Some(libc::SIGKILL));
}

#[test]
fn dropped_child_keeps_running_and_is_reaped_without_reaping_foreign_children() {
    run(async {
        let mut foreign = create_shell_command("exit 5").spawn()?;
        let mut child = spawn_cat()?;
        let (pid, mut input, mut output) =
            (child.id(), child.stdin.take().unwrap(), child.stdout.take().unwrap());
        drop(child);
        input.write_all(b"ping").await?;
        output.read_exact(&mut [0; 4]).await?;
        drop(input);
        while process_exists(pid) {
            sleep(SHORT_DELAY).await;
        }
        assert_eq!(foreign.wait()?.code(), Some(5));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn children_that_outlive_their_loop_are_reaped_by_one_temporary_thread() {
    run_in_subprocess(|| {
        let before = count_threads();
        let event_loop = EventLoop::new().unwrap();
        let (pids, inputs): (Vec<_>, Vec<_>) = (0..20)
            .map(|_| spawn_cat().unwrap())
            .map(|mut child| (child.id(), child.stdin.take()))
            .unzip();
        event_loop.block_on(sleep(SHORT_DELAY));
        assert_eq!(count_threads(), before);
        drop(event_loop);
        assert_eq!(count_threads(), before + 1);
        drop(inputs);
        wait_until(|| !pids.iter().copied().any(process_exists) && count_threads() == before);
    });
}

#[test]
fn cancelled_output_leaves_no_child_and_no_fd() {
    run_in_subprocess(|| {
        run(async {
            let before = count_open_fds();
            assert_waits(process::output(Command::new("sleep").arg("100"))).await;
            let any_child = rustix::process::WaitIdOptions::EXITED
                | rustix::process::WaitIdOptions::NOHANG
                | rustix::process::WaitIdOptions::NOWAIT;
            while rustix::process::waitid(rustix::process::WaitId::All, any_child).is_ok() {
                sleep(SHORT_DELAY).await;
            }
            assert_eq!(count_open_fds(), before);
            Ok(())
        });
    });
}

#[test]
fn wait_works_when_fds_are_exhausted() {
    run_in_subprocess(|| {
        run(async {
            let mut child = spawn_cat()?;
            let input = child.stdin.take();
            let _open_files = exhaust_fds();
            let mut wait = std::pin::pin!(child.wait());
            assert_waits(&mut wait).await;
            drop(input);
            assert!(wait.await?.success());
            Ok(())
        });
    });
}

#[test]
fn dropped_children_hold_a_bounded_number_of_fds_and_are_all_reaped() {
    run_in_subprocess(|| {
        run(async {
            let (reader, writer) = io::pipe()?;
            let mut command = Command::new("cat");
            command.stdin(reader);
            let pids = Vec::from_iter((0..200).map(|_| process::spawn(&mut command).unwrap().id()));
            sleep(SHORT_DELAY).await;
            assert!(count_open_fds() < 100, "{} fds", count_open_fds());
            drop(writer);
            while pids.iter().copied().any(process_exists) {
                sleep(SHORT_DELAY).await;
            }
            Ok(())
        });
    });
}

#[test]
fn cancelled_output_kills_the_process_group_of_a_running_or_exited_leader() {
    run(async {
        for script in ["sleep 100 & echo >&0; wait", "sleep 100 & echo >&0"] {
            // The grandchild holds a duplicate of the socket for as long as it lives.
            let (socket, child_socket) = std::os::unix::net::UnixStream::pair()?;
            let mut socket = handbell::net::UnixStream::from_std(socket)?;
            let mut command = create_shell_command(&format!("exec 3<&0; {script}"));
            command.process_group(0).stdin(OwnedFd::from(child_socket));
            let mut output = Box::pin(process::output(&mut command));
            assert_waits(&mut output).await;
            socket.read_exact(&mut [0]).await?;
            assert_waits(output).await;
            drop(command);
            assert_eq!(socket.read(&mut [0]).await?, 0);
        }
        Ok(())
    });
}

#[test]
fn stdin_of_one_child_becomes_stdout_of_another() {
    run(async {
        let mut consumer = spawn_cat()?;
        let pipe = Stdio::try_from(consumer.stdin.take().unwrap())?;
        // More than the pipes hold, so the producer fails unless its stdout is blocking.
        let mut producer =
            process::spawn(create_shell_command("head -c 1000000 /dev/zero").stdout(pipe))?;
        assert_eq!(consumer.output().await?.stdout.len(), 1_000_000);
        assert!(producer.wait().await?.success());
        Ok(())
    });
}

#[test]
fn stdin_exposes_its_fd_until_it_is_closed() {
    run(async {
        let mut child = spawn_cat()?;
        let mut input = child.stdin.take().unwrap();
        rustix::io::write(&input, b"ping")?;
        input.close().await?;
        assert_eq!(rustix::io::write(&input, b"lost"), Err(rustix::io::Errno::BADF));
        assert_eq!(child.output().await?.stdout, b"ping");
        assert_eq!(input.into_std().unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}
