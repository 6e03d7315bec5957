//! Connecting, with retries.

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::net::TcpStream;
use std::os::unix::net::SocketAddr as UnixAddr;
use std::panic::Location;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, iter};

use crate::connection::{PeerAddr, Socket};
use crate::net::addr::Target;
use crate::net::{ToSocketAddrs, connect, unix};
use crate::util::{Backoff, Rng, SourceLocation, add_context};
use crate::{EventLoop, Kind, time};

type FailureCallback = Box<dyn FnMut(&FailedAttempt)>;

#[derive(Debug)]
pub(super) enum Destination {
    Tcp(Target),
    UnixPath(PathBuf),
    UnixAddr(UnixAddr),
}

/// Connects to an address, and retries with exponential backoff until that succeeds. A
/// [`TcpClient`](super::TcpClient) contains one.
///
/// A host name is resolved again for each attempt. A socket that connects to itself counts as
/// refused.
///
/// ```
/// use handbell::tcp::Connector;
///
/// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
/// let mut connector = Connector::new(listener.local_addr()?)
///     .max_attempts(5)
///     .on_failed_attempt(|attempt| eprintln!("{attempt}"));
/// let socket = handbell::block_on(connector.connect())?;
/// # std::io::Result::Ok(())
/// ```
#[must_use]
pub struct Connector {
    destination: Destination,
    timeout: Duration,
    initial_backoff: Backoff,
    backoff: Backoff,
    max_attempts: Option<u32>,
    failure_count: u32,
    on_failed_attempt: Option<FailureCallback>,
}

/// A connection attempt that has failed.
#[derive(Debug)]
#[non_exhaustive]
pub struct FailedAttempt {
    /// The error, with the address in its message.
    pub error: io::Error,
    /// The number of consecutive failed attempts, including this one.
    pub number: u32,
    /// The delay before the next attempt, or `None` if this was the last.
    pub retry_in: Option<Duration>,
}

impl Connector {
    /// Creates a connector for `addr`, which does nothing until [`connect`](Self::connect) is awaited.
    pub fn new(addr: impl ToSocketAddrs) -> Self {
        Self::for_destination(Destination::Tcp(addr.to_target()))
    }

    pub(super) fn for_destination(destination: Destination) -> Self {
        let backoff = Backoff::new(Duration::from_millis(500), Duration::from_secs(30));
        Self {
            destination,
            timeout: Duration::from_secs(10),
            initial_backoff: backoff,
            backoff,
            max_attempts: None,
            failure_count: 0,
            on_failed_attempt: None,
        }
    }

    /// The time limit for one attempt, including name resolution. The default is 10 s.
    pub fn connect_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The delay after a failure starts at `initial`, at least 1 ms, and doubles up to `max`. The
    /// defaults are 500 ms and 30 s. Jitter shortens each delay by up to a quarter, so that clients
    /// which lost a server together do not reconnect together.
    pub fn backoff(self, initial: Duration, max: Duration) -> Self {
        let initial = initial.max(Duration::from_millis(1));
        let backoff = Backoff::new(initial, max.max(initial));
        Self { initial_backoff: backoff, backoff, ..self }
    }

    /// Stops after `attempts` consecutive failures. By default there is no limit.
    pub fn max_attempts(self, attempts: u32) -> Self {
        Self { max_attempts: Some(attempts), ..self }
    }

    /// Calls `f` for each failed attempt. By default they are logged as warnings.
    pub fn on_failed_attempt(self, f: impl FnMut(&FailedAttempt) + 'static) -> Self {
        Self { on_failed_attempt: Some(Box::new(f)), ..self }
    }

    /// Connects, and returns a non-blocking socket that is not registered with a loop.
    ///
    /// # Errors
    ///
    /// The last attempt's error, if their number is limited. At once, `InvalidInput` for a malformed
    /// address.
    ///
    /// # Panics
    ///
    /// If it is polled on a thread that has no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes its sockets.
    #[track_caller]
    pub fn connect(&mut self) -> impl Future<Output = io::Result<TcpStream>> {
        self.reset_backoff();
        self.reset_failure_count();
        let location = Location::caller();
        async move { Ok(self.connect_with_retries(location).await?.fd.into()) }
    }

    pub(super) async fn connect_with_retries(
        &mut self,
        location: SourceLocation,
    ) -> io::Result<Socket> {
        loop {
            match self.connect_once(location).await {
                Ok(socket) => return Ok(socket),
                Err(error) => {
                    let can_retry = !is_malformed_address(&error);
                    time::sleep(self.record_failure(error, can_retry, location)?).await;
                }
            }
        }
    }

    /// Reports a failed attempt. Returns the delay before the next, or `error` if it was the last.
    pub(super) fn record_failure(
        &mut self,
        error: io::Error,
        can_retry: bool,
        location: SourceLocation,
    ) -> io::Result<Duration> {
        self.failure_count = self.failure_count.saturating_add(1);
        let number = self.failure_count;
        let will_retry = can_retry && self.max_attempts.is_none_or(|max| number < max);
        let attempt =
            FailedAttempt { error, number, retry_in: will_retry.then(|| self.compute_delay()) };
        match &mut self.on_failed_attempt {
            Some(f) => EventLoop::with_current(|event_loop| {
                event_loop.supervisor().catch_panic(Kind::Connection, location, || f(&attempt));
            }),
            None => log!(Warn, "{attempt}"),
        }
        attempt.retry_in.ok_or(attempt.error)
    }

    async fn connect_once(&self, location: SourceLocation) -> io::Result<Socket> {
        let connect_unix = async |addr: &UnixAddr| {
            let socket = unix::stream::connect(addr, location).await?.into_inner();
            Ok(Socket { fd: socket.into(), peer: addr.clone().into() })
        };
        let connect = async {
            match &self.destination {
                Destination::Tcp(target) => {
                    let socket = connect::connect(target, location).await?.into_inner();
                    let peer = socket.peer_addr().map_err(|error| self.add_context(error))?;
                    Ok(Socket { fd: socket.into(), peer: PeerAddr::Ip(peer) })
                }
                Destination::UnixPath(path) => connect_unix(&unix::make_addr(path)?).await,
                Destination::UnixAddr(addr) => connect_unix(addr).await,
            }
        };
        time::timeout(self.timeout, connect).await.unwrap_or_else(|_| {
            let message = format!("no response within connect_timeout={:?}", self.timeout);
            Err(self.add_context(io::Error::new(ErrorKind::TimedOut, message)))
        })
    }

    pub(super) fn add_context(&self, error: io::Error) -> io::Error {
        match &self.destination {
            Destination::Tcp(target) => add_context("connect to", target, error),
            Destination::UnixPath(path) => add_context("connect to", path.display(), error),
            Destination::UnixAddr(addr) => unix::add_addr_context("connect to", addr)(error),
        }
    }

    pub(super) fn has_failure_callback(&self) -> bool {
        self.on_failed_attempt.is_some()
    }

    pub(super) fn reset_backoff(&mut self) {
        self.backoff = self.initial_backoff;
    }

    pub(super) fn reset_failure_count(&mut self) {
        self.failure_count = 0;
    }

    /// Returns the next backoff delay, with jitter.
    pub(super) fn compute_delay(&mut self) -> Duration {
        let delay = self.backoff.next_delay();
        // A seeded loop must behave the same in every run.
        let unseeded = Rng::new(RandomState::new().hash_one(()));
        let jitter = EventLoop::with_current(|event_loop| {
            event_loop.rng().unwrap_or(&unseeded).next_below(1024)
        });
        delay - delay / 4096 * jitter as u32
    }
}

/// The kernel's `EINVAL`, as from a blackhole route, has the same kind but can be temporary.
fn is_malformed_address(error: &io::Error) -> bool {
    let chain = iter::successors(Some(error as &dyn Error), |&error| error.source());
    let mut io_errors = chain.filter_map(|error| error.downcast_ref::<io::Error>());
    error.kind() == ErrorKind::InvalidInput && io_errors.all(|error| error.raw_os_error().is_none())
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("destination", &self.destination)
            .field("timeout", &self.timeout)
            .finish_non_exhaustive()
    }
}

impl fmt::Display for FailedAttempt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (attempt {}; ", self.error, self.number)?;
        match self.retry_in {
            Some(delay) => write!(f, "retrying in {delay:.1?})"),
            None => f.write_str("not retrying)"),
        }
    }
}
