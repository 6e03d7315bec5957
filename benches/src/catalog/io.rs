//! Rows for fd readiness, files and datagrams within one process.

use super::*;
use crate::workload::{chain, event_loop, file, udp};

const CHAIN_TITLE: &str = "Forward a byte along # socket pairs, 100 active";

pub fn build_rows() -> Vec<Row> {
    let mut rows = vec![
        build_fd_callback_row(200),
        build_fd_callback_row(2000),
        create_row("fd-task", 1000, CHAIN_TITLE)
            .entries(async_entries!(R => chain::measure_tasks::<R>(1000)))
            .entry(BASELINE, || chain::measure_baseline(1000)),
        build_udp_row(1),
        build_udp_row(32),
    ];
    rows.extend(build_event_loop_rows());
    rows.extend(build_file_rows());
    rows
}

/// The baseline is edge-triggered. Callbacks are level-triggered, except in `handbell-edge`.
fn build_fd_callback_row(pair_count: u64) -> Row {
    create_row("fd-callback", pair_count, CHAIN_TITLE)
        .entries(callback_entries!(L => chain::measure_callbacks::<L>(pair_count)))
        .entry("handbell-edge", move || chain::measure_edge_callbacks(pair_count))
        .entry(BASELINE, move || chain::measure_baseline(pair_count))
}

fn build_udp_row(batch_size: u64) -> Row {
    create_row("udp", batch_size, "Send and receive 1,200 B datagrams, # at a time")
        .entry("handbell-batch", move || udp::measure_batch_calls(batch_size))
        .entries(
            entries!(R in [Handbell, Tokio, Smol] => udp::measure_single_calls::<R>(batch_size)),
        )
}

fn build_event_loop_rows() -> [Row; 4] {
    [
        create_row("loop/register", 1000, "Register and deregister # fds")
            .entry(HANDBELL_ASYNC, || event_loop::measure_handbell_registration(1000))
            .entry(Tokio::NAME, || event_loop::measure_tokio_registration(1000))
            .entry(Smol::NAME, || event_loop::measure_smol_registration(1000))
            .entries(callback_entries!(L => event_loop::measure_callback_registration::<L>(1000)))
            .entry(BASELINE, || event_loop::measure_baseline_registration(1000)),
        Row::new("loop/interest", "Change an fd's interest")
            .entry(HANDBELL_CALLBACK, event_loop::measure_handbell_interest)
            .entry(Calloop::NAME, event_loop::measure_calloop_interest)
            .entry(BASELINE, event_loop::measure_baseline_interest),
        // smol has one global reactor, so it has no loop to create.
        Row::new("loop/create", "Create a loop, run it once and drop it")
            .entries(entries!(R in [Handbell, Tokio, Monoio, Compio] =>
                event_loop::measure_creation::<R>()))
            .entry(Calloop::NAME, event_loop::measure_callback_creation::<Calloop>),
        Row::new("loop/iteration", "One idle iteration")
            .entry(HANDBELL_CALLBACK, event_loop::measure_handbell_iteration)
            .entry(Calloop::NAME, event_loop::measure_calloop_iteration)
            .entry(BASELINE, event_loop::measure_baseline_iteration),
    ]
}

fn build_file_rows() -> [Row; 4] {
    let build_path_row = |id, title, is_cached| {
        Row::new(id, title)
            .entry(HANDBELL_ASYNC, move || file::measure_handbell_by_path(is_cached))
            .entry(Tokio::NAME, move || file::measure_tokio_by_path(is_cached))
            .entry("async-fs", move || file::measure_async_fs_by_path(is_cached))
    };
    [
        build_path_row("file/cached", "Read a cached 4 KiB file by path", true)
            .entry(BASELINE, file::measure_baseline_by_path),
        build_path_row("file/uncached", "Evict a 4 KiB file and read it by path", false),
        Row::new("file/offset", "Read 4 KiB at an offset of a cached file")
            .entry(HANDBELL_ASYNC, file::measure_handbell_at_offset)
            .entries(entries!(R in [Tokio, Smol] => file::measure_blocking_at_offset::<R>())),
        Row::new("file/sequential", "Read a cached 1 MiB file, per 4 KiB read")
            .entry(HANDBELL_ASYNC, file::measure_handbell_sequential)
            .entry("handbell-async+BufReader", file::measure_handbell_buffered)
            .entry("tokio+BufReader", file::measure_tokio_sequential)
            .entry("async-fs", file::measure_async_fs_sequential),
    ]
}
