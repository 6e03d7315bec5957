//! A daemon that runs a program under a pty for each client, and restarts without downtime.
//!
//! A second instance with the same control socket receives the listener from the first, which then
//! finishes its sessions and exits. The listener is never closed, so no client is refused. There is
//! no authentication: any client of the address controls the program.
//!
//! ```text
//! cargo run --example pty_daemon -- /tmp/pty.sock 127.0.0.1:7000 top
//! nc 127.0.0.1 7000
//! ```

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::process::Command;
use std::{env, fs, io, pin::pin};

use anyhow::{Context, bail};
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt, future, io::copy, select_biased};
use handbell::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use handbell::process;
use handbell::task::TaskGroup;

fn main() -> anyhow::Result<()> {
    let args = Vec::from_iter(env::args().skip(1));
    let [control_path, addr, program, arguments @ ..] = &args[..] else {
        bail!("usage: pty_daemon CONTROL_SOCKET ADDRESS PROGRAM [ARGUMENT...]");
    };
    handbell::block_on(run_daemon(control_path, addr, Command::new(program).args(arguments)))
}

async fn run_daemon(control_path: &str, addr: &str, command: &mut Command) -> anyhow::Result<()> {
    let (listener, predecessor) = match UnixStream::connect(control_path).await {
        Ok(predecessor) => (receive_listener(&predecessor).await?, Some(predecessor)),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) =>
        {
            (TcpListener::bind(addr)?, None)
        }
        Err(error) => return Err(error.into()),
    };
    // The rename is atomic, so the path always refers to a listening instance.
    let temporary_path = format!("{control_path}.{}", std::process::id());
    let control = UnixListener::bind(&temporary_path)?;
    fs::rename(temporary_path, control_path)?;
    if let Some(mut predecessor) = predecessor {
        predecessor.write_all(b"A").await?;
    }
    println!("listening on {}", listener.local_addr()?);

    let mut sessions = TaskGroup::new();
    let mut handover = pin!(send_listener(&control, &listener).fuse());
    loop {
        select_biased! {
            result = handover => break result?,
            accepted = listener.accept().fuse() => {
                let (client, _) = accepted?;
                match process::spawn_pty(command) {
                    Ok((_, pty)) => sessions.spawn(run_session(client, pty)),
                    Err(error) => eprintln!("{error}"),
                }
            }
        }
        while sessions.try_join_next().is_some() {}
    }
    println!("handed over");
    while sessions.join_next().await.is_some() {}
    Ok(())
}

async fn receive_listener(predecessor: &UnixStream) -> anyhow::Result<TcpListener> {
    let mut fds = Vec::new();
    predecessor.recv_with_fds(&mut [0], &mut fds).await?;
    Ok(TcpListener::from_std(fds.pop().context("the predecessor sent no fd")?.into())?)
}

/// Returns once a successor has acknowledged the listener. One that fails earlier is ignored.
async fn send_listener(control: &UnixListener, listener: &TcpListener) -> io::Result<()> {
    loop {
        let (mut successor, _) = control.accept().await?;
        if successor.send_with_fds(b"L", &[listener.as_fd()]).await.is_ok()
            && successor.read_exact(&mut [0]).await.is_ok()
        {
            return Ok(());
        }
    }
}

/// Copies in both directions until the program's output ends. Dropping `pty` then hangs up.
async fn run_session(client: TcpStream, pty: process::Pty) {
    let forward_input = async {
        // Ctrl-D passes on the client's EOF: the first completes a partial line, if there is one.
        let _ = copy((&client).chain(&b"\x04\x04"[..]), &mut &pty).await;
        future::pending().await
    };
    let forward_output = async { copy(&pty, &mut &client).await };
    if let Err(error) =
        future::select(pin!(forward_input), pin!(forward_output)).await.factor_first().0
    {
        eprintln!("session failed: {error}");
    }
}
