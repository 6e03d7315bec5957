//! A server: an acceptor, and a worker on each loop that serves connections.

mod builder;
mod dispatcher;
mod unix;
mod worker;

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::SocketAddr as UnixAddr;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use builder::{CurrentLoop, ServerBuilder, Threads};
use unix::SocketFile;
pub use unix::UnixServer;
use worker::Worker;

use super::Acceptor;
use super::listener::Listener;
use crate::connection::{ConnectionLimiter, duplicate_error};
use crate::net::{BindOptions, ToSocketAddrs};
use crate::task::budget;
use crate::util::SyncEvent;
use crate::{EventLoop, EventLoopPool, Remote};

/// A running server, on TCP or on a [Unix socket](UnixServer). It gives each connection a
/// [`Handler`](super::Handler) or a [task](ServerBuilder::serve_async). The [module](super) has an
/// example.
///
/// Dropping it closes the listener and every connection at once, and joins its threads. To deliver
/// the remaining replies, call [`shutdown`](Self::shutdown).
#[must_use = "dropping it stops the server"]
pub struct TcpServer {
    // Dropped while the listener is open, so that the file's inode number cannot have been reused.
    socket_file: Option<SocketFile>,
    /// `None` if each worker has its own.
    acceptor: Option<Acceptor>,
    workers: Workers,
    shared: Arc<ServerShared>,
}

enum Workers {
    Local(Rc<Worker>),
    Pool(EventLoopPool),
}

/// The state that a server shares with its threads.
struct ServerShared {
    limiter: Arc<ConnectionLimiter>,
    local_addr: SocketAddr,
    unix_addr: Option<UnixAddr>,
    failure: OnceLock<io::Error>,
    failed: SyncEvent,
}

impl ServerShared {
    fn record_failure(&self, error: &io::Error) {
        self.failure.get_or_init(|| duplicate_error(error));
        self.failed.notify_all();
    }
}

impl TcpServer {
    /// Listens on `addr`, as [`TcpListener::bind`](crate::net::TcpListener::bind) does. Clients wait
    /// until [`serve`](ServerBuilder::serve) is called.
    ///
    /// # Errors
    ///
    /// `AddrInUse`, `PermissionDenied` and the like, with the address in the message.
    pub fn bind(addr: impl ToSocketAddrs) -> io::Result<ServerBuilder> {
        Self::bind_with(addr, BindOptions::new())
    }

    /// Like [`bind`](Self::bind), with other options.
    ///
    /// # Errors
    ///
    /// As for `bind`.
    pub fn bind_with(addr: impl ToSocketAddrs, options: BindOptions) -> io::Result<ServerBuilder> {
        Ok(ServerBuilder::new(Listener::from_tcp(options.listen(addr)?)?, Some(options), None))
    }

    /// Like [`bind`](Self::bind), for a socket that is listening already.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `listener` is not a listening TCP socket.
    pub fn from_std(listener: TcpListener) -> io::Result<ServerBuilder> {
        Ok(ServerBuilder::new(Listener::from_tcp(listener)?, None, None))
    }

    /// The address that it listens on. For a Unix socket it is `0.0.0.0:0`: see
    /// [`unix_addr`](Self::unix_addr).
    pub fn local_addr(&self) -> SocketAddr {
        self.shared.local_addr
    }

    /// The address of the Unix socket that it listens on. `None` for TCP.
    pub fn unix_addr(&self) -> Option<&UnixAddr> {
        self.shared.unix_addr.as_ref()
    }

    /// The number of open connections, on all its loops.
    pub fn connection_count(&self) -> usize {
        self.shared.limiter.connection_count()
    }

    /// The approximate memory that counts toward the [`memory_limit`](ServerBuilder::memory_limit).
    pub fn buffered_bytes(&self) -> usize {
        self.shared.limiter.buffered_bytes()
    }

    /// The loops of its [threads](ServerBuilder::threads), if it has any.
    pub fn loops(&self) -> &[Remote] {
        match &self.workers {
            Workers::Local(_) => &[],
            Workers::Pool(pool) => pool.loops(),
        }
    }

    /// Waits until one of its threads has stopped, or a listener can never accept again, and returns
    /// the first such failure. Any other threads keep serving. A failed handler or a temporary
    /// shortage of fds is not a failure of the server.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe.
    pub async fn wait_for_failure(&self) -> io::Error {
        budget::consume_budget().await;
        duplicate_error(self.shared.failed.wait_for(|| self.shared.failure.get()).await)
    }

    /// Accepts the clients that are queued, closes the listener, and waits for all connections to
    /// close. Those that remain after `timeout` are interrupted.
    ///
    /// Each handler gets [`on_shutdown`](super::Handler::on_shutdown), which by default closes the
    /// connection after its pending replies. A task is notified through
    /// [`wait_for_shutdown`](super::Stream::wait_for_shutdown). A connection that is in its TLS
    /// handshake is notified after 1 s, or half of `timeout` if that is less, so that its client can
    /// send a request.
    ///
    /// # Errors
    ///
    /// `TimedOut` if a connection was interrupted, the error from accepting a queued client, or the
    /// error that ended one of its threads.
    ///
    /// # Panics
    ///
    /// Resumes the panic that ended one of its threads.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the server.
    #[track_caller]
    pub fn shutdown(self, timeout: Duration) -> impl Future<Output = io::Result<()>> {
        let Self { socket_file, acceptor, workers, shared: _ } = self;
        drop(socket_file);
        let mut results = vec![acceptor.map_or(Ok(()), Acceptor::drain).map(|()| 0)];
        let (mut local, mut remote) = (None, Vec::new());
        match &workers {
            Workers::Local(worker) => local = Some(worker.shutdown(timeout)),
            Workers::Pool(pool) => {
                let shutdown =
                    move || EventLoop::with_current(Worker::get_installed).shutdown(timeout);
                // A loop that has stopped has no connections, and `stop` returns its error.
                remote.extend(pool.loops().iter().filter_map(|remote| remote.spawn(shutdown).ok()));
            }
        }
        async move {
            if let Some(shutdown) = local {
                results.push(shutdown.await);
            }
            for shutdown in remote {
                results.extend(shutdown.await);
            }
            if let Workers::Pool(pool) = workers {
                pool.stop()?;
            }
            check_shutdown(results.into_iter().sum::<io::Result<usize>>()?, timeout)
        }
    }
}

/// Returns an error if a shutdown interrupted any connection.
pub(super) fn check_shutdown(interrupted_count: usize, timeout: Duration) -> io::Result<()> {
    if interrupted_count == 0 {
        return Ok(());
    }
    let message = format!(
        "the shutdown timed out after {timeout:?}; connections interrupted: {interrupted_count}"
    );
    Err(io::Error::new(ErrorKind::TimedOut, message))
}

impl fmt::Debug for TcpServer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug = f.debug_struct("TcpServer");
        match self.unix_addr() {
            Some(addr) => debug.field("unix_addr", addr),
            None => debug.field("local_addr", &self.local_addr()),
        };
        debug
            .field("connections", &self.connection_count())
            .field("threads", &self.loops().len())
            .finish()
    }
}
