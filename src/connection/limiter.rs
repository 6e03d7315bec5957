//! The limits that apply to all connections of a server, across its loops.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Socket;
use super::memory::MemoryBudget;

pub(crate) struct ConnectionLimiter {
    connection_count: AtomicUsize,
    max_connections: usize,
    memory_budget: Arc<MemoryBudget>,
}

/// The slot of a socket that is not yet a connection. Dropping it releases the slot.
pub(crate) struct ConnectionPermit(Option<Arc<ConnectionLimiter>>);

impl ConnectionLimiter {
    pub(crate) fn new(max_connections: usize, memory_limit: usize) -> Self {
        let memory_budget = Arc::new(MemoryBudget::new(memory_limit));
        Self { connection_count: AtomicUsize::new(0), max_connections, memory_budget }
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.connection_count.load(Relaxed)
    }

    pub(crate) fn buffered_bytes(&self) -> usize {
        self.memory_budget.used_bytes()
    }

    #[inline]
    pub(super) fn memory_budget(&self) -> &Arc<MemoryBudget> {
        &self.memory_budget
    }

    /// Acquires a slot for `socket`, or rejects it.
    pub(crate) fn acquire_permit(
        self: &Arc<Self>,
        socket: Socket,
    ) -> Option<(Socket, ConnectionPermit)> {
        let limit = self.max_connections;
        let increment = |count| (count < limit).then_some(count + 1);
        if self.connection_count.try_update(Relaxed, Relaxed, increment).is_ok() {
            return Some((socket, ConnectionPermit(Some(Arc::clone(self)))));
        }
        log!(Warn, "rejected connection from {}: max_connections={limit} reached", socket.peer);
        socket.reject();
        None
    }

    pub(super) fn release_permit(&self) {
        self.connection_count.fetch_sub(1, Relaxed);
    }
}

impl ConnectionPermit {
    /// Leaves the slot acquired. The connection releases it when it closes.
    pub(super) fn forget(mut self) {
        self.0 = None;
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        if let Some(limiter) = &self.0 {
            limiter.release_permit();
        }
    }
}
