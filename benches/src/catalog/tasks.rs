//! Rows for tasks, channels and cross-thread operations.

use std::sync::Arc;

use handbell::task::TaskGroup;
use tokio::{runtime::Handle, task::JoinSet};

use super::*;
use crate::{
    runtime::handbell::RemoteSpawn,
    workload::{channel, tasks, threads},
};

/// [`entries!`] for handbell with `tokio(true)`, handbell without it, and tokio.
macro_rules! tokio_entries {
    ($alias:ident => $run:expr) => {
        entries!($alias in [Handbell<WithTokio>, Handbell, Tokio] => $run)
    };
}

const SPAWN_TITLE: &str = "Spawn and join tasks, # at a time";
const YIELD_TITLE: &str = "Yield, # at a time";
const WAKE_TITLE: &str = "# futures wake each other in pairs";

pub fn build_rows() -> Vec<Row> {
    vec![
        build_spawn_row::<0>(100, Shape::TASK_FD),
        build_spawn_row::<0>(1000, Shape::TASK),
        build_spawn_row::<0>(1000, Shape::BLOCK_ON),
        build_spawn_row::<32>(3000, Shape::BLOCK_ON_FD),
        build_spawn_row::<512>(1000, Shape::TASK),
        build_spawn_row::<0>(30_000, Shape::TASK_FD),
        // compio makes a system call per join inside a task, but not in `block_on`.
        build_spawn_row::<0>(1, Shape::TASK),
        build_spawn_row::<0>(1, Shape::BLOCK_ON),
        build_spawn_row::<32>(1, Shape::TASK_FD),
        build_spawn_row::<0>(1, Shape::BLOCK_ON_FD),
        // monoio polls a task that woke itself again before the other tasks.
        build_yield_row::<0>(1, Shape::TASK_FD),
        build_yield_row::<0>(30, Shape::BLOCK_ON_FD),
        build_yield_row::<0>(400, Shape::TASK),
        build_yield_row::<32>(400, Shape::TASK_FD),
        build_yield_row::<0>(10_000, Shape::BLOCK_ON),
        build_wake_row(2, Shape::TASK),
        build_wake_row(2, Shape::TASK_FD),
        build_wake_row(2, Shape::BLOCK_ON),
        build_wake_row(400, Shape::TASK_FD),
        // The `scale` rows show how handbell's cost grows. Its peers would take seconds per sample.
        create_row("scale/spawn", 1_000_000, SPAWN_TITLE)
            .entry(HANDBELL_ASYNC, || tasks::measure_spawn::<Handbell, 0>(1_000_000, Shape::TASK)),
        create_row("with-tokio/spawn", 1000, SPAWN_TITLE).entries(tokio_entries!(R =>
            tasks::measure_spawn::<R, 0>(1000, Shape::TASK))),
        create_row("with-tokio/yield", 400, YIELD_TITLE).entries(tokio_entries!(R =>
            tasks::measure_yield::<R, 0>(400, Shape::TASK))),
        create_row("with-tokio/wake", 2, WAKE_TITLE).entries(tokio_entries!(R =>
            tasks::measure_wake::<R>(2, Shape::TASK))),
        build_group_row(1),
        build_group_row(1000),
        create_row("abort", 1000, "Start and abort # tasks").entries(
            entries!(R in [Handbell, Tokio, Smol, Compio] => tasks::measure_abort::<R>(1000)),
        ),
        create_row("defer", 1000, "Queue # closures on the loop's thread")
            .entries(entries!(L in [HandbellLoop, Calloop] => tasks::measure_defer::<L>(1000))),
        build_channel_row(1),
        build_channel_row(100),
        build_closure_row(1),
        build_closure_row(4),
        build_remote_spawn_row(1),
        build_remote_spawn_row(4),
        build_remote_wake_row(1),
        build_remote_wake_row(1000),
        build_blocking_row(1),
        build_blocking_row(100),
    ]
}

fn build_spawn_row<const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Row {
    let prefix = if task_count == 1 { "spawn-one" } else { "spawn-batch" };
    create_shaped_row(prefix, task_count, SPAWN_TITLE, shape, STATE_WORDS)
        .entries(async_entries!(R => tasks::measure_spawn::<R, STATE_WORDS>(task_count, shape)))
}

fn build_yield_row<const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Row {
    create_shaped_row("yield", task_count, YIELD_TITLE, shape, STATE_WORDS)
        .entries(async_entries!(R => tasks::measure_yield::<R, STATE_WORDS>(task_count, shape)))
}

fn build_wake_row(task_count: u64, shape: Shape) -> Row {
    create_shaped_row("wake", task_count, WAKE_TITLE, shape, 0)
        .entries(async_entries!(R => tasks::measure_wake::<R>(task_count, shape)))
}

fn build_group_row(task_count: u64) -> Row {
    create_row("group", task_count, "Task group of #, joined in completion order")
        .entry(HANDBELL_ASYNC, move || tasks::measure_group::<Handbell, TaskGroup<u64>>(task_count))
        .entry(Tokio::NAME, move || tasks::measure_group::<Tokio, JoinSet<u64>>(task_count))
}

fn build_channel_row(capacity: u64) -> Row {
    create_row("channel", capacity, "Send and receive on a channel of capacity #")
        .entry(HANDBELL_ASYNC, move || channel::measure_handbell(capacity))
        .entry(Tokio::NAME, move || channel::measure_tokio(capacity))
        .entry("local-sync+tokio", move || channel::measure_local_sync::<Tokio>(capacity))
        .entry("local-sync+monoio", move || channel::measure_local_sync::<Monoio>(capacity))
        .entry("local-sync+handbell", move || channel::measure_local_sync::<Handbell>(capacity))
}

/// The peers receive boxed closures over the channel that their documentation uses.
fn build_closure_row(thread_count: u64) -> Row {
    create_row("remote-closure", thread_count, "Closure from another thread, # sending")
        .entries(entries!(L in [HandbellLoop, Calloop] =>
            threads::measure_callback_closures::<L>(thread_count)))
        .entries(entries!(R in [Tokio, Smol, Monoio, Compio] =>
            threads::measure_closures::<R>(thread_count)))
}

fn build_remote_spawn_row(thread_count: u64) -> Row {
    create_row("remote-spawn", thread_count, "Spawn from another thread, # spawning")
        .entry(HANDBELL_ASYNC, move || {
            <HandbellLoop>::run(async |event_loop| {
                threads::measure_sender(RemoteSpawn(event_loop.0.remote()), thread_count).await
            })
        })
        .entry(Tokio::NAME, move || {
            Tokio::run_in_task(async move {
                threads::measure_sender(Handle::current(), thread_count).await
            })
        })
        .entry(Smol::NAME, move || {
            let executor = Arc::new(smol::Executor::new());
            smol::block_on(executor.run(threads::measure_sender(executor.clone(), thread_count)))
        })
}

fn build_remote_wake_row(task_count: u64) -> Row {
    create_row("remote-wake", task_count, "Wake tasks from another thread, # at a time")
        .entries(async_entries!(R => threads::measure_remote_wake::<R>(task_count)))
}

fn build_blocking_row(task_count: u64) -> Row {
    create_row("blocking", task_count, "spawn_blocking, # at a time")
        .entries(entries!(R in [Handbell, Tokio, Smol, Monoio<4>, Compio] =>
            threads::measure_blocking::<R>(task_count)))
}
