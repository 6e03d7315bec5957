//! CPU affinity of threads, which only Linux supports.

use std::io;

use rustix::io::Errno;

use crate::util::add_context;

const WORD_BITS: usize = u64::BITS as usize;

/// A CPU mask that is at least as large as the kernel's, which can exceed libc's `cpu_set_t`.
struct CpuMask(Vec<u64>);

impl CpuMask {
    /// Calls `read` with larger buffers for as long as it returns `EINVAL`.
    fn read_with(read: impl Fn(&mut [u64]) -> io::Result<()>) -> io::Result<Self> {
        const MAX_WORD_COUNT: usize = 1 << 14;
        let mut words = vec![0; 16];
        loop {
            match read(&mut words) {
                Err(error)
                    if Errno::from_io_error(&error) == Some(Errno::INVAL)
                        && words.len() < MAX_WORD_COUNT =>
                {
                    words.resize(words.len() * 2, 0);
                }
                result => return result.map(|()| Self(words)),
            }
        }
    }

    /// Reads the mask of the thread `thread_id`, or of the calling thread if that is 0.
    fn read(thread_id: u32) -> io::Result<Self> {
        Self::read_with(|words| get_affinity(thread_id, words))
    }

    fn list_cpus(&self) -> Vec<usize> {
        let is_set = |cpu: &usize| self.0[cpu / WORD_BITS] & 1 << (cpu % WORD_BITS) != 0;
        (0..self.0.len() * WORD_BITS).filter(is_set).collect()
    }

    /// Leaves only `cpu` in the mask. If it is out of range the mask is empty, which the kernel
    /// rejects as it does any other absent CPU.
    fn select_cpu(mut self, cpu: usize) -> Self {
        self.0.fill(0);
        if let Some(word) = self.0.get_mut(cpu / WORD_BITS) {
            *word = 1 << (cpu % WORD_BITS);
        }
        self
    }
}

/// Returns the CPUs that the calling thread may run on. There is at least one.
pub(crate) fn get_allowed_cpus() -> io::Result<Vec<usize>> {
    Ok(CpuMask::read(0)?.list_cpus())
}

pub(crate) fn pin_current_thread(cpu: usize) -> io::Result<()> {
    CpuMask::read(0)
        .and_then(|mask| set_affinity(&mask.select_cpu(cpu).0))
        .map_err(|error| add_context("pin a thread to CPU", cpu, error))
}

/// Replaces the affinity that the calling thread inherited with that of the main thread, which is
/// what `taskset` sets. On failure the inherited affinity remains.
#[cfg(feature = "io")]
pub(crate) fn unpin_current_thread() {
    let _ = CpuMask::read(std::process::id()).and_then(|mask| set_affinity(&mask.0));
}

cfg_select! {
    target_os = "linux" => {
        #[expect(unsafe_code)]
        fn get_affinity(thread_id: u32, words: &mut [u64]) -> io::Result<()> {
            let (size, mask) = (size_of_val(words), words.as_mut_ptr().cast());
            // SAFETY: `mask` is aligned, and valid for writes of `size` bytes.
            let status = unsafe { libc::sched_getaffinity(thread_id.cast_signed(), size, mask) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        }

        #[expect(unsafe_code)]
        fn set_affinity(words: &[u64]) -> io::Result<()> {
            // SAFETY: the pointer is aligned, and valid for reads of the given size.
            let status =
                unsafe { libc::sched_setaffinity(0, size_of_val(words), words.as_ptr().cast()) };
            if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
        }
    }
    _ => {
        fn get_affinity(_: u32, words: &mut [u64]) -> io::Result<()> {
            set_affinity(words)
        }

        fn set_affinity(_: &[u64]) -> io::Result<()> {
            Err(io::Error::new(io::ErrorKind::Unsupported, "threads can be pinned on Linux only"))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mask_grows_for_a_kernel_with_more_than_1024_cpus() {
        let mask = CpuMask::read_with(|words| {
            *words.get_mut(8191 / WORD_BITS).ok_or(Errno::INVAL)? = 1 << 63;
            words[0] = 1;
            Ok(())
        });
        let mask = mask.unwrap();
        assert_eq!(mask.list_cpus(), [0, 8191]);
        assert_eq!(mask.select_cpu(5000).list_cpus(), [5000]);
    }
}
