//! Slab keys, and the identifiers that are built from them.

use std::io;
use std::num::NonZeroU64;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) type Key = u32;

/// The width of a key. The rest of a word holds a loop id or a generation.
pub(crate) const KEY_BITS: u32 = 26;
pub(crate) const CAPACITY: usize = 1 << KEY_BITS;

/// Identifies a loop. Ids are never reused, so a stale waker cannot reach a later loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct LoopId(NonZeroU64);

impl LoopId {
    pub(crate) fn allocate() -> io::Result<Self> {
        static LAST_ID: AtomicU64 = AtomicU64::new(0);
        Self::allocate_from(&LAST_ID)
    }

    fn allocate_from(last_id: &AtomicU64) -> io::Result<Self> {
        match last_id
            .try_update(Relaxed, Relaxed, |id| (id < u64::MAX >> KEY_BITS).then_some(id + 1))
        {
            Ok(id) => Ok(Self(NonZeroU64::MIN.saturating_add(id))),
            Err(id) => {
                let message = format!("this process has reached the limit of {id} event loops");
                Err(io::Error::new(io::ErrorKind::QuotaExceeded, message))
            }
        }
    }
}

/// A loop id and a key in one word, which identifies a slab entry from any thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct GlobalKey(u64);

impl GlobalKey {
    #[inline]
    pub(crate) fn new(loop_id: LoopId, key: Key) -> Self {
        Self(loop_id.0.get() << KEY_BITS | u64::from(key))
    }

    #[inline]
    pub(crate) const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    #[inline]
    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    /// `None` for a word below [`CAPACITY`], which callers can use as a sentinel.
    #[inline]
    pub(crate) fn loop_id(self) -> Option<LoopId> {
        NonZeroU64::new(self.0 >> KEY_BITS).map(LoopId)
    }

    #[inline]
    pub(crate) fn key(self) -> Key {
        self.0 as Key % CAPACITY as Key
    }
}

/// Generation number; rejects a stale `ChannelId` or `TimerId` after slab key reuse. It is unique
/// within the process, so it also rejects the ids of other loops.
pub(crate) type Generation = NonZeroU64;

/// Allocates generations from a process-wide counter, a block at a time.
#[derive(Default)]
pub(crate) struct GenerationAllocator(u64);

impl GenerationAllocator {
    const BLOCK_SIZE: u64 = 1 << 16;

    #[inline]
    pub(crate) fn allocate(&mut self) -> Generation {
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);
        if self.0.is_multiple_of(Self::BLOCK_SIZE) {
            self.0 = NEXT_BLOCK.fetch_add(Self::BLOCK_SIZE, Relaxed);
        }
        self.0 += 1;
        NonZeroU64::new(self.0).expect("the counter was incremented")
    }
}

/// A key, with the generation of the entry that it referred to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct VersionedKey {
    pub(crate) key: Key,
    pub(crate) generation: Generation,
}

/// A slab entry that can be looked up by [`VersionedKey`].
pub(crate) trait Versioned {
    fn generation(&self) -> Generation;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loop_ids_are_exhausted_instead_of_wrapping() {
        let last_id = AtomicU64::new((1 << 38) - 2);
        let id = LoopId::allocate_from(&last_id).unwrap();
        let global_key = GlobalKey::new(id, CAPACITY as Key - 1);
        assert_eq!((global_key.loop_id(), global_key.key()), (Some(id), CAPACITY as Key - 1));
        for _ in 0..2 {
            let error = LoopId::allocate_from(&last_id).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::QuotaExceeded);
        }
    }

    #[test]
    fn allocators_never_return_the_same_generation() {
        let mut allocators = [GenerationAllocator::default(), GenerationAllocator::default()];
        let count = 3 * GenerationAllocator::BLOCK_SIZE as usize;
        let generations: std::collections::HashSet<_> =
            (0..count).map(|index| allocators[index % 2].allocate()).collect();
        assert_eq!(generations.len(), count);
    }
}
