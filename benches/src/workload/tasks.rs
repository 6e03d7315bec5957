//! Spawning, joining, waking and aborting tasks on one thread.
//!
//! `STATE_WORDS` is the number of additional 8-byte words that each task's future holds.

use std::{
    cell::Cell,
    future::{pending, poll_fn},
    hint::black_box,
    mem::DropGuard,
    rc::Rc,
    task::{Poll, Waker},
};

use super::{Shape, sum_below};
use crate::{
    latch,
    measure::{Sample, measure_cpu},
    runtime::{Abort, CallbackQueue, Group, Net, Runtime},
};

/// Prevents the optimizer from removing `state` from the calling future.
#[inline]
pub fn retain_state<const STATE_WORDS: usize>(state: &[u64; STATE_WORDS]) {
    if STATE_WORDS > 0 {
        black_box(state);
    }
}

/// Spawns `task_count` tasks, then joins them in order.
pub fn measure_spawn<R: Net, const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Sample {
    let spawn_task = |index| {
        let state = [index; STATE_WORDS];
        R::spawn(async move {
            retain_state(&state);
            index
        })
    };
    let mut tasks = Vec::with_capacity(task_count as usize);
    shape.run_driver::<R, _>(measure_cpu(task_count, async move |iteration_count| {
        for _ in 0..iteration_count {
            tasks.extend((0..task_count).map(spawn_task));
            let mut sum = 0;
            for task in tasks.drain(..) {
                sum += R::unwrap_output(task.await);
            }
            assert_eq!(sum, sum_below(task_count));
        }
    }))
}

pub fn measure_group<R: Runtime, G: Group + 'static>(task_count: u64) -> Sample {
    R::run_in_task(measure_cpu(task_count, async move |iteration_count| {
        let mut group = G::default();
        for _ in 0..iteration_count {
            (0..task_count).for_each(|index| group.spawn_task(async move { index }));
            let mut sum = 0;
            while let Some(index) = group.join_next_task().await {
                sum += index;
            }
            assert_eq!(sum, sum_below(task_count));
        }
    }))
}

/// Spawns tasks, waits until they have started, aborts them, and waits until they are dropped.
pub fn measure_abort<R: Abort>(task_count: u64) -> Sample {
    let run_task = async || {
        let _guard = DropGuard::new((), |()| latch::count_down(1));
        latch::count_down(1);
        pending().await
    };
    R::run_in_task(measure_cpu(task_count, async move |iteration_count| {
        for _ in 0..iteration_count {
            latch::count_up(task_count);
            let tasks: Vec<_> = (0..task_count).map(|_| R::spawn(run_task())).collect();
            latch::wait().await;
            latch::count_up(task_count);
            tasks.into_iter().for_each(R::abort);
            latch::wait().await;
        }
    }))
}

/// Measures one call of `step`, which each of `task_count` tasks calls in a loop.
pub async fn measure_step<R: Runtime, const STATE_WORDS: usize>(
    task_count: u64,
    step: impl AsyncFn(u64) + Copy + 'static,
) -> Sample {
    // Amortizes the cost of spawning, even in a batch of one iteration.
    const STEPS_PER_ITERATION: u64 = 32;
    measure_cpu(task_count * STEPS_PER_ITERATION, async |iteration_count| {
        latch::count_up(task_count);
        for _ in 0..task_count {
            let state = [0; STATE_WORDS];
            R::spawn_detached(async move {
                for index in 0..iteration_count * STEPS_PER_ITERATION {
                    step(index).await;
                }
                retain_state(&state);
                latch::count_down(1);
            });
        }
        latch::wait().await;
    })
    .await
}

pub fn measure_yield<R: Net, const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Sample {
    let step = async |_| drop(R::yield_now().await);
    shape.run_driver::<R, _>(measure_step::<R, STATE_WORDS>(task_count, step))
}

/// A counter that two futures increment alternately, with the minimum state to exchange a waker.
#[derive(Default)]
struct SharedCounter {
    value: Cell<u64>,
    waiter: Cell<Option<Waker>>,
}

async fn increment_alternately(counter: Rc<SharedCounter>, parity: u64, increment_count: u64) {
    for index in 0..increment_count {
        poll_fn(|cx| {
            if counter.value.get() == 2 * index + parity {
                return Poll::Ready(());
            }
            counter.waiter.set(Some(cx.waker().clone()));
            Poll::Pending
        })
        .await;
        counter.value.update(|value| value + 1);
        if let Some(waiter) = counter.waiter.take() {
            waiter.wake();
        }
    }
}

/// Pairs of futures wake each other. The driver is one side of the first pair.
pub fn measure_wake<R: Net>(task_count: u64, shape: Shape) -> Sample {
    shape.run_driver::<R, _>(measure_cpu(task_count, async move |iteration_count| {
        let counters: Vec<_> =
            (0..task_count / 2).map(|_| Rc::<SharedCounter>::default()).collect();
        let mut sides = (0..task_count).map(|index| {
            increment_alternately(counters[index as usize / 2].clone(), index % 2, iteration_count)
        });
        let driver_side = sides.next().unwrap();
        let tasks: Vec<_> = sides.map(R::spawn).collect();
        driver_side.await;
        for task in tasks {
            R::unwrap_output(task.await);
        }
        assert!(counters.iter().all(|counter| counter.value.get() == 2 * iteration_count));
    }))
}

/// Queues closures from the loop's own thread.
pub fn measure_defer<L: CallbackQueue>(closure_count: u64) -> Sample {
    L::run(async |event_loop| {
        measure_cpu(closure_count, async |iteration_count| {
            for _ in 0..iteration_count {
                latch::count_up(sum_below(closure_count + 1));
                for index in 1..closure_count + 1 {
                    event_loop.defer(move || latch::count_down(index));
                }
                // calloop runs idle callbacks after polling. The yield makes that poll non-blocking.
                futures_lite::future::yield_now().await;
                latch::wait().await;
            }
        })
        .await
    })
}
