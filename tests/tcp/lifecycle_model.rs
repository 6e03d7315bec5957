//! Random programs over each transport and in both styles, with a peer that half-closes, resets,
//! stalls and writes late, and with pauses, idle timeouts and shutdown. The properties:
//!
//! - Each side receives a prefix of the other's bytes, and a clean close implies that the peer
//!   received all of them.
//! - Input that has arrived is delivered, unless this side closed or timed out.
//! - A program without a reset, an abort or a stall ends with a clean close.
//! - No program deadlocks, queues without bound, or leaves a channel, timer, task or buffer.
//!
//! The ecosystem package includes this file to run it over TLS.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use futures::future::{LocalBoxFuture, poll_fn};
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, FutureExt};
use handbell::net::{TcpStream, UnixStream};
use handbell::task::{JoinHandle, yield_now};
use handbell::tcp::*;
use handbell::{EventLoop, time};

use crate::common::{Rng, check_random_cases, start_watchdog};

const MAX_LEN: usize = 300_000;
const HIGH_WATER: usize = 50_000;
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

pub trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

/// The layer between the socket and the application.
pub trait Security {
    fn configure(&self, builder: ServerBuilder) -> ServerBuilder;
    fn connect(&self, socket: Box<dyn Io>) -> LocalBoxFuture<'_, io::Result<Box<dyn Io>>>;
}

#[allow(dead_code, reason = "the ecosystem package uses only TLS")]
pub struct Plaintext;

impl Security for Plaintext {
    fn configure(&self, builder: ServerBuilder) -> ServerBuilder {
        builder
    }

    fn connect(&self, socket: Box<dyn Io>) -> LocalBoxFuture<'_, io::Result<Box<dyn Io>>> {
        Box::pin(async { Ok(socket) })
    }
}

#[derive(Clone, Copy, Debug)]
struct Config {
    is_unix: bool,
    is_async: bool,
    /// The application replies to input with as many bytes.
    replies: bool,
    has_idle_timeout: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Send(usize),
    SendShared(usize),
    SendRemote(usize),
    PeerWrites(usize),
    PeerReads(usize),
    Yield,
    Pause,
    Resume,
    /// Virtual time passes, by this many seconds.
    Stall(u64),
    PeerHalfCloses,
    PeerResets,
    Shutdown,
    Close,
    Abort,
    ServerShutdown,
}

fn generate_step(rng: &mut Rng) -> Step {
    use Step::*;
    let max_len = [300, 20_000, MAX_LEN][rng.choose_weighted(&[3, 2, 1])];
    let (len, seconds) = (rng.next_in(1..max_len), rng.choose(&[1, 6, 40]));
    let steps = [
        (20, Send(len)),
        (10, SendShared(len)),
        (10, SendRemote(len)),
        (40, PeerWrites(len)),
        (30, PeerReads(len)),
        (50, Yield),
        (10, Pause),
        (10, Resume),
        (3, Stall(seconds)),
        (4, PeerHalfCloses),
        (2, PeerResets),
        (2, Shutdown),
        (2, Close),
        (1, Abort),
        (2, ServerShutdown),
    ];
    steps[rng.choose_weighted(&steps.map(|(weight, _)| weight))].1
}

/// The application. Both directions carry prefixes of `pattern`.
struct App {
    config: Config,
    pattern: Bytes,
    conn: RefCell<Option<Connection>>,
    accepted_len: Cell<usize>,
    delivered_len: Cell<usize>,
    saw_eof: Cell<bool>,
    is_clean: Cell<Option<bool>>,
}

impl App {
    fn send(&self, len: usize, send: impl FnOnce(Bytes) -> io::Result<()>) {
        let start = self.accepted_len.get();
        if send(self.pattern.slice(start % 251..start % 251 + len)).is_ok() {
            self.accepted_len.set(start + len);
        }
    }

    fn receive(&self, conn: &Connection, input: &[u8]) {
        assert!(!self.saw_eof.get());
        check_pattern(&self.pattern, &self.delivered_len, input);
        if self.config.replies {
            self.send(input.len(), |data| conn.send(data));
        }
    }
}

/// Checks that `data` continues the pattern from `position`, and advances that.
fn check_pattern(pattern: &[u8], position: &Cell<usize>, data: &[u8]) {
    let start = position.replace(position.get() + data.len()) % 251;
    assert!(data == &pattern[start..start + data.len()], "corrupt data before {position:?}");
}

struct AppHandler(Rc<App>);

impl Handler for AppHandler {
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        self.0.conn.replace(Some(conn.clone()));
        Ok(())
    }

    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        assert!(!conn.is_paused());
        self.0.receive(conn, &input.split());
        Ok(())
    }

    fn on_eof(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
        assert!(!self.0.saw_eof.replace(true));
        conn.close_after_replies();
        Ok(())
    }

    fn on_close(&mut self, _: &Connection, cause: CloseCause) {
        assert_eq!(self.0.is_clean.replace(Some(cause.is_clean())), None);
    }
}

async fn run_app_task(app: Rc<App>, mut stream: Stream) -> io::Result<()> {
    let (conn, mut buf) = (stream.connection().clone(), vec![0; 10_000]);
    app.conn.replace(Some(conn.clone()));
    let mut shutdown = Box::pin(stream.wait_for_shutdown().fuse());
    loop {
        let result = futures::select_biased! {
            result = stream.read(&mut buf).fuse() => result,
            () = shutdown => break,
        };
        let Ok(count @ 1..) = result else { break };
        app.receive(&conn, &buf[..count]);
        let _ = stream.flush().await;
    }
    conn.close();
    conn.closed().await;
    // A read after the close returns the cause, unless that is clean.
    app.is_clean.set(Some(stream.read_to_end(&mut Vec::new()).await.is_ok()));
    Ok(())
}

struct Peer {
    io: Box<dyn Io>,
    fd: OwnedFd,
    sent_len: usize,
    received_len: Cell<usize>,
    is_closing: bool,
    /// Whether reading ended with a clean EOF.
    read_result: Option<bool>,
}

impl Peer {
    fn try_read(&mut self, pattern: &[u8], len: usize) {
        let mut buf = vec![0; len];
        match self.io.read(&mut buf).now_or_never().filter(|_| self.read_result.is_none()) {
            Some(Ok(count @ 1..)) => check_pattern(pattern, &self.received_len, &buf[..count]),
            Some(result) => self.read_result = Some(result.is_ok()),
            None => {}
        }
    }

    /// Whether the server's kernel has received everything that was written.
    fn has_delivered_input(&self, config: Config) -> bool {
        let mut unacknowledged: libc::c_int = 1;
        #[cfg(target_os = "linux")]
        // SAFETY: the socket is open, and this request writes one `int`.
        unsafe {
            libc::ioctl(
                std::os::fd::AsRawFd::as_raw_fd(&self.fd),
                libc::TIOCOUTQ,
                &mut unacknowledged,
            )
        };
        config.is_unix || unacknowledged == 0
    }
}

async fn connect(security: &dyn Security, app: &Rc<App>) -> io::Result<(TcpServer, Peer)> {
    let name = format!("handbell-{}-{:?}.sock", std::process::id(), std::thread::current().id());
    let (config, path, app) = (app.config, std::env::temp_dir().join(name), Rc::clone(app));
    let builder =
        if config.is_unix { UnixServer::bind(&path)? } else { TcpServer::bind("127.0.0.1:0")? };
    let idle_timeout = if config.has_idle_timeout { Duration::from_secs(3) } else { Duration::MAX };
    let builder =
        security.configure(builder).high_water_mark(HIGH_WATER).idle_timeout(idle_timeout);
    let server = if config.is_async {
        builder.serve_async(move |stream| run_app_task(Rc::clone(&app), stream))?
    } else {
        builder.serve(move || AppHandler(Rc::clone(&app)))?
    };
    let (fd, socket): (_, Box<dyn Io>) = if config.is_unix {
        let socket = UnixStream::connect(&path).await?;
        (socket.as_fd().try_clone_to_owned()?, Box::new(socket))
    } else {
        let socket = TcpStream::connect(server.local_addr()).await?;
        socket.set_nodelay(true)?;
        (socket.as_fd().try_clone_to_owned()?, Box::new(socket))
    };
    let io = security.connect(socket).await?;
    Ok((
        server,
        Peer {
            io,
            fd,
            sent_len: 0,
            received_len: Cell::new(0),
            is_closing: false,
            read_result: None,
        },
    ))
}

async fn check_program(security: &dyn Security, config: Config, steps: &[Step]) -> io::Result<()> {
    let hold_clock = || EventLoop::with_current(EventLoop::hold_clock);
    let mut clock_hold = hold_clock();
    let pattern = Bytes::from(Vec::from_iter(0..251).repeat(MAX_LEN / 251 + 2));
    let (conn, accepted_len, delivered_len, saw_eof, is_clean) = Default::default();
    let app = Rc::new(App {
        config,
        pattern: pattern.clone(),
        conn,
        accepted_len,
        delivered_len,
        saw_eof,
        is_clean,
    });
    let (server, peer) = connect(security, &app).await?;
    while app.conn.borrow().is_none() {
        yield_now().await;
    }
    let conn = app.conn.take().unwrap();
    // A small buffer causes partial writes.
    conn.with_socket(|fd| Ok(rustix::net::sockopt::set_socket_send_buffer_size(fd, 100_000)?))?;
    let (mut server, mut peer) = (Some(server), Some(peer));
    let mut shutdown: Option<JoinHandle<io::Result<()>>> = None;
    let (mut explicit_len, mut arrived_len) = (0, 0);

    for &step in steps {
        match (step, &mut peer) {
            (Step::Send(len), _) => app.send(len, |data| conn.send(data)),
            (Step::SendShared(len), _) => app.send(len, |data| conn.send_bytes(data)),
            (Step::SendRemote(len), _) => app.send(len, |data| conn.remote().send_bytes(data)),
            (Step::Yield, _) => yield_now().await,
            (Step::Pause, _) => conn.pause_reading(),
            (Step::Resume, _) => conn.resume_reading(),
            (Step::Shutdown, _) => conn.shutdown(),
            (Step::Close, _) => conn.close(),
            (Step::Abort, _) => conn.abort(),
            (Step::ServerShutdown, _) => {
                shutdown = shutdown
                    .or(server.take().map(|server| handbell::spawn(server.shutdown(LONG_TIMEOUT))));
            }
            (Step::Stall(seconds), _) => {
                drop(clock_hold);
                time::sleep(Duration::from_secs(seconds)).await;
                clock_hold = hold_clock();
            }
            (Step::PeerWrites(len), Some(peer)) if !peer.is_closing => {
                let data = &pattern[peer.sent_len % 251..][..len];
                peer.sent_len +=
                    peer.io.write(data).now_or_never().and_then(Result::ok).unwrap_or(0);
            }
            (Step::PeerReads(len), Some(peer)) => peer.try_read(&pattern, len),
            (Step::PeerHalfCloses, Some(peer)) => {
                peer.is_closing = true;
                peer.io.close().now_or_never();
            }
            (Step::PeerResets, Some(open)) => {
                if matches!(open.io.flush().now_or_never(), Some(Ok(())))
                    && open.has_delivered_input(config)
                {
                    arrived_len = open.sent_len;
                }
                rustix::net::sockopt::set_socket_linger(&open.fd, Some(Duration::ZERO))?;
                // A child that another test is spawning holds the socket open until it calls exec,
                // and virtual time would not wait for that.
                if config.is_unix {
                    let _ = rustix::net::shutdown(&open.fd, rustix::net::Shutdown::Both);
                } else {
                    #[cfg(target_os = "linux")]
                    rustix::net::connect_unspec(&open.fd)?;
                }
                peer = None;
            }
            _ => {}
        }
        if let Step::Send(len) | Step::SendShared(len) | Step::SendRemote(len) = step {
            explicit_len += len;
        }
        // Throttling begins up to two marks above the explicit sends, and one read can follow.
        let max_queued = explicit_len + 2 * HIGH_WATER + 3 * 65_536;
        assert!(conn.queued_bytes() <= max_queued as u64 || shutdown.is_some(), "{conn:?}");
    }

    // The clock stays held, so the connection must end by I/O alone.
    conn.resume_reading();
    if let Some(peer) = &mut peer {
        let mut is_closed = false;
        let finish = poll_fn(|cx| {
            peer.try_read(&pattern, 65_536);
            is_closed = is_closed || peer.io.close().now_or_never().is_some();
            cx.waker().wake_by_ref();
            if is_closed && peer.read_result.is_some() { Poll::Ready(()) } else { Poll::Pending }
        });
        finish.await;
    }
    // Only the timer detects an acknowledgement on the poll(2) backend.
    for _ in 0..200 {
        yield_now().await;
    }
    drop(clock_hold);
    conn.closed().await;
    if let Some(server) = server {
        assert_eq!((server.connection_count(), server.buffered_bytes()), (0, 0));
        server.shutdown(LONG_TIMEOUT).await?;
    }
    if let Some(shutdown) = shutdown {
        shutdown.await??;
    }

    let has_step = |kinds: &[Step]| steps.iter().any(|step| kinds.contains(step));
    let may_time_out = has_step(&[Step::Stall(6), Step::Stall(40)])
        || steps.iter().filter(|&&step| step == Step::Stall(1)).count() >= 3;
    let discards_input =
        may_time_out || has_step(&[Step::Close, Step::Abort, Step::ServerShutdown]);
    let is_clean = app.is_clean.get().expect("the application observes the close");
    assert!(
        is_clean || may_time_out || has_step(&[Step::Abort, Step::PeerResets]),
        "unclean close"
    );
    if let Some(peer) = &peer {
        arrived_len = peer.sent_len;
        if is_clean {
            assert_eq!(peer.received_len.get(), app.accepted_len.get(), "output was lost");
            assert!(peer.read_result == Some(true) || may_time_out, "the peer saw no clean EOF");
        }
    }
    assert!(discards_input || app.delivered_len.get() >= arrived_len, "input was lost");
    Ok(())
}

pub fn check_random_programs(security: &dyn Security, case_count: u64) {
    let generate = |rng: &mut Rng| {
        let [is_unix, is_async, replies, has_idle_timeout] = [(); 4].map(|()| rng.next_bool());
        (
            Config { is_unix, is_async, replies, has_idle_timeout },
            rng.generate_vec(0..60, generate_step),
        )
    };
    check_random_cases(case_count, generate, |&config, steps| {
        let _watchdog = start_watchdog();
        let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
        let failures = Rc::new(RefCell::new(Vec::new()));
        let sink = Rc::clone(&failures);
        event_loop.on_failure(move |_, failure| sink.borrow_mut().push(failure));
        event_loop.block_on(check_program(security, config, steps)).unwrap();
        event_loop.turn(Some(Duration::ZERO)).unwrap();
        let stats = event_loop.stats();
        assert_eq!((stats.channels, stats.timers, stats.tasks), (0, 0, 0));
        assert!(failures.borrow().is_empty(), "{failures:?}");
    });
}
