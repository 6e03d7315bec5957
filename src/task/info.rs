//! Descriptions of tasks, for the dump.

use std::panic::Location;

use super::executor;
use super::raw::{State, Task};

/// A task in a [`Dump`](crate::inspect::Dump).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TaskInfo {
    /// The line that spawned it.
    pub location: &'static Location<'static>,
    /// From [`JoinHandle::named`](crate::task::JoinHandle::named).
    pub name: Option<String>,
    /// Its scheduling state.
    pub state: TaskState,
}

/// A task's scheduling state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TaskState {
    /// It is waiting to be woken.
    Waiting,
    /// It has been woken, and is in the run queue.
    Ready,
    /// It is the task that requested the dump.
    Running,
}

pub(crate) fn list_tasks() -> Vec<TaskInfo> {
    let describe = |task: Task| {
        let state = match task.state() {
            State::Running => TaskState::Running,
            _ if task.is_queued.get() => TaskState::Ready,
            _ => TaskState::Waiting,
        };
        TaskInfo { location: task.location, name: executor::get_table().get_name(&task), state }
    };
    executor::list_unfinished_tasks().into_iter().map(describe).collect()
}
