//! The jobs of a pool that have not started.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;

use super::job::Runnable;

/// Identifies a job within its pool. Ids increase in submission order.
pub(super) type JobId = u64;

/// The capacity that an empty queue may retain.
const RETAINED_CAPACITY: usize = 1024;

/// A bounded first-in first-out queue, and the jobs that wait for capacity in it.
pub(super) struct JobQueue {
    /// Sorted by id. A cancelled job leaves `None`, so that removal does not shift its successors.
    queued: VecDeque<(JobId, Option<Arc<dyn Runnable>>)>,
    /// The number of `Some` entries in `queued`.
    queued_count: usize,
    /// Non-empty only while `permit_count` is zero. The waker is woken when its job is queued.
    waiting: BTreeMap<JobId, (Arc<dyn Runnable>, Option<Waker>)>,
    /// A job holds a permit from when it is queued until it completes or is cancelled.
    permit_count: usize,
    next_id: JobId,
}

impl JobQueue {
    pub(super) fn new(permit_count: usize) -> Self {
        let (queued, waiting) = Default::default();
        Self { queued, queued_count: 0, waiting, permit_count, next_id: 0 }
    }

    /// The number of jobs that a worker can start.
    pub(super) fn len(&self) -> usize {
        self.queued_count
    }

    pub(super) fn is_full(&self) -> bool {
        self.permit_count == 0
    }

    pub(super) fn push(&mut self, job: Arc<dyn Runnable>) -> JobId {
        let id = self.next_id;
        self.next_id += 1;
        if self.is_full() {
            self.waiting.insert(id, (job, None));
        } else {
            self.enqueue(id, job);
        }
        id
    }

    /// Removes the oldest job. The caller must call `release_permit` when it has completed.
    pub(super) fn pop(&mut self) -> Option<Arc<dyn Runnable>> {
        while let Some((_, entry)) = self.queued.pop_front() {
            if entry.is_some() {
                self.queued_count -= 1;
                return entry;
            }
        }
        self.queued.shrink_to(RETAINED_CAPACITY);
        None
    }

    /// Passes a permit to the oldest waiting job, if there is one, and returns that job's waker.
    #[must_use]
    pub(super) fn release_permit(&mut self) -> Option<Waker> {
        self.permit_count += 1;
        let (id, (job, waker)) = self.waiting.pop_first()?;
        self.enqueue(id, job);
        waker
    }

    /// Removes a job unless it has started. The waker must be woken.
    pub(super) fn remove(&mut self, id: JobId) -> Option<(Arc<dyn Runnable>, Option<Waker>)> {
        if let Some(entry) = self.waiting.remove(&id) {
            return Some(entry);
        }
        let index = self.queued.binary_search_by_key(&id, |entry| entry.0).ok()?;
        let job = self.queued[index].1.take()?;
        self.queued_count -= 1;
        if self.queued.len() > 2 * self.queued_count {
            self.queued.retain(|entry| entry.1.is_some());
        }
        Some((job, self.release_permit()))
    }

    /// The waker of a job that still waits for capacity.
    pub(super) fn get_waker_mut(&mut self, id: JobId) -> Option<&mut Option<Waker>> {
        self.waiting.get_mut(&id).map(|entry| &mut entry.1)
    }

    fn enqueue(&mut self, id: JobId, job: Arc<dyn Runnable>) {
        self.permit_count -= 1;
        self.queued_count += 1;
        self.queued.push_back((id, Some(job)));
    }
}
