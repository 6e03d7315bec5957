//! Timer latency: the time from a deadline until the timer's code runs, in microseconds.

use std::{
    cell::Cell,
    ops::Range,
    rc::Rc,
    time::{Duration, Instant},
};

use super::{chain, scatter_delay, timers::get_short_delay};
use crate::{
    latch,
    measure::{Sample, divide_nanos, read_cpu_time},
    results::{compute_quantile, sort_values},
    runtime::{CallbackLoop, Net, Runtime},
};

const IDLE_DELAY: Duration = Duration::from_micros(100);

pub fn measure_idle<R: Runtime>() -> Sample {
    R::run_in_task(measure_median(async || time_sleep::<R>(IDLE_DELAY).await))
}

pub fn measure_callback_idle<L: CallbackLoop>() -> Sample {
    L::run(async |event_loop| {
        let latency = Rc::new(Cell::new(0.0));
        measure_median(async || {
            let (output, start) = (latency.clone(), Instant::now());
            latch::count_up(1);
            event_loop.start_timer(IDLE_DELAY, move || {
                output.set(compute_latency(start, IDLE_DELAY));
                latch::count_down(1);
            });
            latch::wait().await;
            latency.get()
        })
        .await
    })
}

/// Measures the median over `task_count` tasks that each sleep once, on an otherwise idle loop.
pub fn measure_concurrent<R: Runtime>(task_count: u64) -> Sample {
    R::run_in_task(async move {
        let spawn_task = |index| R::spawn(time_sleep::<R>(get_short_delay(index)));
        let mut latencies = Vec::new();
        for task in (0..task_count).map(spawn_task).collect::<Vec<_>>() {
            latencies.push(R::unwrap_output(task.await));
        }
        Sample::new(compute_quantile(&sort_values(latencies), 0.5))
    })
}

/// Measures p99 over 2,500 sleeps on a loop that always has I/O ready. The secondary value is the
/// median.
pub fn measure_loaded<R: Net>() -> Sample {
    const TASK_COUNT: u64 = 50;
    const SLEEPS_PER_TASK: u64 = 50;
    const DELAY_MICROS: Range<u64> = 500..1500;

    R::run_in_task(async move {
        chain::start_background_io::<R>();
        let run_task = async |task_index: u64| {
            let mut latencies = Vec::new();
            for index in task_index * SLEEPS_PER_TASK..(task_index + 1) * SLEEPS_PER_TASK {
                latencies.push(time_sleep::<R>(scatter_delay(index, DELAY_MICROS)).await);
            }
            latencies
        };
        // Excludes the initial registration of the sockets.
        R::sleep(Duration::from_millis(5)).await;
        let mut latencies = Vec::new();
        for task in (0..TASK_COUNT).map(|index| R::spawn(run_task(index))).collect::<Vec<_>>() {
            latencies.extend(R::unwrap_output(task.await));
        }
        let latencies = sort_values(latencies);
        Sample::with_secondary(
            compute_quantile(&latencies, 0.99),
            compute_quantile(&latencies, 0.5),
        )
    })
}

/// Measures the median result of `wait`. The secondary value is CPU microseconds per call.
async fn measure_median(mut wait: impl AsyncFnMut() -> f64) -> Sample {
    const WAIT_COUNT: u64 = 50;
    let cpu_start = read_cpu_time();
    let mut latencies = Vec::new();
    for _ in 0..WAIT_COUNT {
        latencies.push(wait().await);
    }
    let cpu_micros = divide_nanos(read_cpu_time() - cpu_start, WAIT_COUNT) / 1e3;
    Sample::with_secondary(compute_quantile(&sort_values(latencies), 0.5), cpu_micros)
}

async fn time_sleep<R: Runtime>(delay: Duration) -> f64 {
    let start = Instant::now();
    R::sleep(delay).await;
    compute_latency(start, delay)
}

fn compute_latency(start: Instant, delay: Duration) -> f64 {
    start.elapsed().checked_sub(delay).expect("a timer fired early").as_secs_f64() * 1e6
}
