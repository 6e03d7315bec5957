//! The cost of one task, timer or channel does not depend on how many there are.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use handbell::{EventLoop, Interest, time};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::common::{get_allocation_count, get_live_bytes, run_in_subprocess, start_watchdog};

/// Creates the given number of items, each of which increments the counter when it completes.
type Workload = fn(&EventLoop, usize, &Rc<Cell<usize>>);

/// Returns the `n`th of a sequence of unordered delays that span one second.
fn get_scattered_delay(n: usize) -> Duration {
    Duration::from_millis(1) + Duration::from_micros(n as u64 * 7919 % 1_000_000)
}

fn spawn_tasks(event_loop: &EventLoop, count: usize, completed: &Rc<Cell<usize>>) {
    for n in 0..count {
        let completed = Rc::clone(completed);
        event_loop.spawn(async move {
            time::sleep(get_scattered_delay(n)).await;
            completed.update(|completed| completed + 1);
        });
    }
    while event_loop.stats().timers < count {
        event_loop.turn(Some(Duration::ZERO)).unwrap();
    }
}

fn arm_timers(event_loop: &EventLoop, count: usize, completed: &Rc<Cell<usize>>) {
    for n in 0..count {
        let completed = Rc::clone(completed);
        let cancelled = event_loop.run_after(get_scattered_delay(n + 1), |_| unreachable!());
        event_loop.run_after(get_scattered_delay(n), move |_| {
            completed.update(|completed| completed + 1)
        });
        assert!(event_loop.cancel(cancelled));
    }
}

fn watch_sockets(event_loop: &EventLoop, count: usize, completed: &Rc<Cell<usize>>) {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.current.map(|current| current.max(count as u64 + 100));
    setrlimit(Resource::Nofile, limit).expect("the hard RLIMIT_NOFILE is too low");
    for _ in 0..count {
        let (completed, socket) =
            (Rc::clone(completed), std::os::unix::net::UnixDatagram::unbound());
        event_loop
            .watch(socket.unwrap(), Interest::WRITABLE, move |_, channel| {
                completed.update(|completed| completed + 1);
                channel.close();
                Ok(())
            })
            .unwrap();
    }
}

/// The mean cost of one item.
#[derive(Debug)]
struct Cost {
    bytes: f64,
    allocations: f64,
}

fn measure_cost(workload: Workload, count: usize) -> Cost {
    let watchdog = start_watchdog();
    let (completed, initial_bytes) = (Rc::default(), get_live_bytes());
    let event_loop = EventLoop::builder().virtual_time(true).build().unwrap();
    let before = (get_live_bytes(), get_allocation_count());
    workload(&event_loop, count, &completed);
    let bytes = get_live_bytes() - before.0;
    while completed.get() < count {
        let previous = completed.get();
        event_loop.advance(Duration::from_millis(10));
        event_loop.turn(Some(Duration::ZERO)).unwrap();
        if completed.get() > previous {
            watchdog.restart_timeout();
        }
    }
    let cost = Cost {
        bytes: bytes as f64 / count as f64,
        allocations: (get_allocation_count() - before.1) as f64 / count as f64,
    };
    let stats = event_loop.stats();
    assert_eq!((completed.get(), stats.tasks, stats.timers, stats.channels), (count, 0, 0, 0));
    drop(event_loop);
    assert!(
        get_live_bytes() - initial_bytes < 4096,
        "the loop leaked {} bytes",
        get_live_bytes() - initial_bytes
    );
    cost
}

fn assert_constant_cost(workload: Workload, small: usize) {
    let (small, large) = (measure_cost(workload, small), measure_cost(workload, small * 10));
    assert!(large.bytes <= small.bytes * 1.1, "{small:?} grew to {large:?}");
    assert!(large.allocations <= small.allocations * 1.1, "{small:?} grew to {large:?}");
}

#[test]
fn memory_per_task_is_constant_up_to_a_million() {
    assert_constant_cost(spawn_tasks, 100_000);
}

#[test]
fn memory_per_timer_is_constant_up_to_a_million() {
    assert_constant_cost(arm_timers, 100_000);
}

#[test]
fn memory_per_channel_is_constant_up_to_ten_thousand() {
    run_in_subprocess(|| assert_constant_cost(watch_sockets, 1000));
}

#[test]
#[cfg(all(feature = "io", target_os = "linux"))]
fn blocking_threads_exit_after_a_burst_of_jobs() {
    use std::sync::{Arc, Barrier};

    use crate::common::count_threads;

    run_in_subprocess(|| {
        let (before, barrier) = (count_threads(), Arc::new(Barrier::new(8)));
        handbell::block_on(async {
            let jobs = [(); 8].map(|()| Arc::clone(&barrier));
            for job in jobs.map(|barrier| handbell::task::spawn_blocking(move || barrier.wait())) {
                job.await.unwrap();
            }
            while count_threads() > before {
                time::sleep(Duration::from_millis(20)).await;
            }
        });
    });
}
