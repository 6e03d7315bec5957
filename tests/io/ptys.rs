//! Children under a pseudo-terminal.

use std::io::ErrorKind;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, StreamExt, io::BufReader, try_join};
use handbell::process::{self, spawn_pty};

use crate::children::create_shell_command;
use crate::common::{count_open_fds, run_in_subprocess};
use crate::{assert_waits, make_pattern, run};

#[test]
fn child_has_a_controlling_terminal_and_its_output_outlives_it() {
    run(async {
        let mut command = create_shell_command("test -t 0 -a -t 1 -a -t 2 && stty size < /dev/tty");
        command.process_group(0);
        for _ in 0..2 {
            let ((mut child, mut pty), mut output) = (spawn_pty(&mut command)?, String::new());
            pty.read_to_string(&mut output).await?;
            assert_eq!(output, "24 80\r\n");
            assert!(child.wait().await?.success());
            assert_eq!(pty.read(&mut [0]).await?, 0);
        }
        // The command no longer refers to a terminal.
        assert_eq!(process::output(&mut command).await?.status.code(), Some(1));
        Ok(())
    });
}

#[test]
fn resize_signals_the_child() {
    run(async {
        let script = "trap 'stty size; exit' WINCH; echo ready; while :; do sleep 0.01; done";
        let (child, pty) = spawn_pty(&mut create_shell_command(script))?;
        let (_child, mut lines) = (child.kill_on_drop(true), BufReader::new(&pty).lines());
        assert_eq!(lines.next().await.unwrap()?, "ready");
        pty.resize(50, 132)?;
        assert_eq!(lines.next().await.unwrap()?, "50 132");
        Ok(())
    });
}

#[test]
fn raw_terminal_transfers_more_than_its_capacity_in_both_directions() {
    run(async {
        let (_child, pty) =
            spawn_pty(&mut create_shell_command("stty raw -echo; printf x; exec cat"))?;
        let (mut reader, mut writer) = (&pty, &pty);
        reader.read_exact(&mut [0]).await?;
        assert_waits(reader.read(&mut [0])).await;
        let (sent, mut received) = (make_pattern(1 << 20), vec![0; 1 << 20]);
        try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
        assert!(received == sent);
        Ok(())
    });
}

#[test]
fn blocked_write_fails_when_the_child_exits() {
    run(async {
        let (child, mut pty) =
            spawn_pty(&mut create_shell_command("stty raw -echo; printf x; exec sleep 100"))?;
        pty.read_exact(&mut [0]).await?;
        let input = make_pattern(1 << 20);
        let mut write = pty.write_all(&input);
        assert_waits(&mut write).await;
        child.kill()?;
        assert_eq!(write.await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(pty.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        Ok(())
    });
}

#[test]
fn drop_hangs_up_and_leaves_no_fd_even_after_a_failed_spawn() {
    run_in_subprocess(|| {
        // SAFETY: the default action needs no handler. The tests may be running under `nohup`.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
        run(async {
            let fd_count = count_open_fds();
            let mut missing = Command::new("/no/such/program");
            assert_eq!(spawn_pty(&mut missing).unwrap_err().kind(), ErrorKind::NotFound);
            let (mut child, pty) = spawn_pty(Command::new("sleep").arg("100"))?;
            drop(pty);
            assert_eq!(child.wait().await?.signal(), Some(libc::SIGHUP));
            assert_eq!(count_open_fds(), fd_count);
            Ok(())
        });
    });
}
