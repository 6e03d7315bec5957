//! The part of a server that runs on one loop.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::ServerShared;
use crate::connection::{ConnectionPermit, ConnectionSet, Handler, Settings, Socket};
use crate::event_loop::Driver;
use crate::tcp::Acceptor;
use crate::tcp::acceptor::SocketSink;
use crate::tcp::listener::Listener;
use crate::util::{SourceLocation, report_error};
use crate::{EventLoop, Kind};

pub(super) type HandlerFactory = Box<dyn FnMut() -> Box<dyn Handler>>;

/// Dropping it ends its connections.
pub(super) struct Worker {
    set: Rc<ConnectionSet>,
    server: Arc<ServerShared>,
    factory: RefCell<HandlerFactory>,
    acceptor: Cell<Option<Acceptor>>,
}

/// Holds the worker of a server's own thread.
#[derive(Default)]
struct WorkerSlot(OnceCell<Rc<Worker>>);

impl Driver for WorkerSlot {
    fn shutdown(&self, _: &EventLoop) {
        if let Some(worker) = self.0.get() {
            let thread = std::thread::current();
            let message =
                format!("server thread {:?} has stopped", thread.name().unwrap_or_default());
            worker.server.record_failure(&io::Error::other(message));
        }
    }
}

impl Worker {
    pub(super) fn new(
        event_loop: &EventLoop,
        settings: Settings,
        server: &Arc<ServerShared>,
        location: SourceLocation,
        factory: HandlerFactory,
    ) -> Rc<Self> {
        let limiter = Some(Arc::clone(&server.limiter));
        Rc::new(Self {
            set: ConnectionSet::new(event_loop, settings, location, limiter),
            server: Arc::clone(server),
            factory: RefCell::new(factory),
            acceptor: Cell::new(None),
        })
    }

    /// Stores the worker in a loop that its server owns, and keeps that loop running after a failure.
    pub(super) fn install(self: Rc<Self>, event_loop: &EventLoop) {
        event_loop.on_failure(|_, failure| report_error(failure));
        event_loop.drivers().get::<WorkerSlot>().0.get_or_init(|| self);
    }

    pub(super) fn get_installed(event_loop: &EventLoop) -> Rc<Self> {
        let slot = event_loop.drivers().get::<WorkerSlot>();
        Rc::clone(slot.0.get().expect("a worker is installed before its loop runs"))
    }

    /// Serves the connections of `listener`.
    pub(super) fn listen(
        self: &Rc<Self>,
        event_loop: &EventLoop,
        listener: Listener,
    ) -> io::Result<()> {
        let sink = Box::new(WorkerSink(Rc::downgrade(self)));
        self.acceptor.set(Some(Acceptor::start(event_loop, listener, self.set.location(), sink)?));
        Ok(())
    }

    pub(super) fn serve(&self, event_loop: &EventLoop, socket: Socket, permit: ConnectionPermit) {
        let location = self.set.location();
        let create_handler = || self.factory.borrow_mut()();
        let handler =
            event_loop.supervisor().catch_panic(Kind::Connection, location, create_handler);
        let Some(handler) = handler else {
            drop(permit);
            return socket.reject();
        };
        if let Err(error) = self.set.register(event_loop, socket, handler, Some(permit)) {
            event_loop.supervisor().record_error(Kind::Connection, location, error);
        }
    }

    /// Serves the accept queue, and shuts down. Returns the number of interrupted connections.
    pub(super) fn shutdown(
        &self,
        timeout: Duration,
    ) -> impl Future<Output = io::Result<usize>> + use<> {
        let accepted = self.acceptor.take().map_or(Ok(()), Acceptor::drain);
        let shutdown = Rc::clone(&self.set).shutdown(timeout);
        async move {
            let interrupted_count = shutdown.await;
            accepted.map(|()| interrupted_count)
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.set.terminate_all();
    }
}

struct WorkerSink(std::rc::Weak<Worker>);

impl SocketSink for WorkerSink {
    fn push(&mut self, event_loop: &EventLoop, socket: Socket) {
        if let Some(worker) = self.0.upgrade()
            && let Some((socket, permit)) = worker.server.limiter.acquire_permit(socket)
        {
            worker.serve(event_loop, socket, permit);
        }
    }

    fn record_failure(&self, error: &io::Error) {
        self.0.upgrade().inspect(|worker| worker.server.record_failure(error));
    }
}
