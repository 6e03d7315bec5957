//! The table that maps a waker's key to its task.

use std::cell::{Cell, RefCell};
use std::mem;
use std::rc::Rc;

use super::raw::Task;
use crate::util::key::Key;
use crate::util::{PagedSlab, Shrink, ShrinkingMap};

/// The key of an unfinished task, shared by its `AbortHandle`s.
pub(super) type SharedKey = Rc<Cell<Option<Key>>>;

/// A task needs a key only once it is polled, and many finish in their first poll. So that poll
/// borrows a reserved key, and the task enters the slab only if it returns `Pending`.
pub(super) struct TaskTable {
    /// The slot of `reserved_key` is `None`.
    slots: RefCell<PagedSlab<Option<Task>>>,
    reserved_key: Cell<Option<Key>>,
    /// The task that is in its first poll, with `reserved_key`.
    provisional: Cell<Option<Task>>,
    shared_keys: RefCell<ShrinkingMap<Key, SharedKey>>,
}

impl TaskTable {
    pub(super) const fn new() -> Self {
        Self {
            slots: RefCell::new(PagedSlab::new()),
            reserved_key: Cell::new(None),
            provisional: Cell::new(None),
            shared_keys: RefCell::new(ShrinkingMap::new()),
        }
    }

    pub(super) fn get(&self, key: Key) -> Option<Task> {
        self.slots.borrow().get(key)?.clone()
    }

    /// The task with this `key`, unless it is in a run queue.
    #[inline]
    #[expect(unsafe_code)]
    pub(super) fn get_unqueued(&self, key: Key) -> Option<Task> {
        // SAFETY: nothing below can borrow `slots` mutably. Every wake saves the guard's two writes.
        let slots = unsafe { self.slots.try_borrow_unguarded() }.expect("the table is not in use");
        slots.get(key)?.as_ref().filter(|task| !task.is_queued.get()).cloned()
    }

    /// Starts to load the tasks with these `keys` into the cache.
    pub(super) fn prefetch(&self, keys: impl Iterator<Item = Key>) {
        let slots = self.slots.borrow();
        keys.filter_map(|key| slots.get(key)?.as_ref()).for_each(Task::prefetch);
    }

    /// Gives a task the reserved key, until `commit_provisional` or `remove`.
    #[inline(always)]
    pub(super) fn insert_provisional(&self, task: &Task) -> Key {
        let key = self.reserved_key.get().unwrap_or_else(|| self.reserve_key());
        task.set_key(key);
        // There is no other provisional task, so a destructor call would be dead code.
        mem::forget(self.provisional.replace(Some(task.clone())));
        key
    }

    #[inline(never)]
    fn reserve_key(&self) -> Key {
        let key = self.slots.borrow_mut().insert(None);
        self.reserved_key.set(Some(key));
        key
    }

    pub(super) fn commit_provisional(&self) {
        if let Some(task) = self.provisional.take()
            && let Some(key) = self.reserved_key.take()
        {
            self.slots.borrow_mut()[key] = Some(task);
        }
    }

    /// Gives an unfinished task a permanent key, unless it has one.
    pub(super) fn insert(&self, task: &Task) -> Key {
        self.commit_provisional();
        task.key().unwrap_or_else(|| {
            let key = self.slots.borrow_mut().insert(Some(task.clone()));
            task.set_key(key);
            key
        })
    }

    /// Removes a task that has finished. The caller's reference keeps it alive during the borrow.
    #[inline(always)]
    pub(super) fn remove(&self, task: &Task) {
        match task.key() {
            Some(key) if self.reserved_key.get() == Some(key) => self.provisional.set(None),
            Some(key) => self.remove_key(key),
            None => {}
        }
    }

    fn remove_key(&self, key: Key) {
        self.slots.borrow_mut().remove(key);
        let mut shared_keys = self.shared_keys.borrow_mut();
        if !shared_keys.is_empty()
            && let Some(shared_key) = shared_keys.remove(&key)
        {
            shared_key.set(None);
        }
    }

    pub(super) fn share_key(&self, task: &Task) -> SharedKey {
        let key = self.insert(task);
        let create = || Rc::new(Cell::new(Some(key)));
        Rc::clone(self.shared_keys.borrow_mut().entry(key).or_insert_with(create))
    }

    pub(super) fn set_name(&self, task: &Task, name: String) {
        let key = self.insert(task);
        self.slots.borrow_mut().set_name(key, name);
    }

    pub(super) fn get_name(&self, task: &Task) -> Option<String> {
        self.slots.borrow().name(task.key()?)
    }

    pub(super) fn list(&self) -> Vec<Task> {
        self.commit_provisional();
        self.slots.borrow().iter().filter_map(|(_, slot)| slot.clone()).collect()
    }

    pub(super) fn has_excess_capacity(&self) -> bool {
        self.slots.borrow().has_excess_capacity()
    }

    pub(super) fn shrink(&self) {
        let mut slots = self.slots.borrow_mut();
        if let Some(key) = self.reserved_key.take() {
            slots.remove(key);
        }
        slots.shrink();
    }

    pub(super) fn clear(&self) {
        self.reserved_key.set(None);
        self.slots.replace(PagedSlab::new());
        self.shared_keys.take().values().for_each(|shared_key| shared_key.set(None));
    }
}
