//! Releasing memory after a burst.

use std::collections::VecDeque;

/// A queue of up to this capacity is not worth shrinking.
const MIN_QUEUE_CAPACITY: usize = 2048;

/// A container that can have excess capacity after a burst.
pub(crate) trait Shrink {
    /// Whether `shrink` would free enough memory to justify a wake-up.
    fn has_excess_capacity(&self) -> bool;
    fn shrink(&mut self);
}

impl<T> Shrink for VecDeque<T> {
    fn has_excess_capacity(&self) -> bool {
        self.capacity() > MIN_QUEUE_CAPACITY.max(self.len() * 4)
    }

    fn shrink(&mut self) {
        if self.has_excess_capacity() {
            self.shrink_to_fit();
        }
    }
}
