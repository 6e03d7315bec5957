//! A listening socket with a callback.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::panic::Location;
use std::pin::Pin;
use std::rc::Rc;

use super::listener::Listener;
use crate::connection::Socket;
use crate::net::accept::AcceptState;
use crate::sys::stream::is_listener_failure;
use crate::task::JoinHandle;
use crate::util::{SourceLocation, add_context};
use crate::{Channel, ChannelId, EventLoop, Interest, Kind};

/// Bounds the accepts of one iteration, so that a flood of clients cannot starve other channels.
const MAX_ACCEPTS_PER_ITERATION: usize = 64;
/// Bounds the accepts at a shutdown, during which clients may keep connecting.
const MAX_ACCEPT_QUEUE_LEN: usize = 1 << 16;

/// Accepts connections on this thread's loop, and passes the sockets to a callback. Dropping it
/// closes the listener. A [`TcpServer`](super::TcpServer) contains one.
///
/// If accepting fails, as when the process is out of fds, clients stay in the queue and it retries
/// every 100 ms. The first of consecutive failures is [reported](EventLoop::on_failure).
///
/// ```
/// use std::net::{TcpListener, TcpStream};
/// use handbell::tcp::Acceptor;
///
/// let event_loop = handbell::EventLoop::new()?;
/// let acceptor = Acceptor::new(TcpListener::bind("127.0.0.1:0")?, |event_loop, _socket, peer| {
///     println!("accepted {peer}");
///     event_loop.quit();
/// })?;
/// let _client = TcpStream::connect(acceptor.local_addr())?;
/// event_loop.run()?;
/// # std::io::Result::Ok(())
/// ```
#[must_use = "dropping it closes the listener"]
pub struct Acceptor {
    channel: ChannelId,
    local_addr: SocketAddr,
    // Weak, so that the listener closes with its loop.
    shared: std::rc::Weak<Shared>,
}

/// The destination of accepted sockets.
pub(super) trait SocketSink: 'static {
    fn push(&mut self, event_loop: &EventLoop, socket: Socket);

    /// If the sink is full, returns a future that completes when it has capacity.
    fn wait_if_full(&self) -> Option<Pin<Box<dyn Future<Output = ()>>>> {
        None
    }

    /// The listener can never accept again.
    fn record_failure(&self, _: &io::Error) {}
}

struct CallbackSink<F>(F);

impl<F: FnMut(&EventLoop, TcpStream, SocketAddr) + 'static> SocketSink for CallbackSink<F> {
    fn push(&mut self, event_loop: &EventLoop, socket: Socket) {
        (self.0)(event_loop, socket.fd.into(), socket.peer.to_ip());
    }
}

/// Owned by the channel's callback.
struct Shared {
    listener: Rc<Listener>,
    state: AcceptState,
    sink: RefCell<Box<dyn SocketSink>>,
    location: SourceLocation,
    /// An error has been reported since the queue was last empty.
    is_failing: Cell<bool>,
    /// Resumes accepting when a full sink has capacity.
    resume_task: Cell<Option<JoinHandle<()>>>,
}

impl Acceptor {
    /// Calls `f` with each connection of `listener`, as a non-blocking socket, and with the peer's
    /// address. A panic in `f` is reported, and affects only that connection.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `listener` is not listening, or the error from registering it.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn new(
        listener: TcpListener,
        f: impl FnMut(&EventLoop, TcpStream, SocketAddr) + 'static,
    ) -> io::Result<Self> {
        let (event_loop, listener) = (EventLoop::expect_current(), Listener::from_tcp(listener)?);
        Self::start(&event_loop, listener, Location::caller(), Box::new(CallbackSink(f)))
    }

    pub(super) fn start(
        event_loop: &EventLoop,
        listener: Listener,
        location: SourceLocation,
        sink: Box<dyn SocketSink>,
    ) -> io::Result<Self> {
        let (local_addr, listener) = (listener.local_addr(), Rc::new(listener));
        let channel = Channel::register_nonblocking(Rc::clone(&listener), location)?;
        let shared = Rc::new(Shared {
            listener,
            state: AcceptState::new(channel.id(), location),
            sink: RefCell::new(sink),
            location,
            is_failing: Cell::new(false),
            resume_task: Cell::new(None),
        });
        let acceptor = Self { channel: channel.id(), local_addr, shared: Rc::downgrade(&shared) };
        channel.register_callback(
            event_loop,
            Interest::READABLE,
            location,
            move |event_loop, _| {
                shared.accept_batch(event_loop);
                Ok(())
            },
        )?;
        Ok(acceptor)
    }

    /// The address that it listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// Stops accepting. Clients wait in the kernel's accept queue, up to its backlog.
    pub fn pause(&self) {
        // Pausing fails only if the loop has been dropped.
        let _ = self.set_paused(true);
    }

    /// Undoes [`pause`](Self::pause).
    ///
    /// # Errors
    ///
    /// If the loop has been dropped, or the listener cannot be registered.
    pub fn resume(&self) -> io::Result<()> {
        self.set_paused(false)
    }

    fn set_paused(&self, paused: bool) -> io::Result<()> {
        self.shared.upgrade().ok_or_else(ChannelId::not_found)?.state.set_paused(paused)
    }

    /// Accepts the clients that are queued, even if the sink is full, and closes the listener.
    ///
    /// # Errors
    ///
    /// If a queued client could not be accepted.
    pub(super) fn drain(self) -> io::Result<()> {
        // The sink is borrowed if the caller is the sink itself.
        let shared = self.shared.upgrade().filter(|shared| shared.sink.try_borrow_mut().is_ok());
        let Some(shared) = shared else { return Ok(()) };
        let event_loop = EventLoop::expect_current();
        match (0..MAX_ACCEPT_QUEUE_LEN).try_for_each(|_| shared.accept_one(&event_loop)) {
            // `accept` allocates the fd first, so it can fail although the queue is empty.
            Err(error) if !is_listener_failure(&error) && shared.has_queued_clients(&error) => {
                Err(add_context("accept on", &shared.listener, error))
            }
            _ => Ok(()),
        }
    }
}

impl Shared {
    fn accept_one(&self, event_loop: &EventLoop) -> io::Result<()> {
        let socket = self.state.accept(|| self.listener.accept())?;
        let push = || self.sink.borrow_mut().push(event_loop, socket);
        event_loop.supervisor().catch_panic(Kind::Connection, self.location, push);
        Ok(())
    }

    fn accept_batch(self: &Rc<Self>, event_loop: &EventLoop) {
        for _ in 0..MAX_ACCEPTS_PER_ITERATION {
            if self.state.is_paused() {
                return;
            }
            if let Some(has_capacity) = self.sink.borrow().wait_if_full() {
                return self.pause_until(has_capacity);
            }
            match self.accept_one(event_loop) {
                Ok(()) => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return self.is_failing.set(false);
                }
                Err(error) => return self.report_error(event_loop, error),
            }
        }
    }

    fn has_queued_clients(&self, error: &io::Error) -> bool {
        use rustix::event::{PollFd, PollFlags, Timespec, poll};
        let mut fds = [PollFd::new(&self.listener, PollFlags::IN)];
        error.kind() != ErrorKind::WouldBlock && poll(&mut fds, Some(&Timespec::default())) != Ok(0)
    }

    fn pause_until(self: &Rc<Self>, condition: impl Future<Output = ()> + 'static) {
        let _ = self.state.set_paused(true);
        let shared = Rc::downgrade(self);
        let resume = async move {
            condition.await;
            if let Some(shared) = shared.upgrade()
                && let Err(error) = shared.state.set_paused(false)
            {
                shared.sink.borrow().record_failure(&error);
            }
        };
        self.resume_task.set(Some(crate::task::spawn_at(resume, self.location)));
    }

    #[cold]
    fn report_error(&self, event_loop: &EventLoop, error: io::Error) {
        let is_permanent = is_listener_failure(&error);
        let error = add_context("accept on", &self.listener, error);
        if is_permanent {
            self.sink.borrow().record_failure(&error);
        }
        if !self.is_failing.replace(true) {
            event_loop.supervisor().record_error(Kind::Connection, self.location, error);
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        // This also ends a batch, if the caller is its callback.
        self.pause();
        self.shared
            .upgrade()
            .and_then(|shared| shared.resume_task.take())
            .inspect(|task| task.abort());
        EventLoop::try_with_current(|event_loop| event_loop.unwatch(self.channel));
    }
}

impl fmt::Debug for Acceptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Acceptor").field("local_addr", &self.local_addr).finish_non_exhaustive()
    }
}
