//! An echo server in each style, with and without TLS, beside the rest of the load.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use handbell::net::TcpListener;
use handbell::signal::{Signal, Signals};
use handbell::task::TaskGroup;
use handbell::tcp::{Buffer, Connection, Handler, TcpServer};
use handbell::time::sleep;

use crate::{MS, audit, load, tls};

/// A byte that makes its connection's code return an error.
pub const FAIL: u8 = 254;
/// A byte that makes it panic.
pub const PANIC: u8 = 255;
/// Makes the server exhaust its fds temporarily.
pub const EXHAUST_FDS: Signal = Signal::USR2;

static OPEN_COUNT: AtomicUsize = AtomicUsize::new(0);

/// Counts a connection for as long as it lives.
struct ConnectionGuard;

impl ConnectionGuard {
    fn new() -> Self {
        OPEN_COUNT.fetch_add(1, Relaxed);
        Self
    }
}

impl Drop for ConnectionGuard {
    fn drop(&mut self) {
        OPEN_COUNT.fetch_sub(1, Relaxed);
    }
}

fn inject_failure(input: &[u8]) -> io::Result<()> {
    match input.last() {
        Some(&FAIL) => Err(io::Error::other("injected")),
        Some(&PANIC) => audit::inject_panic(),
        _ => Ok(()),
    }
}

impl Handler for ConnectionGuard {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        inject_failure(input)?;
        conn.send(input.split())
    }
}

async fn echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let (_guard, mut buf) = (ConnectionGuard::new(), vec![0; 4096]);
    while let read @ 1.. = stream.read(&mut buf).await? {
        inject_failure(&buf[..read])?;
        stream.write_all(&buf[..read]).await?;
    }
    Ok(())
}

async fn accept(listener: TcpListener) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(handbell::spawn(echo(stream))),
            Err(error) => assert_eq!(error.raw_os_error(), Some(libc::EMFILE), "{error}"),
        }
    }
}

async fn exhaust_fds(mut signals: Signals) {
    loop {
        signals.recv().await;
        let _files = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));
        sleep(50 * MS).await;
    }
}

pub async fn run(connections: u32) -> io::Result<()> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let signals = Signals::new([EXHAUST_FDS])?;
    let key = rcgen::generate_simple_self_signed(["localhost".into()]).map_err(io::Error::other)?;
    let config = tls::create_server_config(vec![key.cert.der().clone()], key.signing_key.into());
    let config = Arc::new(config.map_err(io::Error::other)?);
    let bind = || TcpServer::bind("127.0.0.1:0");
    // The processes are stopped and overloaded on purpose, so a handshake can take long.
    let bind_tls =
        || bind().map(|builder| builder.tls(Arc::clone(&config)).handshake_timeout(Duration::MAX));
    let servers = [
        ("tcp", bind()?.threads(2).serve(ConnectionGuard::new)?),
        ("tcp", bind()?.threads(2).serve_async(echo)?),
        ("tls", bind_tls()?.serve(ConnectionGuard::new)?),
        ("tls", bind_tls()?.threads(1).serve_async(echo)?),
    ];
    for worker in servers.iter().flat_map(|(_, server)| server.loops()) {
        worker.run_in_loop(audit::allow_only_injected_failures)?;
    }
    // The certificate in hexadecimal, and the endpoints.
    key.cert.der().iter().for_each(|byte| print!("{byte:02x}"));
    servers.iter().for_each(|(scheme, server)| print!(",{scheme}:{}", server.local_addr()));
    println!(",tcp:{}", listener.local_addr()?);
    let mut background = TaskGroup::new();
    background.spawn(accept(listener));
    background.spawn(exhaust_fds(signals));

    let stop =
        async { audit::wait_for_stdin_eof().await.map(|()| load::STOPPING.store(true, Relaxed)) };
    futures::try_join!(stop, load::run_cross_thread_load(), load::run_batches(connections * 100))?;
    // Every client has exited, so each connection must end by itself.
    while OPEN_COUNT.load(Relaxed) > 0 {
        sleep(10 * MS).await;
    }
    for (_, server) in servers {
        assert_eq!(server.buffered_bytes(), 0);
        server.shutdown(1000 * MS).await?;
    }
    Ok(())
}
