//! The scheduler under load: stalls, exhausted budgets, long queues and floods from other threads.
//!
//! A stall is simulated with `advance` on virtual time, and bounds are counts of iterations or
//! polls, so no result depends on the speed of the machine.

mod budget;
mod catch_up;
mod producers;
mod readiness;
mod task_control;
mod timeouts;
mod timers;

use std::thread;

use handbell::{EventLoop, Interest};

use crate::support::*;

/// A kind of user code that the loop runs.
#[derive(Clone, Copy, Debug)]
enum CallbackKind {
    Channel,
    Timer,
    Call,
    Task,
}

const CALLBACK_KINDS: [CallbackKind; 4] =
    [CallbackKind::Channel, CallbackKind::Timer, CallbackKind::Call, CallbackKind::Task];

/// Calls `action` from a callback of `kind` in every iteration, for as long as it returns true.
fn repeat_from(
    event_loop: &EventLoop,
    kind: CallbackKind,
    mut action: impl FnMut(&EventLoop) -> bool + 'static,
) {
    match kind {
        CallbackKind::Channel => {
            let (socket, peer) = create_readable_pair();
            let id = event_loop.watch(socket, Interest::READABLE, move |event_loop, socket| {
                let _open = &peer;
                if !action(event_loop) {
                    socket.close();
                }
                Ok(())
            });
            id.unwrap();
        }
        CallbackKind::Timer => {
            // A past deadline, so that it precedes the timers under test in each batch.
            event_loop.run_at(event_loop.now() - ms(100), move |event_loop| {
                if action(event_loop) {
                    repeat_from(event_loop, kind, action);
                }
            });
        }
        CallbackKind::Call => event_loop.queue_in_loop(move |event_loop| {
            if action(event_loop) {
                repeat_from(event_loop, kind, action);
            }
        }),
        CallbackKind::Task => {
            event_loop.spawn(async move {
                while EventLoop::with_current(&mut action) {
                    handbell::task::yield_now().await;
                }
            });
        }
    }
}

/// Moves virtual time forward by `duration`, as if the caller had blocked the loop.
fn stall(duration: std::time::Duration) {
    EventLoop::with_current(|event_loop| event_loop.advance(duration));
}

fn run_on_other_thread<R: Send>(f: impl FnOnce() -> R + Send) -> R {
    thread::scope(|scope| scope.spawn(f).join().unwrap())
}

/// Runs `future` to completion in a spawned task, where the budget applies.
fn run_as_task<T: 'static>(event_loop: &EventLoop, future: impl Future<Output = T> + 'static) -> T {
    event_loop.block_on(event_loop.spawn(future)).unwrap()
}

#[test]
fn dump_with_a_70_000_character_name_is_formatted_as_a_table() {
    let event_loop = create_virtual_loop();
    event_loop.spawn(std::future::pending::<()>()).named("é".repeat(70_000));
    event_loop.name_timer(event_loop.run_after(HOUR, |_| {}), "short");
    let table = event_loop.dump().to_string();
    assert!(table.lines().any(|row| row.contains("task") && row.contains("ééé")));
    assert!(table.lines().any(|row| row.contains("timer") && row.contains("short")));
}
