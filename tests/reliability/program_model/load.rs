//! Background load: callbacks that repeat in every iteration, and floods from another thread.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use handbell::task::yield_now;
use handbell::{EventLoop, Interest};

use super::source::reschedule_to_same_deadline;
use super::state::{record_violation, with_model};

const MAX_WAITING_TASKS: usize = 50_000;
const MAX_FLOOD_JOBS_PER_ITERATION: usize = 10_000;
/// Enough to exceed the limits above if the loop does not enforce them.
const TASKS_PER_REPETITION: usize = 8000;
const REPETITION_COUNT: u32 = 10;
const FLOOD_SIZE: usize = 12_000;

#[derive(Debug, Default)]
pub struct Load {
    repeating_count: usize,
    waiting_tasks: usize,
    flood_jobs_sent: usize,
    flood_jobs_run: usize,
    flood_jobs_in_iteration: usize,
    /// A flood or a spawning callback has started, so the loop may defer any work except timers.
    pub is_overloaded: bool,
}

impl Load {
    pub fn is_finished(&self) -> bool {
        self.repeating_count + self.waiting_tasks == 0
            && self.flood_jobs_run == self.flood_jobs_sent
    }
}

#[derive(Clone, Copy, Debug)]
pub enum CallbackKind {
    Channel,
    Timer,
    Call,
    RemoteCall,
    Task,
}

pub const CALLBACK_KINDS: [CallbackKind; 5] = {
    use CallbackKind::*;
    [Channel, Timer, Call, RemoteCall, Task]
};

#[derive(Clone, Copy)]
pub enum RepeatedAction {
    Reschedule(usize),
    SpawnTasks,
}

#[derive(Clone, Copy)]
struct Repeater {
    action: RepeatedAction,
    remaining: u32,
}

impl Repeater {
    /// Performs the action, and returns whether it must be repeated.
    fn run_once(&mut self, event_loop: &EventLoop) -> bool {
        match self.action {
            RepeatedAction::Reschedule(id) => reschedule_to_same_deadline(event_loop, id),
            RepeatedAction::SpawnTasks => {
                with_model(|model| model.load.waiting_tasks += TASKS_PER_REPETITION);
                for _ in 0..TASKS_PER_REPETITION {
                    event_loop.spawn(async { with_model(|model| model.load.waiting_tasks -= 1) });
                }
            }
        }
        self.remaining -= 1;
        with_model(|model| model.load.repeating_count -= usize::from(self.remaining == 0));
        self.remaining > 0
    }

    fn schedule(mut self, event_loop: &EventLoop, kind: CallbackKind) {
        let callback = move |event_loop: &EventLoop| {
            let mut repeater = self;
            if repeater.run_once(event_loop) {
                repeater.schedule(event_loop, kind);
            }
        };
        match kind {
            CallbackKind::Channel => {
                let (mut writer, reader) = UnixStream::pair().unwrap();
                writer.write_all(b"!").unwrap();
                let id = event_loop.watch(reader, Interest::READABLE, move |event_loop, reader| {
                    if !self.run_once(event_loop) {
                        reader.close();
                    }
                    Ok(())
                });
                id.unwrap();
            }
            // A past deadline, so that it precedes its target in each batch.
            CallbackKind::Timer => {
                event_loop.run_at(event_loop.now() - Duration::from_secs(1), callback);
            }
            CallbackKind::Call => event_loop.queue_in_loop(callback),
            CallbackKind::RemoteCall => event_loop.remote().queue_in_loop(callback).unwrap(),
            CallbackKind::Task => {
                event_loop.spawn(async move {
                    while EventLoop::with_current(|event_loop| self.run_once(event_loop)) {
                        yield_now().await;
                    }
                });
            }
        }
    }
}

/// Performs `action` from a callback of `kind` in each of the next iterations.
pub fn start_repeating(event_loop: &EventLoop, kind: CallbackKind, action: RepeatedAction) {
    with_model(|model| {
        model.load.repeating_count += 1;
        model.load.is_overloaded |= matches!(action, RepeatedAction::SpawnTasks);
    });
    Repeater { action, remaining: REPETITION_COUNT }.schedule(event_loop, kind);
}

/// Queues `FLOOD_SIZE` calls or spawns from another thread, and waits for that thread to exit.
pub fn send_flood(event_loop: &EventLoop, as_spawns: bool) {
    let indices = with_model(|model| {
        model.load.is_overloaded = true;
        model.load.flood_jobs_sent += FLOOD_SIZE;
        model.load.flood_jobs_sent - FLOOD_SIZE..model.load.flood_jobs_sent
    });
    let remote = event_loop.remote();
    let sender = thread::spawn(move || {
        for index in indices {
            match as_spawns {
                true => drop(remote.spawn(async move || run_flood_job(index)).unwrap()),
                false => remote.queue_in_loop(move |_| run_flood_job(index)).unwrap(),
            }
        }
    });
    sender.join().unwrap();
}

fn run_flood_job(index: usize) {
    let expected = with_model(|model| {
        model.load.flood_jobs_in_iteration += 1;
        std::mem::replace(&mut model.load.flood_jobs_run, index + 1)
    });
    if index != expected {
        record_violation(format!("flood job {index} ran in place of job {expected}"));
    }
}

/// Checks, at the end of an iteration, that the run queue and the remote batch were bounded.
pub fn check_queue_bounds() {
    let (task_count, job_count) = with_model(|model| {
        (model.load.waiting_tasks, std::mem::take(&mut model.load.flood_jobs_in_iteration))
    });
    if task_count >= MAX_WAITING_TASKS {
        record_violation(format!("{task_count} tasks are waiting in the run queue"));
    }
    if job_count >= MAX_FLOOD_JOBS_PER_ITERATION {
        record_violation(format!("{job_count} jobs from another thread ran in one iteration"));
    }
}
