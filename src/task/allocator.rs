//! Reuses the memory of finished tasks, which halves the cost of a spawn.
//!
//! The free blocks of each size class form a list, linked through their first words.

#![expect(unsafe_code)]

use std::alloc::{self, Layout};
use std::cell::Cell;
use std::ptr::NonNull;

/// Size classes are `SMALL_STEP` apart up to `MAX_SMALL_SIZE`, and then `LARGE_STEP` apart.
const SMALL_STEP: usize = align_of::<Link>();
const MAX_SMALL_SIZE: usize = 512;
const LARGE_STEP: usize = 256;
const MAX_SIZE: usize = 16 << 10;
const SMALL_CLASS_COUNT: usize = MAX_SMALL_SIZE / SMALL_STEP;
const CLASS_COUNT: usize = SMALL_CLASS_COUNT + (MAX_SIZE - MAX_SMALL_SIZE) / LARGE_STEP + 1;
/// The number of free bytes that an idle loop may keep.
const MAX_IDLE_BYTES: usize = 64 << 10;
/// The number of free bytes that are kept while the loop allocates blocks of other sizes.
const MAX_UNUSABLE_BYTES: usize = 1 << 20;
/// Above that, at least this many are released at a time.
const RELEASE_STEP: usize = 16 << 10;
/// Freeing a million blocks at once would stall the loop.
const BLOCKS_PER_SHRINK: usize = 4096;

type Link = Option<NonNull<u8>>;

struct FreeLists {
    heads: [Cell<Link>; CLASS_COUNT],
    byte_count: Cell<usize>,
    /// Blocks are kept only while the thread has a loop to release them.
    is_enabled: Cell<bool>,
}

thread_local! {
    static FREE_LISTS: FreeLists = const {
        FreeLists {
            heads: [const { Cell::new(None) }; CLASS_COUNT],
            byte_count: Cell::new(0),
            is_enabled: Cell::new(false),
        }
    };
}

#[derive(Clone, Copy)]
pub(super) struct SizeClass {
    layout: Layout,
    /// The index of its list, or `CLASS_COUNT` if such blocks are not reused.
    index: usize,
}

impl SizeClass {
    /// The class of the blocks that hold a `T`.
    pub(super) const fn of<T>() -> Self {
        let size = size_of::<T>();
        assert!(size > 0);
        if size > MAX_SIZE || align_of::<T>() > SMALL_STEP {
            Self { layout: Layout::new::<T>(), index: CLASS_COUNT }
        } else if size <= MAX_SMALL_SIZE {
            Self::from_index(size.div_ceil(SMALL_STEP))
        } else {
            Self::from_index(SMALL_CLASS_COUNT + (size - MAX_SMALL_SIZE).div_ceil(LARGE_STEP))
        }
    }

    const fn from_index(index: usize) -> Self {
        let large_steps = index.saturating_sub(SMALL_CLASS_COUNT);
        let size = (index - large_steps) * SMALL_STEP + large_steps * LARGE_STEP;
        let Ok(layout) = Layout::from_size_align(size, SMALL_STEP) else { unreachable!() };
        Self { layout, index }
    }
}

/// Returns an uninitialized block.
#[inline]
pub(super) fn allocate(class: SizeClass) -> NonNull<u8> {
    pop_free_block(class).unwrap_or_else(|| allocate_new(class.layout))
}

fn allocate_new(layout: Layout) -> NonNull<u8> {
    // The free blocks of other classes make room, so that the total follows the peak in use.
    let free_bytes = FREE_LISTS.with(|lists| lists.byte_count.get());
    if free_bytes > MAX_UNUSABLE_BYTES {
        release_until(free_bytes.saturating_sub(layout.size().max(RELEASE_STEP)), usize::MAX);
    }
    // SAFETY: no class has a size of zero.
    NonNull::new(unsafe { alloc::alloc(layout) })
        .unwrap_or_else(|| alloc::handle_alloc_error(layout))
}

#[inline]
fn pop_free_block(class: SizeClass) -> Link {
    FREE_LISTS.with(|lists| {
        let head = lists.heads.get(class.index)?;
        let block = head.get()?;
        // SAFETY: `deallocate` wrote a link there, and the block has been unused since.
        head.set(unsafe { block.cast::<Link>().read() });
        lists.byte_count.update(|count| count - class.layout.size());
        Some(block)
    })
}

/// # Safety
///
/// `block` came from `allocate(class)`, and is not used again.
#[inline]
pub(super) unsafe fn deallocate(block: NonNull<u8>, class: SizeClass) {
    // SAFETY: the block has this layout, which for a reusable block can hold a link.
    FREE_LISTS.with(|lists| unsafe {
        match lists.heads.get(class.index).filter(|_| lists.is_enabled.get()) {
            Some(head) => {
                block.cast::<Link>().write(head.replace(Some(block)));
                lists.byte_count.update(|count| count + class.layout.size());
            }
            None => alloc::dealloc(block.as_ptr(), class.layout),
        }
    });
}

pub(super) fn has_excess_capacity() -> bool {
    FREE_LISTS.with(|lists| lists.byte_count.get() > MAX_IDLE_BYTES)
}

pub(super) fn shrink() {
    release_until(0, BLOCKS_PER_SHRINK);
}

/// Starts to keep free blocks, or releases them all and stops.
pub(super) fn set_enabled(is_enabled: bool) {
    FREE_LISTS.with(|lists| lists.is_enabled.set(is_enabled));
    release_until(0, usize::MAX);
}

/// Returns up to `max_count` blocks to the global allocator, until `byte_count` bytes remain.
fn release_until(byte_count: usize, max_count: usize) {
    let has_excess = || FREE_LISTS.with(|lists| lists.byte_count.get() > byte_count);
    let classes = (1..CLASS_COUNT).take_while(|_| has_excess()).map(SizeClass::from_index);
    let pop = |class| has_excess().then(|| pop_free_block(class))?.map(|block| (block, class));
    let blocks = classes.flat_map(|class| std::iter::from_fn(move || pop(class)));
    for (block, class) in blocks.take(max_count) {
        // SAFETY: the block was allocated with this layout, and has left its list.
        unsafe { alloc::dealloc(block.as_ptr(), class.layout) };
    }
}
