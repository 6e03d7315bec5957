//! A handler that records its calls, and peers to test it with.

pub use std::assert_matches;
pub use std::cell::{Cell, RefCell};
pub use std::io::{self, ErrorKind};
pub use std::net::SocketAddr;
pub use std::rc::Rc;
pub use std::time::Duration;

pub use futures::{AsyncReadExt, AsyncWriteExt};
pub use handbell::EventLoop;
pub use handbell::net::TcpStream;
pub use handbell::task::yield_now;
pub use handbell::tcp::*;
pub use handbell::time::{now, sleep};

use futures::StreamExt;
use futures::channel::mpsc;
use rustix::net::sockopt;

/// Far more than the kernel's buffers hold after [`configure_sockets`].
pub const FLOOD_BYTES: usize = 16 << 20;
pub const MS: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
/// A timeout that no test reaches.
pub const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

#[track_caller]
pub fn run_test(test: impl Future<Output = io::Result<()>>) {
    let _watchdog = crate::common::start_watchdog();
    handbell::block_on(test).unwrap();
}

#[track_caller]
pub fn run_on_virtual_time(test: impl Future<Output = io::Result<()>>) {
    let _event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    run_test(test);
}

pub struct Echo;

impl Handler for Echo {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        conn.send(input.split())
    }
}

/// Leaves the input unconsumed.
pub fn ignore_input(_: &Connection, _: &mut Buffer) -> io::Result<()> {
    Ok(())
}

pub fn echo(conn: &Connection, input: &mut Buffer) -> io::Result<()> {
    Echo.on_message(conn, input)
}

pub async fn echo_stream(mut stream: Stream) -> io::Result<()> {
    let mut buf = vec![0; 16 << 10];
    while let count @ 1.. = stream.read(&mut buf).await? {
        stream.write_all(&buf[..count]).await?;
    }
    Ok(())
}

pub type OnMessage = Rc<dyn Fn(&Connection, &mut Buffer) -> io::Result<()>>;

/// The calls that one connection's handler has received.
#[derive(Default)]
pub struct Record {
    calls: RefCell<Vec<&'static str>>,
    /// The input at the last `on_message` or `on_eof`.
    pub input: RefCell<Vec<u8>>,
    cause: RefCell<Option<CloseCause>>,
    is_in_call: Cell<bool>,
    /// Makes `on_eof` and `on_shutdown` leave the connection open.
    pub stay_open: Cell<bool>,
}

/// The test's view of a connection.
#[derive(Clone)]
pub struct ObservedConnection {
    conn: Connection,
    pub record: Rc<Record>,
}

impl std::ops::Deref for ObservedConnection {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.conn
    }
}

impl ObservedConnection {
    pub fn calls(&self) -> Vec<&'static str> {
        self.record.calls.borrow().clone()
    }

    pub fn count_calls(&self, call: &str) -> usize {
        self.calls().iter().filter(|&&name| name == call).count()
    }

    pub async fn wait_for_call(&self, call: &str) {
        wait_until(|| self.count_calls(call) > 0).await;
    }

    /// Waits for `on_close`, and checks that it is the last call and the only one of its kind.
    pub async fn wait_for_cause(&self) -> CloseCause {
        self.closed().await;
        yield_times(3).await;
        assert_eq!((self.count_calls("close"), self.calls().last()), (1, Some(&"close")));
        self.record.cause.take().unwrap()
    }
}

pub struct Spy {
    record: Rc<Record>,
    on_message: OnMessage,
    new_connections: mpsc::UnboundedSender<ObservedConnection>,
}

impl Spy {
    fn record_call<R>(&self, call: &'static str, body: impl FnOnce() -> R) -> R {
        assert!(
            call == "close" || !self.record.is_in_call.get(),
            "{call} came inside another call"
        );
        self.record.calls.borrow_mut().push(call);
        self.record.is_in_call.set(true);
        let result = body();
        self.record.is_in_call.set(false);
        result
    }

    fn close_unless_kept_open(&self, call: &'static str, conn: &Connection) -> io::Result<()> {
        self.record_call(call, || {
            (!self.record.stay_open.get()).then(|| conn.close_after_replies())
        });
        Ok(())
    }
}

impl Handler for Spy {
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        let observed = ObservedConnection { conn: conn.clone(), record: Rc::clone(&self.record) };
        self.record_call("connect", || _ = self.new_connections.unbounded_send(observed));
        Ok(())
    }

    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        if input.len() < 1 << 16 {
            self.record.input.replace(input.to_vec());
        }
        self.record_call("message", || (self.on_message)(conn, input))
    }

    fn on_eof(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        self.record.input.replace(input.to_vec());
        self.close_unless_kept_open("eof", conn)
    }

    fn on_shutdown(&mut self, conn: &Connection) -> io::Result<()> {
        self.close_unless_kept_open("shutdown", conn)
    }

    fn on_resume(&mut self, _: &Connection) -> io::Result<()> {
        self.record_call("resume", || Ok(()))
    }

    fn on_high_water(&mut self, _: &Connection, _: u64) -> io::Result<()> {
        self.record_call("high water", || Ok(()))
    }

    fn on_write_complete(&mut self, _: &Connection) -> io::Result<()> {
        self.record_call("write complete", || Ok(()))
    }

    fn on_close(&mut self, conn: &Connection, cause: CloseCause) {
        assert!(conn.is_closed());
        self.record_call("close", || self.record.cause.replace(Some(cause)));
    }
}

pub struct NewConnections(mpsc::UnboundedReceiver<ObservedConnection>);

impl NewConnections {
    pub async fn next(&mut self) -> ObservedConnection {
        self.0.next().await.expect("the factory is alive")
    }
}

/// A factory of spies, and the connections that they get.
pub fn create_spy_factory(
    on_message: impl Fn(&Connection, &mut Buffer) -> io::Result<()> + 'static,
) -> (impl FnMut() -> Spy + 'static, NewConnections) {
    let (on_message, (new_connections, receiver)): (OnMessage, _) =
        (Rc::new(on_message), mpsc::unbounded());
    let factory = move || Spy {
        record: Rc::default(),
        on_message: Rc::clone(&on_message),
        new_connections: new_connections.clone(),
    };
    (factory, NewConnections(receiver))
}

/// A server of spies.
pub struct Fixture {
    pub server: TcpServer,
    pub new_connections: NewConnections,
}

impl Fixture {
    pub fn new(on_message: impl Fn(&Connection, &mut Buffer) -> io::Result<()> + 'static) -> Self {
        Self::with(bind_loopback(), on_message)
    }

    pub fn with(
        builder: ServerBuilder,
        on_message: impl Fn(&Connection, &mut Buffer) -> io::Result<()> + 'static,
    ) -> Self {
        let (factory, new_connections) = create_spy_factory(on_message);
        Self { server: builder.serve(factory).unwrap(), new_connections }
    }

    /// Both ends of a new connection.
    pub async fn connect(&mut self) -> (ObservedConnection, TcpStream) {
        let peer = TcpStream::connect(self.server.local_addr()).await.unwrap();
        let conn = self.new_connections.next().await;
        configure_sockets(&conn, &peer).unwrap();
        (conn, peer)
    }
}

/// Bounds the output that the kernel holds, whatever the system's settings are. Also disables
/// Nagle's algorithm, whose delay is in real time.
pub fn configure_sockets(conn: &Connection, peer: &TcpStream) -> io::Result<()> {
    set_send_buffer_size(conn, 2 << 20)?;
    sockopt::set_socket_recv_buffer_size(peer, 128 << 10)?;
    peer.set_nodelay(true)
}

pub fn set_send_buffer_size(conn: &Connection, bytes: usize) -> io::Result<()> {
    conn.with_socket(|fd| Ok(sockopt::set_socket_send_buffer_size(fd, bytes)?))
}

pub fn bind_loopback() -> ServerBuilder {
    TcpServer::bind("127.0.0.1:0").unwrap()
}

/// Collects the failures that the loop reports.
pub fn collect_failures() -> Rc<RefCell<Vec<handbell::Failure>>> {
    let all = Rc::<RefCell<Vec<_>>>::default();
    let list = Rc::clone(&all);
    EventLoop::with_current(|event_loop| {
        event_loop.on_failure(move |_, failure| list.borrow_mut().push(failure))
    });
    all
}

pub async fn yield_times(count: usize) {
    for _ in 0..count {
        yield_now().await;
    }
}

/// Runs the loop, without advancing virtual time, until `condition` holds. The watchdog bounds it.
pub async fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        yield_now().await;
        std::thread::yield_now();
    }
}

/// Counts the iterations of the loop during a 50 ms sleep.
pub async fn count_idle_iterations() -> u64 {
    let get_count = || EventLoop::with_current(|event_loop| event_loop.stats().turns);
    let before = get_count();
    sleep(Duration::from_millis(50)).await;
    get_count() - before
}

pub async fn read_all(mut peer: &TcpStream) -> io::Result<Vec<u8>> {
    // `read_to_end` is slow in a debug build.
    let (mut bytes, mut buf) = (Vec::new(), vec![0; 1 << 16]);
    loop {
        match peer.read(&mut buf).await? {
            0 => return Ok(bytes),
            count => bytes.extend_from_slice(&buf[..count]),
        }
    }
}

pub async fn assert_receives(mut peer: &TcpStream, expected: impl AsRef<[u8]>) {
    let mut actual = vec![0; expected.as_ref().len()];
    peer.read_exact(&mut actual).await.unwrap();
    assert!(actual == expected.as_ref(), "got {}", actual[..actual.len().min(80)].escape_ascii());
}

/// Asserts that a reset comes next, with no data before it.
pub async fn assert_reset(mut peer: &TcpStream) {
    let result = peer.read(&mut [0]).await.map_err(|error| error.kind());
    assert_eq!(result, Err(ErrorKind::ConnectionReset));
}

pub async fn assert_echoes(mut peer: &TcpStream) {
    peer.write_all(b"ping").await.unwrap();
    assert_receives(peer, "ping").await;
}

pub fn reset(peer: TcpStream) {
    sockopt::set_socket_linger(&peer, Some(Duration::ZERO)).unwrap();
    // A child that another test is spawning holds the socket open until it calls exec.
    #[cfg(target_os = "linux")]
    rustix::net::connect_unspec(&peer).unwrap();
}

/// Generates bytes with a prime period, to detect a lost or repeated range.
pub fn generate_pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Creates an unlinked file.
pub fn create_temp_file(contents: &[u8]) -> std::fs::File {
    let name = format!("handbell-{}-{:?}", std::process::id(), std::thread::current().id());
    let path = std::env::temp_dir().join(name);
    std::fs::write(&path, contents).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    file
}
