//! Probes: tasks that await one result under a timeout, while the model records when it arrives.

use std::cell::Cell;
use std::future::poll_fn;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::thread;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::LocalBoxFuture;
use futures::{FutureExt, join, select_biased};
use handbell::task::{TaskGroup, consume_budget, cooperative};
use handbell::time::{self, Elapsed, timeout_at};
use handbell::{Channel, EventLoop};

use super::state::{record_violation, with_model};
use crate::common::Rng;

/// The polls that a probe may take after its result has arrived.
const MAX_POLLS_AFTER_ARRIVAL: u32 = 8;
/// The extra polls that `timeout` grants an inner future that exhausts the budget after the deadline,
/// because it may be processing input that arrived in time.
const MAX_CATCH_UP_POLLS: u32 = 128;

#[derive(Clone, Copy, Debug)]
enum AwaitKind {
    Read,
    Readable,
    Writable,
    Join,
    JoinNext,
    RemoteJoin,
    Sleep(Duration),
    Tick(Duration),
    /// A channel from another crate, completed on another thread.
    Foreign,
    Cooperative,
}

/// How the await is combined with a branch that exhausts the budget in every poll.
#[derive(Clone, Copy, Debug)]
enum Combinator {
    None,
    TimeoutInJoin,
    TimeoutInSelect,
    SelectInTimeout,
}

#[derive(Clone, Copy, Debug)]
pub struct ProbeConfig {
    kind: AwaitKind,
    combinator: Combinator,
    timeout: Duration,
}

impl ProbeConfig {
    pub fn generate(rng: &mut Rng) -> Self {
        use AwaitKind::*;
        use Combinator::*;
        let delay = Duration::from_millis(rng.next_u64() % 8);
        let kinds = [Read, Readable, Writable, Join, JoinNext, RemoteJoin, Foreign, Cooperative];
        Self {
            kind: rng.choose(&[&kinds[..], &[Sleep(delay), Tick(delay)]].concat()),
            combinator: rng.choose(&[None, None, TimeoutInJoin, TimeoutInSelect, SelectInTimeout]),
            timeout: Duration::from_millis(rng.choose(&[0, 1, 3, 10, 30, 1000])),
        }
    }
}

pub struct Probe {
    config: ProbeConfig,
    deadline: Instant,
    /// When the result became available. For a timer it can be in the future.
    arrival: Option<Instant>,
    trigger: Option<Box<dyn FnOnce()>>,
    /// Keeps the other end of an awaited socket open.
    _peer: Option<UnixStream>,
    polls_after_arrival: u32,
    iterations_when_ready: u32,
    pub is_finished: bool,
}

impl Probe {
    fn has_arrived(&self) -> bool {
        self.arrival.is_some_and(|arrival| arrival <= time::now())
    }

    fn is_ready(&self) -> bool {
        self.has_arrived() || self.deadline <= time::now()
    }
}

fn with_probe<R>(id: usize, f: impl FnOnce(&mut Probe) -> R) -> R {
    with_model(|model| f(&mut model.probes[id]))
}

fn check_probe(id: usize, is_violated: impl FnOnce(&mut Probe) -> bool, violation: &str) {
    if let Some(config) = with_probe(id, |probe| is_violated(probe).then_some(probe.config)) {
        record_violation(format!("probe {id} {violation}: {config:?}"));
    }
}

fn record_arrival(id: usize, when: Instant) {
    with_probe(id, |probe| probe.arrival = Some(when));
}

fn set_trigger(id: usize, trigger: impl FnOnce() + 'static) {
    with_probe(id, |probe| probe.trigger = Some(Box::new(trigger)));
}

/// Makes the result of probe `id` available, unless that has been done.
pub fn complete_probe(id: usize) {
    if let Some(trigger) = with_probe(id, |probe| probe.trigger.take()) {
        trigger();
    }
}

/// Returns a socket that is neither readable nor writable until probe `id` is completed.
fn create_blocked_socket(id: usize) -> Channel<UnixStream> {
    let (socket, mut peer) = UnixStream::pair().unwrap();
    rustix::net::sockopt::set_socket_send_buffer_size(&socket, 1).unwrap();
    peer.set_nonblocking(true).unwrap();
    let socket = Channel::new(socket).unwrap();
    while socket.try_write(&[0; 4096]).is_ok() {}
    with_probe(id, |probe| probe._peer = peer.try_clone().ok());
    set_trigger(id, move || {
        // Both fail if the probe has timed out and closed its socket.
        let _ = io::copy(&mut peer, &mut io::sink());
        let _ = peer.write_all(b"!");
        record_arrival(id, time::now());
    });
    socket
}

/// Returns the body of a task that finishes once probe `id` is completed.
fn create_task_body(id: usize) -> impl Future<Output = ()> + Send {
    let (sender, receiver) = oneshot::channel();
    set_trigger(id, move || _ = sender.send(()));
    receiver.map(move |_| record_arrival(id, time::now()))
}

fn create_receiver(id: usize) -> oneshot::Receiver<()> {
    let (sender, receiver) = oneshot::channel();
    set_trigger(id, move || {
        thread::spawn(|| _ = sender.send(())).join().unwrap();
        record_arrival(id, time::now());
    });
    receiver
}

fn create_await(event_loop: &EventLoop, id: usize, kind: AwaitKind) -> LocalBoxFuture<'static, ()> {
    match kind {
        AwaitKind::Read | AwaitKind::Readable | AwaitKind::Writable => {
            let socket = create_blocked_socket(id);
            Box::pin(async move {
                let result = match kind {
                    AwaitKind::Read => socket.read_with(|mut fd| fd.read_exact(&mut [0])).await,
                    AwaitKind::Readable => socket.readable().await,
                    _ => socket.writable().await,
                };
                result.unwrap();
            })
        }
        AwaitKind::Join => Box::pin(event_loop.spawn(create_task_body(id)).map(Result::unwrap)),
        AwaitKind::JoinNext => {
            let mut group = TaskGroup::new();
            group.spawn(create_task_body(id));
            Box::pin(async move { group.join_next().await.unwrap().unwrap() })
        }
        AwaitKind::RemoteJoin => {
            let body = create_task_body(id);
            Box::pin(event_loop.remote().spawn(|| body).unwrap().map(Result::unwrap))
        }
        AwaitKind::Sleep(delay) => {
            record_arrival(id, time::now() + delay);
            Box::pin(time::sleep(delay))
        }
        AwaitKind::Tick(delay) => {
            record_arrival(id, time::now() + delay);
            let mut ticker = time::interval_at(time::now() + delay, Duration::from_secs(1));
            Box::pin(async move { _ = ticker.tick().await })
        }
        AwaitKind::Foreign => Box::pin(create_receiver(id).map(Result::unwrap)),
        AwaitKind::Cooperative => Box::pin(cooperative(create_receiver(id)).map(Result::unwrap)),
    }
}

async fn spend_budget_until(is_done: &Cell<bool>) {
    while !is_done.get() {
        consume_budget().await;
    }
}

async fn select_with_busy_branch<T>(future: impl Future<Output = T>) -> T {
    let is_done = Cell::new(false);
    select_biased! {
        () = spend_budget_until(&is_done).fuse() => unreachable!(),
        output = future.fuse() => output,
    }
}

async fn await_with_timeout(
    future: impl Future<Output = ()>,
    deadline: Instant,
    combinator: Combinator,
) -> Result<(), Elapsed> {
    match combinator {
        Combinator::None => timeout_at(deadline, future).await,
        Combinator::TimeoutInJoin => {
            let is_done = Cell::new(false);
            let future = timeout_at(deadline, future).inspect(|_| is_done.set(true));
            join!(spend_budget_until(&is_done), future).1
        }
        Combinator::TimeoutInSelect => select_with_busy_branch(timeout_at(deadline, future)).await,
        Combinator::SelectInTimeout => timeout_at(deadline, select_with_busy_branch(future)).await,
    }
}

pub fn start_probe(event_loop: &EventLoop, config: ProbeConfig) {
    let deadline = event_loop.now() + config.timeout;
    let id = with_model(|model| {
        model.probes.push(Probe {
            config,
            deadline,
            arrival: None,
            trigger: None,
            _peer: None,
            polls_after_arrival: 0,
            iterations_when_ready: 0,
            is_finished: false,
        });
        model.probes.len() - 1
    });
    let future = create_await(event_loop, id, config.kind);
    event_loop.spawn(async move {
        let mut future = pin!(await_with_timeout(future, deadline, config.combinator));
        let result = poll_fn(|cx| {
            with_probe(id, |probe| probe.polls_after_arrival += u32::from(probe.has_arrived()));
            future.as_mut().poll(cx)
        });
        check_result(id, result.await);
    });
}

fn check_result(id: usize, result: Result<(), Elapsed>) {
    let now = time::now();
    let (arrival, deadline) = with_probe(id, |probe| {
        probe.is_finished = true;
        (probe.arrival, probe.deadline)
    });
    if result.is_ok() {
        check_probe(id, |_| arrival.is_none_or(|time| time > now), "completed with no result");
    } else {
        let was_in_time = arrival.is_some_and(|time| time < deadline);
        check_probe(id, |_| was_in_time, "timed out although its result arrived in time");
        check_probe(id, |_| now < deadline, "timed out before its deadline");
    }
}

/// Checks, at the end of an iteration, that no ready probe has been starved or left unpolled.
pub fn check_probe_progress(max_iterations: u32) {
    for id in 0..with_model(|model| model.probes.len()) {
        let is_starved = |probe: &mut Probe| probe.polls_after_arrival > MAX_POLLS_AFTER_ARRIVAL;
        check_probe(id, is_starved, "is ready but does not complete when polled");
        let is_overdue = |probe: &mut Probe| {
            probe.iterations_when_ready += u32::from(probe.is_ready() && !probe.is_finished);
            let may_catch_up = matches!(probe.config.combinator, Combinator::SelectInTimeout);
            let extra_iterations = if may_catch_up { MAX_CATCH_UP_POLLS } else { 0 };
            probe.iterations_when_ready > max_iterations + extra_iterations
        };
        check_probe(id, is_overdue, "is ready but unfinished after too many iterations");
    }
}
