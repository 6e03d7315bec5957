//! Rows for timers.

use super::*;
use crate::{
    runtime::handbell::CoarseTimers,
    workload::{latency, timers},
};

const ARM_TITLE: &str = "Arm and cancel a timer, # pending";
const SLEEP_TITLE: &str = "# tasks sleep 20 to 120 ms";
const FIRE_TITLE: &str = "# callback timers fire after 20 to 120 ms";
const MILLION: u64 = 1_000_000;

pub fn build_rows() -> Vec<Row> {
    let mut rows = vec![
        build_arm_row(1, Shape::TASK),
        build_arm_row(1000, Shape::BLOCK_ON_FD),
        build_arm_row(70_000, Shape::TASK_FD),
        // libuv does not read the clock to arm a timer, so its timers can fire early.
        create_row("arm-callback", 1000, ARM_TITLE)
            .entries(callback_entries!(L => timers::measure_callback_arm::<L>(1000))),
        // calloop's setup time is quadratic in the timer count, so the large rows omit it.
        create_row("arm-callback", 70_000, ARM_TITLE).entries(
            entries!(L in [HandbellLoop, Libuv] => timers::measure_callback_arm::<L>(70_000)),
        ),
        build_sleep_row::<32>(30_000, Shape::BLOCK_ON),
        build_sleep_row::<0>(70_000, Shape::TASK_FD),
        build_sleep_row::<0>(100_000, Shape::TASK),
        create_row("fire", 100_000, FIRE_TITLE)
            .entries(entries!(L in [HandbellLoop, Libuv] => timers::measure_fire::<L>(100_000))),
        create_row("scale/arm", MILLION, ARM_TITLE)
            .entry(HANDBELL_ASYNC, || timers::measure_arm::<Handbell>(MILLION, Shape::TASK)),
        create_row("scale/sleep", MILLION, SLEEP_TITLE)
            .entry(HANDBELL_ASYNC, || timers::measure_sleep::<Handbell, 0>(MILLION, Shape::TASK)),
        build_memory_row(1000),
        build_memory_row(70_000),
        build_memory_row(100_000),
        create_row("reset", 1000, "Postpone a deadline, # pending")
            .entries(
                entries!(R in [Handbell, Tokio, Smol, Monoio] => timers::measure_reset::<R>(1000)),
            )
            .entry(HANDBELL_CALLBACK, || timers::measure_reschedule(1000)),
        Row::new("timeout/ready", "Timeout around a ready future")
            .entries(async_entries!(R => timers::measure_ready_timeout::<R>())),
        Row::new("timeout/pending", "Timeout around a future that yields once")
            .entries(async_entries!(R => timers::measure_pending_timeout::<R>())),
        create_row("interval", 1000, "# intervals of 5 ms, per tick")
            .entries(async_entries!(R => timers::measure_interval::<R>(1000)))
            .entries(callback_entries!(L => timers::measure_callback_interval::<L>(1000))),
    ];
    rows.extend(build_sparse_rows());
    rows.extend(build_latency_rows());
    rows
}

fn build_arm_row(pending_count: u64, shape: Shape) -> Row {
    create_shaped_row("arm", pending_count, ARM_TITLE, shape, 0)
        .entries(async_entries!(R => timers::measure_arm::<R>(pending_count, shape)))
}

fn build_sleep_row<const STATE_WORDS: usize>(task_count: u64, shape: Shape) -> Row {
    create_shaped_row("sleep", task_count, SLEEP_TITLE, shape, STATE_WORDS)
        .entries(async_entries!(R => timers::measure_sleep::<R, STATE_WORDS>(task_count, shape)))
}

fn build_memory_row(task_count: u64) -> Row {
    create_row("task-memory", task_count, "Heap per sleeping task, of #")
        .unit(Unit::BYTES)
        .entries(async_entries!(R => timers::measure_task_memory::<R>(task_count)))
}

/// Wake-ups dominate the cost of sparse timers, so each row compares runtimes of similar precision:
/// 1 ms in the `coarse` rows, and the default of handbell, smol, compio and calloop in `precise`.
fn build_sparse_rows() -> [Row; 4] {
    type Coarse = Handbell<CoarseTimers>;
    let create_single_row = |id| {
        Row::new(id, "One task sleeps 1 ms repeatedly")
            .unit(Unit::CPU_NANOS.with_secondary("µs elapsed"))
    };
    [
        create_row("sparse/coarse", 1000, "# timers of 20 to 120 ms, 1 ms resolution")
            .entries(entries!(R in [Coarse, Tokio, Monoio] =>
                timers::measure_sleep::<R, 0>(1000, Shape::TASK)))
            .entries(entries!(L in [HandbellLoop<CoarseTimers>, Libuv] =>
                timers::measure_fire::<L>(1000))),
        create_row("sparse/precise", 1000, "# timers of 20 to 120 ms, default resolution")
            .entries(entries!(R in [Handbell, Smol, Compio] =>
                timers::measure_sleep::<R, 0>(1000, Shape::TASK)))
            .entries(entries!(L in [HandbellLoop, Calloop] => timers::measure_fire::<L>(1000))),
        create_single_row("sparse/coarse/1")
            .entries(entries!(R in [Coarse, Tokio, Monoio] => timers::measure_single_sleep::<R>())),
        create_single_row("sparse/precise/1").entries(entries!(R in [Handbell, Smol, Compio] =>
                timers::measure_single_sleep::<R>())),
    ]
}

fn build_latency_rows() -> [Row; 3] {
    [
        Row::new("latency/idle", "Median latency of a 100 µs timer on an idle loop")
            .unit(Unit::MICROS.with_secondary("CPU µs"))
            .entries(async_entries!(R => latency::measure_idle::<R>()))
            .entries(entries!(R in [Handbell<BusyPoll>] => latency::measure_idle::<R>()))
            .entries(
                entries!(L in [HandbellLoop, Calloop] => latency::measure_callback_idle::<L>()),
            ),
        Row::new("latency/concurrent", "Median latency of 1,000 sleeps of 20 to 120 ms")
            .unit(Unit::MICROS)
            .entries(async_entries!(R => latency::measure_concurrent::<R>(1000))),
        Row::new("latency/loaded", "p99 latency of a sleep on a loop saturated with I/O")
            .unit(Unit::MICROS.with_secondary("µs median"))
            .entries(async_entries!(R => latency::measure_loaded::<R>())),
    ]
}
