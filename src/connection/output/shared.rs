//! The buffers from `send_bytes` that wait for slow peers.
//!
//! `Bytes` reveals neither the size of its allocation nor its other owners. So a small one is
//! copied, which releases any larger buffer behind it, and the connections that queue the same
//! bytes share one buffer, which is charged to the memory budget once.

use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;

use super::Segment;
use crate::connection::input::READ_BYTES;
use crate::connection::memory::MemoryBudget;
use crate::util::{ShrinkingMap, lock};

/// A longer slice of a read buffer retains at most twice its length.
const MAX_COPIED_BYTES: usize = READ_BYTES / 2;

pub(in crate::connection) struct SharedBuffers {
    /// Keyed by the end address of the original bytes, which a partial write does not change.
    by_end_address: Mutex<ShrinkingMap<usize, Weak<SharedBuffer>>>,
    budget: Option<Arc<MemoryBudget>>,
}

pub(in crate::connection) struct SharedBuffer {
    bytes: Bytes,
    key: usize,
    owner: Arc<SharedBuffers>,
}

impl SharedBuffers {
    pub(in crate::connection) fn new(budget: Option<Arc<MemoryBudget>>) -> Self {
        Self { by_end_address: Mutex::default(), budget }
    }

    /// Returns a `Shared` segment with the contents of `bytes`.
    pub(super) fn share(self: &Arc<Self>, bytes: &Bytes) -> Segment {
        let key = bytes.as_ptr_range().end.addr();
        let existing = lock(&self.by_end_address).get(&key).and_then(Weak::upgrade);
        let buffer = existing.filter(|buffer| buffer.ends_with(bytes)).unwrap_or_else(|| {
            let is_small = bytes.len() <= MAX_COPIED_BYTES;
            let bytes = if is_small { Bytes::copy_from_slice(bytes) } else { bytes.clone() };
            let buffer = Arc::new(SharedBuffer { bytes, key, owner: Arc::clone(self) });
            lock(&self.by_end_address).insert(key, Arc::downgrade(&buffer));
            if let Some(budget) = &self.budget {
                budget.update_charge(0, buffer.allocated_bytes());
                if !buffer.is_copy() {
                    budget.charge_external(key, buffer.bytes.len());
                }
            }
            buffer
        });
        let offset = buffer.bytes.len() - bytes.len();
        Segment::Shared(buffer, offset)
    }
}

impl SharedBuffer {
    pub(super) fn as_slice(&self) -> &[u8] {
        &self.bytes
    }

    fn ends_with(&self, bytes: &[u8]) -> bool {
        // The address of a buffer that was copied may have been reused, so compare the contents.
        let is_original = self.bytes.as_ptr_range().end == bytes.as_ptr_range().end;
        self.bytes.len() >= bytes.len() && (is_original || self.bytes.ends_with(bytes))
    }

    fn is_copy(&self) -> bool {
        self.bytes.len() <= MAX_COPIED_BYTES
    }

    /// Excludes the original bytes, which other buffers may refer to.
    fn allocated_bytes(&self) -> usize {
        // The `Arc`'s counts and the map's entry are about the size of `Self`.
        2 * size_of::<Self>() + if self.is_copy() { self.bytes.len() } else { 0 }
    }
}

impl Drop for SharedBuffer {
    fn drop(&mut self) {
        if let Some(budget) = &self.owner.budget {
            budget.update_charge(self.allocated_bytes(), 0);
            if !self.is_copy() {
                budget.release_external(self.key);
            }
        }
        let mut map = lock(&self.owner.by_end_address);
        if map.get(&self.key).is_some_and(|entry| entry.strong_count() == 0) {
            map.remove(&self.key);
        }
    }
}
