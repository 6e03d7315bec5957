//! Orders jobs on the pool after the writes whose futures have been dropped.

use std::mem::DropGuard;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use crate::task::{Unblock, unblock};
use crate::util::lock;

/// Set when a write has ended.
type Completion = Arc<OnceLock<()>>;

/// A write cannot be stopped, so a cancelled one could overwrite the data of a later one. `K`
/// identifies the file. Writes that are still awaited run in parallel.
pub(super) struct WriteOrder<K> {
    detached: Mutex<Vec<(K, Completion)>>,
    /// Avoids the lock while `detached` is empty.
    has_detached: AtomicBool,
}

impl<K: PartialEq> WriteOrder<K> {
    pub(super) const fn new() -> Self {
        Self { detached: Mutex::new(Vec::new()), has_detached: AtomicBool::new(false) }
    }

    /// The detached writes to `key` that have not ended.
    #[inline]
    pub(super) fn find_detached(&self, key: &K) -> Vec<Completion> {
        if !self.has_detached.load(Relaxed) {
            return Vec::new();
        }
        let mut detached = lock(&self.detached);
        detached.retain(|(_, completion)| completion.get().is_none());
        self.has_detached.store(!detached.is_empty(), Relaxed);
        let writes = detached.iter().filter(|(other_key, _)| other_key == key);
        writes.map(|(_, completion)| Arc::clone(completion)).collect()
    }

    /// Runs `job` after the detached writes to `key`. The pool starts jobs in order, so those
    /// writes never wait for the thread that `job` occupies.
    pub(super) fn start_job<T: Send + 'static>(
        &self,
        key: &K,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Unblock<T> {
        start_job_after(self.find_detached(key), job)
    }

    /// Like `start_job`, for a write. Dropping the guard detaches the write unless it has ended.
    pub(super) fn start_write<T: Send + 'static>(
        &self,
        key: K,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> (Unblock<T>, DetachGuard<'_, K>) {
        let completion = Completion::default();
        let notifier = DropGuard::new(Arc::clone(&completion), |completion| _ = completion.set(()));
        let predecessors = self.find_detached(&key);
        let job = start_job_after(predecessors.clone(), move || {
            let _notifier = notifier;
            job()
        });
        (job, DetachGuard { order: self, predecessors, write: Some((key, completion)) })
    }
}

fn start_job_after<T: Send + 'static>(
    predecessors: Vec<Completion>,
    job: impl FnOnce() -> T + Send + 'static,
) -> Unblock<T> {
    unblock(move || {
        predecessors.iter().for_each(|completion| _ = completion.wait());
        job()
    })
}

pub(super) struct DetachGuard<'a, K> {
    order: &'a WriteOrder<K>,
    predecessors: Vec<Completion>,
    write: Option<(K, Completion)>,
}

impl<K> Drop for DetachGuard<'_, K> {
    fn drop(&mut self) {
        if let Some(write) = self.write.take_if(|(_, completion)| completion.get().is_none()) {
            let mut detached = lock(&self.order.detached);
            // This write ends after its predecessors, so it replaces them.
            detached.retain(|(_, completion)| {
                !self.predecessors.iter().any(|other| Arc::ptr_eq(other, completion))
            });
            detached.push(write);
            self.order.has_detached.store(true, Relaxed);
        }
    }
}
