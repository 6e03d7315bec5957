//! Reaps the children whose handles have been dropped.

use std::cell::Cell;
use std::mem::DropGuard;
use std::rc::Rc;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use rustix::process::Pid;

use super::exit::Process;
use crate::EventLoop;
use crate::sys::process::try_reap;
use crate::sys::process_local::ProcessLocal;
use crate::util::{Backoff, SourceLocation, lock, report_error};

/// The delays between attempts to reap a child.
pub(super) const REAP_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(1), Duration::from_millis(250));

/// The most tasks that wait for detached children on one loop. Each holds an fd.
const MAX_REAPER_TASKS: usize = 32;

thread_local! {
    static REAPER_TASK_COUNT: Cell<usize> = const { Cell::new(0) };
}

/// Reaps `process` in a task. Without a loop, or beyond `MAX_REAPER_TASKS`, `process` is dropped
/// instead, which passes it to [`reap_in_background`].
pub(super) fn reap_detached(process: Rc<Process>, location: SourceLocation) {
    if REAPER_TASK_COUNT.get() >= MAX_REAPER_TASKS {
        return;
    }
    REAPER_TASK_COUNT.set(REAPER_TASK_COUNT.get() + 1);
    let permit = DropGuard::new((), |()| REAPER_TASK_COUNT.set(REAPER_TASK_COUNT.get() - 1));
    let reap = async move {
        let _permit = permit;
        let _ = process.wait(location).await;
    };
    EventLoop::try_with_current(|_| crate::task::spawn_at(reap, location));
}

/// One thread polls `pids`, and exits when none is left.
#[derive(Default)]
struct Orphans {
    pids: Vec<Pid>,
    has_reaper_thread: bool,
}

/// Passes `pid` to the reaper thread, and starts that thread if necessary.
pub(super) fn reap_in_background(pid: Pid) {
    static ORPHANS: ProcessLocal<Mutex<Orphans>> = ProcessLocal::new();
    let shared = ORPHANS.get_or_init(Mutex::default);
    let mut orphans = lock(shared);
    orphans.pids.push(pid);
    if !orphans.has_reaper_thread {
        let thread =
            thread::Builder::new().name("handbell-reaper".into()).spawn(|| run_reaper(shared));
        orphans.has_reaper_thread = thread.is_ok();
        drop(orphans);
        if let Err(error) = thread {
            report_error(format_args!("cannot start a thread to reap child {pid}: {error}"));
        }
    }
}

fn run_reaper(shared: &Mutex<Orphans>) {
    let mut backoff = REAP_BACKOFF;
    loop {
        thread::sleep(backoff.next_delay());
        let mut orphans = lock(shared);
        orphans.pids.retain(|&pid| try_reap(pid).is_none());
        if orphans.pids.is_empty() {
            *orphans = Orphans::default();
            return;
        }
    }
}
