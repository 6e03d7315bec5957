//! A task's single allocation: a header, followed by its future and later its result.
//!
//! [`Task`] is a thin reference-counted pointer to it, like an `Rc<dyn Future>` with its own
//! allocator. It never leaves its thread. Access to the stage is sound because:
//!
//! - The header's state says what the stage holds: the future while `Idle`, and the result once
//!   `Finished`.
//! - `poll` sets the state to `Running`, and nothing else accesses the stage in that state, so `poll`
//!   has exclusive access while user code runs.
//! - The future is never moved: it is dropped in place before its memory is reused.

#![expect(unsafe_code)]

use std::cell::{Cell, UnsafeCell};
use std::marker::PhantomData;
use std::mem::{DropGuard, ManuallyDrop};
use std::ops::Deref;
use std::pin::Pin;
use std::ptr::NonNull;
use std::task::{Context, Poll, Waker};

use super::JoinError;
use super::allocator::{self, SizeClass};
use super::error::{drop_unjoined_result, poll_to_completion};
use crate::sys::cache;
use crate::util::SourceLocation;
use crate::util::key::Key;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum State {
    Idle,
    Running,
    Finished,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Cancellation {
    None,
    /// It is requested when the `JoinHandle` is dropped.
    OnDrop,
    Requested,
}

pub(super) struct Header {
    vtable: &'static VTable,
    pub(super) location: SourceLocation,
    pub(super) join_waker: Cell<Option<Waker>>,
    /// `Key::MAX` until the task is in the executor's table.
    key: Cell<Key>,
    /// The table, a run queue, the handle and the executor's locals hold at most one each.
    ref_count: Cell<u8>,
    state: Cell<State>,
    pub(super) is_queued: Cell<bool>,
    pub(super) cancellation: Cell<Cancellation>,
}

/// The header, and the stage: first the future, and later the result.
#[repr(C)]
struct Stage<V> {
    header: Header,
    value: UnsafeCell<V>,
}

type TaskResult<T> = Option<Result<T, JoinError>>;

/// An enum would add a word to every task, for a tag that the header already has.
#[repr(C)]
union TaskCell<F: Future> {
    running: ManuallyDrop<Stage<F>>,
    finished: ManuallyDrop<Stage<TaskResult<F::Output>>>,
}

/// A pointer to the stage of the task at `header`, as a `V`.
///
/// # Safety
///
/// The task is alive, and `V` is its future or its `TaskResult`.
#[inline(always)]
unsafe fn get_stage<V>(header: NonNull<Header>) -> *mut V {
    // SAFETY: both variants of the cell start with the header, and the allocation holds either.
    unsafe { UnsafeCell::raw_get(&raw const (*header.cast::<Stage<V>>().as_ptr()).value) }
}

struct VTable {
    poll: unsafe fn(NonNull<Header>, Option<&mut Context<'_>>) -> bool,
    deallocate: unsafe fn(NonNull<Header>),
    /// See [`TypedTask::with_immediate_abort`].
    aborts_immediately: bool,
}

pub(super) struct Task(NonNull<Header>);

/// A task whose output is a `T`.
pub(super) struct TypedTask<T>(Task, PhantomData<T>);

impl<T> TypedTask<T> {
    #[inline(always)]
    pub(super) fn new<F: Future<Output = T> + 'static>(
        future: F,
        location: SourceLocation,
    ) -> Self {
        // SAFETY: the future is `'static`, and so borrows nothing.
        unsafe { Self::new_unchecked(future, location) }
    }

    /// Creates a task whose future `abort` drops immediately, instead of in the next batch.
    #[cfg(feature = "io")]
    pub(super) fn with_immediate_abort<F: Future<Output = T> + 'static>(
        future: F,
        location: SourceLocation,
    ) -> Self {
        let mut task = Self::new(future, location);
        // SAFETY: this is the only reference, and the vtable has the same functions.
        unsafe { task.0.0.as_mut().vtable = &TaskCell::<F>::IMMEDIATE_ABORT_VTABLE };
        task
    }

    /// Calls `f` with a task whose future may borrow, and cancels the task before returning.
    pub(super) fn scoped<F: Future<Output = T>, R>(
        future: F,
        location: SourceLocation,
        f: impl FnOnce(&Self) -> R,
    ) -> R {
        // SAFETY: the guard drops the future and the result, even if `f` panics. The task cannot be
        // running then, since any poll that `f` started has returned.
        let task = DropGuard::new(unsafe { Self::new_unchecked(future, location) }, |task| {
            task.poll(None);
            task.take_result();
        });
        f(&task)
    }

    /// # Safety
    ///
    /// The future and its result are dropped before anything that they borrow.
    #[inline(always)]
    unsafe fn new_unchecked<F: Future<Output = T>>(future: F, location: SourceLocation) -> Self {
        let header = Header {
            vtable: &TaskCell::<F>::VTABLE,
            location,
            join_waker: Cell::new(None),
            key: Cell::new(Key::MAX),
            ref_count: Cell::new(1),
            state: Cell::new(State::Idle),
            is_queued: Cell::new(false),
            cancellation: Cell::new(Cancellation::None),
        };
        let cell = allocator::allocate(TaskCell::<F>::SIZE_CLASS).cast();
        // SAFETY: the block is unused, and has the cell's size and alignment.
        unsafe { cell.write(Stage { header, value: UnsafeCell::new(future) }) };
        Self(Task(cell.cast()), PhantomData)
    }

    /// `None` before the task has finished, and after the result has been taken.
    #[inline]
    pub(super) fn take_result(&self) -> Option<Result<T, JoinError>> {
        // SAFETY: the stage of a finished task is its result, and `T` is its output.
        let take = || unsafe { (*get_stage::<TaskResult<T>>(self.0.0)).take() };
        (self.state() == State::Finished).then(take)?
    }
}

impl<T> Deref for TypedTask<T> {
    type Target = Task;

    #[inline]
    fn deref(&self) -> &Task {
        &self.0
    }
}

impl Task {
    /// Starts to load the header and the start of the future into the cache.
    #[inline]
    pub(super) fn prefetch(&self) {
        let start = self.0.as_ptr().cast::<u8>();
        cache::prefetch(start);
        cache::prefetch(start.wrapping_add(64));
    }

    #[inline]
    pub(super) fn state(&self) -> State {
        self.state.get()
    }

    #[inline]
    pub(super) fn key(&self) -> Option<Key> {
        Some(self.key.get()).filter(|&key| key != Key::MAX)
    }

    #[inline]
    pub(super) fn set_key(&self, key: Key) {
        self.key.set(key);
    }

    /// Ensures that the task is never queued, polled or cancelled again. The caller leaks it.
    pub(super) fn abandon(&self) {
        self.state.set(State::Running);
        self.is_queued.set(true);
        self.key.set(Key::MAX);
    }

    pub(super) fn aborts_immediately(&self) -> bool {
        self.vtable.aborts_immediately
    }

    /// Polls the future or, without a context, drops it. Returns true if that finished the task.
    #[inline]
    pub(super) fn poll(&self, cx: Option<&mut Context<'_>>) -> bool {
        if self.state() != State::Idle {
            return false;
        }
        self.state.set(State::Running);
        // SAFETY: the vtable is this cell's, and the state now gives exclusive access to the stage.
        let is_finished = unsafe { (self.vtable.poll)(self.0, cx) };
        self.state.set(if is_finished { State::Finished } else { State::Idle });
        is_finished
    }
}

impl<F: Future> TaskCell<F> {
    const VTABLE: VTable =
        VTable { poll: Self::poll, deallocate: Self::deallocate, aborts_immediately: false };
    #[cfg(feature = "io")]
    const IMMEDIATE_ABORT_VTABLE: VTable = VTable { aborts_immediately: true, ..Self::VTABLE };
    const SIZE_CLASS: SizeClass = SizeClass::of::<Self>();

    unsafe fn poll(header: NonNull<Header>, cx: Option<&mut Context<'_>>) -> bool {
        // SAFETY: `Task::poll` has exclusive access to the stage, which holds the future. That is
        // polled and dropped in place, exactly once, and the result replaces it immediately.
        unsafe {
            let (future, location) = (get_stage::<F>(header), header.as_ref().location);
            let poll = cx.map(|cx| || Pin::new_unchecked(&mut *future).poll(cx));
            let Poll::Ready(result) = poll_to_completion(location, poll, || future.drop_in_place())
            else {
                return false;
            };
            get_stage::<TaskResult<F::Output>>(header).write(Some(result));
        }
        true
    }

    unsafe fn deallocate(header: NonNull<Header>) {
        // SAFETY: this was the last reference, and the block was allocated with this size class.
        // The header needs no drop: completing a task, or dropping its handle, takes `join_waker`.
        unsafe {
            let location = header.as_ref().location;
            let result = match header.as_ref().state.get() {
                State::Finished => get_stage::<TaskResult<F::Output>>(header).read(),
                // Only a task that could not be registered is dropped unfinished.
                State::Idle | State::Running => {
                    get_stage::<F>(header).drop_in_place();
                    None
                }
            };
            allocator::deallocate(header.cast(), Self::SIZE_CLASS);
            if let Some(result) = result {
                drop_unjoined_result(result, location);
            }
        }
    }
}

impl Deref for Task {
    type Target = Header;

    #[inline]
    fn deref(&self) -> &Header {
        // SAFETY: this reference keeps the cell alive, and the header is never borrowed mutably.
        unsafe { self.0.as_ref() }
    }
}

impl Clone for Task {
    #[inline]
    fn clone(&self) -> Self {
        let task = Self(self.0);
        task.ref_count.update(|count| count + 1);
        task
    }
}

impl Drop for Task {
    #[inline]
    fn drop(&mut self) {
        self.ref_count.update(|count| count - 1);
        if self.ref_count.get() == 0 {
            // SAFETY: the vtable is this cell's, and no other reference to it remains.
            unsafe { (self.vtable.deallocate)(self.0) }
        }
    }
}
