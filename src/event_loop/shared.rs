//! The part of a loop that other threads can reach, and what they send to it.

use std::collections::VecDeque;
use std::sync::{Arc, PoisonError, RwLock};
use std::task::Waker;

use super::virtual_time::ClockHolds;
use super::{Call, EventLoop};
use crate::reactor::metrics::Metrics;
use crate::reactor::remote_queue::RemoteQueue;
use crate::sys::PollWaker;
use crate::sys::process_local::ProcessLocal;
use crate::util::key::{GlobalKey, LoopId};
use crate::util::{SendQueue, SourceLocation};

/// Sorted by id.
type Loops = Vec<(LoopId, Arc<Shared>)>;

/// Every live loop, so that a waker or a sleep needs only an id to reach its own.
fn get_loops() -> &'static RwLock<Loops> {
    static LOOPS: ProcessLocal<RwLock<Loops>> = ProcessLocal::new();
    LOOPS.get_or_init(RwLock::default)
}

pub(crate) struct Shared {
    queue: RemoteQueue<RemoteBatch, Arc<PollWaker>>,
    metrics: Metrics,
    clock_holds: ClockHolds,
}

impl Shared {
    pub(super) fn register(id: LoopId, waker: Arc<PollWaker>) -> Arc<Self> {
        let shared = Arc::new(Self {
            queue: RemoteQueue::new(RemoteBatch::default(), waker),
            metrics: Metrics::default(),
            clock_holds: ClockHolds::default(),
        });
        let mut loops = get_loops().write().unwrap_or_else(PoisonError::into_inner);
        let index = loops.partition_point(|entry| entry.0 < id);
        loops.insert(index, (id, Arc::clone(&shared)));
        shared
    }

    pub(super) fn deregister(id: LoopId) {
        get_loops().write().unwrap_or_else(PoisonError::into_inner).retain(|entry| entry.0 != id);
    }

    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.queue.is_inherited()
    }

    /// Adds to the batch of the loop that owns `entry`, if that still exists.
    pub(super) fn push_to(entry: GlobalKey, update: impl FnOnce(&mut RemoteBatch)) {
        if let Some(id) = entry.loop_id()
            && let loops = get_loops().read().unwrap_or_else(PoisonError::into_inner)
            && let Ok(index) = loops.binary_search_by_key(&id, |entry| entry.0)
        {
            loops[index].1.queue.push(update);
        }
    }

    #[inline]
    pub(super) fn queue(&self) -> &RemoteQueue<RemoteBatch, Arc<PollWaker>> {
        &self.queue
    }

    pub(super) fn clock_holds(&self) -> &ClockHolds {
        &self.clock_holds
    }

    #[inline]
    pub(crate) fn metrics(&self) -> &Metrics {
        &self.metrics
    }

    /// The number of calls and wakes that the loop has not received yet.
    pub(crate) fn queue_len(&self) -> usize {
        self.queue.with_batch(|batch| batch.calls.len() + batch.wakers.len()).unwrap_or(0)
    }
}

/// Sends a task's `waker` to its loop, which wakes it on the task's own thread. The waker is called
/// with the queue locked, so it must not run user code.
#[cold]
pub(crate) fn wake_remote_task(task: GlobalKey, waker: Waker) {
    Shared::push_to(task, |RemoteBatch { wakers, .. }| {
        // Repeated wakes must not exhaust memory while the loop is busy.
        if wakers.len() == wakers.capacity() && wakers.len() >= 4096 {
            wakers.sort_unstable_by_key(Waker::data);
            wakers.dedup_by_key(|waker| waker.data());
            wakers.reserve(wakers.len());
        }
        if wakers.last().map(Waker::data) != Some(waker.data()) {
            wakers.push(waker);
        }
    });
}

/// What other threads have sent since the loop last drained its remote queue.
#[derive(Default)]
pub(super) struct RemoteBatch {
    calls: SendQueue<EventLoop>,
    timer_commands: SendQueue<EventLoop>,
    wakers: Vec<Waker>,
}

impl RemoteBatch {
    pub(super) fn len(&self) -> usize {
        self.calls.len() + self.timer_commands.len() + self.wakers.len()
    }

    #[inline]
    pub(super) fn push_call(
        &mut self,
        location: SourceLocation,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) {
        self.calls.push(location, f);
    }

    pub(super) fn push_timer_command(
        &mut self,
        location: SourceLocation,
        f: impl FnOnce(&EventLoop) + Send + 'static,
    ) {
        self.timer_commands.push(location, f);
    }

    /// Moves the closures to the loop's own queues, and wakes the tasks.
    pub(super) fn deliver(
        &mut self,
        calls: &mut VecDeque<Call>,
        timer_commands: &mut VecDeque<Call>,
    ) {
        self.calls.move_to(calls);
        self.timer_commands.move_to(timer_commands);
        self.wakers.drain(..).for_each(Waker::wake);
    }

    pub(super) fn shrink(&mut self) {
        self.calls.shrink();
        self.timer_commands.shrink();
        self.wakers.shrink_to(512);
    }
}
