//! A counting allocator. Counts are per thread, so they exclude the test harness.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Mutex;

thread_local! {
    // Const-initialized and without destructors, so access never allocates and never fails.
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// Install with `#[global_allocator] static ALLOCATOR: CountingAllocator = CountingAllocator;`.
pub struct CountingAllocator;

fn record_allocation(calls: u64, bytes: isize) {
    ALLOCATIONS.set(ALLOCATIONS.get() + calls);
    LIVE_BYTES.set(LIVE_BYTES.get() + bytes);
}

// SAFETY: every call is forwarded unchanged to the system allocator.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        record_allocation(1, layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        record_allocation(0, -(layout.size() as isize));
        // SAFETY: the caller upholds the same contract.
        unsafe { System.dealloc(ptr, layout) }
    }

    unsafe fn realloc(&self, ptr: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        record_allocation(1, new_size as isize - layout.size() as isize);
        // SAFETY: the caller upholds the same contract.
        unsafe { System.realloc(ptr, layout, new_size) }
    }
}

/// Returns the number of allocations and reallocations on this thread so far.
pub fn get_allocation_count() -> u64 {
    let count = ALLOCATIONS.get();
    // Starting a test's thread allocates, so zero means that the allocator is not installed.
    assert_ne!(count, 0, "CountingAllocator is not the global allocator");
    count
}

/// Counts the allocations and reallocations on this thread during `f`.
pub fn count_allocations(f: impl FnOnce()) -> u64 {
    let before = get_allocation_count();
    f();
    get_allocation_count() - before
}

/// Returns the bytes allocated minus the bytes freed on this thread.
pub fn get_live_bytes() -> isize {
    get_allocation_count();
    LIVE_BYTES.get()
}

/// Leaks `value`. It stays reachable from a static, so LeakSanitizer does not report it.
pub fn leak_value<T>(value: T) -> &'static T {
    static LEAKED: Mutex<Vec<usize>> = Mutex::new(Vec::new());
    let value = Box::leak(Box::new(value));
    LEAKED.lock().unwrap().push(std::ptr::from_ref(value).addr());
    value
}
