//! Hints for the processor's cache.

/// Starts to load the cache line of `address`, which need not be valid.
#[inline(always)]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
pub(crate) fn prefetch(address: *const u8) {
    cfg_select! {
        // SAFETY: every x86-64 processor has the instruction, and it never faults.
        target_arch = "x86_64" => unsafe {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T0>(address.cast());
        },
        _ => _ = address,
    }
}
