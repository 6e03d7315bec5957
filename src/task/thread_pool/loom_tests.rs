//! loom models of the scheduler. A lost wake-up or a worker that never exits is a deadlock, which
//! loom reports.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::job::{Completion, Runnable};
use super::scheduler::{Config, Scheduler, ThreadBody};
use crate::util::sync::{Condvar, Mutex};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Outcome {
    Ran,
    Cancelled,
    Rejected,
}

/// A job that records its outcome, and then blocks until its `dependency` has one.
#[derive(Default)]
struct TestJob {
    outcome: Mutex<Option<Outcome>>,
    condvar: Condvar,
    dependency: Option<Arc<TestJob>>,
}

impl TestJob {
    fn set_outcome(&self, outcome: Outcome) {
        assert_eq!(self.outcome.lock().unwrap().replace(outcome), None);
        self.condvar.notify_all();
    }

    fn wait_for_outcome(&self) -> Outcome {
        let mut outcome = self.outcome.lock().unwrap();
        while outcome.is_none() {
            outcome = self.condvar.wait(outcome).unwrap();
        }
        outcome.unwrap()
    }
}

impl Runnable for TestJob {
    fn run(self: Arc<Self>) -> Completion {
        self.set_outcome(Outcome::Ran);
        if let Some(dependency) = &self.dependency {
            dependency.wait_for_outcome();
        }
        Completion::default()
    }

    fn fail(self: Arc<Self>, error: Option<&io::Error>) -> Completion {
        self.set_outcome(if error.is_some() { Outcome::Rejected } else { Outcome::Cancelled });
        Completion::default()
    }
}

thread_local! {
    /// Bit `n` makes the `n`th thread creation fail. All of a model's threads share an OS thread.
    static SPAWN_FAILURES: Cell<u32> = const { Cell::new(0) };
}

fn spawn_model_thread(_: &'static str, body: ThreadBody) -> io::Result<()> {
    if SPAWN_FAILURES.replace(SPAWN_FAILURES.get() >> 1) & 1 == 1 {
        return Err(io::ErrorKind::WouldBlock.into());
    }
    loom::thread::spawn(body);
    Ok(())
}

const TWO_THREADS: Config = Config {
    thread_name: "model",
    max_thread_count: 2,
    queue_capacity: usize::MAX,
    idle_timeout: None,
    spin_duration: Duration::ZERO,
    start_retry_delay: None,
    spawn_thread: spawn_model_thread,
};

fn check_model(config: Config, model: fn(&Arc<Scheduler>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || {
        SPAWN_FAILURES.set(0);
        let scheduler = Scheduler::new(config);
        model(&scheduler);
        scheduler.close();
    });
}

fn submit_job(scheduler: &Arc<Scheduler>) -> Arc<TestJob> {
    let job = Arc::new(TestJob::default());
    scheduler.submit(job.clone());
    job
}

fn run_dependent_jobs(scheduler: &Arc<Scheduler>) {
    let second = Arc::new(TestJob::default());
    let first = Arc::new(TestJob { dependency: Some(second.clone()), ..TestJob::default() });
    scheduler.submit(first.clone());
    scheduler.submit(second.clone());
    assert_eq!([first.wait_for_outcome(), second.wait_for_outcome()], [Outcome::Ran; 2]);
}

#[test]
fn submission_wakes_a_worker_that_is_going_to_sleep() {
    check_model(TWO_THREADS, |scheduler| {
        for _ in 0..3 {
            assert_eq!(submit_job(scheduler).wait_for_outcome(), Outcome::Ran);
        }
    });
}

#[test]
fn dependent_jobs_start_a_thread_each() {
    check_model(TWO_THREADS, run_dependent_jobs);
}

#[test]
fn dependent_jobs_wake_a_worker_each() {
    check_model(TWO_THREADS, |scheduler| {
        scheduler.start_all_workers().unwrap();
        run_dependent_jobs(scheduler);
    });
}

#[test]
fn submission_races_with_the_idle_timeout() {
    let config = Config { max_thread_count: 1, idle_timeout: Some(Duration::ZERO), ..TWO_THREADS };
    check_model(config, |scheduler| {
        for _ in 0..3 {
            assert_eq!(submit_job(scheduler).wait_for_outcome(), Outcome::Ran);
        }
    });
}

#[test]
fn concurrent_submissions_to_a_full_queue_all_run() {
    check_model(Config { max_thread_count: 1, queue_capacity: 0, ..TWO_THREADS }, |scheduler| {
        let other_scheduler = Arc::clone(scheduler);
        let other = loom::thread::spawn(move || submit_job(&other_scheduler).wait_for_outcome());
        assert_eq!(submit_job(scheduler).wait_for_outcome(), Outcome::Ran);
        assert_eq!(other.join().unwrap(), Outcome::Ran);
    });
}

#[test]
fn cancellation_races_with_the_start_and_passes_on_the_permit() {
    check_model(Config { max_thread_count: 1, queue_capacity: 0, ..TWO_THREADS }, |scheduler| {
        let first = Arc::new(TestJob::default());
        let id = scheduler.submit(first.clone());
        let second = submit_job(scheduler);
        scheduler.cancel(id);
        assert_ne!(first.wait_for_outcome(), Outcome::Rejected);
        assert_eq!(second.wait_for_outcome(), Outcome::Ran);
    });
}

#[test]
fn closed_pool_runs_its_remaining_jobs() {
    check_model(Config { queue_capacity: 0, ..TWO_THREADS }, |scheduler| {
        let jobs = [(); 3].map(|()| submit_job(scheduler));
        scheduler.close();
        assert_eq!(jobs.map(|job| job.wait_for_outcome()), [Outcome::Ran; 3]);
    });
}

#[test]
fn failure_to_start_the_first_thread_rejects_the_job_and_is_not_permanent() {
    check_model(TWO_THREADS, |scheduler| {
        SPAWN_FAILURES.set(0b1);
        assert_eq!(submit_job(scheduler).wait_for_outcome(), Outcome::Rejected);
        run_dependent_jobs(scheduler);
    });
}

#[test]
fn failure_to_start_a_second_thread_loses_no_job() {
    check_model(TWO_THREADS, |scheduler| {
        SPAWN_FAILURES.set(!0b1);
        let first = submit_job(scheduler);
        let other_scheduler = Arc::clone(scheduler);
        let other = loom::thread::spawn(move || submit_job(&other_scheduler).wait_for_outcome());
        assert_eq!(submit_job(scheduler).wait_for_outcome(), Outcome::Ran);
        assert_eq!([first.wait_for_outcome(), other.join().unwrap()], [Outcome::Ran; 2]);
    });
}

#[test]
fn monitor_retries_a_failed_start_and_exits_with_the_last_worker() {
    check_model(Config { start_retry_delay: Some(Duration::ZERO), ..TWO_THREADS }, |scheduler| {
        // The monitor and the first worker start, and the second worker fails once.
        SPAWN_FAILURES.set(0b100);
        run_dependent_jobs(scheduler);
    });
}
