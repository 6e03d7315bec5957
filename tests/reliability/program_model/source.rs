//! The channels, timers, calls and tasks of a program. Each executes operations when it runs and
//! when it is dropped.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use futures::FutureExt;
use handbell::task::JoinHandle;
use handbell::{Channel, EventLoop, Interest, time};

use super::operation::{Outcome, execute_operations};
use super::state::*;

/// The payload of a panic that the program requested.
pub struct InjectedPanic;

/// Owned by a source's closure or future. Holds the source's index.
struct SourceGuard(usize);

impl SourceGuard {
    fn new(source: Source) -> Self {
        with_model(|model| {
            model.sources.push(source);
            Self(model.sources.len() - 1)
        })
    }

    /// Records that the source is running, and returns its index.
    fn record_run(&self) -> usize {
        let id = self.0;
        check_source(id, !with_source(id, |source| source.is_removed), "ran after its removal");
        check_source(id, !with_model(|model| model.is_dropping_loop), "ran in the loop's drop");
        with_source(id, |source| {
            (source.must_run, source.is_woken, source.overdue_iterations) = (false, false, 0);
        });
        id
    }

    /// Executes operations as a callback, which the loop removes if it fails.
    fn run_callback(&self, event_loop: &EventLoop) -> io::Result<()> {
        let outcome = execute_operations(event_loop, Some(self.0));
        let is_channel =
            with_source(self.0, |source| matches!(source.kind, SourceKind::Channel(_)));
        if outcome == Outcome::Panic || outcome == Outcome::Error && is_channel {
            mark_removed(self.0);
            with_model(|model| model.undelivered_failures += 1);
            if outcome == Outcome::Panic {
                resume_unwind(Box::new(InjectedPanic));
            }
            return Err(io::Error::other("injected error"));
        }
        Ok(())
    }

    fn run_timer(&self, event_loop: &EventLoop) {
        let id = self.record_run();
        let (deadline, period) = with_source(id, |source| (source.deadline, source.period));
        let deadline = deadline.expect("a timer has a deadline");
        check_source(id, deadline.earliest <= event_loop.now(), "fired early");
        let position = with_source(id, |source| source.queue_position).unwrap_or(deadline);
        let is_overtaken = |other: &Source| {
            let is_earlier = |other: Deadline| {
                (other.latest, other.sequence) < (position.earliest, position.sequence)
            };
            let is_waiting = other.is_timer() && other.must_run && !other.is_removed;
            is_waiting && other.deadline.is_some_and(is_earlier)
        };
        let is_in_order = !with_model(|model| model.sources.iter().any(is_overtaken));
        check_source(id, is_in_order, "fired out of order");

        let Some(period) = period else {
            mark_removed(id);
            return self.run_callback(event_loop).expect("a timer returns no error");
        };
        let find_tick_after = |time: Instant| {
            (1..).map(|count| deadline.earliest + period * count).find(|&tick| tick > time).unwrap()
        };
        set_deadline(id, find_tick_after(with_model(|model| model.iteration_start.unwrap())));
        with_source(id, |source| source.queue_position = None);
        let sequence = with_model(|model| model.next_sequence);
        self.run_callback(event_loop).expect("a timer returns no error");
        with_source(id, |source| {
            // A different sequence number means that the callback rescheduled its own timer.
            if let Some(next) = source.deadline.as_mut().filter(|next| next.sequence == sequence) {
                next.latest = find_tick_after(event_loop.now());
            }
        });
    }
}

impl Drop for SourceGuard {
    fn drop(&mut self) {
        let id = self.0;
        let is_expected = !mark_removed(id) || with_model(|model| model.is_dropping_loop);
        check_source(id, is_expected, "was dropped while it was live");
        let was_dropped = with_source(id, |source| std::mem::replace(&mut source.is_dropped, true));
        check_source(id, !was_dropped, "was dropped twice");
        let outcome =
            EventLoop::try_with_current(|event_loop| execute_operations(event_loop, Some(id)));
        check_source(id, outcome.is_some(), "was dropped after its loop");
    }
}

pub fn watch_socket(event_loop: &EventLoop) {
    let (writer, reader) = UnixStream::pair().unwrap();
    let guard = SourceGuard::new(Source { writer: Some(writer), ..Source::default() });
    let id = guard.0;
    let channel = event_loop.watch(reader, Interest::READABLE, move |event_loop, reader| {
        guard.record_run();
        check_source(id, !with_source(id, |source| source.is_paused), "was called while paused");
        let has_input = reader.try_read(&mut [0]).is_ok_and(|len| len == 1);
        check_source(id, has_input, "was called with no input");
        with_source(id, |source| source.unread_bytes = source.unread_bytes.saturating_sub(1));
        guard.run_callback(event_loop)
    });
    with_source(id, |source| source.kind = SourceKind::Channel(channel.unwrap()));
}

pub fn arm_timer(event_loop: &EventLoop, delay: Duration, is_remote: bool) {
    let guard = SourceGuard::new(Source::default());
    let (id, callback) = (guard.0, move |event_loop: &EventLoop| guard.run_timer(event_loop));
    let timer = if is_remote && !with_model(|model| model.is_dropping_loop) {
        event_loop.remote().run_after(delay, callback).unwrap()
    } else {
        event_loop.run_after(delay, callback)
    };
    with_source(id, |source| source.kind = SourceKind::Timer(timer));
    set_deadline(id, event_loop.now() + delay);
}

pub fn arm_periodic_timer(event_loop: &EventLoop, period: Duration) {
    let guard = SourceGuard::new(Source { period: Some(period), ..Source::default() });
    let id = guard.0;
    let timer = event_loop.run_every(period, move |event_loop, _| guard.run_timer(event_loop));
    with_source(id, |source| source.kind = SourceKind::Timer(timer));
    set_deadline(id, event_loop.now() + period);
}

pub fn queue_call(event_loop: &EventLoop) {
    let guard = SourceGuard::new(Source { is_woken: true, ..Source::default() });
    event_loop.queue_in_loop(move |event_loop| {
        let id = guard.record_run();
        let is_overtaken = |other: &Source| other.kind == SourceKind::Call && !other.is_removed;
        let is_in_order = !with_model(|model| model.sources[..id].iter().any(is_overtaken));
        check_source(id, is_in_order, "ran out of order");
        mark_removed(id);
        guard.run_callback(event_loop).expect("a call returns no error");
    });
}

/// Spawns a task that waits concurrently for `deadline`, for input and for its waker.
pub fn spawn_task(event_loop: &EventLoop, deadline: Instant) {
    let (writer, reader) = UnixStream::pair().unwrap();
    let sleep = Rc::new(RefCell::new(time::sleep_until(deadline)));
    let guard = SourceGuard::new(Source {
        kind: SourceKind::Task,
        is_woken: true,
        writer: Some(writer),
        sleep: Rc::downgrade(&sleep),
        ..Source::default()
    });
    let (id, reader) = (guard.0, Channel::new(reader).unwrap());
    set_deadline(id, deadline);
    let handle = event_loop.spawn(poll_fn(move |cx| {
        guard.record_run();
        with_source(id, |source| source.waker = Some(cx.waker().clone()));
        while let Poll::Ready(len) = reader.poll_read_with(cx, |mut fd| fd.read(&mut [0; 64])) {
            with_source(id, |source| source.unread_bytes -= len.unwrap());
        }
        if sleep.borrow_mut().poll_unpin(cx).is_ready() {
            check_source(id, deadline <= time::now(), "completed its sleep early");
            with_source(id, |source| source.deadline = None);
        }
        match EventLoop::with_current(|event_loop| execute_operations(event_loop, Some(id))) {
            Outcome::Continue => Poll::Pending,
            outcome => {
                with_source(id, |source| {
                    (source.is_removed, source.outcome) = (true, Some(outcome))
                });
                if outcome == Outcome::Panic {
                    resume_unwind(Box::new(InjectedPanic));
                }
                Poll::Ready(())
            }
        }
    }));
    with_source(id, |source| source.handle = Some(handle));
}

pub fn modify_source(event_loop: &EventLoop, id: usize, delay: Duration) {
    let (kind, is_live, is_paused) =
        with_source(id, |source| (source.kind, !source.is_removed, source.is_paused));
    match kind {
        SourceKind::Channel(channel) => {
            let interest = if is_paused { Interest::READABLE } else { Interest::NONE };
            let is_ok = event_loop.set_interest(channel, interest).is_ok();
            check_source(id, is_ok == is_live, "got the wrong result from set_interest");
            with_source(id, |source| {
                (source.is_paused, source.must_run) = (!is_paused, false);
                source.overdue_iterations = 0;
            });
        }
        SourceKind::Timer(timer) => reschedule_timer(event_loop, id, timer, time::now() + delay),
        SourceKind::Task => with_source(id, |source| {
            source.is_woken = true;
            source.waker.iter().for_each(Waker::wake_by_ref);
        }),
        SourceKind::Call => {}
    }
}

fn reschedule_timer(event_loop: &EventLoop, id: usize, timer: handbell::TimerId, when: Instant) {
    let is_live = with_source(id, |source| !source.is_removed);
    let is_ok = event_loop.reschedule(timer, when);
    check_source(id, is_ok == is_live, "got the wrong result from reschedule");
    set_deadline(id, when);
}

/// Reschedules a timer, or resets a task's sleep, to the deadline that it already has.
pub fn reschedule_to_same_deadline(event_loop: &EventLoop, id: usize) {
    let (kind, deadline, sleep) =
        with_source(id, |source| (source.kind, source.deadline, source.sleep.upgrade()));
    match (kind, deadline, sleep) {
        (SourceKind::Timer(timer), Some(deadline), _) => {
            reschedule_timer(event_loop, id, timer, deadline.latest);
        }
        (_, Some(deadline), Some(sleep)) => {
            sleep.borrow_mut().reset(deadline.latest);
            set_deadline(id, deadline.latest);
        }
        _ => {}
    }
}

pub fn remove_source(event_loop: &EventLoop, id: usize) {
    match with_source(id, |source| source.kind) {
        SourceKind::Channel(channel) => {
            let is_expected = mark_removed(id) == event_loop.unwatch(channel);
            check_source(id, is_expected, "got the wrong result from unwatch");
        }
        SourceKind::Timer(timer) => {
            let is_expected = mark_removed(id) == event_loop.cancel(timer);
            check_source(id, is_expected, "got the wrong result from cancel");
        }
        SourceKind::Task => with_source(id, |source| {
            source.is_removed = true;
            source.handle.iter().for_each(JoinHandle::abort);
        }),
        SourceKind::Call => {}
    }
}
