//! The configuration and the start of a server.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::panic::Location;
use std::rc::Rc;
use std::sync::{Arc, Mutex};

use super::dispatcher::Dispatcher;
use super::unix::SocketFile;
use super::worker::{HandlerFactory, Worker};
use super::{ServerShared, TcpServer, Workers};
use crate::connection::{AsyncHandler, ConnectionLimiter, Settings};
use crate::net::BindOptions;
use crate::tcp::listener::Listener;
use crate::tcp::options::connection_options;
use crate::tcp::{Acceptor, Handler, Stream};
use crate::util::lock;
use crate::{EventLoop, EventLoopPool, PoolBuilder};

/// A listening TCP or Unix socket, with the settings of the [`TcpServer`] that will serve it.
///
/// ```
/// # use handbell::tcp::{Buffer, Connection, Handler, TcpServer};
/// # struct Echo;
/// # impl Handler for Echo {
/// #     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> std::io::Result<()> {
/// #         conn.send(input.split())
/// #     }
/// # }
/// # let _event_loop = handbell::EventLoop::new()?;
/// let server = TcpServer::bind("127.0.0.1:0")?
///     .threads(2)
///     .max_connections(10_000)
///     .idle_timeout(std::time::Duration::from_secs(60))
///     .serve(|| Echo)?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct ServerBuilder<Placement = CurrentLoop> {
    socket_file: Option<SocketFile>,
    listener: Listener,
    /// `None` unless this crate bound a TCP listener, and so knows all its options.
    bind_options: Option<BindOptions>,
    settings: Settings,
    max_connections: usize,
    memory_limit: usize,
    placement: Placement,
}

/// Marks a [`ServerBuilder`] whose connections stay on this thread's loop.
#[derive(Debug)]
pub struct CurrentLoop(());

/// Marks a [`ServerBuilder`] whose connections go to loop threads, so that its factory must be
/// `Send` and `Sync`.
#[derive(Debug)]
pub struct Threads {
    pool: PoolBuilder,
    reuse_port: bool,
}

impl<Placement> ServerBuilder<Placement> {
    /// As [`TcpServer::local_addr`].
    pub fn local_addr(&self) -> SocketAddr {
        self.listener.local_addr()
    }

    /// While `limit` connections are open, new ones are reset at once. By default there is no limit.
    pub fn max_connections(self, limit: usize) -> Self {
        Self { max_connections: limit, ..self }
    }

    /// Limits the input and output buffers of all connections together, across threads. Above
    /// `bytes`, the connection that holds the most is reset with
    /// [`CloseCause::MemoryLimit`](crate::tcp::CloseCause::MemoryLimit). A buffer that connections
    /// share through `send_bytes` counts once. The default is 1 GiB.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: bytes, ..self }
    }

    /// Serves TLS. A handler's `on_connect`, or a `serve_async` task, starts after the handshake.
    ///
    /// A failed handshake is the cause in `on_close`; with `serve_async` it is
    /// [reported](EventLoop::on_failure). A clean close sends `close_notify`, and an EOF without one
    /// is an `UnexpectedEof` error.
    #[cfg(feature = "rustls")]
    pub fn tls(mut self, config: Arc<rustls::ServerConfig>) -> Self {
        self.settings.tls = Some(crate::connection::TlsConfig::Server(config));
        self
    }

    connection_options!();

    fn create_shared(&self) -> Arc<ServerShared> {
        Arc::new(ServerShared {
            limiter: Arc::new(ConnectionLimiter::new(self.max_connections, self.memory_limit)),
            local_addr: self.listener.local_addr(),
            unix_addr: self.listener.unix_addr().cloned(),
            failure: Default::default(),
            failed: Default::default(),
        })
    }
}

impl ServerBuilder {
    pub(super) fn new(
        listener: Listener,
        bind_options: Option<BindOptions>,
        socket_file: Option<SocketFile>,
    ) -> Self {
        Self {
            socket_file,
            listener,
            bind_options,
            settings: Settings::SERVER,
            max_connections: usize::MAX,
            memory_limit: 1 << 30,
            placement: CurrentLoop(()),
        }
    }

    /// Serves connections on `count` new loop threads. This thread's loop accepts them and assigns
    /// them round-robin. It skips a thread that has a backlog of new connections, and stops accepting
    /// while all have one.
    ///
    /// A callback that fails on one of these threads is logged, and the thread keeps serving.
    pub fn threads(self, count: usize) -> ServerBuilder<Threads> {
        self.pool(EventLoopPool::builder().threads(count))
    }

    /// Like [`threads`](Self::threads), for threads that are named, pinned or have other loop settings.
    pub fn pool(self, pool: PoolBuilder) -> ServerBuilder<Threads> {
        ServerBuilder {
            socket_file: self.socket_file,
            listener: self.listener,
            bind_options: self.bind_options,
            settings: self.settings,
            max_connections: self.max_connections,
            memory_limit: self.memory_limit,
            placement: Threads { pool, reuse_port: false },
        }
    }

    /// Starts to serve on this thread's loop. `factory` creates the handler of each connection.
    ///
    /// # Errors
    ///
    /// If the listener cannot be registered.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn serve<H: Handler>(
        self,
        mut factory: impl FnMut() -> H + 'static,
    ) -> io::Result<TcpServer> {
        self.start(Box::new(move || Box::new(factory())))
    }

    /// Starts to serve on this thread's loop, with a task for each connection. `f` receives the
    /// connection's [`Stream`], and returns the task's future.
    ///
    /// When the task returns `Ok`, the connection closes gracefully, unless the stream has moved to
    /// another task, as in an HTTP upgrade. An error or a panic is
    /// [reported](EventLoop::on_failure), except for an error after the connection itself has failed.
    /// The peer then receives the output that was written, followed by a reset, or on TLS by an EOF
    /// without `close_notify`.
    ///
    /// Dropping the server or its loop cancels the tasks, and resets the connections of those that
    /// were not waiting for input.
    ///
    /// # Errors
    ///
    /// If the listener cannot be registered.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn serve_async<F, Fut>(self, f: F) -> io::Result<TcpServer>
    where
        F: FnMut(Stream) -> Fut + 'static,
        Fut: Future<Output = io::Result<()>> + 'static,
    {
        let f = Rc::new(RefCell::new(f));
        self.serve(move || {
            let f = Rc::clone(&f);
            AsyncHandler(move |stream| f.borrow_mut()(stream))
        })
    }

    #[track_caller]
    fn start(self, factory: HandlerFactory) -> io::Result<TcpServer> {
        let (event_loop, shared) = (EventLoop::expect_current(), self.create_shared());
        let worker = Worker::new(&event_loop, self.settings, &shared, Location::caller(), factory);
        worker.listen(&event_loop, self.listener)?;
        let workers = Workers::Local(worker);
        Ok(TcpServer { socket_file: self.socket_file, acceptor: None, workers, shared })
    }
}

impl ServerBuilder<Threads> {
    /// Makes each thread accept for itself, so that this thread has no work.
    ///
    /// After `bind` or `bind_with`, each gets its own listener with `SO_REUSEPORT`. Linux distributes
    /// connections over them by a hash; other systems may favor one. The threads share a Unix socket
    /// or a listener from `from_std`, which keeps all its options.
    pub fn reuse_port(mut self, enabled: bool) -> Self {
        self.placement.reuse_port = enabled;
        self
    }

    /// Starts the threads, and serves on them. `factory` creates the handler of each connection, on
    /// that connection's thread.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero threads, or the error from creating a thread or a listener.
    ///
    /// # Panics
    ///
    /// If this thread has no loop, unless [`reuse_port`](Self::reuse_port) is enabled.
    #[track_caller]
    pub fn serve<H: Handler>(
        self,
        factory: impl Fn() -> H + Send + Sync + 'static,
    ) -> io::Result<TcpServer> {
        self.start(Arc::new(move || Box::new(factory())))
    }

    /// Starts the threads, and serves on them as the single-threaded
    /// [`serve_async`](ServerBuilder::<CurrentLoop>::serve_async) does. `f` is called on the
    /// connection's thread, so its future need not be `Send`.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for zero threads, or the error from creating a thread or a listener.
    ///
    /// # Panics
    ///
    /// If this thread has no loop, unless [`reuse_port`](Self::reuse_port) is enabled.
    #[track_caller]
    pub fn serve_async<F, Fut>(self, f: F) -> io::Result<TcpServer>
    where
        F: Fn(Stream) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = io::Result<()>> + 'static,
    {
        let f = Arc::new(f);
        self.serve(move || {
            let f = Arc::clone(&f);
            AsyncHandler(move |stream| f(stream))
        })
    }

    #[track_caller]
    fn start(
        self,
        factory: Arc<dyn Fn() -> Box<dyn Handler> + Send + Sync>,
    ) -> io::Result<TcpServer> {
        let (shared, location) = (self.create_shared(), Location::caller());
        let Self { socket_file, listener, bind_options, settings, placement, .. } = self;
        let (dispatched, listeners) = if placement.reuse_port {
            (None, Some(ListenerSource::new(listener, bind_options)?))
        } else {
            (Some((EventLoop::expect_current(), listener)), None)
        };
        let (server, listeners) = (Arc::clone(&shared), Arc::new(Mutex::new(listeners)));
        let remaining_listeners = Arc::clone(&listeners);
        let pool = placement.pool.spawn(move |event_loop, _| {
            let factory = Arc::clone(&factory);
            let factory = Box::new(move || factory());
            let worker = Worker::new(event_loop, settings.clone(), &server, location, factory);
            let listener = lock(&listeners).as_mut().map(ListenerSource::create_listener);
            listener.map_or(Ok(()), |listener| worker.listen(event_loop, listener?))?;
            worker.install(event_loop);
            Ok(())
        });
        // An fd that outlived the workers' own would keep the socket listening after a shutdown.
        lock(&remaining_listeners).take();
        let pool = pool?;
        let acceptor = dispatched.map(|(event_loop, listener)| {
            let dispatcher = Box::new(Dispatcher::new(Arc::clone(&shared), pool.loops()));
            Acceptor::start(&event_loop, listener, location, dispatcher)
        });
        Ok(TcpServer {
            socket_file,
            acceptor: acceptor.transpose()?,
            workers: Workers::Pool(pool),
            shared,
        })
    }
}

/// Creates a listener for each thread.
struct ListenerSource {
    original: Listener,
    /// The options for binding further listeners, if they are known.
    bind_options: Option<BindOptions>,
    is_original_used: bool,
}

impl ListenerSource {
    fn new(original: Listener, bind_options: Option<BindOptions>) -> io::Result<Self> {
        if bind_options.is_some() {
            rustix::net::sockopt::set_socket_reuseport(&original, true)?;
        }
        Ok(Self { original, bind_options, is_original_used: false })
    }

    fn create_listener(&mut self) -> io::Result<Listener> {
        // The first thread takes the original socket, in whose queue clients may be waiting.
        match (self.bind_options, std::mem::replace(&mut self.is_original_used, true)) {
            (Some(options), true) => {
                Listener::from_tcp(options.reuse_port(true).listen(self.original.local_addr())?)
            }
            _ => self.original.try_clone(),
        }
    }
}
