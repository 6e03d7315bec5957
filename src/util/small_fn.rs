//! A one-shot closure that is stored inline when it is small.
//!
//! A `Box<dyn FnOnce>` that is freed on another thread costs four times as much as the rest of a
//! cross-thread call, and a box would add a seventh to the cost of a timer.

#![expect(unsafe_code)]

use std::collections::VecDeque;
use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop, MaybeUninit};

use super::{Shrink, SourceLocation};

type Storage = MaybeUninit<[usize; 4]>;

/// A `FnOnce(&A)`, with the location that supplied it.
pub(crate) struct SmallFnOnce<A> {
    storage: Storage,
    /// Moves the closure out of `storage` and calls it, or drops it if there is no argument.
    consume: unsafe fn(*mut Storage, Option<&A>),
    location: SourceLocation,
    not_send: PhantomData<*const ()>,
}

impl<A> SmallFnOnce<A> {
    #[inline]
    pub(crate) fn new<F: FnOnce(&A) + 'static>(location: SourceLocation, f: F) -> Self {
        if fits_inline::<F>() {
            Self::new_inline(location, f)
        } else {
            Self::new_inline(location, Box::new(f))
        }
    }

    #[inline]
    fn new_inline<F: FnOnce(&A) + 'static>(location: SourceLocation, f: F) -> Self {
        unsafe fn consume<A, F: FnOnce(&A)>(storage: *mut Storage, argument: Option<&A>) {
            // SAFETY: `new_inline` paired this function with storage that holds an `F`.
            let f = unsafe { storage.cast::<F>().read() };
            if let Some(argument) = argument {
                f(argument);
            }
        }
        assert!(fits_inline::<F>());
        let mut storage = Storage::uninit();
        // SAFETY: the storage has sufficient size and alignment for an `F`.
        unsafe { storage.as_mut_ptr().cast::<F>().write(f) };
        Self { storage, consume: consume::<A, F>, location, not_send: PhantomData }
    }

    #[inline]
    pub(crate) fn location(&self) -> SourceLocation {
        self.location
    }

    #[inline]
    pub(crate) fn call(self, argument: &A) {
        let mut this = ManuallyDrop::new(self);
        // SAFETY: the closure has not been consumed, and `drop` will not run.
        unsafe { (this.consume)(&mut this.storage, Some(argument)) }
    }
}

impl<A> Drop for SmallFnOnce<A> {
    fn drop(&mut self) {
        // SAFETY: `call` has not consumed the closure, or this would not run.
        unsafe { (self.consume)(&mut self.storage, None) }
    }
}

const fn fits_inline<F>() -> bool {
    size_of::<F>() <= size_of::<Storage>() && align_of::<F>() <= align_of::<Storage>()
}

/// A queue of closures that can move between threads.
pub(crate) struct SendQueue<A>(VecDeque<SmallFnOnce<A>>);

// SAFETY: `push` accepts only `Send` closures, and `move_to` puts nothing but an empty buffer here.
unsafe impl<A> Send for SendQueue<A> {}

impl<A> SendQueue<A> {
    #[inline]
    pub(crate) fn push(&mut self, location: SourceLocation, f: impl FnOnce(&A) + Send + 'static) {
        self.0.push_back(SmallFnOnce::new(location, f));
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    /// Moves the closures to the back of `queue`, by swapping buffers if that is empty.
    pub(crate) fn move_to(&mut self, queue: &mut VecDeque<SmallFnOnce<A>>) {
        if queue.is_empty() && !self.0.is_empty() {
            mem::swap(queue, &mut self.0);
        } else {
            queue.append(&mut self.0);
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.0.shrink();
    }
}

impl<A> Default for SendQueue<A> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}
