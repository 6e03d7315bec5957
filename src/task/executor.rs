//! This thread's executor: its wakers, its run queues, and the phase that polls tasks.
//!
//! A waker is only its task's [`GlobalKey`], so it needs no allocation and no reference count. One
//! that outlives its task may wake a task that reuses the key, which `Future` allows.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::mem::{DropGuard, ManuallyDrop};
use std::ptr;
use std::task::{Context, RawWaker, RawWakerVTable, Waker};

use self::driver::ExecutorDriver;
use super::batch::{BatchPlanner, MAX_BATCH_SIZE};
use super::priority_queue::PriorityQueue;
use super::raw::{Cancellation, State, Task};
use super::run_queue::RunQueue;
use super::table::TaskTable;
use super::{allocator, budget};
use crate::event_loop::{EventLoop, ExternalRuntime, Kind, context, wake_remote_task};
use crate::reactor::metrics::Metrics;
use crate::reactor::pending::{self, Phase};
use crate::util::key::{CAPACITY, GlobalKey, Key, LoopId};

mod driver;

/// No task has this key.
const NO_TASK: GlobalKey = GlobalKey::from_bits(0);

struct Executor {
    table: TaskTable,
    run_queue: RunQueue,
    /// The tasks that timers have woken, which run first.
    priority_queue: PriorityQueue,
    planner: BatchPlanner,
    /// Positions in `run_queue` that a shuffled schedule does not move tasks across.
    shuffle_barriers: RefCell<VecDeque<usize>>,
    /// The number of unfinished tasks.
    task_count: Cell<usize>,
    /// The task that is being polled, until it wakes itself. That lets a yield skip the table.
    running: Cell<GlobalKey>,
    /// The task that runs `block_on`'s future.
    root: Cell<Option<Key>>,
    /// Whether the thread's loop has an `ExecutorDriver`.
    is_attached: Cell<bool>,
    /// The loop's id, while the tasks of `run_queue` are being polled. The batch sets the pending bit
    /// when it ends, so wakes and spawns do not have to.
    polling_loop: Cell<Option<LoopId>>,
}

/// How a run of polls ended.
#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Exhausted,
    Yielded,
    RootFinished,
}

thread_local! {
    // Without a destructor, wakers stay usable while other thread-locals are destroyed.
    static EXECUTOR: ManuallyDrop<Executor> = const {
        ManuallyDrop::new(Executor {
            table: TaskTable::new(),
            run_queue: RunQueue::new(),
            priority_queue: PriorityQueue::new(),
            planner: BatchPlanner::new(),
            shuffle_barriers: RefCell::new(VecDeque::new()),
            task_count: Cell::new(0),
            running: Cell::new(NO_TASK),
            root: Cell::new(None),
            is_attached: Cell::new(false),
            polling_loop: Cell::new(None),
        })
    };
}

/// `LocalKey::with` becomes an indirect call around all but the smallest closures.
#[inline(always)]
#[expect(unsafe_code)]
fn get_executor() -> &'static Executor {
    // SAFETY: the thread-local has no destructor, so it lives as long as its thread, which the
    // reference cannot leave because `Executor` is not `Sync`.
    unsafe { &*EXECUTOR.with(|executor| &raw const **executor) }
}

static WAKER_VTABLE: RawWakerVTable =
    RawWakerVTable::new(|data| RawWaker::new(data, &WAKER_VTABLE), wake, wake, |_| {});

#[inline]
#[expect(unsafe_code)]
fn create_waker(task: GlobalKey) -> Waker {
    // SAFETY: the data is an integer that is never dereferenced, and the functions are thread-safe.
    unsafe { Waker::new(ptr::without_provenance(task.to_bits() as usize), &WAKER_VTABLE) }
}

fn wake(data: *const ()) {
    let (executor, task) = (get_executor(), GlobalKey::from_bits(data.addr() as u64));
    if executor.running.get() == task {
        executor.running.set(NO_TASK);
    } else if executor.polling_loop.get() != task.loop_id() {
        executor.wake_from_other_phase(task);
    } else if let Some(task) = executor.table.get_unqueued(task.key()) {
        executor.enqueue(task);
    }
}

/// Adds a new task to this thread's loop. Panics if there is none.
// Not inlined, so that `spawn` is small enough for its caller to build the future in place.
#[inline(never)]
#[track_caller]
pub(super) fn register_task(task: Task) {
    let executor = get_executor();
    if executor.polling_loop.get().is_none() || executor.task_count.get() == CAPACITY {
        return executor.register_from_other_phase(task);
    }
    executor.add(task);
}

/// Registers `block_on`'s task, which is hidden from the dump, and whose completion ends the batch.
pub(super) fn with_root<R>(task: &Task, f: impl FnOnce() -> R) -> R {
    register_task(task.clone());
    let executor = get_executor();
    executor.root.set(Some(executor.table.insert(task)));
    let _guard = DropGuard::new((), |()| {
        if executor.root.take().is_some() {
            executor.remove(task);
        }
    });
    f()
}

/// Makes the next batch drop an unfinished task's future.
pub(super) fn abort(task: &Task) {
    if task.state() != State::Finished {
        task.cancellation.set(Cancellation::Requested);
        if task.aborts_immediately() && task.poll(None) {
            let event_loop = EventLoop::expect_current();
            get_executor().complete(&event_loop, task.clone());
        } else if !task.is_queued.get() {
            get_executor().enqueue(task.clone());
            pending::set(Phase::Tasks);
        }
    }
}

pub(super) fn get_table() -> &'static TaskTable {
    &get_executor().table
}

/// Every unfinished task, except the root.
pub(super) fn list_unfinished_tasks() -> Vec<Task> {
    let executor = get_executor();
    executor.priority_queue.flush(&executor.table);
    let polled = executor.table.list().into_iter().filter(|task| task.key() != executor.root.get());
    let is_new = |task: &Task| task.key().is_none() && task.state() != State::Finished;
    polled.chain(executor.run_queue.iter().filter(is_new)).collect()
}

/// The tasks that were ready at some moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ReadyTasks([usize; 2]);

impl ReadyTasks {
    pub(crate) fn capture(event_loop: &EventLoop) -> Self {
        let executor = get_executor();
        executor.priority_queue.flush(&executor.table);
        let tails = executor.queues().map(|queue| queue.tail());
        if event_loop.rng().is_some() && executor.run_queue.len() > 0 {
            executor.shuffle_barriers.borrow_mut().push_back(tails[0]);
        }
        Self(tails)
    }

    pub(crate) fn have_been_polled(self) -> bool {
        let executor = get_executor();
        let has_passed = |(queue, end): (&RunQueue, usize)| queue.len() == 0 || queue.head() >= end;
        executor.queues().into_iter().zip(self.0).all(has_passed)
    }
}

impl Executor {
    #[inline(always)]
    fn add(&self, task: Task) {
        self.task_count.update(|count| count + 1);
        self.enqueue(task);
    }

    #[inline(never)]
    #[track_caller]
    fn register_from_other_phase(&self, task: Task) {
        if !self.is_attached.get() {
            EventLoop::expect_current().drivers().get::<ExecutorDriver>();
        }
        assert!(self.task_count.get() < CAPACITY, "a loop holds at most {CAPACITY} tasks");
        self.planner.record_spawn();
        pending::set(Phase::Tasks);
        self.add(task);
    }

    #[inline(never)]
    fn wake_from_other_phase(&self, global_key: GlobalKey) {
        let key = global_key.key();
        if global_key.loop_id() != context::loop_id() {
            return wake_remote_task(global_key, create_waker(global_key));
        } else if context::has_timer_priority() && self.is_attached.get() {
            self.priority_queue.push(key, &self.table);
        } else if let Some(task) = self.table.get_unqueued(key) {
            self.enqueue(task);
        } else {
            return;
        }
        pending::set(Phase::Tasks);
    }

    #[inline(always)]
    fn enqueue(&self, task: Task) {
        task.is_queued.set(true);
        self.run_queue.push(task);
    }

    #[cold]
    #[inline(never)]
    fn run_with_external_budget(&self, event_loop: &EventLoop, runtime: &dyn ExternalRuntime) {
        runtime.isolate_budget(&mut || self.run(event_loop, move || runtime.refill_budget()));
    }

    #[inline(always)]
    fn run(&self, event_loop: &EventLoop, before_poll: impl Fn() + Copy) {
        if event_loop.rng().is_some() || event_loop.supervisor().has_watchdog() {
            self.run_batch::<true>(event_loop, before_poll);
        } else {
            self.run_batch::<false>(event_loop, before_poll);
        }
    }

    /// Polls the tasks that timers have woken, and then a batch of the others.
    ///
    /// `IS_INSTRUMENTED` selects the variant that supports stall reports and shuffling. `before_poll`
    /// is called before each poll of a task.
    fn run_batch<const IS_INSTRUMENTED: bool>(
        &self,
        event_loop: &EventLoop,
        before_poll: impl Fn() + Copy,
    ) {
        let get_head = || self.run_queue.head();
        let (mut batch, interrupted_at) =
            self.planner.start_batch(get_head(), self.run_queue.len());
        let (mut outcome, mut slice) = (Outcome::Exhausted, None);
        self.priority_queue.flush(&self.table);
        if self.priority_queue.tasks().len() > 0 {
            outcome = self.poll_priority_tasks::<IS_INSTRUMENTED>(event_loop, before_poll);
        }
        self.polling_loop.set(context::loop_id());
        let mut has_polled = false;
        while outcome != Outcome::RootFinished {
            if outcome == Outcome::Yielded {
                batch.end = batch.ready_end;
            }
            if get_head() >= batch.end || self.run_queue.len() == 0 {
                break;
            } else if has_polled
                && self.planner.interrupt_for_timers(event_loop, batch, &mut slice, interrupted_at)
            {
                pending::set(Phase::Resume);
                break;
            }
            let end = batch.end.min(get_head() + self.planner.chunk_size());
            outcome = self.poll_tasks::<IS_INSTRUMENTED>(
                event_loop,
                &self.run_queue,
                end,
                batch.ready_end,
                before_poll,
            );
            has_polled = true;
        }
        self.polling_loop.set(None);
        self.running.set(NO_TASK);

        let ready_count = self.count_ready_tasks();
        budget::disable(ready_count);
        self.record_metrics(event_loop.metrics());
        if ready_count == 0 {
            pending::take(Phase::Tasks);
        } else {
            pending::set(Phase::Tasks);
        }
    }

    #[inline(never)]
    fn poll_priority_tasks<const IS_INSTRUMENTED: bool>(
        &self,
        event_loop: &EventLoop,
        before_poll: impl Fn() + Copy,
    ) -> Outcome {
        let queue = self.priority_queue.tasks();
        let end = queue.head() + MAX_BATCH_SIZE;
        self.poll_tasks::<IS_INSTRUMENTED>(event_loop, queue, end, end, before_poll)
    }

    /// Polls the tasks of `queue` before position `end`, or before `yield_end` once one has yielded.
    #[inline(always)]
    fn poll_tasks<const IS_INSTRUMENTED: bool>(
        &self,
        event_loop: &EventLoop,
        queue: &RunQueue,
        mut end: usize,
        yield_end: usize,
        before_poll: impl Fn(),
    ) -> Outcome {
        let Some(loop_id) = context::loop_id() else { return Outcome::Exhausted };
        let (start, mut outcome) = (queue.head(), Outcome::Exhausted);
        loop {
            if IS_INSTRUMENTED && queue.head() < end {
                self.shuffle(event_loop);
            }
            let Some(task) = queue.pop_before(end) else { break };
            before_poll();
            // Read before any write: with speculative store bypass disabled, as in many virtual
            // machines, a load waits for the addresses of all earlier stores.
            let (state, existing_key, cancellation) =
                (task.state(), task.key(), task.cancellation.get());
            task.is_queued.set(false);
            if state != State::Idle {
                self.release_finished_task(event_loop, task);
                continue;
            }
            let key = existing_key.unwrap_or_else(|| self.table.insert_provisional(&task));
            let global_key = GlobalKey::new(loop_id, key);
            self.running.set(global_key);
            budget::refill();
            let waker = ManuallyDrop::new(create_waker(global_key));
            let cx = &mut Context::from_waker(&waker);
            let mut poll = || {
                if cancellation == Cancellation::Requested {
                    std::hint::cold_path();
                    return task.poll(None);
                }
                task.poll(Some(cx))
            };
            let is_finished = if IS_INSTRUMENTED {
                event_loop.supervisor().monitor(Kind::Task, task.location, poll)
            } else {
                poll()
            };
            if is_finished {
                self.complete(event_loop, task);
                if self.root.get() == Some(key) {
                    self.root.set(None);
                    event_loop.set_continuous(false);
                    outcome = Outcome::RootFinished;
                    break;
                }
                continue;
            }
            if existing_key.is_none() {
                self.table.commit_provisional();
            }
            if self.running.get() == NO_TASK {
                // It yielded, so the other phases run before it does again.
                (outcome, end) = (Outcome::Yielded, end.min(yield_end));
                if !task.is_queued.get() {
                    self.enqueue(task);
                }
            }
        }
        event_loop.metrics().polls.add((queue.head() - start) as u64);
        outcome
    }

    fn shuffle(&self, event_loop: &EventLoop) {
        let Some(rng) = event_loop.rng() else { return };
        let (run_queue, mut barriers) = (&self.run_queue, self.shuffle_barriers.borrow_mut());
        while barriers.pop_front_if(|barrier| *barrier <= run_queue.head()).is_some() {}
        run_queue.shuffle_first(rng, barriers.front().copied().unwrap_or(usize::MAX));
    }

    /// Drops the run queue's reference to a task that finished while it was queued.
    #[cold]
    fn release_finished_task(&self, event_loop: &EventLoop, task: Task) {
        self.running.set(NO_TASK);
        event_loop.supervisor().drop_user_value(Kind::Task, task.location, task);
    }

    /// Releases a finished task, and wakes the task that joins it.
    #[inline(always)]
    fn complete(&self, event_loop: &EventLoop, task: Task) {
        self.remove(&task);
        if let Some(waker) = task.join_waker.take() {
            event_loop.supervisor().catch_panic(Kind::Task, task.location, || waker.wake());
        }
    }

    #[inline(always)]
    fn remove(&self, task: &Task) {
        self.task_count.update(|count| count - 1);
        self.table.remove(task);
    }

    /// Releases all memory, once no task is left.
    fn detach(&self) {
        allocator::set_enabled(false);
        budget::disable(0);
        self.is_attached.set(false);
        self.polling_loop.set(None);
        self.table.clear();
        self.priority_queue.flush(&self.table);
        self.queues().iter().for_each(|queue| drop(queue.take_all()));
        self.shuffle_barriers.take();
        self.planner.reset();
    }

    fn queues(&self) -> [&RunQueue; 2] {
        [&self.run_queue, self.priority_queue.tasks()]
    }

    #[inline]
    fn count_ready_tasks(&self) -> usize {
        self.run_queue.len() + self.priority_queue.tasks().len()
    }

    #[inline]
    fn record_metrics(&self, metrics: &Metrics) {
        metrics.tasks.set((self.task_count.get() - usize::from(self.root.get().is_some())) as u64);
        metrics.ready_tasks.set(self.count_ready_tasks() as u64);
    }
}
