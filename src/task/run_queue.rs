//! A first-in first-out queue of ready tasks.

use std::cell::{Cell, UnsafeCell};
use std::mem;

use super::raw::Task;
use crate::util::Rng;

const MIN_CAPACITY: usize = 64;

/// A ring buffer. Unlike a `VecDeque`, it numbers its entries with positions that only increase,
/// which makes "all tasks that are queued now" a single integer.
pub(super) struct RunQueue {
    /// Its length is zero or a power of two. A `RefCell` would add a third to the cost of a yield.
    slots: UnsafeCell<Vec<Option<Task>>>,
    head: Cell<usize>,
    tail: Cell<usize>,
}

impl RunQueue {
    pub(super) const fn new() -> Self {
        Self { slots: UnsafeCell::new(Vec::new()), head: Cell::new(0), tail: Cell::new(0) }
    }

    /// `f` must not allocate or drop a task, since either can run user code.
    #[inline(always)]
    #[expect(unsafe_code)]
    fn with_slots<R>(&self, f: impl FnOnce(&mut Vec<Option<Task>>) -> R) -> R {
        // SAFETY: the queue is not `Sync`, and no closure in this file can re-enter it.
        f(unsafe { &mut *self.slots.get() })
    }

    #[inline(always)]
    fn with_slot<R>(&self, position: usize, f: impl FnOnce(&mut Option<Task>) -> R) -> Option<R> {
        let index = position & self.capacity().wrapping_sub(1);
        self.with_slots(|slots| slots.get_mut(index).map(f))
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.with_slots(|slots| slots.len())
    }

    /// The position of the next task to be removed.
    #[inline]
    pub(super) fn head(&self) -> usize {
        self.head.get()
    }

    /// The position of the next task to be added.
    #[inline]
    pub(super) fn tail(&self) -> usize {
        self.tail.get()
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.tail() - self.head()
    }

    #[inline(always)]
    pub(super) fn push(&self, task: Task) {
        if self.len() == self.capacity() {
            return self.grow_and_push(task);
        }
        let (position, task) = (self.tail(), mem::ManuallyDrop::new(task));
        // The slot is empty, so a destructor call would be dead code.
        self.with_slot(position, |slot| {
            mem::forget(slot.replace(mem::ManuallyDrop::into_inner(task)))
        });
        self.tail.set(position + 1);
    }

    #[cold]
    #[inline(never)]
    fn grow_and_push(&self, task: Task) {
        self.resize(self.len() * 2);
        self.push(task);
    }

    /// Removes the first task, unless its position is `end` or later.
    #[inline(always)]
    pub(super) fn pop_before(&self, end: usize) -> Option<Task> {
        let position = Some(self.head()).filter(|&head| head < end)?;
        let task = self.with_slot(position, Option::take)??;
        self.head.set(position + 1);
        Some(task)
    }

    /// Swaps the first task with a random one whose position is before `end`.
    pub(super) fn shuffle_first(&self, rng: &Rng, end: usize) {
        if self.len() > 0 {
            let other = self.head() + rng.next_below(end.min(self.tail()) - self.head());
            self.with_slots(|slots| {
                let capacity = slots.len();
                slots.swap(self.head() % capacity, other % capacity);
            });
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Task> {
        (self.head()..self.tail())
            .filter_map(|position| self.with_slot(position, |slot| slot.clone())?)
    }

    /// Empties the queue, and returns its buffer.
    pub(super) fn take_all(&self) -> Vec<Option<Task>> {
        self.head.set(self.tail());
        self.with_slots(mem::take)
    }

    pub(super) fn has_excess_capacity(&self) -> bool {
        self.capacity() > 2048.max(self.len() * 4)
    }

    pub(super) fn shrink(&self) {
        if self.has_excess_capacity() {
            self.resize(self.len());
        }
    }

    fn resize(&self, min_capacity: usize) {
        let capacity = min_capacity.next_power_of_two().max(MIN_CAPACITY);
        let mut resized = Vec::from_iter((0..capacity).map(|_| None));
        for position in self.head()..self.tail() {
            resized[position % capacity] = self.with_slot(position, Option::take).flatten();
        }
        self.with_slots(|slots| mem::swap(slots, &mut resized));
    }
}
