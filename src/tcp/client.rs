//! A client: a connector, and its current connection.

use std::cell::{Cell, OnceCell, RefCell};
use std::fmt;
use std::io::{self, ErrorKind};
use std::os::unix::net::SocketAddr as UnixAddr;
use std::panic::Location;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use super::connector::Destination;
use super::options::connection_options;
use super::server::check_shutdown;
use super::{Connection, Connector, FailedAttempt, Handler};
use crate::connection::{ConnectionSet, Settings, Socket, duplicate_error};
use crate::net::ToSocketAddrs;
use crate::task::{JoinHandle, budget};
use crate::util::Event;
use crate::{EventLoop, Kind, time};

/// Only a connection that lasts this long resets the backoff. Otherwise a server that accepts and
/// closes at once would be retried at the highest rate indefinitely.
const STABLE_DURATION: Duration = Duration::from_secs(10);

/// Connects to a server over TCP or a [Unix socket](UnixClient), retrying until that succeeds, and
/// gives the connection a [`Handler`].
///
/// Dropping it ends the attempts or the connection at once, except that a connection on which
/// [`close`](Connection::close) has been called finishes closing. To wait for that, call
/// [`shutdown`](Self::shutdown).
///
/// ```
/// use std::io;
/// use std::time::Duration;
/// use handbell::tcp::{Buffer, Connection, Handler, TcpClient};
///
/// struct Printer;
///
/// impl Handler for Printer {
///     fn on_message(&mut self, _: &Connection, input: &mut Buffer) -> io::Result<()> {
///         println!("{}", input.split().escape_ascii());
///         Ok(())
///     }
/// }
///
/// handbell::block_on(async {
/// #   let server = handbell::tcp::TcpServer::bind("127.0.0.1:0")?.serve(|| Printer)?;
/// #   let addr = server.local_addr();
///     let client = TcpClient::builder(addr).reconnect(true).connect(|| Printer);
///     client.connected().await?.send("hello")?;
///     client.shutdown(Duration::from_secs(5)).await
/// })?;
/// # io::Result::Ok(())
/// ```
#[must_use = "dropping it stops the client"]
pub struct TcpClient {
    shared: Rc<Shared>,
    task: JoinHandle<()>,
}

struct Shared {
    set: Rc<ConnectionSet>,
    current: RefCell<Option<Connection>>,
    /// No further connection will be made.
    is_finished: Cell<bool>,
    last_error: OnceCell<io::Error>,
    changed: Event,
}

/// The settings of a [`TcpClient`].
#[derive(Debug)]
#[must_use]
pub struct ClientBuilder {
    connector: Connector,
    settings: Settings,
    reconnect: bool,
}

/// The constructors of a client on a Unix socket. They return the same types as those of
/// [`TcpClient`]. [`UnixServer`](super::UnixServer) has an example.
#[derive(Debug)]
pub enum UnixClient {}

impl UnixClient {
    /// As [`TcpClient::connect`], for the socket file at `path`.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn connect<H: Handler>(
        path: impl AsRef<Path>,
        factory: impl FnMut() -> H + 'static,
    ) -> TcpClient {
        Self::builder(path).connect(factory)
    }

    /// Returns a builder for a client of the socket file at `path`.
    pub fn builder(path: impl AsRef<Path>) -> ClientBuilder {
        ClientBuilder::new(Connector::for_destination(Destination::UnixPath(path.as_ref().into())))
    }

    /// Like [`builder`](Self::builder), for an address that may be abstract.
    pub fn builder_addr(addr: &UnixAddr) -> ClientBuilder {
        ClientBuilder::new(Connector::for_destination(Destination::UnixAddr(addr.clone())))
    }
}

impl TcpClient {
    /// Starts to connect to `addr`, with default settings. `factory` creates the connection's handler.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn connect<H: Handler>(
        addr: impl ToSocketAddrs,
        factory: impl FnMut() -> H + 'static,
    ) -> Self {
        Self::builder(addr).connect(factory)
    }

    /// Returns a builder for a client with other settings.
    pub fn builder(addr: impl ToSocketAddrs) -> ClientBuilder {
        ClientBuilder::new(Connector::new(addr))
    }

    /// The current connection, if there is one.
    pub fn connection(&self) -> Option<Connection> {
        self.shared.current.borrow().clone().filter(|conn| !conn.is_closed())
    }

    /// Waits until there is a connection, and its handler's `on_connect` has been called.
    ///
    /// # Errors
    ///
    /// The last attempt's error if the client has stopped retrying, and `NotConnected` if its
    /// connection has closed and it does not reconnect.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn connected(&self) -> io::Result<Connection> {
        budget::consume_budget().await;
        loop {
            if let Some(conn) = self.connection() {
                return Ok(conn);
            }
            if self.shared.is_finished.get() {
                return Err(self
                    .shared
                    .last_error
                    .get()
                    .map_or_else(make_not_connected_error, duplicate_error));
            }
            self.shared.changed.wait().await;
        }
    }

    /// Sends on the current connection, as [`Connection::send`] does.
    ///
    /// # Errors
    ///
    /// `NotConnected` if there is none: nothing is queued for a later one.
    pub fn send(&self, data: impl AsRef<[u8]>) -> io::Result<()> {
        self.connection().ok_or_else(make_not_connected_error)?.send(data)
    }

    /// Stops connecting, and calls the handler's [`on_shutdown`](Handler::on_shutdown), which by
    /// default closes the connection after its pending replies. Waits for its `on_close`.
    ///
    /// # Errors
    ///
    /// `TimedOut` if the connection was interrupted after `timeout`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the client.
    pub fn shutdown(self, timeout: Duration) -> impl Future<Output = io::Result<()>> {
        self.stop_connecting();
        let shutdown = Rc::clone(&self.shared.set).shutdown(timeout);
        async move {
            let interrupted_count = shutdown.await;
            drop(self);
            check_shutdown(interrupted_count, timeout)
        }
    }

    fn stop_connecting(&self) {
        self.shared.is_finished.set(true);
        self.task.abort();
    }
}

impl ClientBuilder {
    fn new(connector: Connector) -> Self {
        Self { connector, settings: Settings::CLIENT, reconnect: false }
    }

    /// Connects again, with a new handler, whenever the connection closes, until the client is shut
    /// down or dropped. It is disabled by default.
    ///
    /// The delay before each reconnect backs off like that between failed attempts, until a
    /// connection has lasted 10 s.
    pub fn reconnect(self, enabled: bool) -> Self {
        Self { reconnect: enabled, ..self }
    }

    /// Uses TLS, and verifies the server's certificate for `server_name`.
    ///
    /// A failed handshake is the cause in the handler's `on_close`, and counts as a failed attempt.
    /// It is retried only with [`reconnect`](Self::reconnect).
    #[cfg(feature = "rustls")]
    pub fn tls(
        mut self,
        config: std::sync::Arc<rustls::ClientConfig>,
        server_name: rustls::pki_types::ServerName<'static>,
    ) -> Self {
        self.settings.tls = Some(crate::connection::TlsConfig::Client(config, server_name));
        self
    }

    /// As [`Connector::connect_timeout`].
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { connector: self.connector.connect_timeout(timeout), ..self }
    }

    /// As [`Connector::backoff`].
    pub fn backoff(self, initial: Duration, max: Duration) -> Self {
        Self { connector: self.connector.backoff(initial, max), ..self }
    }

    /// As [`Connector::max_attempts`]. Without an [`on_failed_attempt`](Self::on_failed_attempt)
    /// callback, the last failure is [reported](EventLoop::on_failure).
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { connector: self.connector.max_attempts(attempts), ..self }
    }

    /// As [`Connector::on_failed_attempt`].
    pub fn on_failed_attempt(self, f: impl FnMut(&FailedAttempt) + 'static) -> Self {
        Self { connector: self.connector.on_failed_attempt(f), ..self }
    }

    connection_options!();

    /// Starts to connect, on this thread's loop. `factory` creates the handler of each connection.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn connect<H: Handler>(self, mut factory: impl FnMut() -> H + 'static) -> TcpClient {
        let (event_loop, location) = (EventLoop::expect_current(), Location::caller());
        let shared = Rc::new(Shared {
            set: ConnectionSet::new(&event_loop, self.settings, location, None),
            current: RefCell::default(),
            is_finished: Cell::new(false),
            last_error: OnceCell::new(),
            changed: Event::default(),
        });
        let task = ClientTask {
            shared: Rc::clone(&shared),
            connector: self.connector,
            reconnect: self.reconnect,
            factory: Box::new(move || Box::new(factory())),
        };
        TcpClient { shared, task: crate::task::spawn_at(task.run(), location) }
    }
}

/// Dropping it wakes the callers of `connected`, however the task ended.
struct ClientTask {
    shared: Rc<Shared>,
    connector: Connector,
    reconnect: bool,
    factory: Box<dyn FnMut() -> Box<dyn Handler>>,
}

impl ClientTask {
    async fn run(mut self) {
        let location = self.shared.set.location();
        loop {
            let socket = match self.connector.connect_with_retries(location).await {
                Ok(socket) => socket,
                Err(error) => return self.fail(error, self.connector.has_failure_callback()),
            };
            let connected_at = time::now();
            let result = match self.register(socket) {
                Ok(Some(conn)) => self.wait_for_close(conn).await,
                Ok(None) => Ok(()),
                Err(error) => return self.fail(error, false),
            };
            let delay = match result.map_err(|error| self.connector.add_context(error)) {
                Ok(()) if !self.reconnect => return,
                Ok(()) => {
                    self.connector.reset_failure_count();
                    if time::now() - connected_at >= STABLE_DURATION {
                        self.connector.reset_backoff();
                    }
                    self.connector.compute_delay()
                }
                Err(error) => {
                    match self.connector.record_failure(error, self.reconnect, location) {
                        Ok(delay) => delay,
                        Err(error) => {
                            return self.fail(error, self.connector.has_failure_callback());
                        }
                    }
                }
            };
            time::sleep(delay).await;
        }
    }

    /// `None` if the factory panicked or dropped the client.
    fn register(&mut self, socket: Socket) -> io::Result<Option<Connection>> {
        let (event_loop, set) = (EventLoop::expect_current(), &self.shared.set);
        let handler = event_loop.supervisor().catch_panic(
            Kind::Connection,
            set.location(),
            &mut self.factory,
        );
        let handler = handler.filter(|_| !self.shared.is_finished.get());
        handler.map(|handler| set.register(&event_loop, socket, handler, None)).transpose()
    }

    /// Returns an error if the TLS handshake fails.
    async fn wait_for_close(&self, conn: Connection) -> io::Result<()> {
        // What the handler sends in `on_connect` precedes any other send.
        conn.wait_for_connect().await?;
        self.shared.current.replace(Some(conn));
        self.shared.changed.notify_all();
        self.shared.set.wait_until_empty().await;
        self.shared.current.take();
        Ok(())
    }

    fn fail(&self, error: io::Error, is_reported: bool) {
        self.shared.last_error.get_or_init(|| duplicate_error(&error));
        if !is_reported {
            EventLoop::expect_current().supervisor().record_error(
                Kind::Connection,
                self.shared.set.location(),
                error,
            );
        }
    }
}

impl Drop for ClientTask {
    fn drop(&mut self) {
        self.shared.is_finished.set(true);
        self.shared.changed.notify_all();
    }
}

impl Drop for TcpClient {
    fn drop(&mut self) {
        self.stop_connecting();
        self.shared.set.terminate_unless_closing();
    }
}

impl fmt::Debug for TcpClient {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TcpClient").field("connection", &self.connection()).finish_non_exhaustive()
    }
}

fn make_not_connected_error() -> io::Error {
    io::Error::new(ErrorKind::NotConnected, "the client is not connected")
}
