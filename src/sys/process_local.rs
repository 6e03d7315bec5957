//! State that a forked child does not share with its parent.

#![expect(unsafe_code)]

use std::marker::PhantomData;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::fork::ProcessId;

/// A lazily initialized value, which a forked child initializes again.
///
/// The child never accesses or drops the parent's value: its locks may be held by threads that do
/// not exist in the child.
pub(crate) struct ProcessLocal<T> {
    /// Null, or a pointer from `Box::into_raw` that only `drop` frees.
    entry: AtomicPtr<Entry<T>>,
    value_type: PhantomData<T>,
}

struct Entry<T> {
    owner: ProcessId,
    value: T,
}

impl<T: Send + Sync> ProcessLocal<T> {
    pub(crate) const fn new() -> Self {
        Self { entry: AtomicPtr::new(ptr::null_mut()), value_type: PhantomData }
    }

    /// Returns this process's value, if it has one. Async-signal-safe.
    #[inline]
    pub(crate) fn get(&self) -> Option<&T> {
        // SAFETY: a published entry is immutable, and stays allocated until `self` is dropped.
        let entry = unsafe { self.entry.load(Acquire).as_ref() }?;
        entry.owner.is_current().then_some(&entry.value)
    }

    /// Returns this process's value. If threads race, each may call `init`, and one result is kept.
    #[inline]
    pub(crate) fn get_or_init(&self, init: impl FnOnce() -> T) -> &T {
        self.get().unwrap_or_else(|| self.initialize(init))
    }

    #[cold]
    fn initialize(&self, init: impl FnOnce() -> T) -> &T {
        let stale = self.entry.load(Acquire);
        if self.get().is_none() {
            let owner = ProcessId::current().expect("pthread_atfork is out of memory");
            let entry = Box::into_raw(Box::new(Entry { owner, value: init() }));
            if self.entry.compare_exchange(stale, entry, AcqRel, Acquire).is_err() {
                // SAFETY: the entry came from `Box::into_raw`, and was not published.
                drop(unsafe { Box::from_raw(entry) });
            }
        }
        self.get().expect("a thread of this process has published an entry")
    }
}

impl<T> Drop for ProcessLocal<T> {
    fn drop(&mut self) {
        let entry = *self.entry.get_mut();
        // SAFETY: a non-null entry came from `Box::into_raw`, and `&mut self` excludes borrows.
        unsafe {
            if entry.as_ref().is_some_and(|entry| entry.owner.is_current()) {
                drop(Box::from_raw(entry));
            }
        }
    }
}
