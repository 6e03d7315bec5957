//! Runs random programs on a loop, and compares the loop with a model of its expected state.
//!
//! A program is one list of operations. Whichever user code the loop runs next (a callback, a task,
//! a destructor or the failure handler) executes the next part of it. So every operation is issued
//! from every context, including the middle of a batch that contains its target.
//!
//! The properties:
//!
//! - Nothing runs after its removal, nothing due is skipped, and everything is dropped once.
//! - No timeout elapses for a result that arrived in time (`probe`).
//! - Every due timer fires within a bounded number of iterations, however often it is rescheduled.
//! - Every ready operation completes within a bounded number of polls (`probe`).
//! - The run queue and each batch of work from other threads are bounded (`load`).

mod load;
mod operation;
mod probe;
mod source;
mod state;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::Duration;

use futures::FutureExt;
use handbell::EventLoop;

use self::operation::*;
use self::source::InjectedPanic;
use self::state::*;
use crate::common::{Rng, check_random_cases, start_watchdog};

/// The iterations for which a timer or a sleep that is rescheduled may stay due.
const MAX_OVERDUE_ITERATIONS: u32 = 2;
/// The same for work that a long or shuffled queue may defer.
const MAX_DEFERRED_ITERATIONS: u32 = 32;

#[derive(Debug)]
struct Config {
    shuffle_seed: Option<u64>,
    has_failure_handler: bool,
    /// Executed by destructors while the loop is dropped.
    drop_program: Vec<Operation>,
}

fn generate_case(rng: &mut Rng) -> (Config, Vec<Operation>) {
    let config = Config {
        shuffle_seed: rng.next_bool().then(|| rng.next_u64()),
        has_failure_handler: rng.next_bool(),
        drop_program: rng.generate_vec(0..60, generate_operation),
    };
    (config, rng.generate_vec(0..500, generate_operation))
}

#[test]
fn random_programs_match_the_model() {
    check_random_cases(300, generate_case, check_program);
}

#[test]
fn random_programs_match_the_model_under_overload() {
    let generate = |rng: &mut Rng| {
        let (config, mut program) = generate_case(rng);
        program.truncate(200);
        program.insert(rng.next_in(0..program.len() / 2 + 1), generate_overload(rng));
        // Shuffling makes both the order of a flood and the wait of a task arbitrary.
        (Config { shuffle_seed: None, ..config }, program)
    };
    check_random_cases(20, generate, check_program);
}

fn check_program(config: &Config, program: &[Operation]) {
    let _watchdog = start_watchdog();
    let (program, is_shuffled) = (program.to_vec().into(), config.shuffle_seed.is_some());
    drop(MODEL.replace(Model { program, is_shuffled, ..Model::default() }));
    let event_loop = create_loop(config);
    // If a check panics, the destructors that run during unwinding must execute nothing.
    let clear_program =
        std::mem::DropGuard::new((), |()| with_model(|model| model.program.clear()));
    while with_model(|model| !model.program.is_empty()) {
        let millis = if execute_operations(&event_loop, None) == Outcome::Continue { 1 } else { 5 };
        event_loop.advance(Duration::from_millis(millis));
        run_iteration(&event_loop);
    }
    run_until_idle(&event_loop);
    drop(clear_program);

    with_model(|model| {
        (model.program, model.is_dropping_loop) = (config.drop_program.clone().into(), true);
    });
    drop(event_loop);
    let model = MODEL.take();
    assert_eq!(model.violations.first(), None);
    for source in model.sources {
        assert!(source.is_dropped, "leaked: {source:?}");
        match (source.handle.map(|handle| handle.now_or_never().unwrap()), source.outcome) {
            (None, _) | (Some(Ok(())), Some(Outcome::Finish | Outcome::Error)) => {}
            (Some(Err(error)), Some(Outcome::Panic)) => assert!(error.is_panic()),
            (Some(Err(error)), None) => assert!(error.is_cancelled()),
            mismatch => panic!("a task's result does not match its outcome: {mismatch:?}"),
        }
    }
}

fn create_loop(config: &Config) -> EventLoop {
    let mut builder = EventLoop::builder().virtual_time(true);
    if let Some(seed) = config.shuffle_seed {
        builder = builder.shuffle(seed);
    }
    let event_loop = builder.build().unwrap();
    if config.has_failure_handler {
        event_loop.on_failure(|event_loop, failure| {
            let description = failure.to_string();
            if failure.into_panic().is_ok_and(|payload| !payload.is::<InjectedPanic>()) {
                return record_violation(format!("unexpected failure: {description}"));
            }
            with_model(|model| model.undelivered_failures -= 1);
            execute_operations(event_loop, None);
        });
    }
    event_loop
}

/// Runs one iteration, and checks every property.
fn run_iteration(event_loop: &EventLoop) {
    let (iteration_count, now) = (event_loop.stats().turns, event_loop.now());
    let is_quit_pending = with_model(|model| model.is_quit_pending);
    let were_removed: Vec<_> = with_model(|model| {
        model.iteration_start = Some(now);
        for source in &mut model.sources {
            source.must_run = source.is_due(now);
            source.overdue_iterations =
                if source.must_run { source.overdue_iterations + 1 } else { 0 };
        }
        model.sources.iter().map(|source| source.is_removed).collect()
    });
    let iterate = || match is_quit_pending {
        true => event_loop.run(),
        false => event_loop.turn(Some(Duration::ZERO)),
    };
    match catch_unwind(AssertUnwindSafe(iterate)) {
        Ok(Ok(())) => {}
        Err(payload) if !payload.is::<InjectedPanic>() => resume_unwind(payload),
        _ => with_model(|model| model.undelivered_failures -= 1),
    }
    with_model(|model| model.is_quit_pending &= !is_quit_pending);
    assert_eq!(event_loop.stats().turns, iteration_count + 1, "`run` ignored a pending quit");

    for (id, was_removed) in were_removed.into_iter().enumerate() {
        check_source_progress(id, was_removed);
    }
    probe::check_probe_progress(MAX_DEFERRED_ITERATIONS);
    load::check_queue_bounds();
    assert_eq!(with_model(|model| model.violations.first().cloned()), None);
}

/// Checks that source `id` ran if it was due, and was dropped if it had been removed.
fn check_source_progress(id: usize, was_removed: bool) {
    let may_be_deferred = with_model(|model| {
        let source = &model.sources[id];
        // A shuffled batch is a random sample of the ready tasks.
        model.is_shuffled && source.kind == SourceKind::Task
            || model.load.is_overloaded && !source.is_timer()
    });
    let (is_skipped, overdue_iterations, is_dropped) = with_source(id, |source| {
        (source.must_run && !source.is_removed, source.overdue_iterations, source.is_dropped)
    });
    let limit = if may_be_deferred { MAX_DEFERRED_ITERATIONS } else { MAX_OVERDUE_ITERATIONS };
    check_source(id, overdue_iterations <= limit, "stayed due for too many iterations");
    if !may_be_deferred {
        check_source(id, !is_skipped, "was due and did not run");
        check_source(id, !was_removed || is_dropped, "was removed and not dropped");
    }
}

/// After the program ends, the loop must become idle and hold exactly the live sources.
fn run_until_idle(event_loop: &EventLoop) {
    (0..with_model(|model| model.probes.len())).for_each(probe::complete_probe);
    let is_idle = |model: &mut Model| {
        let is_pending = |source: &Source| {
            source.is_due(event_loop.now()) || source.is_removed != source.is_dropped
        };
        model.undelivered_failures == 0
            && model.load.is_finished()
            && model.probes.iter().all(|probe| probe.is_finished)
            && !model.sources.iter().any(is_pending)
            && event_loop.stats().queued == 0
    };
    for iteration in 0.. {
        if with_model(is_idle) {
            break;
        }
        assert!(iteration < 500, "the loop is not idle after {iteration} iterations");
        // Only a probe can still be waiting for the clock.
        if with_model(|model| model.probes.iter().any(|probe| !probe.is_finished)) {
            event_loop.advance(Duration::from_millis(1));
        }
        run_iteration(event_loop);
    }
    let count_live = |filter: fn(&Source) -> bool| {
        with_model(|model| {
            model.sources.iter().filter(|source| !source.is_removed && filter(source)).count()
        })
    };
    let stats = event_loop.stats();
    assert_eq!(stats.tasks, count_live(|source| source.kind == SourceKind::Task));
    assert_eq!(stats.channels, count_live(|source| source.writer.is_some()));
    assert_eq!(stats.timers, count_live(|source| source.deadline.is_some()));
}
