//! The rows of the benchmark, and the headlines that summarize them.

/// Creates an entry for each listed adapter type. `$alias` names the adapter inside `$run`.
macro_rules! entries {
    ($alias:ident in [$($adapter:ty),+] => $run:expr) => {
        [$({
            type $alias = $adapter;
            crate::catalog::create_entry($alias::NAME, move || $run)
        }),+]
    };
}

/// [`entries!`] for handbell's async interface and every async peer.
macro_rules! async_entries {
    ($alias:ident => $run:expr) => {
        entries!($alias in [Handbell, Tokio, Smol, Monoio, Compio] => $run)
    };
}

/// [`entries!`] for handbell's callback interface and every callback peer.
macro_rules! callback_entries {
    ($alias:ident => $run:expr) => {
        entries!($alias in [HandbellLoop, Calloop, Libuv] => $run)
    };
}

mod io;
mod network;
mod tasks;
mod timers;

use crate::{
    measure::Sample,
    report::format_count,
    row::{BASELINE, Entry, Headline, Prepare, Row, Unit},
    runtime::{
        CallbackLoop, Runtime,
        calloop::Calloop,
        compio::Compio,
        handbell::{BusyPoll, Handbell, HandbellLoop, WithTokio},
        libuv::{self, Libuv},
        monoio::Monoio,
        smol::Smol,
        tokio::Tokio,
    },
    workload::Shape,
};

const HANDBELL_ASYNC: &str = <Handbell>::NAME;
const HANDBELL_CALLBACK: &str = <HandbellLoop>::NAME;

pub const HEADLINES: &[Headline] = &[
    Headline { title: "Spawn a batch, join it", prefix: "spawn-batch" },
    Headline { title: "Spawn one task, join it", prefix: "spawn-one" },
    Headline { title: "Yield", prefix: "yield" },
    Headline { title: "Wake another task", prefix: "wake" },
    Headline { title: "Bounded channel", prefix: "channel" },
    Headline { title: "Closure from another thread", prefix: "remote-closure" },
    Headline { title: "Arm and cancel a timer", prefix: "arm" },
    Headline { title: "Many sleeping tasks", prefix: "sleep" },
    Headline { title: "Memory per sleeping task", prefix: "task-memory" },
    Headline { title: "p99 timer latency under I/O", prefix: "latency/loaded" },
    Headline { title: "Read a cached file", prefix: "file/cached" },
    Headline { title: "TCP relay", prefix: "relay" },
    Headline { title: "Fd callback", prefix: "fd-callback" },
    Headline { title: "TCP echo", prefix: "echo/100" },
    Headline { title: "Pipelined replies", prefix: "pipelined" },
];

pub fn build_rows() -> Vec<Row> {
    let groups = [tasks::build_rows, timers::build_rows, io::build_rows, network::build_rows];
    groups.into_iter().flat_map(|build_group| build_group()).collect()
}

fn create_entry(name: &'static str, run: impl Fn() -> Sample + 'static) -> Entry {
    let prepare: Prepare =
        if name == Libuv::NAME { || libuv::get_version().map(drop) } else { || Ok(()) };
    Entry { name, run: Box::new(run), prepare }
}

/// Creates a row whose id ends in `count`, and whose title has `count` in place of `#`.
fn create_row(prefix: &str, count: u64, title: &str) -> Row {
    let suffix = match count {
        1_000_000.. => format!("{}m", count / 1_000_000),
        1000.. => format!("{}k", count / 1000),
        _ => count.to_string(),
    };
    Row::new(format!("{prefix}/{suffix}"), title.replace('#', &format_count(count)))
}

/// [`create_row`], with `shape` and the size of each future's state in the id and the title.
fn create_shaped_row(
    prefix: &str,
    count: u64,
    title: &str,
    shape: Shape,
    state_words: usize,
) -> Row {
    let mut row = create_row(prefix, count, title);
    if state_words > 0 {
        row.id += &format!("+{}B", 8 * state_words);
        row.title += &format!(", {} B of state each", format_count(8 * state_words as u64));
    }
    if shape.in_block_on {
        row.id += "+block_on";
        row.title += ", from block_on";
    }
    if shape.has_fd {
        row.id += "+fd";
        row.title += ", with a registered fd";
    }
    row
}
