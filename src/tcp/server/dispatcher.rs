//! Distributes accepted sockets over a server's threads.

use std::io;
use std::mem::DropGuard;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::ServerShared;
use super::worker::Worker;
use crate::connection::Socket;
use crate::tcp::acceptor::SocketSink;
use crate::util::SyncEvent;
use crate::{EventLoop, Remote};

/// A worker with this many sockets in transit is skipped. Clients cost no fd in the accept queue.
const MAX_BACKLOG: usize = 32;
/// Accepting resumes when a worker's backlog has fallen to this length.
const RESUME_BACKLOG: usize = MAX_BACKLOG / 2;

/// Round-robin, skipping the workers that have stopped or have a full backlog.
pub(super) struct Dispatcher {
    server: Arc<ServerShared>,
    loops: Vec<Remote>,
    backlogs: Arc<Backlogs>,
    next_index: usize,
}

struct Backlogs {
    /// For each worker, the sockets that have been sent to it and not yet registered.
    lengths: Box<[AtomicUsize]>,
    shrunk: SyncEvent,
}

impl Dispatcher {
    pub(super) fn new(server: Arc<ServerShared>, loops: &[Remote]) -> Self {
        let lengths = loops.iter().map(|_| AtomicUsize::new(0)).collect();
        let backlogs = Arc::new(Backlogs { lengths, shrunk: SyncEvent::default() });
        Self { server, loops: loops.into(), backlogs, next_index: 0 }
    }

    /// The indices of the running workers, starting with the next in the rotation.
    fn list_running_workers(&self) -> impl Iterator<Item = usize> {
        let indices = (self.next_index..self.loops.len()).chain(0..self.next_index);
        indices.filter(|&index| !self.loops[index].is_stopped())
    }

    fn find_available_worker(&self) -> Option<usize> {
        let lengths = &self.backlogs.lengths;
        self.list_running_workers().find(|&index| lengths[index].load(Relaxed) < MAX_BACKLOG)
    }
}

impl SocketSink for Dispatcher {
    fn push(&mut self, _: &EventLoop, socket: Socket) {
        // At a shutdown, sockets arrive even if every backlog is full.
        let index = self.find_available_worker().or_else(|| self.list_running_workers().next());
        let Some(index) = index else { return socket.reject() };
        let Some((socket, permit)) = self.server.limiter.acquire_permit(socket) else { return };
        self.next_index = index + 1;
        self.backlogs.lengths[index].fetch_add(1, Relaxed);
        let guard = DropGuard::new(Arc::clone(&self.backlogs), move |backlogs| {
            if backlogs.lengths[index].fetch_sub(1, Relaxed) == RESUME_BACKLOG + 1 {
                backlogs.shrunk.notify_all();
            }
        });
        // A loop that stops meanwhile drops the socket, like those that it was serving.
        let _ = self.loops[index].queue_in_loop(move |event_loop| {
            Worker::get_installed(event_loop).serve(event_loop, socket, permit);
            drop(guard);
        });
    }

    fn wait_if_full(&self) -> Option<Pin<Box<dyn Future<Output = ()>>>> {
        if self.find_available_worker().is_some() {
            return None;
        }
        let indices = Vec::from_iter(self.list_running_workers());
        let backlogs = Arc::clone(&self.backlogs);
        (!indices.is_empty()).then(|| -> Pin<Box<dyn Future<Output = ()>>> {
            Box::pin(async move {
                let has_shrunk =
                    |index: &&usize| backlogs.lengths[**index].load(Relaxed) <= RESUME_BACKLOG;
                backlogs.shrunk.wait_for(|| indices.iter().find(has_shrunk)).await;
            })
        })
    }

    fn record_failure(&self, error: &io::Error) {
        self.server.record_failure(error);
    }
}
