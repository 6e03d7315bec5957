//! Timing loops, memory counters and CPU affinity.

use std::{
    sync::{LazyLock, OnceLock},
    time::{Duration, Instant},
};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// One measurement, in the unit of its row.
#[derive(Clone, Copy)]
pub struct Sample {
    pub value: f64,
    /// A related value that is reported but not used in ratios.
    pub secondary: Option<f64>,
}

impl Sample {
    pub fn new(value: f64) -> Self {
        Self { value, secondary: None }
    }

    pub fn with_secondary(value: f64, secondary: f64) -> Self {
        Self { value, secondary: Some(secondary) }
    }
}

/// The cost of one operation.
pub struct Cost {
    pub cpu_nanos: f64,
    pub wall_nanos: f64,
}

#[derive(Clone, Copy)]
pub enum SampleLength {
    Time(Duration),
    /// A fixed iteration count, which makes instruction counts reproducible.
    Iterations(u64),
}

static SAMPLE_LENGTH: OnceLock<SampleLength> = OnceLock::new();

pub fn set_sample_length(length: SampleLength) {
    SAMPLE_LENGTH.get_or_init(|| length);
}

pub fn get_sample_length() -> SampleLength {
    *SAMPLE_LENGTH.wait()
}

/// Measures this process's CPU time per operation. See [`measure_cost`] for the parameters.
pub async fn measure_cpu(ops_per_iteration: u64, run_batch: impl AsyncFnMut(u64)) -> Sample {
    Sample::new(measure_cost(read_cpu_time, ops_per_iteration, run_batch).await.cpu_nanos)
}

/// [`measure_cpu`] for one synchronous operation.
pub fn measure_call(mut call: impl FnMut()) -> Sample {
    futures_lite::future::block_on(measure_cpu(1, async |count| (0..count).for_each(|_| call())))
}

/// Warms up with batches of doubling size, then times one batch of the sample length.
///
/// `run_batch(count)` must perform `count * ops_per_iteration` operations.
pub async fn measure_cost(
    read_cpu_time: impl Fn() -> Duration,
    ops_per_iteration: u64,
    mut run_batch: impl AsyncFnMut(u64),
) -> Cost {
    let (mut iteration_count, mut warm_up_target) = match get_sample_length() {
        SampleLength::Time(duration) => (1, Some(duration)),
        SampleLength::Iterations(count) => {
            eprintln!("operations: {}", count * ops_per_iteration);
            (count, None)
        }
    };
    loop {
        let (cpu_start, start) = (read_cpu_time(), Instant::now());
        run_batch(iteration_count).await;
        let elapsed = start.elapsed();
        let Some(target) = warm_up_target else {
            let op_count = iteration_count * ops_per_iteration;
            return Cost {
                cpu_nanos: divide_nanos(read_cpu_time() - cpu_start, op_count),
                wall_nanos: divide_nanos(elapsed, op_count),
            };
        };
        // The first iteration runs with cold caches, so it ends the warm-up only if it is long.
        if elapsed >= target / if iteration_count == 1 { 1 } else { 8 } {
            let scale = target.div_duration_f64(elapsed);
            iteration_count = (iteration_count as f64 * scale).ceil() as u64;
            warm_up_target = None;
        } else {
            iteration_count *= 2;
        }
    }
}

/// Measures this process's CPU time per operation for one run of `work`, without warm-up.
pub async fn measure_once(op_count: u64, work: impl Future<Output = ()>) -> Sample {
    let start = read_cpu_time();
    work.await;
    Sample::new(divide_nanos(read_cpu_time() - start, op_count))
}

pub fn divide_nanos(total: Duration, op_count: u64) -> f64 {
    total.as_nanos() as f64 / op_count as f64
}

/// Returns the user and system time of all threads of this process.
pub fn read_cpu_time() -> Duration {
    read_clock(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// Uses libc, because rustix's vDSO lookup crashes under Valgrind 3.19.
pub fn read_clock(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `time`.
    assert_eq!(unsafe { libc::clock_gettime(clock, &mut time) }, 0);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Returns the bytes allocated through malloc, including its headers and padding.
pub fn read_heap_bytes() -> usize {
    // SAFETY: `mallinfo2` has no preconditions.
    let info = unsafe { libc::mallinfo2() };
    info.uordblks + info.hblkhd
}

/// A set of CPUs. Threads and child processes inherit it.
#[derive(Clone, Copy, PartialEq)]
pub enum Affinity {
    /// The first CPU, for the event loop under test.
    EventLoop,
    /// The remaining CPUs.
    LoadGenerator,
    All,
}

impl Affinity {
    pub fn pin_current_thread(self) {
        static ALLOWED: LazyLock<CpuSet> = LazyLock::new(|| sched_getaffinity(None).unwrap());
        let first_cpu = (0..CpuSet::MAX_CPU).find(|&cpu| ALLOWED.is_set(cpu)).unwrap();
        let mut cpus = *ALLOWED;
        match self {
            Self::EventLoop => {
                cpus = CpuSet::new();
                cpus.set(first_cpu);
            }
            Self::LoadGenerator if cpus.count() > 1 => cpus.unset(first_cpu),
            Self::LoadGenerator | Self::All => {}
        }
        sched_setaffinity(None, &cpus).unwrap();
    }
}
