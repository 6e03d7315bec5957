//! The connections that one server or client has on one loop.

use std::cell::{Cell, RefCell};
use std::io;
use std::mem::DropGuard;
use std::os::fd::AsRawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use super::driver::ConnectionDriver;
use super::memory::MemoryBudget;
use super::output::SharedBuffers;
use super::state::{Flags, Inner, State};
use super::tls::TlsSession;
use super::{
    CloseCause, Connection, ConnectionLimiter, ConnectionPermit, Handler, PeerAddr, Settings,
    Socket,
};
use crate::reactor::clock::Timestamp;
use crate::sys::fork::ProcessId;
use crate::task::{JoinHandle, yield_now};
use crate::util::key::Key;
use crate::util::{Event, PagedSlab, SourceLocation};
use crate::{EventLoop, Remote, TimerId, sys, time};

/// A client cannot send its request before its TLS handshake ends. So a server's shutdown reaches a
/// connection that is in its handshake this much later.
const HANDSHAKE_GRACE_PERIOD: Duration = Duration::from_secs(1);

pub(crate) struct ConnectionSet {
    driver: Rc<ConnectionDriver>,
    remote: Remote,
    settings: Settings,
    location: SourceLocation,
    process: Option<ProcessId>,
    /// `None` for a client.
    limiter: Option<Arc<ConnectionLimiter>>,
    shared_buffers: Arc<SharedBuffers>,
    /// Closed connections are removed in batches, so that none has to store its index.
    members: RefCell<Vec<Rc<Inner>>>,
    /// The connections whose `on_close` has not been called.
    unfinished_count: Cell<usize>,
    /// The running tasks of `serve_async`. A handle is `None` only while its task is being spawned.
    tasks: RefCell<PagedSlab<(Connection, Option<JoinHandle<()>>)>>,
    emptied: Event,
    /// One timer checks all members for idleness, so that traffic never has to reschedule it.
    idle_timer: Cell<Option<TimerId>>,
}

impl ConnectionSet {
    pub(crate) fn new(
        event_loop: &EventLoop,
        settings: Settings,
        location: SourceLocation,
        limiter: Option<Arc<ConnectionLimiter>>,
    ) -> Rc<Self> {
        let budget = limiter.as_ref().map(|limiter| Arc::clone(limiter.memory_budget()));
        Rc::new(Self {
            driver: event_loop.drivers().get(),
            remote: event_loop.remote(),
            settings,
            location,
            process: ProcessId::current().ok(),
            limiter,
            shared_buffers: Arc::new(SharedBuffers::new(budget)),
            members: RefCell::default(),
            unfinished_count: Cell::new(0),
            tasks: RefCell::new(PagedSlab::new()),
            emptied: Event::default(),
            idle_timer: Cell::new(None),
        })
    }

    #[inline]
    pub(crate) fn location(&self) -> SourceLocation {
        self.location
    }

    #[inline]
    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    #[inline]
    pub(super) fn driver(&self) -> &ConnectionDriver {
        &self.driver
    }

    pub(super) fn remote(&self) -> &Remote {
        &self.remote
    }

    pub(super) fn shared_buffers(&self) -> &Arc<SharedBuffers> {
        &self.shared_buffers
    }

    #[inline]
    pub(super) fn memory_budget(&self) -> Option<&MemoryBudget> {
        self.limiter.as_ref().map(|limiter| &**limiter.memory_budget())
    }

    /// False in a forked child.
    pub(super) fn is_owned_by_this_process(&self) -> bool {
        self.process.as_ref().is_none_or(ProcessId::is_current)
    }

    /// Creates a connection. Without TLS, `on_connect` is called at the end of the iteration.
    pub(crate) fn register(
        self: &Rc<Self>,
        event_loop: &EventLoop,
        Socket { fd, peer }: Socket,
        handler: Box<dyn Handler>,
        permit: Option<ConnectionPermit>,
    ) -> io::Result<Connection> {
        if let PeerAddr::Ip(_) = peer {
            // These fail only if the connection has been reset, which the first read reports.
            let _ = rustix::net::sockopt::set_tcp_nodelay(&fd, self.settings.nodelay);
            if self.settings.keepalive.is_some() {
                let _ = sys::socket::set_keepalive(&fd, self.settings.keepalive);
            }
        }
        let tls = self.settings.tls.as_ref().map(TlsSession::new).transpose()?.map(Box::new);
        let conn = Connection::from_inner(Rc::new(Inner {
            set: Rc::clone(self),
            channel: event_loop.channels().insert(fd.as_raw_fd(), self.location)?,
            peer: self.driver.peers().insert(peer),
            flags: Cell::new(if tls.is_some() { Flags::HANDSHAKING } else { Flags::CONNECT_DUE }),
            handler: Cell::new(Some(handler)),
            state: RefCell::new(State::new(fd)),
        }));
        permit.into_iter().for_each(ConnectionPermit::forget);
        self.members.borrow_mut().push(Rc::clone(conn.inner()));
        self.unfinished_count.update(|count| count + 1);
        conn.record_progress(&mut conn.state());
        conn.schedule();
        if let (Some(timeout), None) = (self.settings.idle_timeout, self.idle_timer.get()) {
            self.arm_idle_timer(event_loop, timeout, Timestamp::NEVER);
        }
        if tls.is_some() {
            let deadline = event_loop.clock().now().saturating_add(self.settings.handshake_timeout);
            let handle = conn.clone_untracked();
            let expire = move |event_loop: &EventLoop| handle.expire_handshake(event_loop);
            let timer = event_loop.timers().arm_once(deadline, self.location, expire);
            let mut state = conn.state();
            (state.cold().tls, state.cold().handshake_timer) = (tls, Some(timer));
        }

        // The loop drops the callback when it shuts down, or if registration fails.
        let guard = DropGuard::new(conn.clone_untracked(), |conn| {
            if !conn.is_closed() {
                conn.flush_and_terminate(CloseCause::Dropped);
            }
        });
        let callback = Box::new(move |event_loop: &EventLoop| {
            guard.handle_event(event_loop);
            Ok(())
        });
        let interest = conn.get_read_interest(&conn.state());
        event_loop.channels().set_callback(conn.channel(), interest, self.location, callback)?;
        Ok(conn)
    }

    fn list_open_connections(&self) -> Vec<Connection> {
        let members = self.members.borrow();
        let connections = members.iter().cloned().map(Connection::from_inner);
        connections.filter(|conn| !conn.is_closed()).collect()
    }

    /// Ends every connection and task now.
    pub(crate) fn terminate_all(&self) {
        for conn in self.list_open_connections() {
            conn.flush_and_terminate(CloseCause::Dropped);
        }
        self.abort_tasks();
    }

    /// Ends every connection now, except those on which `close` has been called.
    pub(crate) fn terminate_unless_closing(&self) {
        for conn in self.list_open_connections() {
            conn.apply_remote_commands();
            if !conn.state().reader.is_closing() {
                conn.flush_and_terminate(CloseCause::Dropped);
            }
        }
    }

    /// Calls every `on_shutdown`. The future ends the connections and tasks that remain after
    /// `timeout`, and returns their number.
    pub(crate) fn shutdown(self: Rc<Self>, timeout: Duration) -> impl Future<Output = usize> {
        let mut handshaking = self.list_open_connections();
        handshaking.retain(|conn| {
            let is_deferred = self.limiter.is_some() && conn.has_flag(Flags::HANDSHAKING);
            if !is_deferred {
                conn.schedule_shutdown_call();
            }
            is_deferred
        });
        let grace_deadline = time::sleep(HANDSHAKE_GRACE_PERIOD.min(timeout / 2)).deadline();
        let deadline = time::sleep(timeout).deadline();
        async move {
            if !handshaking.is_empty() {
                let _ = time::timeout_at(grace_deadline, self.wait_until_empty()).await;
                handshaking.iter().for_each(Connection::schedule_shutdown_call);
            }
            // The handlers are called first, however short the timeout is.
            yield_now().await;
            if time::timeout_at(deadline, self.wait_until_empty()).await.is_ok() {
                return 0;
            }
            let interrupted_count = self.expire_all();
            self.wait_until_empty().await;
            interrupted_count
        }
    }

    /// Ends every connection and task. Returns the number of connections that had not finished
    /// closing, or whose task was running.
    fn expire_all(&self) -> usize {
        let with_tasks =
            Vec::from_iter(self.tasks.borrow().iter().map(|(_, (conn, _))| conn.clone_untracked()));
        for conn in with_tasks.iter().filter(|conn| !conn.is_closed()) {
            conn.expire(CloseCause::CloseTimeout);
        }
        let others = self.list_open_connections();
        let count = others.iter().filter(|conn| conn.expire(CloseCause::CloseTimeout)).count();
        self.abort_tasks();
        with_tasks.len() + count
    }

    /// Waits until every `on_close` has been called, and every task has ended.
    pub(crate) async fn wait_until_empty(&self) {
        while !self.is_empty() {
            self.emptied.wait().await;
        }
    }

    fn is_empty(&self) -> bool {
        self.unfinished_count.get() == 0 && self.tasks.borrow().len() == 0
    }

    pub(super) fn release_permit(&self) {
        self.limiter.iter().for_each(|limiter| limiter.release_permit());
    }

    /// Records that a member's `on_close` has been called.
    pub(super) fn remove_connection(&self, event_loop: &EventLoop) {
        let count = self.unfinished_count.get() - 1;
        self.unfinished_count.set(count);
        let mut members = self.members.borrow_mut();
        if members.len() > count + count / 4 {
            members.retain(|inner| !inner.state.borrow().is_closed());
            members.shrink_to(64.max(4 * count));
        }
        drop(members);
        if count == 0 {
            self.idle_timer.take().map(|timer| event_loop.cancel(timer));
            self.emptied.notify_all();
        }
    }

    /// Adds the task of `conn`, before it is spawned.
    pub(super) fn insert_task(&self, conn: &Connection) -> Key {
        self.tasks.borrow_mut().insert((conn.clone_untracked(), None))
    }

    pub(super) fn set_task_handle(&self, key: Key, handle: JoinHandle<()>) {
        // A loop that is being dropped has dropped the task already.
        if let Some((_, slot)) = self.tasks.borrow_mut().get_mut(key) {
            *slot = Some(handle);
        }
    }

    pub(super) fn remove_task(&self, key: Key) {
        let mut tasks = self.tasks.borrow_mut();
        let task = tasks.remove(key);
        tasks.shrink_if_sparse();
        drop(tasks);
        drop(task);
        if self.is_empty() {
            self.emptied.notify_all();
        }
    }

    fn abort_tasks(&self) {
        // A task is dropped by the executor, never inside `abort`.
        self.tasks.borrow().iter().flat_map(|(_, (_, handle))| handle).for_each(JoinHandle::abort);
    }

    /// Each check visits every member, so checks are at least a sixteenth of `timeout` apart. They
    /// also sample the kernel's send queues, so they are at most a quarter apart.
    fn arm_idle_timer(
        self: &Rc<Self>,
        event_loop: &EventLoop,
        timeout: Duration,
        earliest: Timestamp,
    ) {
        let now = event_loop.clock().now();
        let deadline = if earliest <= now.saturating_add(timeout / 4) {
            earliest.max(now.saturating_add(timeout / 16))
        } else {
            now.saturating_add(timeout / 8)
        };
        let set = Rc::clone(self);
        let check = move |event_loop: &EventLoop| {
            let now = event_loop.clock().now();
            let connections = set.list_open_connections();
            let earliest =
                connections.iter().filter_map(|conn| conn.check_idle(now, timeout)).min();
            set.arm_idle_timer(event_loop, timeout, earliest.unwrap_or(Timestamp::NEVER));
        };
        self.idle_timer.set(Some(event_loop.timers().arm_once(deadline, self.location, check)));
    }
}
