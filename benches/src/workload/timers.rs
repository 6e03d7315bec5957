//! The CPU time and memory that timers use.

use std::{
    future::{pending, poll_fn},
    hint::black_box,
    pin::pin,
    task::Poll,
    time::{Duration, Instant},
};

use super::{
    Shape, scatter_delay,
    tasks::{measure_step, retain_state},
};
use crate::{
    latch,
    measure::{Sample, measure_cost, measure_cpu, measure_once, read_cpu_time, read_heap_bytes},
    runtime::{CallbackLoop, Net, Reset, Runtime, handbell::HandbellLoop},
};

const MILLISECOND: Duration = Duration::from_millis(1);
const PERIOD: Duration = Duration::from_millis(5);
const TICK_COUNT: u64 = 10;

/// Returns a delay that is longer than any sample.
fn get_long_delay(index: u64) -> Duration {
    scatter_delay(index, 60_000_000..120_000_000)
}

/// Returns a delay of 20 to 120 ms.
pub fn get_short_delay(index: u64) -> Duration {
    scatter_delay(index, 20_000..120_000)
}

fn find_max_short_delay(timer_count: u64) -> Duration {
    (0..timer_count).map(get_short_delay).max().unwrap()
}

/// Registers `timer_count` sleeps that stay pending, then parks the loop once. Until it has parked,
/// a runtime may wake itself for each new timer, which is not a steady-state cost.
async fn add_pending_sleeps<R: Runtime>(timer_count: u64) {
    R::spawn_detached(async move {
        let mut sleeps: Vec<_> =
            (0..timer_count).map(|index| Box::pin(R::sleep(get_long_delay(index)))).collect();
        poll_fn(|cx| {
            assert!(sleeps.iter_mut().all(|sleep| sleep.as_mut().poll(cx).is_pending()));
            Poll::Ready(())
        })
        .await;
        latch::count_down(1);
        pending().await
    });
    latch::count_up(1);
    latch::wait().await;
    R::sleep(MILLISECOND).await;
}

/// [`add_pending_sleeps`] for a callback loop.
async fn add_pending_timers(event_loop: &impl CallbackLoop, timer_count: u64) {
    for index in 0..timer_count {
        event_loop.start_timer(get_long_delay(index), || unreachable!("a long timer fired"));
    }
    latch::count_up(1);
    event_loop.start_timer(MILLISECOND, || latch::count_down(1));
    latch::wait().await;
}

/// Creates a sleep, polls it once, and drops it.
pub fn measure_arm<R: Net>(pending_count: u64, shape: Shape) -> Sample {
    shape.run_driver::<R, _>(async move {
        add_pending_sleeps::<R>(pending_count).await;
        measure_cpu(1, async |iteration_count| {
            poll_fn(|cx| {
                for index in 0..iteration_count {
                    assert!(pin!(R::sleep(get_long_delay(index))).poll(cx).is_pending());
                }
                Poll::Ready(())
            })
            .await;
        })
        .await
    })
}

pub fn measure_callback_arm<L: CallbackLoop>(pending_count: u64) -> Sample {
    L::run(async |event_loop| {
        add_pending_timers(event_loop, pending_count).await;
        measure_cpu(1, async |iteration_count| {
            for index in 0..iteration_count {
                let callback = move || unreachable!("cancelled timer {index} fired");
                event_loop.cancel_timer(event_loop.start_timer(get_long_delay(index), callback));
            }
        })
        .await
    })
}

/// Repeatedly postpones a deadline, as an idle timeout does.
pub fn measure_reset<R: Reset>(pending_count: u64) -> Sample {
    R::run_in_task(async move {
        add_pending_sleeps::<R>(pending_count).await;
        let mut sleep = pin!(R::create_sleep(get_long_delay(0)));
        measure_cpu(1, async |iteration_count| {
            poll_fn(|cx| {
                for _ in 0..iteration_count {
                    R::reset(sleep.as_mut(), Instant::now() + get_long_delay(0));
                    assert!(sleep.as_mut().poll(cx).is_pending());
                }
                Poll::Ready(())
            })
            .await;
        })
        .await
    })
}

/// [`measure_reset`] for handbell's callback timers.
pub fn measure_reschedule(pending_count: u64) -> Sample {
    <HandbellLoop>::run(async |event_loop| {
        add_pending_timers(event_loop, pending_count).await;
        let timer =
            event_loop.start_timer(get_long_delay(0), || unreachable!("a long timer fired"));
        measure_cpu(1, async |iteration_count| {
            for _ in 0..iteration_count {
                assert!(event_loop.0.reschedule(timer, Instant::now() + get_long_delay(0)));
            }
        })
        .await
    })
}

pub fn measure_ready_timeout<R: Runtime>() -> Sample {
    measure_timeout::<R>(async |index| black_box(index))
}

pub fn measure_pending_timeout<R: Runtime>() -> Sample {
    measure_timeout::<R>(async |index| {
        futures_lite::future::yield_now().await;
        index
    })
}

fn measure_timeout<R: Runtime>(inner: impl AsyncFn(u64) -> u64 + Copy + 'static) -> Sample {
    R::run_in_task(async move {
        add_pending_sleeps::<R>(1).await;
        measure_step::<R, 0>(1000, async move |index| {
            assert_eq!(R::timeout(get_long_delay(0), inner(index)).await, Some(index))
        })
        .await
    })
}

/// Calls `start` for each index, and waits for `count` latch decrements. Asserts that the last
/// decrement is not before `min_end`.
async fn start_and_wait(count: u64, min_end: Instant, start: impl FnMut(u64)) {
    latch::count_up(count);
    (0..count).for_each(start);
    latch::wait().await;
    assert!(Instant::now() >= min_end, "timers fired early");
}

/// Measures the whole lifetime of a task that sleeps once.
pub fn measure_sleep<R: Net, const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Sample {
    let start = |index| {
        let state = [index; STATE_WORDS];
        R::spawn_detached(async move {
            R::sleep(get_short_delay(index)).await;
            retain_state(&state);
            latch::count_down(1);
        });
    };
    let max_delay = find_max_short_delay(task_count);
    shape.run_driver::<R, _>(async move {
        measure_once(task_count, start_and_wait(task_count, Instant::now() + max_delay, start))
            .await
    })
}

/// Measures the whole lifetime of a callback timer that fires once.
pub fn measure_fire<L: CallbackLoop>(timer_count: u64) -> Sample {
    let max_delay = find_max_short_delay(timer_count);
    let min_end = Instant::now() + max_delay - L::EARLY_TOLERANCE;
    L::run(async |event_loop| {
        let start =
            |index| drop(event_loop.start_timer(get_short_delay(index), || latch::count_down(1)));
        measure_once(timer_count, start_and_wait(timer_count, min_end, start)).await
    })
}

/// One task sleeps repeatedly, so each sleep parks the loop. The secondary value is the elapsed
/// time per sleep in microseconds.
pub fn measure_single_sleep<R: Runtime>() -> Sample {
    let cost = R::run_in_task(measure_cost(read_cpu_time, 1, async |iteration_count| {
        let start = Instant::now();
        for _ in 0..iteration_count {
            R::sleep(MILLISECOND).await;
        }
        assert!(start.elapsed() >= MILLISECOND * iteration_count as u32, "sleeps ended early");
    }));
    Sample::with_secondary(cost.cpu_nanos, cost.wall_nanos / 1e3)
}

pub fn measure_interval<R: Runtime>(timer_count: u64) -> Sample {
    let start = |_| {
        R::spawn_detached(async {
            // The first tick is immediate and is not counted.
            R::await_ticks(PERIOD, TICK_COUNT + 1).await;
            latch::count_down(1);
        });
    };
    let min_end = Instant::now() + PERIOD * TICK_COUNT as u32;
    R::run_in_task(measure_once(
        timer_count * TICK_COUNT,
        start_and_wait(timer_count, min_end, start),
    ))
}

pub fn measure_callback_interval<L: CallbackLoop>(timer_count: u64) -> Sample {
    let min_end = Instant::now() + PERIOD * TICK_COUNT as u32 - L::EARLY_TOLERANCE;
    L::run(async |event_loop| {
        let start = |_| {
            let mut remaining = TICK_COUNT;
            event_loop.start_interval(PERIOD, move || {
                remaining -= 1;
                latch::count_down(u64::from(remaining == 0));
                remaining > 0
            });
        };
        measure_once(timer_count * TICK_COUNT, start_and_wait(timer_count, min_end, start)).await
    })
}

/// Measures the heap bytes per sleeping task.
pub fn measure_task_memory<R: Runtime>(task_count: u64) -> Sample {
    R::run_in_task(async move {
        let initial_bytes = read_heap_bytes();
        let start = |_| {
            R::spawn_detached(async {
                latch::count_down(1);
                R::sleep(get_long_delay(0)).await;
            });
        };
        start_and_wait(task_count, Instant::now(), start).await;
        // Some runtimes insert new timers only when they next park.
        R::sleep(MILLISECOND).await;
        Sample::new((read_heap_bytes() - initial_bytes) as f64 / task_count as f64)
    })
}
