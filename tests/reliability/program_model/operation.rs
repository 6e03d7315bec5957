//! The operations of a program: their generation and their execution.

use std::io::Write;
use std::time::Duration;

use handbell::EventLoop;

use super::load::{self, CALLBACK_KINDS, CallbackKind, RepeatedAction};
use super::probe::{self, ProbeConfig};
use super::source;
use super::state::{with_model, with_source};
use crate::common::Rng;

/// A `target` counts back from the most recently created source or probe.
#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Watch,
    ArmTimer {
        delay: Duration,
        is_remote: bool,
    },
    ArmPeriodicTimer {
        period: Duration,
    },
    QueueCall,
    Spawn {
        delay: Duration,
    },
    /// Writes a byte to the socket of a channel or a task.
    WriteByte {
        target: usize,
    },
    /// Pauses or resumes a channel, reschedules a timer or wakes a task.
    Modify {
        target: usize,
        delay: Duration,
    },
    /// Unwatches, cancels or aborts.
    Remove {
        target: usize,
    },
    RemoveSelf,
    Quit,
    /// Advances the clock, as if the running code had blocked.
    Stall(Duration),
    /// Reschedules a timer or a sleep to its own deadline in each of the next iterations.
    RescheduleRepeatedly {
        target: usize,
        from: CallbackKind,
    },
    StartProbe(ProbeConfig),
    /// Makes the result that a probe awaits available, and then stalls.
    CompleteProbe {
        target: usize,
        stall: Duration,
    },
    /// Spawns thousands of short tasks in each of the next iterations.
    SpawnRepeatedly {
        from: CallbackKind,
    },
    /// Sends thousands of calls or spawns from another thread.
    Flood {
        as_spawns: bool,
    },
    /// Ends the running callback, poll or destructor.
    Exit(Outcome),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    /// A callback returns `Ok`, and a task returns `Pending`.
    Continue,
    Finish,
    Error,
    Panic,
}

/// Generates any operation except the two that overload the loop.
pub fn generate_operation(rng: &mut Rng) -> Operation {
    let (target, delay) = (rng.next_in(0..10), Duration::from_millis(rng.next_u64() % 4));
    match rng.choose_weighted(&[4, 4, 1, 2, 3, 10, 5, 7, 1, 1, 3, 3, 4, 5, 8, 3]) {
        0 => Operation::Watch,
        1 => Operation::ArmTimer { delay, is_remote: rng.next_bool() },
        2 => Operation::ArmPeriodicTimer { period: delay.max(Duration::from_millis(1)) },
        3 => Operation::QueueCall,
        4 => Operation::Spawn { delay },
        5 => Operation::WriteByte { target },
        6 => Operation::Modify { target, delay },
        7 => Operation::Remove { target },
        8 => Operation::RemoveSelf,
        9 => Operation::Quit,
        10 => Operation::Stall(delay * rng.choose(&[1, 10])),
        11 => Operation::RescheduleRepeatedly { target, from: rng.choose(&CALLBACK_KINDS) },
        12 => Operation::StartProbe(ProbeConfig::generate(rng)),
        13 => Operation::CompleteProbe { target: target % 3, stall: delay * rng.choose(&[0, 10]) },
        14 => Operation::Exit(Outcome::Continue),
        _ => Operation::Exit(rng.choose(&[Outcome::Finish, Outcome::Error, Outcome::Panic])),
    }
}

pub fn generate_overload(rng: &mut Rng) -> Operation {
    match rng.next_bool() {
        true => Operation::SpawnRepeatedly { from: rng.choose(&CALLBACK_KINDS) },
        false => Operation::Flood { as_spawns: rng.next_bool() },
    }
}

/// Executes the program up to its next `Exit`. `current` is the source whose code is running.
pub fn execute_operations(event_loop: &EventLoop, current: Option<usize>) -> Outcome {
    while let Some(operation) = with_model(|model| model.program.pop_front()) {
        if let Operation::Exit(outcome) = operation {
            return outcome;
        }
        execute_operation(event_loop, current, operation);
    }
    Outcome::Continue
}

/// Returns `None` if the operation does not apply, for example because it has no target.
fn execute_operation(
    event_loop: &EventLoop,
    current: Option<usize>,
    operation: Operation,
) -> Option<()> {
    // The most recent sources are a mixture of live and removed ones.
    let find_source = |target| with_model(|model| model.sources.len().checked_sub(target + 1));
    match operation {
        Operation::Watch => source::watch_socket(event_loop),
        Operation::ArmTimer { delay, is_remote } => source::arm_timer(event_loop, delay, is_remote),
        Operation::ArmPeriodicTimer { period } => source::arm_periodic_timer(event_loop, period),
        Operation::QueueCall => source::queue_call(event_loop),
        Operation::Spawn { delay } => source::spawn_task(event_loop, event_loop.now() + delay),
        Operation::WriteByte { target } => with_source(find_source(target)?, |source| {
            if let Some(writer) = source.writer.as_mut().filter(|_| !source.is_removed) {
                writer.write_all(b"!").expect("the socket of a live source is closed");
                source.unread_bytes += 1;
            }
        }),
        Operation::Modify { target, delay } => {
            source::modify_source(event_loop, find_source(target)?, delay);
        }
        Operation::Remove { target } => source::remove_source(event_loop, find_source(target)?),
        Operation::RemoveSelf => source::remove_source(event_loop, current?),
        Operation::Quit => {
            with_model(|model| model.is_quit_pending = true);
            event_loop.quit();
        }
        Operation::Stall(duration) => event_loop.advance(duration),
        Operation::Exit(_) => unreachable!("handled by the caller"),
        // The remaining operations need further iterations.
        _ if with_model(|model| model.is_dropping_loop) => return None,
        Operation::RescheduleRepeatedly { target, from } => {
            let action = RepeatedAction::Reschedule(find_source(target)?);
            load::start_repeating(event_loop, from, action);
        }
        Operation::SpawnRepeatedly { from } => {
            load::start_repeating(event_loop, from, RepeatedAction::SpawnTasks);
        }
        Operation::Flood { as_spawns } => load::send_flood(event_loop, as_spawns),
        Operation::StartProbe(config) => probe::start_probe(event_loop, config),
        Operation::CompleteProbe { target, stall } => {
            probe::complete_probe(with_model(|model| model.probes.len().checked_sub(target + 1))?);
            event_loop.advance(stall);
        }
    }
    Some(())
}
