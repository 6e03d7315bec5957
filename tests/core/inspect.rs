//! Stats, the dump and stall reports.

use std::future::pending;
use std::io::ErrorKind;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use handbell::inspect::Stall;

use handbell::task::{TaskGroup, yield_now};
use handbell::time::{interval, sleep, timeout};
use handbell::{Channel, EventLoop, Interest, Kind};

use crate::common::assert_best_at_most;
use crate::support::*;

#[test]
fn stats_count_what_is_live() {
    let event_loop = create_virtual_loop();
    event_loop.assert_clean();
    let task = event_loop.spawn(sleep(HOUR));
    let timer = event_loop.run_every(HOUR, |_, _| {});
    let watched = event_loop.watch(create_socket_pair().0, Interest::NONE, |_, _| Ok(())).unwrap();
    let owned = Channel::new(create_socket_pair().0).unwrap();
    (0..3).for_each(|_| event_loop.queue_in_loop(|_| {}));
    assert_eq!(event_loop.stats().queued, 4);
    event_loop.run_iterations(1);
    let stats = event_loop.stats();
    assert_eq!((stats.tasks, stats.timers, stats.channels, stats.queued), (1, 2, 2, 0));
    task.abort();
    event_loop.cancel(timer);
    event_loop.unwatch(watched);
    drop(owned);
    event_loop.run_iterations(1);
    event_loop.assert_clean();
}

#[test]
fn stats_count_iterations_events_and_polls() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    event_loop.watch(socket, Interest::READABLE, |_, _| Ok(())).unwrap();
    event_loop.spawn(yield_now());
    event_loop.run_iterations(5);
    let stats = event_loop.stats();
    assert_eq!((stats.turns, stats.events, stats.polls, stats.wakeups), (5, 5, 2, 0));
}

#[test]
fn stats_measure_timer_lateness() {
    let event_loop = create_virtual_loop();
    assert_eq!(event_loop.stats().mean_lateness, Duration::ZERO);
    event_loop.run_after(ms(10), |_| {});
    event_loop.spawn(sleep(ms(30)));
    event_loop.run_iterations(1);
    event_loop.advance(ms(40));
    event_loop.run_iterations(1);
    let stats = event_loop.stats();
    assert_eq!((stats.timers_fired, stats.mean_lateness, stats.max_lateness), (2, ms(20), ms(30)));
}

#[test]
fn stats_split_time_into_busy_and_idle() {
    let start = Instant::now();
    let event_loop = create_real_loop();
    event_loop.queue_in_loop(|_| thread::sleep(ms(20)));
    event_loop.run_iterations(1);
    assert!(event_loop.stats().busy >= ms(20) && event_loop.stats().idle < ms(20));
    while event_loop.stats().idle < ms(20) {
        event_loop.turn(Some(ms(10))).unwrap();
    }
    let stats = event_loop.stats();
    assert!(stats.busy + stats.idle <= start.elapsed());
}

#[test]
fn another_thread_reads_the_stats_of_a_sleeping_loop_without_waking_it() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    event_loop.spawn(sleep(HOUR));
    let other = thread::spawn(move || {
        while remote.stats().timers == 0 || remote.stats().idle < ms(10) {
            thread::sleep(ms(1));
        }
        let stats = remote.stats();
        remote.quit();
        stats
    });
    event_loop.run().unwrap();
    let stats = other.join().unwrap();
    assert_eq!((stats.tasks, stats.timers, stats.polls), (1, 1, 1));
    assert!(event_loop.stats().turns <= 2);
}

#[test]
fn another_thread_sees_what_is_live_before_the_first_wake_up_and_after_the_drop() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    event_loop.run_after(HOUR, |_| {});
    event_loop.watch(create_socket_pair().0, Interest::NONE, |_, _| Ok(())).unwrap();
    let other = thread::spawn(move || {
        while remote.stats().idle.is_zero() {
            thread::yield_now();
        }
        let stats = remote.stats();
        remote.quit();
        (stats, remote)
    });
    event_loop.run().unwrap();
    let (stats, remote) = other.join().unwrap();
    assert_eq!((stats.timers, stats.channels), (1, 1));
    drop(event_loop);
    assert_eq!((remote.stats().timers, remote.stats().channels), (0, 0));
}

#[test]
fn another_thread_sees_the_queued_calls_of_a_blocked_loop() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    let other = thread::spawn(move || {
        (0..10).for_each(|_| remote.queue_in_loop(|_| {}).unwrap());
        remote.stats().queued
    });
    assert_eq!(other.join().unwrap(), 10);
    assert_eq!(event_loop.stats().queued, 10);
}

#[test]
fn dump_lists_tasks_with_their_lines_names_and_states() {
    let event_loop = create_real_loop();
    let first = line!() + 1;
    event_loop.spawn(pending::<()>()).named("waits");
    event_loop.spawn(async { yield_now().await });
    let dump_task = event_loop.spawn(async { EventLoop::with_current(EventLoop::dump) });
    let mut tasks = event_loop.block_on(dump_task).unwrap().tasks;
    tasks.retain(|task| (first..first + 3).contains(&task.location.line()));
    tasks.sort_by_key(|task| task.location.line());
    let observed = tasks.iter().map(|task| (task.name.as_deref(), task.state));
    use handbell::inspect::TaskState::{Ready, Running, Waiting};
    assert_eq!(
        Vec::from_iter(observed),
        [(Some("waits"), Waiting), (None, Ready), (None, Running)]
    );
    assert_location(tasks[0].location, first);
}

#[test]
fn dump_reports_the_caller_of_every_spawn_function() {
    let event_loop = create_real_loop();
    let mut group = TaskGroup::new();
    let first = line!() + 1;
    handbell::spawn(pending::<()>());
    group.spawn(pending::<()>());
    let _remote = event_loop.remote().spawn(pending::<()>);
    event_loop.run_iterations(2);
    let mut tasks = event_loop.dump().tasks;
    tasks.sort_by_key(|task| task.location.line());
    assert_eq!(tasks.len(), 3);
    (first..).zip(tasks).for_each(|(line, task)| assert_location(task.location, line));
}

#[test]
fn dump_lists_timers_with_their_lines_names_and_deadlines() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    let first = line!() + 1;
    event_loop.run_after(ms(1), |_| {});
    event_loop.name_timer(event_loop.run_every(ms(2), |_, _| {}), "periodic");
    event_loop.spawn(sleep(ms(3)).named("sleep"));
    event_loop.spawn(timeout(ms(4), pending::<()>()));
    let mut ticks = interval(ms(5));
    event_loop.spawn(async move { [ticks.tick().await, ticks.tick().await] });
    event_loop.run_iterations(3);
    let mut timers = event_loop.dump().timers;
    timers.sort_by_key(|timer| timer.deadline);
    let names: Vec<_> = timers.iter().map(|timer| timer.name.as_deref()).collect();
    assert_eq!(names, [None, Some("periodic"), Some("sleep"), None, None]);
    assert_eq!((timers[0].period, timers[1].period), (None, Some(ms(2))));
    for (n, timer) in (0..).zip(timers) {
        assert_location(timer.location, first + n);
        assert_eq!(timer.deadline, Some(start + ms(1) * (n + 1)));
    }
}

#[test]
fn dump_lists_channels_with_their_lines_names_fds_and_interests() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_socket_pair();
    let fds = [socket.as_raw_fd(), peer.as_raw_fd()];
    let first = line!() + 1;
    let watched = event_loop.watch(socket, Interest::NONE, |_, _| Ok(())).unwrap();
    let owned = Channel::new(peer).unwrap();
    event_loop.set_interest(watched, Interest::WRITABLE).unwrap();
    event_loop.name_channel(watched, "watched");
    owned.set_name("owned");
    let mut channels = event_loop.dump().channels;
    channels.sort_by_key(|channel| channel.location.line());
    let observed = channels.iter().map(|channel| (channel.name.as_deref().unwrap(), channel.fd));
    assert_eq!(Vec::from_iter(observed), [("watched", fds[0]), ("owned", fds[1])]);
    assert_eq!(channels[0].interest, Interest::WRITABLE);
    (first..).zip(channels).for_each(|(line, channel)| assert_location(channel.location, line));
}

#[test]
fn reused_slot_does_not_inherit_the_name() {
    let event_loop = create_real_loop();
    let finished = event_loop.spawn(async {}).named("old");
    let timer = event_loop.run_after(HOUR, |_| {});
    event_loop.name_timer(timer, "old");
    event_loop.cancel(timer);
    Channel::new(create_socket_pair().0).unwrap().set_name("old");
    event_loop.run_iterations(1);
    event_loop.spawn(sleep(HOUR));
    let _channel = Channel::new(create_socket_pair().0).unwrap();
    finished.named("old");
    event_loop.run_iterations(1);
    let dump = event_loop.dump();
    assert_eq!([&dump.tasks[0].name, &dump.timers[0].name, &dump.channels[0].name], [&None; 3]);
}

#[test]
fn printed_dump_groups_identical_entries() {
    let event_loop = create_virtual_loop();
    for n in 1..=731 {
        event_loop.spawn(sleep(ms(n))).named("sleeper");
    }
    let line = line!() - 2;
    let channel = Channel::new(create_socket_pair().0).unwrap();
    channel.set_name("reader");
    event_loop.run_iterations(2);
    let table = event_loop.dump().to_string();
    let has_row =
        |substrings: &[&str]| table.lines().any(|row| substrings.iter().all(|w| row.contains(w)));
    let location = format!("{}:{line}", file!());
    assert!(table.lines().count() < 10, "{table}");
    assert!(has_row(&["731", "task", "sleeper", &location]), "{table}");
    assert!(has_row(&["731", "timer", &location]), "{table}");
    assert!(has_row(&["channel", "reader", &channel.get_ref().as_raw_fd().to_string()]), "{table}");
}

const THRESHOLD: Duration = ms(10);

/// Returns a loop and a receiver for its stall reports.
fn create_stall_reporting_loop(threshold: Duration) -> (TestLoop, mpsc::Receiver<Stall>) {
    let (tx, rx) = mpsc::channel();
    let builder = EventLoop::builder().stall_threshold(threshold);
    (TestLoop::new(builder.on_stall(move |stall| _ = tx.send(*stall))), rx)
}

#[test]
fn slow_callbacks_and_polls_are_reported_with_line_and_duration() {
    fn block_thread() {
        thread::sleep(THRESHOLD * 2);
    }
    let (event_loop, stalls) = create_stall_reporting_loop(THRESHOLD);
    let file = create_temp_file(b"");
    let slow = |_: &EventLoop, file: &Channel<_>| {
        block_thread();
        file.disable_reading()
    };
    let first = line!() + 1;
    event_loop.watch(file, Interest::READABLE, slow).unwrap();
    event_loop.run_after(Duration::ZERO, |_| block_thread());
    event_loop.queue_in_loop(|_| block_thread());
    event_loop.spawn(async { block_thread() });
    event_loop.run_iterations(1);
    event_loop.block_on(async { block_thread() });
    let stalls: Vec<_> = stalls.try_iter().filter(|stall| stall.finished).collect();
    let kinds: Vec<_> = stalls.iter().map(|stall| stall.kind).collect();
    assert_eq!(kinds, [Kind::Channel, Kind::Timer, Kind::Call, Kind::Task, Kind::Task]);
    for (offset, stall) in [0, 1, 2, 3, 5].into_iter().zip(stalls) {
        assert_location(stall.location, first + offset);
        assert!(stall.duration >= THRESHOLD * 2);
        assert!(stall.to_string().contains(file!()), "{stall}");
    }
}

#[test]
fn blocking_callback_is_reported_once_while_it_blocks_and_again_when_it_returns() {
    let (event_loop, stalls) = create_stall_reporting_loop(THRESHOLD);
    let stalls = std::rc::Rc::new(stalls);
    for _ in 0..2 {
        // The monitor thread must detect that the loop has resumed after a long wait.
        event_loop.turn(Some(THRESHOLD * 5)).unwrap();
        let (reports, observed) = (stalls.clone(), Log::new());
        let blocking_call = move |_: &EventLoop| {
            observed.push(reports.recv().unwrap());
            thread::sleep(THRESHOLD * 4);
        };
        let line = line!() + 1;
        event_loop.queue_in_loop(blocking_call);
        event_loop.run_iterations(1);
        let (during, after) = (observed.take_single(), stalls.recv().unwrap());
        assert!(!during.finished && during.duration >= THRESHOLD);
        assert!(after.finished && after.duration > during.duration);
        assert_location(during.location, line);
    }
}

#[test]
fn waiting_and_many_short_callbacks_are_not_stalls() {
    // A callback that is preempted for longer than the threshold is a stall.
    assert_best_at_most(0, || {
        let (event_loop, stalls) = create_stall_reporting_loop(ms(400));
        (0..250).for_each(|_| event_loop.queue_in_loop(|_| thread::sleep(ms(2))));
        event_loop.run_iterations(1);
        event_loop.block_on(sleep(ms(500)));
        thread::sleep(ms(500));
        drop(event_loop);
        stalls.try_iter().count()
    });
}

#[test]
fn stalls_are_measured_on_the_real_clock_under_virtual_time() {
    let recorded = Arc::new(Mutex::new(Vec::new()));
    let observed = recorded.clone();
    let builder = EventLoop::builder().virtual_time(true).stall_threshold(THRESHOLD);
    let builder = builder.on_stall(move |stall| observed.lock().unwrap().push(stall.duration));
    let event_loop = TestLoop::new(builder);
    event_loop.queue_in_loop(|event_loop| event_loop.advance(HOUR));
    event_loop.queue_in_loop(|_| thread::sleep(THRESHOLD * 2));
    event_loop.run_iterations(1);
    let durations = recorded.lock().unwrap().clone();
    assert!(!durations.is_empty() && durations.iter().all(|duration| *duration < HOUR));
}

#[test]
fn panicking_stall_handler_does_not_skip_callbacks() {
    let builder = EventLoop::builder().stall_threshold(ms(1)).on_stall(|_| panic!("handler"));
    let event_loop = TestLoop::new(builder);
    let (_failures, call_count) = (event_loop.collect_failures(), leak_cell(0));
    for _ in 0..2 {
        event_loop.queue_in_loop(|_| thread::sleep(ms(3) * increment(call_count)));
    }
    event_loop.run_iterations(1);
    assert_eq!(call_count.get(), 2);
}

#[test]
fn zero_stall_threshold_is_rejected() {
    let error = EventLoop::builder().stall_threshold(Duration::ZERO).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().contains("threshold"), "{error}");
}
