//! The loop waits inside tokio's poller, and every source of work ends that wait.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use handbell::{EventLoop, Interest, time};
use tokio::sync::oneshot;

use crate::MILLISECOND;
use crate::common::{assert_any_attempt, start_watchdog};
use crate::nested::enter_nested_iteration;
use crate::support::{Result, create_builder, run_test, run_test_on};

#[test]
fn a_tokio_task_that_gives_the_loop_work_ends_the_wait() -> Result {
    let _watchdog = start_watchdog();
    let actions: [fn(&EventLoop); 5] = [
        EventLoop::quit,
        |event_loop| event_loop.queue_in_loop(EventLoop::quit),
        |event_loop| _ = event_loop.run_after(MILLISECOND, EventLoop::quit),
        |event_loop| _ = event_loop.spawn(async { EventLoop::with_current(EventLoop::quit) }),
        |event_loop| event_loop.remote().quit(),
    ];
    let event_loop = create_builder().build()?;
    for action in actions {
        event_loop.tokio_handle().unwrap().spawn(async move {
            tokio::time::sleep(2 * MILLISECOND).await;
            EventLoop::with_current(action);
        });
        event_loop.run()?;
    }
    Ok(())
}

#[test]
fn another_thread_ends_the_wait_through_either_runtime() -> Result {
    run_test(async |event_loop| {
        for index in 0..200 {
            let (sender, receiver) = oneshot::channel();
            let (remote, handle) =
                (event_loop.remote(), event_loop.tokio_handle().unwrap().clone());
            let thread = thread::spawn(move || match index % 3 {
                0 => sender.send(index).unwrap(),
                1 => remote.run_in_loop(move |_| sender.send(index).unwrap()).unwrap(),
                _ => drop(handle.spawn(async move { sender.send(index) })),
            });
            assert_eq!(receiver.await?, index);
            thread.join().unwrap();
        }
        Ok(())
    })
}

#[test]
fn tokio_blocking_jobs_end_the_wait() -> Result {
    run_test(async |_| {
        tokio::task::spawn_blocking(|| thread::sleep(5 * MILLISECOND)).await?;
        Ok(())
    })
}

#[test]
fn a_level_triggered_channel_is_reported_until_it_is_drained() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().build()?;
    let (mut writer, reader) = UnixStream::pair()?;
    writer.write_all(&[0; 100])?;
    let read_count = Rc::new(Cell::new(0));
    let counter = Rc::clone(&read_count);
    event_loop.watch(reader, Interest::READABLE, move |event_loop, reader| {
        counter.set(counter.get() + reader.try_read(&mut [0])?);
        if counter.get() == 100 {
            event_loop.quit();
        }
        Ok(())
    })?;
    event_loop.run()?;
    assert_eq!(read_count.get(), 100);
    Ok(())
}

#[test]
fn turn_returns_after_its_timeout() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().build()?;
    let start = Instant::now();
    event_loop.turn(Some(5 * MILLISECOND))?;
    assert!(start.elapsed() >= 5 * MILLISECOND);
    Ok(())
}

#[test]
fn an_idle_loop_makes_no_periodic_wakeups() {
    let count_wakeups_and_iterations = || {
        run_test_on(create_builder(), async |event_loop| {
            tokio::spawn(tokio::time::sleep(Duration::from_secs(3600)));
            time::sleep(5 * MILLISECOND).await;
            let before = event_loop.stats();
            time::sleep(200 * MILLISECOND).await;
            let after = event_loop.stats();
            (after.wakeups - before.wakeups, after.turns - before.turns)
        })
    };
    assert_any_attempt(count_wakeups_and_iterations, |counts| matches!(counts, (..=2, 1)));
}

/// tokio's timers would round every sleep up to a millisecond.
#[test]
#[cfg(target_os = "linux")]
fn timers_keep_a_resolution_below_one_millisecond() -> Result {
    run_test(async |_| {
        let mut shortest = Duration::MAX;
        for _ in 0..200 {
            let start = Instant::now();
            time::sleep(Duration::from_micros(100)).await;
            shortest = shortest.min(start.elapsed());
        }
        assert!((Duration::from_micros(100)..MILLISECOND / 2).contains(&shortest), "{shortest:?}");
        Ok(())
    })
}

/// tokio polls its poller once in 61 tasks, and neither runtime's eventfd is written.
#[test]
#[cfg(target_os = "linux")]
fn a_round_trip_to_a_tokio_task_needs_no_system_call() {
    crate::common::run_in_subprocess(|| {
        let event_loop = create_builder().build().unwrap();
        let run_round_trips = || {
            event_loop.block_on(async {
                for _ in 0..1000 {
                    tokio::spawn(async {}).await.unwrap();
                }
            });
        };
        let calls = crate::common::count_system_calls(run_round_trips);
        assert!(calls.values().sum::<usize>() <= 100, "{calls:?}");
    });
}

/// The loop runs the task that tokio wakes without leaving tokio's wait.
#[test]
fn work_from_a_task_that_tokio_wakes_is_not_lost() -> Result {
    run_test(async |event_loop| {
        enter_nested_iteration().await;
        time::sleep(MILLISECOND).await;

        enter_nested_iteration().await;
        let (sender, receiver) = oneshot::channel();
        let remote = event_loop.remote();
        thread::spawn(move || remote.run_in_loop(|_| sender.send(()).unwrap()));
        receiver.await?;

        enter_nested_iteration().await;
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let hook_sender = sender.clone();
        event_loop.on_failure(move |_, _| sender.send("failure").unwrap());
        event_loop.queue_in_loop(|_| panic!("expected"));
        assert_eq!(receiver.recv().await, Some("failure"));

        enter_nested_iteration().await;
        event_loop.before_sleep(move |_| _ = hook_sender.send("hook"));
        assert_eq!(receiver.recv().await, Some("hook"));
        Ok(())
    })
}

#[test]
fn run_turn_and_block_on_return_for_a_task_that_tokio_wakes() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().build()?;
    let sleep = async || tokio::spawn(tokio::time::sleep(2 * MILLISECOND)).await.unwrap();

    event_loop.spawn(async move {
        sleep().await;
        EventLoop::with_current(EventLoop::quit);
    });
    event_loop.run()?;

    let task = event_loop.spawn(sleep());
    while !task.is_finished() {
        event_loop.turn(None)?;
    }

    let panic_after_sleep = async {
        sleep().await;
        panic!("expected");
    };
    assert!(catch_unwind(AssertUnwindSafe(|| event_loop.block_on(panic_after_sleep))).is_err());
    Ok(())
}
