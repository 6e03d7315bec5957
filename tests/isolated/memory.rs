//! Allocations in steady state, and memory after a burst.

use std::future::{pending, poll_fn};
use std::io::{Read, Write};
use std::task::Poll;
use std::thread;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{StreamExt, poll};
use handbell::task::{TaskGroup, yield_now};
use handbell::time::{sleep, timeout};
use handbell::{Channel, EventLoop, Interest};

use crate::common::{count_allocations, get_live_bytes, run_in_subprocess};
use crate::support::*;

const ROUNDS: u64 = 1000;

/// Counts the allocations in `ROUNDS` calls of `step`, after a warm-up of the same length.
fn count_steady_allocations(mut step: impl FnMut()) -> u64 {
    let mut rounds = || count_allocations(|| (0..ROUNDS).for_each(|_| step()));
    rounds();
    rounds()
}

#[test]
fn spawn_and_join_allocate_only_for_a_large_future() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let step =
            || assert_eq!(event_loop.block_on(event_loop.spawn(async { [7; 20] })).unwrap()[0], 7);
        assert_eq!(count_steady_allocations(step), 0);
        let step = || {
            assert_eq!(event_loop.block_on(event_loop.spawn(async { [7; 2000] })).unwrap()[0], 7)
        };
        assert_eq!(count_steady_allocations(step), 0);
        let step = || {
            assert_eq!(event_loop.block_on(event_loop.spawn(async { [7; 5000] })).unwrap()[0], 7)
        };
        assert_eq!(count_steady_allocations(step), ROUNDS);
    });
}

#[test]
fn iterations_yields_and_wakes_do_not_allocate() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let waker = leak_cell(None);
        event_loop.spawn(poll_fn(|cx| {
            waker.set(Some(cx.waker().clone()));
            Poll::<()>::Pending
        }));
        event_loop.run_iterations(1);
        let step = || {
            waker.take().unwrap().wake();
            event_loop.block_on(yield_now());
        };
        assert_eq!(count_steady_allocations(step), 0);
    });
}

#[test]
fn sleeps_timeouts_and_periodic_timers_do_not_allocate() {
    run_in_subprocess(|| {
        for create_loop in [create_real_loop, create_virtual_loop] {
            let event_loop = create_loop();
            let duration = Duration::from_micros(20);
            event_loop.run_every(duration, |_, _| {});
            assert_eq!(
                count_steady_allocations(|| event_loop
                    .block_on(timeout(HOUR, sleep(duration)))
                    .unwrap()),
                0
            );
        }
    });
}

#[test]
fn fd_events_do_not_allocate_with_a_callback_or_a_waker() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let (socket, peer) = create_socket_pair();
        event_loop
            .watch(peer, Interest::READABLE, |_, peer| {
                peer.try_read(&mut [0])?;
                peer.try_write(b"y").map(drop)
            })
            .unwrap();
        let socket = Channel::new(socket).unwrap();
        let step = || {
            socket.get_ref().write_all(b"x").unwrap();
            event_loop.block_on(socket.read_with(|mut socket| socket.read(&mut [0]))).unwrap();
        };
        assert_eq!(count_steady_allocations(step), 0);
    });
}

#[test]
fn small_calls_do_not_allocate_on_either_thread() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let words = [1usize, 2];
        let call = move |event_loop: &EventLoop| {
            std::hint::black_box(words);
            event_loop.quit();
        };
        let local = || {
            event_loop.queue_in_loop(call);
            event_loop.run().unwrap();
        };
        assert_eq!(count_steady_allocations(local), 0);

        let (remote, barrier) = (event_loop.remote(), std::sync::Barrier::new(2));
        thread::scope(|scope| {
            let sender = scope.spawn(|| {
                drop(std::hint::black_box(Box::new(0)));
                count_steady_allocations(|| {
                    remote.queue_in_loop(call).unwrap();
                    barrier.wait();
                })
            });
            let received = count_steady_allocations(|| {
                event_loop.run().unwrap();
                barrier.wait();
            });
            assert_eq!((sender.join().unwrap(), received), (0, 0));
        });
    });
}

#[test]
fn small_one_shot_timers_do_not_allocate() {
    run_in_subprocess(|| {
        let (event_loop, fired) = (create_real_loop(), leak_cell(0));
        let step = || {
            assert!(event_loop.cancel(event_loop.run_after(HOUR, move |_| _ = increment(fired))));
            event_loop.run_after(Duration::ZERO, move |_| _ = increment(fired));
            event_loop.run_iterations(1);
        };
        assert_eq!(count_steady_allocations(step), 0);
        assert_eq!(u64::from(fired.get()), 2 * ROUNDS);
    });
}

#[test]
fn remote_spawn_allocates_only_its_handle() {
    run_in_subprocess(|| {
        let (event_loop, word) = (create_real_loop(), 7usize);
        let remote = event_loop.remote();
        let step = || {
            assert_eq!(
                event_loop.block_on(remote.spawn(move || async move { word }).unwrap()).unwrap(),
                7
            );
        };
        assert_eq!(count_steady_allocations(step), ROUNDS);
    });
}

#[test]
fn sleeping_task_holds_at_most_150_bytes() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let before = get_live_bytes();
        for _ in 0..100_000 {
            event_loop.spawn(async { sleep(HOUR).await });
        }
        event_loop.run_until(|| event_loop.stats().timers == 100_000);
        let bytes_per_task = (get_live_bytes() - before) / 100_000;
        assert!(bytes_per_task <= 150, "{bytes_per_task} bytes per task");
    });
}

/// Asserts that `rounds` calls of `step`, after a warm-up, retain at most 4 KiB on this thread.
#[track_caller]
fn assert_no_growth(rounds: u32, mut step: impl FnMut()) {
    (0..100).for_each(|_| step());
    let before = get_live_bytes();
    (0..rounds).for_each(|_| step());
    let growth = get_live_bytes() - before;
    assert!(growth <= 4096, "grew by {growth} bytes");
}

#[test]
fn million_cancelled_timers_do_not_grow_the_heap() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        assert_no_growth(1_000_000, || {
            assert!(event_loop.cancel(event_loop.run_after(HOUR, |_| {})))
        });
        let (remote, id) = (event_loop.remote(), event_loop.run_after(HOUR, |_| {}));
        assert_no_growth(10_000, || assert!(event_loop.reschedule(id, event_loop.now() + HOUR)));
        assert_no_growth(10_000, || {
            remote.cancel(remote.run_after(HOUR, |_| {}).unwrap()).unwrap();
            remote.run_after(Duration::ZERO, |_| {}).unwrap();
            event_loop.run_iterations(1);
        });
    });
}

#[test]
fn cancelled_waits_on_an_idle_channel_do_not_grow_the_heap() {
    run_in_subprocess(|| {
        let event_loop = create_virtual_loop();
        let (socket, _far) = create_socket_pair();
        let socket = std::rc::Rc::new(Channel::new(socket).unwrap());
        assert_no_growth(5000, || {
            // A combinator such as this one gives each future a new waker.
            let mut wait = FuturesUnordered::from_iter([socket.readable()]);
            assert!(event_loop.block_on(async { poll!(wait.next()) }).is_pending());
        });
        assert_no_growth(5000, || {
            let socket = socket.clone();
            let task = event_loop.spawn(async move { timeout(ms(1), socket.readable()).await });
            assert!(event_loop.block_on(task).unwrap().is_err());
        });
    });
}

#[test]
fn wakers_of_cancelled_polls_on_an_idle_channel_do_not_accumulate() {
    run_in_subprocess(|| {
        let event_loop = create_virtual_loop();
        let (socket, _far) = create_socket_pair();
        let socket = Channel::new(socket).unwrap();
        let before = get_live_bytes();
        for _ in 0..5000 {
            let mut wait = FuturesUnordered::from_iter([poll_fn(|cx| socket.poll_readable(cx))]);
            assert!(event_loop.block_on(timeout(ms(100), wait.next())).is_err());
        }
        let growth = get_live_bytes() - before;
        assert!(growth < 64 << 10, "grew by {growth} bytes");
    });
}

#[test]
fn wakes_for_a_loop_that_is_not_running_do_not_grow_the_heap() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let waker = event_loop.block_on(event_loop.spawn(get_current_waker())).unwrap();
        event_loop.spawn(pending::<()>());
        assert_no_growth(100_000, || waker.wake_by_ref());
        let other = thread::spawn(move || {
            drop(std::hint::black_box(Box::new(0)));
            assert_no_growth(100_000, || waker.wake_by_ref());
        });
        other.join().unwrap();
    });
}

#[test]
fn dropped_loop_frees_everything() {
    run_in_subprocess(|| {
        assert_no_growth(300, || {
            let event_loop = EventLoop::new().unwrap();
            let (socket, peer) = create_socket_pair();
            let socket = Channel::new(socket).unwrap();
            event_loop.watch(peer, Interest::READABLE, |_, _| Ok(())).unwrap();
            let mut group = TaskGroup::new();
            group.spawn(async move { timeout(HOUR, socket.readable()).await });
            event_loop.spawn(async move { group.join_next().await }).named("joiner");
            let remote = event_loop.remote();
            let _handle = remote.spawn(pending::<()>);
            event_loop.block_on(yield_now());
            event_loop.remote().queue_in_loop(move |_| drop(remote)).unwrap();
        });
    });
}

const BURST: u64 = 50_000;

/// Asserts that the loop frees the memory that `burst` allocated while it then runs `delay`, although
/// the newest task and timer stay alive.
#[track_caller]
fn assert_shrinks(burst: impl FnOnce(&TestLoop), delay: impl Future) {
    let event_loop = create_real_loop();
    let before = get_live_bytes();
    burst(&event_loop);
    event_loop.spawn(sleep(HOUR));
    let peak = get_live_bytes() - before;
    // One run, because the loop also shrinks when it returns.
    let after = event_loop.block_on(async {
        // The delay starts after the burst, whose duration depends on the machine.
        while let stats = event_loop.stats()
            && stats.tasks + stats.timers + stats.queued > 2
        {
            sleep(ms(10)).await;
        }
        delay.await;
        get_live_bytes() - before
    });
    assert!(peak > 1 << 20 && after < 256 << 10, "{peak} bytes at the peak, {after} after");
}

async fn stay_idle() {
    sleep(ms(2500)).await;
}

fn spawn_sleeping_tasks(event_loop: &TestLoop) {
    for n in 0..BURST {
        event_loop.spawn(sleep(ms(n % 20)));
    }
}

#[test]
fn memory_shrinks_after_a_burst_of_tasks() {
    run_in_subprocess(|| assert_shrinks(spawn_sleeping_tasks, stay_idle()));
}

#[test]
fn memory_shrinks_after_a_burst_of_timers_and_calls() {
    let burst = |event_loop: &TestLoop| {
        let remote = event_loop.remote();
        for _ in 0..BURST {
            event_loop.run_after(ms(1), |_| {});
            event_loop.queue_in_loop(|_| {});
            remote.queue_in_loop(|_| {}).unwrap();
            remote.run_after(ms(1), |_| {}).unwrap();
        }
    };
    run_in_subprocess(|| assert_shrinks(burst, stay_idle()));
}

#[test]
fn memory_shrinks_on_a_loop_that_never_sleeps() {
    let burst = |event_loop: &TestLoop| {
        // A regular file is always readable.
        event_loop.watch(create_temp_file(b""), Interest::READABLE, |_, _| Ok(())).unwrap();
        spawn_sleeping_tasks(event_loop);
    };
    // Such a loop checks once in 256 iterations, and starts to shrink 500 ms later.
    let run_slow_iterations = async {
        for _ in 0..1000 {
            thread::sleep(ms(1));
            yield_now().await;
        }
    };
    run_in_subprocess(|| assert_shrinks(burst, run_slow_iterations));
}

#[test]
fn group_shrinks_as_it_is_drained() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let before = get_live_bytes();
        let mut group = TaskGroup::new();
        (0..BURST).for_each(|_| group.spawn(async {}));
        event_loop.block_on(async { while group.join_next().await.is_some() {} });
        event_loop.run_for(ms(2500));
        let after = get_live_bytes() - before;
        assert!(after < 256 << 10, "{after} bytes");
    });
}

#[test]
fn dropped_loop_releases_the_records_of_budget_refusals() {
    run_in_subprocess(|| {
        let spend_budget = |unit_count| {
            handbell::block_on(async {
                for _ in 0..unit_count {
                    handbell::task::consume_budget().await;
                }
            });
        };
        spend_budget(1);
        // With 257, the last operation is one that was refused in the previous poll.
        for unit_count in 250..260 {
            let before = get_live_bytes();
            spend_budget(unit_count);
            assert_eq!(get_live_bytes(), before, "unit_count={unit_count}");
        }
    });
}
