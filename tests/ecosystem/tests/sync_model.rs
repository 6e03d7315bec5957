//! Runs the same random steps on `handbell::sync` and on tokio's types, and compares every result.
//!
//! Futures are polled and dropped by hand, in random order, each poll with a new waker.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Debug;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, Wake, Waker};

use futures::FutureExt;
use futures::future::LocalBoxFuture;

use crate::common::{Rng, check_random_cases};

#[derive(Clone, Copy, Debug)]
enum Step {
    /// An operation of the type under test, and its argument.
    Call(&'static str, usize),
    Poll(usize),
    Cancel(usize),
    /// Drops a permit or a guard.
    Release(usize),
}

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

/// What an operation returned, and a permit or guard to hold.
type Outcome = (String, Option<Box<dyn Any>>);

enum Action {
    Done(Outcome),
    Start(LocalBoxFuture<'static, Outcome>),
}

fn describe_value(value: impl Debug) -> Outcome {
    (format!("{value:?}"), None)
}

fn hold_guard<T: 'static>(result: Result<T, impl Debug>) -> Outcome {
    result.map_or_else(describe_value, |guard| ("acquired".into(), Some(Box::new(guard))))
}

fn record_value(value: impl Debug) -> Action {
    Action::Done(describe_value(value))
}

fn start_future(future: impl Future<Output: Debug> + 'static) -> Action {
    Action::Start(future.map(describe_value).boxed_local())
}

/// Returns one line per step. `call` performs an operation; `"inspect"` follows every step.
fn run_steps(
    steps: &[Step],
    checks_wakes: bool,
    mut call: impl FnMut(&str, usize) -> Action,
) -> Vec<String> {
    let mut futures = Vec::<(LocalBoxFuture<Outcome>, Option<Arc<WakeFlag>>)>::new();
    let (mut guards, mut trace) = (Vec::new(), Vec::new());
    for &step in steps {
        let mut outcome = describe_value(());
        match step {
            Step::Call(name, argument) => match call(name, argument) {
                Action::Done(result) => outcome = result,
                Action::Start(future) => futures.push((future, None)),
            },
            Step::Poll(index) if let Some(index) = index.checked_rem(futures.len()) => {
                let flag = Arc::new(WakeFlag::default());
                let old_flag = futures[index].1.replace(Arc::clone(&flag));
                let was_woken = old_flag.is_none_or(|flag| flag.0.load(Relaxed));
                let waker = Waker::from(flag);
                if let Poll::Ready(result) =
                    futures[index].0.poll_unpin(&mut Context::from_waker(&waker))
                {
                    assert!(was_woken || !checks_wakes, "lost wake-up before {:?}", result.0);
                    outcome = (format!("ready: {}", result.0), result.1);
                    drop(futures.remove(index));
                }
            }
            Step::Cancel(index) if !futures.is_empty() => {
                drop(futures.remove(index % futures.len()))
            }
            Step::Release(index) if !guards.is_empty() => drop(guards.remove(index % guards.len())),
            _ => {}
        }
        guards.extend(outcome.1);
        let Action::Done((state, _)) = call("inspect", 0) else { unreachable!() };
        trace.push(format!("{step:?} -> {}; {state}", outcome.0));
    }
    trace
}

/// Defines a constructor of each type's interpreter, over the names that the module imports.
macro_rules! define_interpreters {
    () => {
        pub fn interpret_semaphore(permits: usize) -> impl FnMut(&str, usize) -> Action {
            let semaphore = Shared::new(sync::Semaphore::new(permits));
            move |name, argument| {
                let (semaphore, count) = (Shared::clone(&semaphore), argument % 4);
                match name {
                    "acquire" => Action::Start(
                        semaphore
                            .acquire_many_owned(count as u32)
                            .map(|result| hold_guard(result.map_err(drop)))
                            .boxed_local(),
                    ),
                    "try_acquire" => {
                        Action::Done(hold_guard(semaphore.try_acquire_many_owned(count as u32)))
                    }
                    "add_permits" => record_value(semaphore.add_permits(count)),
                    "forget_permits" => record_value(semaphore.forget_permits(count)),
                    "close" => record_value(semaphore.close()),
                    _ => record_value((semaphore.available_permits(), semaphore.is_closed())),
                }
            }
        }

        pub fn interpret_notify(_: usize) -> impl FnMut(&str, usize) -> Action {
            let notify = Shared::new(sync::Notify::new());
            move |name, _| match name {
                "notified" => start_future(Shared::clone(&notify).notified_owned()),
                "enable" => {
                    let mut future = Box::pin(Shared::clone(&notify).notified_owned());
                    let was_notified = future.as_mut().enable();
                    start_future(future.map(move |()| was_notified))
                }
                "notify_one" => record_value(notify.notify_one()),
                "notify_last" => record_value(notify.notify_last()),
                "notify_waiters" => record_value(notify.notify_waiters()),
                _ => record_value(()),
            }
        }

        pub fn interpret_token(_: usize) -> impl FnMut(&str, usize) -> Action {
            let mut tokens = vec![CancellationToken::new()];
            move |name, argument| {
                let index = argument % tokens.len();
                let token = tokens[index].clone();
                match name {
                    "new" => record_value(tokens.push(CancellationToken::new())),
                    "child_token" => record_value(tokens.push(token.child_token())),
                    "clone" => record_value(tokens.push(token)),
                    "drop" if tokens.len() > 1 => record_value(drop(tokens.remove(index))),
                    "cancel" => record_value(token.cancel()),
                    "cancelled" => start_future(token.cancelled_owned()),
                    "run" => start_future(token.run_until_cancelled_owned(async { 1 })),
                    "drop_guard" => Action::Done(hold_guard(Ok::<_, ()>(token.drop_guard()))),
                    _ => record_value(Vec::from_iter(tokens.iter().map(|t| t.is_cancelled()))),
                }
            }
        }

        pub fn interpret_oneshot(_: usize) -> impl FnMut(&str, usize) -> Action {
            let (sender, receiver) = sync::oneshot::channel();
            let (mut sender, mut receiver) = (Some(sender), Some(receiver));
            move |name, argument| match name {
                "send" => record_value(sender.take().map(|sender| sender.send(argument))),
                "drop_sender" => record_value(drop(sender.take())),
                "closed" if let Some(mut sender) = sender.take() => {
                    start_future(async move { sender.closed().await })
                }
                "recv" if let Some(receiver) = receiver.take_if(|r| !r.is_terminated()) => {
                    start_future(receiver.map(Result::ok))
                }
                "try_recv" => record_value(receiver.as_mut().map(|receiver| receiver.try_recv())),
                "close" => record_value(receiver.as_mut().map(|receiver| receiver.close())),
                _ => record_value((
                    sender.as_ref().map(|sender| sender.is_closed()),
                    receiver.as_ref().map(|r| (r.is_empty(), r.is_terminated())),
                )),
            }
        }

        pub fn interpret_bounded(capacity: usize) -> impl FnMut(&str, usize) -> Action {
            let (sender, receiver) = sync::mpsc::channel::<usize>(capacity);
            let (weak, receiver) = (sender.downgrade(), Rc::new(RefCell::new(Some(receiver))));
            let (mut sender, mut permits) = (Some(sender), Vec::new());
            move |name, argument| match (name, weak.upgrade()) {
                ("send", Some(sender)) => {
                    start_future(async move { sender.send(argument).await.map_err(|e| e.0) })
                }
                ("try_send", Some(sender)) => {
                    record_value(sender.try_send(argument).map_err(|error| {
                        (
                            matches!(error, sync::mpsc::error::TrySendError::Full(_)),
                            error.into_inner(),
                        )
                    }))
                }
                ("reserve", Some(sender)) => Action::Start(
                    sender.reserve_owned().map(|r| hold_guard(r.map_err(drop))).boxed_local(),
                ),
                ("reserve_many", Some(sender)) => start_future(async move {
                    let permits = sender.reserve_many(argument % 4).await.ok()?;
                    Some(permits.take(2).map(|permit| permit.send(argument)).count())
                }),
                ("try_reserve", Some(sender)) => {
                    record_value(sender.try_reserve_owned().map(|p| permits.push(p)).is_ok())
                }
                ("send_permit", _) => record_value(permits.pop().map(|p| drop(p.send(argument)))),
                ("closed", Some(sender)) => start_future(async move { sender.closed().await }),
                ("drop_sender", _) => record_value(drop(sender.take())),
                ("inspect", sender) => record_value((
                    sender.map(|s| (s.is_closed() || s.capacity() > 0, s.strong_count())),
                    receiver.borrow().as_ref().map(|r| (r.len(), r.capacity(), r.is_closed())),
                )),
                _ => call_receiver!(receiver, name, argument),
            }
        }

        pub fn interpret_unbounded(_: usize) -> impl FnMut(&str, usize) -> Action {
            let (sender, receiver) = sync::mpsc::unbounded_channel::<usize>();
            let (weak, receiver) = (sender.downgrade(), Rc::new(RefCell::new(Some(receiver))));
            let mut sender = Some(sender);
            move |name, argument| match (name, weak.upgrade()) {
                ("send", Some(sender)) => record_value(sender.send(argument).map_err(|e| e.0)),
                ("closed", Some(sender)) => start_future(async move { sender.closed().await }),
                ("drop_sender", _) => record_value(drop(sender.take())),
                ("inspect", sender) => record_value((
                    sender.map(|s| (s.is_closed(), s.strong_count(), s.weak_count())),
                    receiver.borrow().as_ref().map(|r| (r.len(), r.is_closed())),
                )),
                _ => call_receiver!(receiver, name, argument),
            }
        }
    };
}

/// A pending receive holds the second reference, which stands for its `&mut` borrow.
macro_rules! call_receiver {
    ($receiver:ident, $name:ident, $argument:ident) => {{
        let is_usable = Rc::strong_count(&$receiver) == 1 && $receiver.borrow().is_some();
        let receiver = Rc::clone(&$receiver);
        match $name {
            _ if !is_usable => record_value(()),
            "recv" => start_future(poll_fn(move |cx| {
                receiver.borrow_mut().as_mut().unwrap().poll_recv(cx)
            })),
            "recv_many" => start_future(poll_fn(move |cx| {
                let (mut receiver, mut buffer) = (receiver.borrow_mut(), Vec::new());
                let poll =
                    receiver.as_mut().unwrap().poll_recv_many(cx, &mut buffer, $argument % 4);
                poll.map(|count| (count, buffer))
            })),
            "try_recv" => record_value(receiver.borrow_mut().as_mut().unwrap().try_recv()),
            "close" => record_value(receiver.borrow_mut().as_mut().unwrap().close()),
            "drop_receiver" => record_value(drop(receiver.take())),
            _ => record_value(()),
        }
    }};
}

mod actual {
    use std::rc::Rc as Shared;

    use handbell::sync::{self, CancellationToken};

    use super::*;

    define_interpreters!();
}

mod expected {
    use std::sync::Arc as Shared;

    use ::tokio::sync;
    use tokio_util::sync::CancellationToken;

    use super::*;

    define_interpreters!();
}

fn compare_traces<A, E>(
    calls: &[(&'static str, usize)],
    actual: fn(usize) -> A,
    expected: fn(usize) -> E,
) where
    A: FnMut(&str, usize) -> Action,
    E: FnMut(&str, usize) -> Action,
{
    let weights = Vec::from_iter(calls.iter().map(|(_, weight)| *weight));
    let generate_step = |rng: &mut Rng| {
        let argument = rng.next_in(0..1000);
        match rng.choose_weighted(&[8, 9, 2, 2]) {
            0 => Step::Call(calls[rng.choose_weighted(&weights)].0, argument),
            1 => Step::Poll(argument),
            2 => Step::Cancel(argument),
            _ => Step::Release(argument),
        }
    };
    check_random_cases(
        400,
        |rng| (rng.next_in(1..5), rng.generate_vec(1..200, generate_step)),
        |&capacity, steps| {
            let actual_trace = run_steps(steps, true, actual(capacity));
            let expected_trace = run_steps(steps, false, expected(capacity));
            for (actual, expected) in actual_trace.iter().zip(&expected_trace) {
                assert_eq!(actual, expected);
            }
        },
    );
}

const RECEIVER_CALLS: [(&str, usize); 7] = [
    ("recv", 15),
    ("recv_many", 10),
    ("try_recv", 15),
    ("close", 1),
    ("closed", 2),
    ("drop_receiver", 1),
    ("drop_sender", 1),
];

#[test]
fn semaphore_matches_tokio() {
    let calls = [
        ("acquire", 50),
        ("try_acquire", 10),
        ("add_permits", 8),
        ("forget_permits", 4),
        ("close", 1),
    ];
    compare_traces(&calls, actual::interpret_semaphore, expected::interpret_semaphore);
}

#[test]
fn notify_matches_tokio() {
    let calls = [
        ("notified", 10),
        ("enable", 6),
        ("notify_one", 5),
        ("notify_last", 3),
        ("notify_waiters", 1),
    ];
    compare_traces(&calls, actual::interpret_notify, expected::interpret_notify);
}

#[test]
fn cancellation_token_matches_tokio_util() {
    let calls = [
        ("new", 2),
        ("child_token", 20),
        ("clone", 3),
        ("drop", 12),
        ("cancel", 1),
        ("cancelled", 8),
        ("run", 2),
        ("drop_guard", 1),
    ];
    compare_traces(&calls, actual::interpret_token, expected::interpret_token);
}

#[test]
fn oneshot_matches_tokio() {
    let calls = [
        ("send", 3),
        ("drop_sender", 1),
        ("closed", 1),
        ("recv", 3),
        ("try_recv", 3),
        ("close", 1),
    ];
    compare_traces(&calls, actual::interpret_oneshot, expected::interpret_oneshot);
}

#[test]
fn bounded_channel_matches_tokio() {
    let calls = [
        ("send", 40),
        ("try_send", 10),
        ("reserve", 10),
        ("reserve_many", 10),
        ("try_reserve", 4),
        ("send_permit", 8),
    ];
    let calls = [&calls[..], &RECEIVER_CALLS].concat();
    compare_traces(&calls, actual::interpret_bounded, expected::interpret_bounded);
}

#[test]
fn unbounded_channel_matches_tokio() {
    let calls = [&[("send", 40)][..], &RECEIVER_CALLS].concat();
    compare_traces(&calls, actual::interpret_unbounded, expected::interpret_unbounded);
}
