//! Spawning, joining, aborting and grouping tasks.

use std::cell::Cell;
use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use futures::task::{LocalSpawn, LocalSpawnExt, Spawn, SpawnExt};
use futures::{StreamExt, poll};
use handbell::task::{JoinHandle, TaskGroup, yield_now};
use handbell::time::{sleep, timeout};

use crate::support::*;

#[test]
fn task_that_is_not_send_returns_its_output() {
    let event_loop = create_real_loop();
    let value = Rc::new(7);
    let task = event_loop.spawn(async move {
        yield_now().await;
        value
    });
    assert!(!task.is_finished());
    event_loop.run_until(|| task.is_finished());
    assert_eq!(*event_loop.block_on(task).unwrap(), 7);
    event_loop.assert_clean();
}

#[test]
fn large_and_over_aligned_futures_keep_their_address() {
    #[repr(align(256))]
    struct Aligned([u8; 20_000]);
    let event_loop = create_real_loop();
    let task = event_loop.spawn(async {
        let value = Aligned([9; 20_000]);
        let address = (&raw const value).addr();
        yield_now().await;
        assert_eq!((address % 256, (&raw const value).addr()), (0, address));
        value
    });
    assert_eq!(event_loop.block_on(task).unwrap().0, [9; 20_000]);
}

#[test]
fn tasks_start_in_order_and_a_yield_resumes_in_the_next_iteration() {
    let event_loop = create_real_loop();
    let log = Log::new();
    for name in ["a", "b"] {
        event_loop.spawn(async move {
            log.push(name);
            yield_now().await;
            log.push(name);
        });
    }
    for _ in 0..2 {
        event_loop.turn(None).unwrap();
        assert_eq!(log.take(), ["a", "b"]);
    }
}

#[test]
fn detached_task_keeps_running_and_its_output_is_dropped() {
    let event_loop = create_virtual_loop();
    let dropped = leak_cell(false);
    drop(event_loop.spawn(async {
        sleep(ms(5)).await;
        run_on_drop(|| dropped.set(true))
    }));
    event_loop.run_for(HOUR);
    assert!(dropped.get());
    event_loop.assert_clean();
}

#[test]
fn finished_future_is_dropped_before_the_join_and_its_output_with_the_handle() {
    let event_loop = create_real_loop();
    let (state, output) = (Rc::new(()), Rc::new(()));
    let captured = (state.clone(), output.clone());
    let task = event_loop.spawn(poll_fn(move |_| {
        let _captured = &captured;
        Poll::Ready(captured.1.clone())
    }));
    event_loop.run_iterations(1);
    assert_eq!([&state, &output].map(Rc::strong_count), [1, 2]);
    drop(task);
    assert_eq!(Rc::strong_count(&output), 1);
}

#[test]
fn many_wakes_cause_one_poll() {
    let event_loop = create_real_loop();
    let wakers = Log::new();
    event_loop.spawn(poll_fn(move |cx| {
        wakers.push(cx.waker().clone());
        Poll::<()>::Pending
    }));
    event_loop.run_iterations(3);
    let waker = wakers.take_single();
    (0..10).for_each(|_| waker.wake_by_ref());
    event_loop.run_iterations(3);
    assert!(wakers.take_single().will_wake(&waker));
}

#[test]
fn handle_wakes_the_task_that_polled_it_last() {
    let event_loop = create_virtual_loop();
    let mut task = event_loop.spawn(sleep(ms(5)));
    assert!(Pin::new(&mut task).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    event_loop.block_on(event_loop.spawn(task)).unwrap().unwrap();
}

#[test]
fn abort_drops_the_future_and_cancels_the_join() {
    let event_loop = create_real_loop();
    for iteration_count in [0, 2] {
        let token = Rc::new(());
        let task = event_loop.spawn(hold_forever(token.clone()));
        event_loop.run_iterations(iteration_count);
        task.abort();
        task.abort();
        event_loop.turn(None).unwrap();
        assert!(task.is_finished());
        assert_eq!(Rc::strong_count(&token), 1);
        let error = event_loop.block_on(task).unwrap_err();
        assert!(error.is_cancelled() && !error.is_panic());
    }
    event_loop.assert_clean();
}

#[test]
fn task_aborted_before_its_first_poll_never_runs() {
    let event_loop = create_real_loop();
    let ran = leak_cell(false);
    event_loop.spawn(async { ran.set(true) }).abort();
    event_loop.run_iterations(2);
    assert!(!ran.get());
    event_loop.assert_clean();
}

#[test]
fn abort_of_a_finished_task_keeps_its_output_and_does_not_abort_the_task_in_its_slot() {
    let event_loop = create_virtual_loop();
    let finished = event_loop.spawn(async { 7 });
    event_loop.run_iterations(1);
    let successor = event_loop.spawn(sleep(ms(5)));
    finished.abort();
    assert_eq!(event_loop.block_on(finished).unwrap(), 7);
    event_loop.block_on(successor).unwrap();
}

#[test]
fn task_can_abort_itself() {
    let event_loop = create_real_loop();
    let handle = leak_cell(None::<JoinHandle<()>>);
    handle.set(Some(event_loop.spawn(async {
        let own = handle.take().unwrap();
        own.abort();
        handle.set(Some(own));
        pending().await
    })));
    event_loop.run_iterations(1);
    assert!(event_loop.block_on(handle.take().unwrap()).unwrap_err().is_cancelled());
    event_loop.assert_clean();
}

#[test]
fn task_can_drop_and_inspect_its_own_handle() {
    let event_loop = create_real_loop();
    let (handle, done) = (leak_cell(None::<JoinHandle<()>>), leak_cell(false));
    handle.set(Some(event_loop.spawn(async {
        let mut own = handle.take().unwrap();
        assert!(!own.is_finished() && poll!(&mut own).is_pending());
        drop(own);
        yield_now().await;
        done.set(true);
    })));
    event_loop.run_iterations(3);
    assert!(done.get());
    event_loop.assert_clean();
}

#[test]
fn waking_a_finished_task_has_no_effect() {
    let event_loop = create_virtual_loop();
    let stale = event_loop.block_on(event_loop.spawn(get_current_waker())).unwrap();
    let stale_root = event_loop.block_on(get_current_waker());
    stale.wake_by_ref();
    stale_root.wake_by_ref();
    event_loop.run_iterations(2);
    let start = event_loop.now();
    let successor = event_loop.spawn(sleep(ms(5)));
    stale.wake();
    stale_root.wake();
    event_loop.block_on(successor).unwrap();
    assert_eq!(event_loop.now(), start + ms(5));
    event_loop.assert_clean();
}

#[test]
fn task_that_wakes_itself_as_it_finishes_is_not_polled_again() {
    let event_loop = create_real_loop();
    let polls = leak_cell(0);
    event_loop.spawn(poll_fn(|cx| {
        cx.waker().wake_by_ref();
        handbell::spawn(pending::<()>());
        Poll::Ready(increment(polls))
    }));
    event_loop.run_iterations(3);
    assert_eq!(polls.get(), 1);
}

#[test]
fn handle_that_outlives_its_loop_returns_the_output_or_is_cancelled() {
    let event_loop = create_real_loop();
    let (finished, unfinished) = (event_loop.spawn(async { 7 }), event_loop.spawn(pending::<()>()));
    event_loop.run_iterations(1);
    drop(event_loop);
    let event_loop = create_virtual_loop();
    let unrelated_tasks = [event_loop.spawn(sleep(ms(1))), event_loop.spawn(sleep(ms(1)))];
    unfinished.abort();
    assert_eq!(event_loop.block_on(finished).unwrap(), 7);
    assert!(event_loop.block_on(unfinished).unwrap_err().is_cancelled());
    event_loop.block_on(futures::future::try_join_all(unrelated_tasks)).unwrap();
}

#[test]
fn long_chain_of_joins_needs_no_deep_stack() {
    for finish in [true, false] {
        let event_loop = create_real_loop();
        let mut last = event_loop.spawn(async { 0 });
        for _ in 0..50_000 {
            last = event_loop.spawn(async { last.await.unwrap() + 1 });
        }
        if finish {
            assert_eq!(event_loop.block_on(last).unwrap(), 50_000);
        }
    }
}

#[test]
fn block_on_borrows_from_its_caller_and_leaves_other_tasks_alive() {
    let event_loop = create_virtual_loop();
    let mut text = String::new();
    let slow = event_loop.spawn(sleep(HOUR));
    event_loop.block_on(async {
        sleep(ms(1)).await;
        text.push('x');
    });
    assert_eq!((&*text, slow.is_finished()), ("x", false));
    event_loop.block_on(slow).unwrap();
}

#[test]
fn combinators_with_their_own_wakers_work() {
    let event_loop = create_virtual_loop();
    let sleep_and_spawn = |n| async move {
        sleep(ms(n)).await;
        yield_now().await;
        handbell::spawn(async move { n }).await.unwrap()
    };
    let futures: futures::stream::FuturesUnordered<_> =
        (1..=500).rev().map(sleep_and_spawn).collect();
    assert_eq!(event_loop.block_on(futures.collect::<Vec<_>>()), Vec::from_iter(1..=500));
}

#[test]
fn foreign_executor_inside_a_task_is_not_blocked_by_the_budget() {
    let event_loop = create_real_loop();
    let file = handbell::Channel::new(create_temp_file(b"")).unwrap();
    let finished: Vec<_> = (0..1000).map(|n| event_loop.spawn(async move { n })).collect();
    event_loop.run_until(|| finished.iter().all(JoinHandle::is_finished));
    let sum = event_loop.block_on(event_loop.spawn(async move {
        futures::executor::block_on(async {
            let mut sum = 0;
            for task in finished {
                file.readable().await.unwrap();
                sum += task.await.unwrap();
            }
            sum
        })
    }));
    assert_eq!(sum.unwrap(), 499_500);
}

#[test]
fn group_returns_results_in_completion_order() {
    let event_loop = create_virtual_loop();
    let mut group = TaskGroup::new();
    for n in [30, 10, 20] {
        group.spawn(async move {
            sleep(ms(n)).await;
            n
        });
    }
    assert_eq!((group.len(), group.is_empty()), (3, false));
    event_loop.block_on(async {
        assert!(timeout(ms(5), group.join_next()).await.is_err());
        assert_eq!(group.join_next().await.unwrap().unwrap(), 10);
        sleep(HOUR).await;
        assert_eq!(group.len(), 2);
        assert_eq!(group.join_next().await.unwrap().unwrap(), 20);
        assert_eq!(group.join_next().await.unwrap().unwrap(), 30);
        assert!(group.join_next().await.is_none() && group.is_empty());
    });
    event_loop.assert_clean();
}

#[test]
fn group_aborts_its_tasks_when_dropped() {
    let event_loop = create_real_loop();
    let token = Rc::new(());
    let mut group = TaskGroup::new();
    group.spawn(hold_forever(token.clone()));
    event_loop.run_iterations(1);
    group.spawn(hold_forever(token.clone()));
    drop(group);
    event_loop.turn(None).unwrap();
    assert_eq!(Rc::strong_count(&token), 1);
    event_loop.assert_clean();
}

#[test]
fn group_reports_panics_and_aborts_and_stays_usable() {
    let event_loop = create_real_loop();
    let mut group = TaskGroup::new();
    group.spawn(pending());
    group.spawn(async { panic!("boom") });
    event_loop.block_on(async {
        assert!(group.join_next().await.unwrap().unwrap_err().is_panic());
        group.abort_all();
        assert!(group.join_next().await.unwrap().unwrap_err().is_cancelled());
        group.spawn(async { 7 });
        assert_eq!(group.join_next().await.unwrap().unwrap(), 7);
    });
}

#[test]
fn loop_and_spawner_work_through_the_futures_extensions() {
    let event_loop = create_real_loop();
    let count = Rc::new(Cell::new(0));
    let spawner = event_loop.spawner();
    for local in [&*event_loop as &dyn LocalSpawn, &spawner] {
        assert!(local.status_local().is_ok());
        let count = count.clone();
        local.spawn_local(async move { _ = increment(&count) }).unwrap();
        assert_eq!(event_loop.block_on(local.spawn_local_with_handle(async { 7 }).unwrap()), 7);
    }
    assert_eq!(count.get(), 2);
    let nested = async move { spawner.spawn_local_with_handle(async { 8 }).unwrap().await };
    assert_eq!(event_loop.block_on(event_loop.spawn(nested)).unwrap(), 8);
}

#[test]
fn remote_works_through_the_futures_extensions() {
    let event_loop = create_real_loop();
    let remote = event_loop.remote();
    assert!(remote.status().is_ok());
    let thread_id = async { std::thread::current().id() };
    let handle = std::thread::spawn(move || remote.spawn_with_handle(thread_id)).join().unwrap();
    assert_eq!(event_loop.block_on(handle.unwrap()), std::thread::current().id());
}

#[test]
fn spawners_report_shutdown_after_their_loop_is_dropped() {
    let event_loop = create_real_loop();
    let (spawner, remote) = (event_loop.spawner(), event_loop.remote());
    drop(event_loop);
    let next = create_real_loop();
    assert!(spawner.status_local().unwrap_err().is_shutdown());
    assert!(spawner.spawn_local(async {}).unwrap_err().is_shutdown());
    assert!(remote.status().unwrap_err().is_shutdown());
    assert!(SpawnExt::spawn(&remote, async {}).unwrap_err().is_shutdown());
    next.assert_clean();
}

#[test]
fn try_join_next_returns_finished_tasks_without_waiting() {
    let event_loop = create_real_loop();
    let mut group = TaskGroup::new();
    group.spawn(pending());
    group.spawn(async { 7 });
    assert!(group.try_join_next().is_none());
    event_loop.run_iterations(1);
    assert_eq!(group.try_join_next().unwrap().unwrap(), 7);
    assert_eq!((group.try_join_next().is_none(), group.len()), (true, 1));
    group.abort_all();
    event_loop.run_iterations(1);
    let error = group.try_join_next().unwrap().unwrap_err();
    assert!(error.try_into_panic().unwrap_err().is_cancelled());
}

#[test]
fn output_of_a_task_that_aborted_itself_can_wake_another_task_when_dropped() {
    let event_loop = create_virtual_loop();
    let (own_handle, waker, polls) = (leak_cell(None), leak_cell(None), leak_cell(0));
    own_handle.set(Some(event_loop.spawn(async move {
        let handle: JoinHandle<Box<dyn std::any::Any>> = own_handle.take().unwrap();
        handle.abort();
        Box::new(run_on_drop(move || waker.take().map_or((), Waker::wake))) as _
    })));
    event_loop.spawn(poll_fn(move |cx| {
        waker.set(Some(cx.waker().clone()));
        increment(polls);
        Poll::<()>::Pending
    }));
    event_loop.run_iterations(3);
    assert_eq!(polls.get(), 2);
}
