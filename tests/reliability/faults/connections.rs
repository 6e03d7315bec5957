//! Resets, slow peers and dead peers, against an echo server in each style.

use std::any::Any;
use std::io::{self, ErrorKind};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::net::{TcpListener, TcpStream};
use handbell::task::TaskGroup;
use handbell::tcp::{Buffer, CloseCause, Connection, Handler, TcpServer};
use handbell::{EventLoop, process, time};

use super::{MS, assert_echoes, generate_pattern, run_test, wait_until};

#[derive(Clone, Copy, Debug)]
pub enum Style {
    Tasks,
    Handlers,
    HandlersOnThreads,
}

pub const STYLES: [Style; 3] = [Style::Tasks, Style::Handlers, Style::HandlersOnThreads];

/// A server's connection events.
#[derive(Default)]
struct Record {
    opened: AtomicUsize,
    /// How each connection ended.
    closed: Mutex<Vec<Option<ErrorKind>>>,
}

pub struct Server {
    pub addr: SocketAddr,
    record: Arc<Record>,
    _running: Box<dyn Any>,
}

async fn echo(listener: TcpListener, record: Arc<Record>) {
    loop {
        let (stream, record) = (listener.accept().await.unwrap().0, Arc::clone(&record));
        record.opened.fetch_add(1, SeqCst);
        handbell::spawn(async move {
            let result = futures::io::copy(&stream, &mut &stream).await;
            record.closed.lock().unwrap().push(result.err().map(|error| error.kind()));
        });
    }
}

struct Echo(Arc<Record>);

impl Handler for Echo {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        conn.send(input.split())
    }

    fn on_close(&mut self, _: &Connection, cause: CloseCause) {
        let end = (!cause.is_clean()).then(|| io::Error::from(cause).kind());
        self.0.closed.lock().unwrap().push(end);
    }
}

impl Server {
    pub fn start(style: Style) -> io::Result<Self> {
        let record = Arc::<Record>::default();
        let shared = Arc::clone(&record);
        if let Style::Tasks = style {
            let (listener, mut group) = (TcpListener::bind("127.0.0.1:0")?, TaskGroup::new());
            let addr = listener.local_addr()?;
            group.spawn(echo(listener, shared));
            return Ok(Self { addr, record, _running: Box::new(group) });
        }
        let factory = move || {
            shared.opened.fetch_add(1, SeqCst);
            Echo(Arc::clone(&shared))
        };
        let builder = TcpServer::bind("127.0.0.1:0")?;
        let server = match style {
            // With one worker, connections are opened in the order they were made.
            Style::HandlersOnThreads => builder.threads(1).serve(factory)?,
            _ => builder.serve(factory)?,
        };
        Ok(Self { addr: server.local_addr(), record, _running: Box::new(server) })
    }

    /// Waits until every connection has ended, and returns their errors.
    pub async fn idle(&self) -> Vec<Option<ErrorKind>> {
        let Record { opened, closed } = &*self.record;
        wait_until(|| closed.lock().unwrap().len() == opened.load(SeqCst)).await;
        closed.lock().unwrap().clone()
    }
}

/// Runs `fault` against each style of server, beside a connection that must be unaffected. Returns how
/// the fault's connections ended.
fn run_fault(fault: impl AsyncFn(SocketAddr) -> io::Result<()>) -> Vec<Option<ErrorKind>> {
    let mut close_errors = Vec::new();
    for style in STYLES {
        run_test(async {
            let server = Server::start(style)?;
            let unaffected = TcpStream::connect(server.addr).await?;
            assert_echoes(&unaffected, 100).await?;
            let channels = || EventLoop::with_current(|event_loop| event_loop.stats().channels);
            let before = channels();

            fault(server.addr).await?;
            // Accepted after the fault's own connections, so those have all been counted.
            let last = TcpStream::connect(server.addr).await?;
            assert_echoes(&last, 100).await?;
            let Record { opened, closed } = &*server.record;
            wait_until(|| closed.lock().unwrap().len() + 2 == opened.load(SeqCst)).await;
            close_errors.extend(closed.lock().unwrap().iter());
            drop(last);
            wait_until(|| channels() == before).await;

            assert_echoes(&unaffected, 100_000).await?;
            drop(unaffected);
            assert_eq!(server.idle().await.last(), Some(&None), "{style:?}");
            Ok(())
        });
    }
    close_errors
}

fn reset(socket: impl AsFd) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(socket, Some(Duration::ZERO))?)
}

fn assert_all_reset(close_errors: Vec<Option<ErrorKind>>) {
    assert_eq!(close_errors.len(), STYLES.len());
    for end in close_errors {
        assert!(matches!(end, Some(ErrorKind::ConnectionReset | ErrorKind::BrokenPipe)), "{end:?}");
    }
}

/// Writes without reading until the server stops reading. Returns the bytes written.
async fn flood(mut stream: &TcpStream) -> io::Result<usize> {
    let (block, mut total) = (generate_pattern(251 * 256), 0);
    while let Ok(written) = time::timeout(50 * MS, stream.write(&block[total % 251..])).await {
        total += written?;
        assert!(total < 60 << 20, "the server reads input without bound");
    }
    Ok(total)
}

#[test]
fn reset_while_waiting_to_be_accepted() {
    run_fault(async |addr| {
        for len in [0, 1].repeat(20) {
            let mut stream = std::net::TcpStream::connect(addr)?;
            io::Write::write_all(&mut stream, &generate_pattern(len))?;
            reset(stream)?;
        }
        Ok(())
    });
}

#[test]
fn reset_while_idle() {
    assert_all_reset(run_fault(async |addr| {
        let stream = TcpStream::connect(addr).await?;
        assert_echoes(&stream, 10).await?;
        reset(stream)
    }));
}

#[test]
fn reset_immediately_after_a_request() {
    assert_all_reset(run_fault(async |addr| {
        let mut stream = TcpStream::connect(addr).await?;
        assert_echoes(&stream, 10).await?;
        stream.write_all(b"ping").await?;
        reset(stream)
    }));
}

#[test]
fn reset_while_the_server_waits_to_write() {
    assert_all_reset(run_fault(async |addr| {
        let stream = TcpStream::connect(addr).await?;
        assert_echoes(&stream, 10).await?;
        flood(&stream).await?;
        reset(stream)
    }));
}

#[test]
fn reset_immediately_after_a_half_close() {
    let close_errors = run_fault(async |addr| {
        for len in [0, 1, 1 << 20] {
            let mut stream = TcpStream::connect(addr).await?;
            assert_echoes(&stream, 10).await?;
            drop(time::timeout(50 * MS, stream.write_all(&generate_pattern(len))).await);
            stream.shutdown(Shutdown::Write)?;
            time::sleep(len.min(20) as u32 * MS).await;
            reset(stream)?;
        }
        Ok(())
    });
    assert_eq!(close_errors.len(), 3 * STYLES.len());
}

#[test]
fn peer_process_is_killed_during_a_transfer() {
    assert_all_reset(run_fault(async |addr| {
        let stream = TcpStream::connect(addr).await?;
        assert_echoes(&stream, 10).await?;
        let stream = stream.into_std()?;
        // It writes indefinitely, and leaves the echo unread.
        let output = OwnedFd::from(stream.try_clone()?);
        let mut peer = process::spawn(Command::new("yes").stdout(output))?.kill_on_drop(true);
        handbell::task::spawn_blocking(move || stream.peek(&mut [0])).await??;
        peer.kill()?;
        peer.wait().await.map(drop)
    }));
}

#[test]
fn slow_reader_receives_every_byte() {
    let close_errors = run_fault(async |addr| {
        let mut stream = TcpStream::connect(addr).await?;
        let sent = flood(&stream).await?;
        stream.shutdown(Shutdown::Write)?;
        let (mut received, mut buf) = (Vec::new(), vec![0; 100_003]);
        while let read @ 1.. = stream.read(&mut buf).await? {
            received.extend_from_slice(&buf[..read]);
            time::sleep(MS / 2).await;
        }
        assert!(received == generate_pattern(sent), "{} of {sent} bytes", received.len());
        Ok(())
    });
    assert_eq!(close_errors, [None; STYLES.len()]);
}

#[test]
fn slow_writer_is_answered_byte_by_byte() {
    let close_errors = run_fault(async |addr| {
        let mut stream = TcpStream::connect(addr).await?;
        stream.set_nodelay(true)?;
        for byte in generate_pattern(100) {
            stream.write_all(&[byte]).await?;
            time::sleep(MS / 4).await;
        }
        stream.close().await?;
        let mut received = Vec::new();
        stream.read_to_end(&mut received).await?;
        assert_eq!(received, generate_pattern(100));
        Ok(())
    });
    assert_eq!(close_errors, [None; STYLES.len()]);
}

#[test]
fn client_detects_a_reset_in_every_pending_operation() {
    run_test(async {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let addr = listener.local_addr()?;
        let client = TcpStream::connect(addr).await?;
        let server = listener.accept().await?.0;
        let (mut reader, mut writer) = (&client, &client);
        let (mut byte, flood) = ([0], generate_pattern(32 << 20));
        let (read, written, reset) =
            futures::join!(reader.read(&mut byte), writer.write_all(&flood), async {
                time::sleep(10 * MS).await;
                reset(server)
            });
        reset?;
        // The kernel reports the reset to one call only.
        assert!(written.is_err() && !matches!(read, Ok(1)));

        let mut unaccepted = TcpStream::connect(addr).await?;
        drop(listener);
        assert_eq!(
            unaccepted.read(&mut byte).await.unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
        Ok(())
    });
}
