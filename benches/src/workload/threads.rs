//! Cross-thread workloads. The CPU time of all threads is counted.

use std::{
    cell::RefCell,
    future::poll_fn,
    rc::Rc,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc,
    },
    task::{Poll, Waker},
    thread::{self, JoinHandle},
};

use super::{sum_below, tasks::measure_step};
use crate::{
    latch,
    measure::{Affinity, Sample, measure_cpu},
    runtime::{CallbackQueue, RemoteSender, Runtime},
};

pub fn measure_closures<R: Runtime>(thread_count: u64) -> Sample {
    R::run_in_task(async move { measure_sender(R::create_remote_sender(), thread_count).await })
}

pub fn measure_callback_closures<L: CallbackQueue>(thread_count: u64) -> Sample {
    L::run(async |event_loop| measure_sender(event_loop.create_remote_sender(), thread_count).await)
}

/// `thread_count` threads send closures that capture one word, without rate limiting.
pub async fn measure_sender(sender: impl RemoteSender, thread_count: u64) -> Sample {
    const CLOSURES_PER_ITERATION: u64 = 1000;
    Affinity::EventLoop.pin_current_thread();
    measure_cpu(thread_count * CLOSURES_PER_ITERATION, async |iteration_count| {
        let closure_count = iteration_count * CLOSURES_PER_ITERATION;
        latch::count_up(thread_count * sum_below(closure_count + 1));
        let start_thread = |_| {
            let sender = sender.clone();
            spawn_load_thread(move || {
                for index in 1..closure_count + 1 {
                    sender.send_closure(move || latch::count_down(index));
                }
            })
        };
        let threads: Vec<_> = (0..thread_count).map(start_thread).collect();
        latch::wait().await;
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    })
    .await
}

/// A reusable barrier for `task_count` tasks, which are woken from a dedicated thread.
struct RemoteBarrier {
    task_count: usize,
    wakers: RefCell<Vec<Waker>>,
    batch_sender: mpsc::Sender<Vec<Waker>>,
    generation: Arc<AtomicU64>,
}

impl RemoteBarrier {
    fn new(task_count: usize) -> Self {
        let (batch_sender, batches) = mpsc::channel::<Vec<Waker>>();
        let generation = Arc::<AtomicU64>::default();
        let shared_generation = generation.clone();
        spawn_load_thread(move || {
            for wakers in batches {
                shared_generation.fetch_add(1, Ordering::Release);
                wakers.into_iter().for_each(Waker::wake);
            }
        });
        Self { task_count, wakers: RefCell::default(), batch_sender, generation }
    }

    async fn wait(&self) {
        let mut initial_generation = None;
        poll_fn(|cx| {
            let generation = self.generation.load(Ordering::Acquire);
            if let Some(initial) = initial_generation {
                return if generation > initial { Poll::Ready(()) } else { Poll::Pending };
            }
            initial_generation = Some(generation);
            self.wakers.borrow_mut().push(cx.waker().clone());
            if self.wakers.borrow().len() == self.task_count {
                let wakers = self.wakers.replace(Vec::with_capacity(self.task_count));
                self.batch_sender.send(wakers).unwrap();
            }
            Poll::Pending
        })
        .await;
    }
}

/// Another thread repeatedly wakes `task_count` tasks.
pub fn measure_remote_wake<R: Runtime>(task_count: u64) -> Sample {
    R::run_in_task(async move {
        Affinity::EventLoop.pin_current_thread();
        let barrier = Rc::new(RemoteBarrier::new(task_count as usize));
        measure_cpu(task_count, async |iteration_count| {
            latch::count_up(task_count);
            for _ in 0..task_count {
                let barrier = barrier.clone();
                R::spawn_detached(async move {
                    for _ in 0..iteration_count {
                        barrier.wait().await;
                    }
                    latch::count_down(1);
                });
            }
            latch::wait().await;
        })
        .await
    })
}

/// Each of `task_count` tasks submits trivial jobs to the blocking pool, one at a time.
pub fn measure_blocking<R: Runtime>(task_count: u64) -> Sample {
    R::run_in_task(measure_step::<R, 0>(task_count, async |index| {
        assert_eq!(R::spawn_blocking(move || index + 1).await, index + 1)
    }))
}

fn spawn_load_thread(body: impl FnOnce() + Send + 'static) -> JoinHandle<()> {
    thread::spawn(|| {
        Affinity::LoadGenerator.pin_current_thread();
        body();
    })
}
