//! Starting a future on this thread's loop.

use std::future::poll_fn;
use std::marker::PhantomData;
use std::panic::{self, Location};
use std::pin::pin;

use futures_task::{FutureObj, LocalFutureObj, LocalSpawn, Spawn, SpawnError};

use super::raw::TypedTask;
use super::{JoinHandle, executor};
use crate::event_loop::{EventLoop, RunGuard, context};
use crate::util::key::LoopId;
use crate::util::{SourceLocation, report_error};

/// Starts `future` as a task on this thread's loop.
///
/// ```
/// let sum = handbell::block_on(async {
///     let task = handbell::spawn(async { 1 + 2 });
///     task.await.expect("the task does not panic")
/// });
/// assert_eq!(sum, 3);
/// ```
///
/// # Panics
///
/// If the thread has no loop.
#[inline(always)]
#[track_caller]
pub fn spawn<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    spawn_at(future, Location::caller())
}

/// As [`spawn`], attributed to `location`.
#[inline(always)]
#[track_caller]
pub(crate) fn spawn_at<F: Future + 'static>(
    future: F,
    location: SourceLocation,
) -> JoinHandle<F::Output> {
    let task = TypedTask::new(future, location);
    executor::register_task(task.clone());
    JoinHandle(task)
}

/// Runs this thread's loop until `future` completes. If there is no loop, one is created for the
/// call, and is dropped with all its tasks at the end.
///
/// # Panics
///
/// If a loop cannot be created, and as [`EventLoop::block_on`] does.
#[track_caller]
pub fn block_on<F: Future>(future: F) -> F::Output {
    EventLoop::current()
        .map_or_else(EventLoop::new, Ok)
        .expect("block_on cannot create an event loop")
        .block_on(future)
}

impl EventLoop {
    /// Starts `future` as a task. It is first polled in the loop's next batch of tasks, after those
    /// that were spawned before it.
    #[inline]
    #[track_caller]
    pub fn spawn<F: Future + 'static>(&self, future: F) -> JoinHandle<F::Output> {
        spawn(future)
    }

    /// Runs the loop until `future` completes. Callbacks and tasks run meanwhile, and unfinished ones
    /// stay on the loop. [`quit`](Self::quit) does not make it return.
    ///
    /// # Panics
    ///
    /// If the loop is already running, if `future` panics, or if a callback fails and there is no
    /// [failure handler](Self::on_failure).
    #[track_caller]
    pub fn block_on<F: Future>(&self, future: F) -> F::Output {
        let guard = RunGuard::new(self);
        self.set_continuous(true);
        // The future and its output stay on the stack, so that their size never causes an allocation.
        let (mut future, mut output) = (pin!(future), None);
        let root = poll_fn(|cx| future.as_mut().poll(cx).map(|value| output = Some(value)));
        let result = TypedTask::scoped(root, Location::caller(), |task| {
            executor::with_root(task, || {
                loop {
                    match (guard.run_iteration(None), task.take_result()) {
                        (Ok(()), None) => {}
                        (iteration, Some(Err(error))) => {
                            iteration.unwrap_or_else(report_error);
                            panic::resume_unwind(error.into_panic())
                        }
                        (iteration, _) => return iteration,
                    }
                }
            })
        });
        match result {
            Ok(()) => output.expect("the root task has completed"),
            Err(failure) if !failure.is_panic() => panic!("{failure}"),
            Err(failure) => panic::resume_unwind(failure.into_panic().expect("it is a panic")),
        }
    }

    /// A spawner for this loop that tasks can keep.
    pub fn spawner(&self) -> Spawner {
        Spawner { loop_id: context::loop_id(), not_send: PhantomData }
    }
}

/// Spawns on its loop through `futures_task`'s traits. It does not keep the loop alive, and reports
/// a shutdown once that is dropped.
#[derive(Clone, Debug)]
pub struct Spawner {
    loop_id: Option<LoopId>,
    not_send: PhantomData<*const ()>,
}

impl LocalSpawn for Spawner {
    #[track_caller]
    fn spawn_local_obj(&self, future: LocalFutureObj<'static, ()>) -> Result<(), SpawnError> {
        self.status_local()?;
        spawn(future);
        Ok(())
    }

    fn status_local(&self) -> Result<(), SpawnError> {
        let is_open = self.loop_id == context::loop_id()
            && EventLoop::try_with_current(EventLoop::is_shutting_down) == Some(false);
        if is_open { Ok(()) } else { Err(SpawnError::shutdown()) }
    }
}

impl Spawn for Spawner {
    #[track_caller]
    fn spawn_obj(&self, future: FutureObj<'static, ()>) -> Result<(), SpawnError> {
        self.spawn_local_obj(future.into())
    }

    fn status(&self) -> Result<(), SpawnError> {
        self.status_local()
    }
}

impl LocalSpawn for EventLoop {
    #[track_caller]
    fn spawn_local_obj(&self, future: LocalFutureObj<'static, ()>) -> Result<(), SpawnError> {
        self.spawner().spawn_local_obj(future)
    }

    fn status_local(&self) -> Result<(), SpawnError> {
        self.spawner().status_local()
    }
}

impl Spawn for EventLoop {
    #[track_caller]
    fn spawn_obj(&self, future: FutureObj<'static, ()>) -> Result<(), SpawnError> {
        self.spawner().spawn_obj(future)
    }

    fn status(&self) -> Result<(), SpawnError> {
        self.spawner().status()
    }
}
