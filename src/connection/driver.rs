//! The state that all connections of one loop share.

use std::cell::{RefCell, RefMut};
use std::collections::VecDeque;

use super::input::ReadBuffers;
use super::output::{OutputPool, Segment};
use super::peer::PeerTable;
use super::{Connection, ConnectionId};
use crate::event_loop::Driver;
use crate::reactor::pending::{self, Phase};
use crate::util::{Shrink, ShrinkingMap};
use crate::{EventLoop, Kind};

/// Processes the scheduled connections once per iteration, after callbacks and tasks, so that all
/// of an iteration's sends on a connection leave in one system call.
#[derive(Default)]
pub(super) struct ConnectionDriver {
    scheduled: RefCell<VecDeque<Connection>>,
    read_buffers: RefCell<ReadBuffers>,
    output_pool: RefCell<OutputPool>,
    /// Segments that have left their queue. Their destructors can run user code, so they are
    /// dropped only when no state is borrowed.
    released: RefCell<Vec<Segment>>,
    peers: RefCell<PeerTable>,
    /// The connections that other threads can address by id.
    addressable: RefCell<ShrinkingMap<ConnectionId, Connection>>,
}

impl ConnectionDriver {
    /// Returns an open connection of `event_loop` that has been made addressable.
    pub(super) fn find(event_loop: &EventLoop, id: ConnectionId) -> Option<Connection> {
        let driver = event_loop.drivers().get::<Self>();
        driver.addressable.borrow().get(&id).map(Connection::clone_untracked)
    }

    pub(super) fn set_addressable(&self, conn: &Connection, is_addressable: bool) {
        let mut addressable = self.addressable.borrow_mut();
        if is_addressable {
            addressable.insert(conn.id(), conn.clone_untracked());
        } else if !addressable.is_empty() {
            addressable.remove(&conn.id());
        }
    }

    #[inline]
    pub(super) fn schedule(&self, conn: Connection) {
        self.scheduled.borrow_mut().push_back(conn);
        pending::set(Phase::Flush);
    }

    #[inline]
    pub(super) fn read_buffers(&self) -> RefMut<'_, ReadBuffers> {
        self.read_buffers.borrow_mut()
    }

    #[inline]
    pub(super) fn output_pool(&self) -> RefMut<'_, OutputPool> {
        self.output_pool.borrow_mut()
    }

    #[inline]
    pub(super) fn released_segments(&self) -> RefMut<'_, Vec<Segment>> {
        self.released.borrow_mut()
    }

    pub(super) fn peers(&self) -> RefMut<'_, PeerTable> {
        self.peers.borrow_mut()
    }

    #[inline]
    pub(super) fn drop_released_segments(&self) {
        // One at a time, because a destructor can send, which releases more.
        while let Some(segment) = { self.released_segments().pop() } {
            drop(segment);
        }
    }
}

impl Driver for ConnectionDriver {
    fn phase(&self) -> Option<Phase> {
        Some(Phase::Flush)
    }

    /// Connections that are scheduled during this call wait for the next iteration.
    fn run(&self, event_loop: &EventLoop) {
        let count = self.scheduled.borrow().len();
        for _ in 0..count {
            let Some(conn) = self.scheduled.borrow_mut().pop_front() else { break };
            event_loop.supervisor().catch_panic(Kind::Connection, conn.location(), || {
                conn.process_pending(event_loop);
                self.drop_released_segments();
            });
        }
        self.scheduled.borrow_mut().shrink();
        self.released_segments().shrink_to(1024);
    }

    /// Accepted output gets one more attempt, and each closed connection gets its `on_close`.
    fn shutdown(&self, event_loop: &EventLoop) {
        // In a forked child, the sockets belong to the parent.
        if event_loop.channels().poller().is_inherited() {
            self.scheduled.take();
        }
        self.run(event_loop);
    }
}
