//! The expected state of the loop.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::os::unix::net::UnixStream;
use std::rc::Weak;
use std::task::Waker;
use std::time::{Duration, Instant};

use handbell::task::JoinHandle;
use handbell::time::{self, Sleep};
use handbell::{ChannelId, TimerId};

use super::load::Load;
use super::operation::{Operation, Outcome};
use super::probe::Probe;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum SourceKind {
    Channel(ChannelId),
    Timer(TimerId),
    Task,
    #[default]
    Call,
}

/// A deadline, as a range: after a stall, a periodic timer may or may not skip the ticks that
/// became due during the iteration. For any other timer the two bounds are equal.
#[derive(Clone, Copy, Debug)]
pub struct Deadline {
    pub earliest: Instant,
    pub latest: Instant,
    /// Orders equal deadlines.
    pub sequence: usize,
}

/// The expected state of one channel, timer, call or task.
#[derive(Debug, Default)]
pub struct Source {
    pub kind: SourceKind,
    /// It must not run again.
    pub is_removed: bool,
    pub is_dropped: bool,
    /// It was due when this iteration began, and has been neither run nor modified since.
    pub must_run: bool,
    /// The consecutive iterations that began while it was due and did not run it.
    pub overdue_iterations: u32,
    pub deadline: Option<Deadline>,
    /// A due timer that is rescheduled to a past deadline keeps its position until it fires.
    pub queue_position: Option<Deadline>,
    pub period: Option<Duration>,
    pub sleep: Weak<RefCell<Sleep>>,
    pub writer: Option<UnixStream>,
    pub unread_bytes: usize,
    pub is_paused: bool,
    pub is_woken: bool,
    pub waker: Option<Waker>,
    pub handle: Option<JoinHandle<()>>,
    pub outcome: Option<Outcome>,
}

impl Source {
    pub fn is_due(&self, now: Instant) -> bool {
        let is_expired = self.deadline.is_some_and(|deadline| deadline.latest <= now);
        let has_input = self.unread_bytes > 0 && !self.is_paused;
        !self.is_removed && (is_expired || has_input || self.is_woken)
    }

    pub fn is_timer(&self) -> bool {
        matches!(self.kind, SourceKind::Timer(_))
    }
}

#[derive(Default)]
pub struct Model {
    pub program: VecDeque<Operation>,
    pub sources: Vec<Source>,
    pub probes: Vec<Probe>,
    pub load: Load,
    pub next_sequence: usize,
    pub iteration_start: Option<Instant>,
    pub undelivered_failures: usize,
    pub is_quit_pending: bool,
    pub is_dropping_loop: bool,
    pub is_shuffled: bool,
    /// Recorded and not asserted, because the loop catches a panic in user code.
    pub violations: Vec<String>,
}

thread_local!(pub static MODEL: RefCell<Model> = RefCell::default());

pub fn with_model<R>(f: impl FnOnce(&mut Model) -> R) -> R {
    MODEL.with_borrow_mut(f)
}

pub fn with_source<R>(id: usize, f: impl FnOnce(&mut Source) -> R) -> R {
    with_model(|model| f(&mut model.sources[id]))
}

pub fn record_violation(message: String) {
    with_model(|model| model.violations.push(message));
}

/// Records `violation` for source `id` unless `condition` is true.
pub fn check_source(id: usize, condition: bool, violation: &str) {
    if !condition {
        record_violation(with_source(id, |source| format!("source {id} {violation}: {source:?}")));
    }
}

pub fn set_deadline(id: usize, when: Instant) {
    with_model(|model| {
        model.next_sequence += 1;
        let source = &mut model.sources[id];
        let previous = source.queue_position.or(source.deadline);
        source.queue_position = previous.filter(|old| old.earliest.max(when) <= time::now());
        source.deadline =
            Some(Deadline { earliest: when, latest: when, sequence: model.next_sequence });
        source.must_run = false;
        if when > time::now() {
            source.overdue_iterations = 0;
        }
    });
}

/// Marks source `id` as removed, and returns whether it was live.
pub fn mark_removed(id: usize) -> bool {
    with_source(id, |source| !std::mem::replace(&mut source.is_removed, true))
}
