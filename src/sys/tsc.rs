//! The CPU's time stamp counter, which is cheaper to read than the monotonic clock.

use std::fs::File;
use std::io::Read;

/// Returns the counter, on platforms where [`is_reliable`] can be true.
#[inline]
#[cfg_attr(target_arch = "x86_64", expect(unsafe_code))]
pub(crate) fn read_counter() -> u64 {
    cfg_select! {
        // SAFETY: every x86-64 processor has the instruction, and it accesses no memory.
        target_arch = "x86_64" => unsafe { std::arch::x86_64::_rdtsc() },
        _ => 0,
    }
}

/// Whether the kernel derives its own clock from the counter, which it does only if that has a
/// constant rate and is synchronized between cores.
pub(crate) fn is_reliable() -> bool {
    const PATH: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";
    static IS_RELIABLE: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    cfg!(all(target_os = "linux", target_arch = "x86_64"))
        && *IS_RELIABLE.get_or_init(|| {
            // A stack buffer, because arming a timer must not allocate.
            let mut name = [0; 4];
            File::open(PATH).and_then(|mut file| file.read_exact(&mut name)).is_ok()
                && name == *b"tsc\n"
        })
}
