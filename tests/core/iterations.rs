//! Running, quitting, the phases of an iteration, and fairness between sources.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use handbell::task::yield_now;
use handbell::time::{interval, sleep, sleep_until};
use handbell::{Channel, EventLoop, Interest};

use crate::common::assert_best_at_most;
use crate::support::*;

#[test]
fn iteration_runs_channels_then_timers_then_calls_then_tasks() {
    let event_loop = create_real_loop();
    let log = Log::new();
    event_loop.spawn(async move { log.push("task") });
    event_loop.queue_in_loop(move |_| log.push("call"));
    event_loop.run_after(Duration::ZERO, move |_| log.push("timer"));
    event_loop
        .watch(create_readable_pair().0, Interest::READABLE, move |_, socket| {
            log.push("channel");
            socket.close();
            Ok(())
        })
        .unwrap();
    assert_eq!(log.len(), 0);
    event_loop.turn(None).unwrap();
    assert_eq!(log.take(), ["channel", "timer", "call", "task"]);
    event_loop.assert_clean();
}

#[test]
fn call_or_quit_before_run_takes_effect_immediately() {
    let event_loop = create_real_loop();
    event_loop.queue_in_loop(|event_loop| event_loop.quit());
    event_loop.run().unwrap();
    event_loop.quit();
    event_loop.run().unwrap();
    event_loop.remote().quit();
    event_loop.run().unwrap();
}

#[test]
fn early_quit_survives_iterations_and_block_on_and_ends_only_one_run() {
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    event_loop.quit();
    event_loop.quit();
    event_loop.run_iterations(2);
    event_loop.block_on(sleep(ms(5)));
    event_loop.run().unwrap();
    event_loop.run_for(ms(5));
    assert_eq!(event_loop.now(), start + ms(10));
}

#[test]
fn pending_quit_does_not_make_block_on_spin() {
    let event_loop = create_real_loop();
    event_loop.quit();
    event_loop.block_on(sleep(ms(20)));
    assert!(event_loop.stats().turns <= 5);
}

#[test]
fn consumed_quit_leaves_no_pending_work() {
    let event_loop = create_real_loop();
    event_loop.run_for(ms(1));
    assert_eq!(event_loop.next_timeout(), None);
}

#[test]
fn quit_lets_the_iteration_finish() {
    let event_loop = create_virtual_loop();
    let log = Log::new();
    event_loop.run_after(ms(1), |event_loop| event_loop.quit());
    event_loop.run_after(ms(1), move |_| log.push("timer"));
    event_loop.run().unwrap();
    assert_eq!(log.take(), ["timer"]);
}

#[test]
fn calls_run_in_order_and_a_call_that_queues_another_does_not_block() {
    let event_loop = create_real_loop();
    let log = Log::new();
    for n in 0..5000 {
        event_loop.queue_in_loop(move |event_loop| {
            log.push(n);
            event_loop.queue_in_loop(move |_| log.push(5000 + n));
        });
    }
    event_loop.run_until(|| log.len() == 10_000);
    assert_eq!(log.take(), Vec::from_iter(0..10_000));
}

#[test]
fn idle_iteration_waits_for_its_whole_timeout() {
    let event_loop = create_real_loop();
    for timeout in [Duration::from_micros(200), ms(10)] {
        let start = Instant::now();
        event_loop.turn(Some(timeout)).unwrap();
        assert!(start.elapsed() >= timeout);
    }
}

#[test]
fn idle_loop_makes_no_wake_ups() {
    for busy_poll in [Duration::ZERO, Duration::from_micros(100)] {
        assert_best_at_most(1, || {
            let builder = EventLoop::builder().busy_poll(busy_poll).stall_threshold(ms(5000));
            let event_loop = TestLoop::new(builder);
            let (socket, _far) = create_socket_pair();
            event_loop.watch(socket, Interest::READABLE, |_, _| panic!("idle")).unwrap();
            event_loop.spawn(sleep(HOUR));
            event_loop.cancel(event_loop.run_after(ms(20), |_| panic!("cancelled")));
            event_loop.run_iterations(1);
            let (before, remote) = (event_loop.stats().turns, event_loop.remote());
            let other = std::thread::spawn(move || {
                std::thread::sleep(ms(100));
                remote.quit();
            });
            event_loop.run().unwrap();
            other.join().unwrap();
            let stats = event_loop.stats();
            assert!(stats.turns - before <= 1, "{stats:?}");
            stats.wakeups
        });
    }
}

#[test]
fn distant_timer_takes_one_wake_up() {
    assert_best_at_most(1, || {
        let event_loop = create_real_loop();
        assert_eq!(event_loop.run_for(ms(300)), 1);
        event_loop.stats().wakeups
    });
}

#[test]
fn busy_poll_serves_fds_and_other_threads_while_it_spins() {
    let event_loop = TestLoop::new(EventLoop::builder().busy_poll(HOUR));
    let (socket, mut peer) = create_socket_pair();
    let remote = event_loop.remote();
    let other = std::thread::spawn(move || {
        peer.write_all(b"x").unwrap();
        peer.read_exact(&mut [0]).unwrap();
        remote.quit();
    });
    event_loop
        .watch(socket, Interest::READABLE, |_, socket| {
            socket.try_write(b"y")?;
            socket.disable_reading()
        })
        .unwrap();
    event_loop.run().unwrap();
    other.join().unwrap();
    event_loop.turn(Some(ms(1))).unwrap();
    event_loop.block_on(sleep(ms(1)));
}

/// Calls `start_load`, then asserts that a timer, an fd callback and a remote spawn still run.
fn assert_starves_nothing(start_load: impl FnOnce(&EventLoop)) {
    let event_loop = create_real_loop();
    start_load(&event_loop);
    event_loop.run_iterations(2);
    let (socket, mut peer) = create_socket_pair();
    event_loop.run_after(ms(2), move |_| peer.write_all(b"x").unwrap());
    event_loop
        .watch(socket, Interest::READABLE, |event_loop, socket| {
            socket.close();
            let remote = event_loop.remote();
            let quit = || async { EventLoop::with_current(EventLoop::quit) };
            std::thread::spawn(move || drop(remote.spawn(quit))).join().unwrap();
            Ok(())
        })
        .unwrap();
    event_loop.run().unwrap();
}

/// Returns a function that spawns a task which runs `step` in an infinite loop.
fn spawn_repeating(mut step: impl AsyncFnMut() + 'static) -> impl FnOnce(&EventLoop) {
    |event_loop| {
        event_loop.spawn(async move {
            loop {
                step().await;
            }
        });
    }
}

#[test]
fn task_that_yields_forever_starves_nothing() {
    assert_starves_nothing(spawn_repeating(async || yield_now().await));
}

#[test]
fn task_that_wakes_itself_forever_starves_nothing() {
    assert_starves_nothing(spawn_repeating(async || {
        get_current_waker().await.wake();
        futures::pending!();
    }));
}

#[test]
fn task_that_respawns_itself_starves_nothing() {
    fn respawn() {
        handbell::spawn(async { respawn() });
    }
    assert_starves_nothing(|_| respawn());
}

#[test]
fn task_that_spawns_and_joins_forever_starves_nothing() {
    assert_starves_nothing(spawn_repeating(async || handbell::spawn(async {}).await.unwrap()));
}

#[test]
fn task_that_reads_an_endless_fd_starves_nothing() {
    assert_starves_nothing(|event_loop| {
        let zero = Channel::new(std::fs::File::open("/dev/zero").unwrap()).unwrap();
        spawn_repeating(async move || {
            zero.read_with(|mut zero| zero.read_exact(&mut [0])).await.unwrap()
        })(event_loop)
    });
}

#[test]
fn task_that_loops_on_readable_or_writable_starves_nothing() {
    assert_starves_nothing(|event_loop| {
        let [input, output] =
            [create_readable_pair().0, create_socket_pair().0].map(|fd| Channel::new(fd).unwrap());
        spawn_repeating(async move || input.readable().await.unwrap())(event_loop);
        spawn_repeating(async move || output.writable().await.unwrap())(event_loop);
    });
}

#[test]
fn task_that_loops_on_a_closed_channel_starves_nothing() {
    assert_starves_nothing(|event_loop| {
        let closed = || Channel::new(create_socket_pair().0).inspect(Channel::close).unwrap();
        let (first, second) = (closed(), closed());
        spawn_repeating(async move || drop(first.readable().await))(event_loop);
        spawn_repeating(async move || drop(second.read_with(|_| Ok(())).await))(event_loop);
    });
}

#[test]
fn task_that_loops_on_expired_timers_starves_nothing() {
    let past = Instant::now() - ms(1);
    assert_starves_nothing(spawn_repeating(async move || sleep_until(past).await));
    let mut elapsed = sleep_until(past);
    assert_starves_nothing(spawn_repeating(async move || (&mut elapsed).await));
    let mut ticker = interval(Duration::from_nanos(1));
    ticker.set_missed_tick_behavior(handbell::time::MissedTickBehavior::Burst);
    assert_starves_nothing(spawn_repeating(async move || _ = ticker.tick().await));
    let expired = || handbell::time::timeout(Duration::ZERO, std::future::pending::<()>());
    assert_starves_nothing(spawn_repeating(async move || _ = expired().await));
}

#[test]
fn call_that_queues_itself_starves_nothing() {
    fn requeue(event_loop: &EventLoop) {
        event_loop.queue_in_loop(requeue);
    }
    fn requeue_through_remote(event_loop: &EventLoop) {
        let remote = event_loop.remote();
        assert_eq!(remote.queue_in_loop(requeue_through_remote).is_err(), remote.is_stopped());
    }
    assert_starves_nothing(requeue);
    assert_starves_nothing(requeue_through_remote);
}

#[test]
fn always_ready_callbacks_and_the_shortest_period_starve_nothing() {
    assert_starves_nothing(|event_loop| {
        event_loop.watch(create_temp_file(b""), Interest::READABLE, |_, _| Ok(())).unwrap();
        event_loop.watch(create_readable_pair().0, Interest::READABLE, |_, _| Ok(())).unwrap();
        event_loop.run_every(Duration::from_nanos(1), |_, _| {});
    });
}

#[test]
fn future_passed_to_block_on_starves_nothing() {
    let event_loop = create_real_loop();
    let file = Channel::new(create_temp_file(b"")).unwrap();
    let task = event_loop.spawn(sleep(ms(2)));
    event_loop.block_on(async {
        while !task.is_finished() {
            file.readable().await.unwrap();
        }
    });
}

#[test]
fn second_loop_on_a_thread_is_rejected_until_the_first_is_dropped() {
    let event_loop = create_virtual_loop();
    let error = EventLoop::new().unwrap_err();
    assert!(error.to_string().contains("thread"), "{error}");
    event_loop.block_on(async { handbell::spawn(sleep(HOUR)).await }).unwrap();
    drop(event_loop);
    assert!(EventLoop::new().is_ok());
}

#[test]
fn using_the_current_loop_without_one_panics_at_the_callers_line() {
    assert_eq!(EventLoop::try_with_current(|_| ()), None);
    assert_panics_here("on this thread", || EventLoop::with_current(|_| ()));
    assert_panics_here("on this thread", || handbell::spawn(async {}));
    let mut group = handbell::task::TaskGroup::new();
    assert_panics_here("on this thread", || group.spawn(async {}));
    assert!(group.is_empty());
}

#[test]
fn nested_run_panics_at_the_callers_line_and_leaves_the_loop_usable() {
    fn assert_nested_runs_panic(event_loop: &EventLoop) {
        assert_panics_here("running", || event_loop.run());
        assert_panics_here("running", || event_loop.turn(None));
        assert_panics_here("running", || event_loop.block_on(async {}));
        assert_panics_here("running", || handbell::block_on(async {}));
    }
    let event_loop = create_virtual_loop();
    event_loop.queue_in_loop(assert_nested_runs_panic);
    event_loop.block_on(async {
        assert_nested_runs_panic(&event_loop);
        handbell::spawn(async { EventLoop::with_current(assert_nested_runs_panic) }).await.unwrap();
    });
    event_loop.run_for(HOUR);
    event_loop.assert_clean();
}

#[test]
fn free_block_on_uses_the_threads_loop_or_creates_one() {
    assert_eq!(handbell::block_on(async { handbell::spawn(async { 7 }).await.unwrap() }), 7);
    assert_eq!(EventLoop::try_with_current(|_| ()), None);
    let event_loop = create_virtual_loop();
    let start = event_loop.now();
    handbell::block_on(sleep(HOUR));
    assert_eq!(event_loop.now(), start + HOUR);
}

#[test]
fn loop_can_be_moved_after_it_has_work() {
    let event_loop = create_real_loop();
    let task =
        event_loop.spawn(async { EventLoop::with_current(|event_loop| event_loop.stats().tasks) });
    let moved = Box::new(event_loop);
    assert_eq!(moved.block_on(task).unwrap(), 1);
}
