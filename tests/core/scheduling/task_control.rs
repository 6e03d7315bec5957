//! Panic isolation, abort handles, and shutting down a `TaskGroup`.

use std::future::{pending, poll_fn};
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::FutureExt;
use futures::future::join;
use handbell::task::{TaskGroup, yield_now};
use handbell::time::sleep;

use super::*;

#[test]
fn guard_in_another_branch_of_a_panicking_task_observes_the_panic() {
    let event_loop = create_virtual_loop();
    let observed = Log::new();
    let guard = run_on_drop(move || observed.push(thread::panicking()));
    let task = event_loop.spawn(join(hold_forever(guard), async { panic!("boom") }));
    assert!(event_loop.block_on(task).unwrap_err().is_panic());
    assert_eq!(observed.take(), [true]);
}

#[test]
fn guard_of_an_aborted_task_observes_no_panic() {
    let event_loop = create_virtual_loop();
    let observed = Log::new();
    event_loop.spawn(hold_forever(run_on_drop(move || observed.push(thread::panicking())))).abort();
    event_loop.run_iterations(2);
    assert_eq!(observed.take(), [false]);
}

#[test]
fn panic_in_the_destructor_of_a_future_does_not_stop_the_loop() {
    let event_loop = create_virtual_loop();
    let [finished, aborted, grouped, panicked] = [(); 4].map(|()| run_on_drop(|| panic!("drop")));
    event_loop.spawn(poll_fn(move |_| Poll::Ready(_ = &finished)));
    event_loop.spawn(hold_forever(aborted)).abort();
    TaskGroup::new().spawn(hold_forever(grouped));
    event_loop.spawn(poll_fn(move |_| -> Poll<()> {
        let _captured = &panicked;
        panic!("poll")
    }));
    event_loop.run_for(HOUR);
    event_loop.assert_clean();
}

#[test]
fn panic_in_the_destructor_of_an_output_reaches_neither_the_loop_nor_the_handles_owner() {
    let create_output = async || run_on_drop(|| panic!("drop"));
    for is_finished_before_drop in [false, true] {
        let event_loop = create_virtual_loop();
        let mut group = TaskGroup::new();
        group.spawn(create_output());
        let remote_task = event_loop.remote().spawn(create_output).unwrap();
        let task = event_loop.spawn(create_output());
        event_loop.run_iterations(if is_finished_before_drop { 3 } else { 0 });
        drop(task);
        drop(group);
        drop(remote_task);
        event_loop.run_for(HOUR);
        event_loop.assert_clean();
    }
}

#[test]
fn dropped_handle_releases_its_waker_while_the_task_runs() {
    struct CountedWaker;

    #[expect(clippy::manual_noop_waker, reason = "the test counts its references")]
    impl Wake for CountedWaker {
        fn wake(self: Arc<Self>) {}
    }

    fn assert_releases_waker(mut handle: impl Future + Unpin) {
        let counted = Arc::new(CountedWaker);
        let waker = Waker::from(Arc::clone(&counted));
        assert!(handle.poll_unpin(&mut Context::from_waker(&waker)).is_pending());
        drop((waker, handle));
        assert_eq!(Arc::strong_count(&counted), 1);
    }

    let event_loop = create_virtual_loop();
    let task = event_loop.spawn(pending::<()>());
    let remote_task = event_loop.remote().spawn(pending::<()>).unwrap();
    event_loop.run_iterations(2);
    assert_releases_waker(task);
    assert_releases_waker(remote_task);
    assert_eq!(event_loop.stats().tasks, 2);
}

#[test]
fn abort_handle_aborts_a_task_that_is_being_joined() {
    let event_loop = create_virtual_loop();
    let token = Rc::new(());
    let task = event_loop.spawn(hold_forever(Rc::clone(&token)));
    let abort_handle = task.abort_handle();
    let (clone, joiner) = (abort_handle.clone(), event_loop.spawn(task));
    event_loop.run_iterations(2);
    assert!(!abort_handle.is_finished());
    clone.abort();
    assert!(event_loop.block_on(joiner).unwrap().unwrap_err().is_cancelled());
    assert!(abort_handle.is_finished() && clone.is_finished());
    assert_eq!(Rc::strong_count(&token), 1);
}

#[test]
fn abort_handle_outlives_the_join_handle_and_does_not_abort_on_drop() {
    let event_loop = create_virtual_loop();
    let abort_handle = event_loop.spawn(pending::<()>()).abort_handle();
    drop(abort_handle.clone());
    event_loop.run_iterations(2);
    assert!(!abort_handle.is_finished());
    abort_handle.abort();
    event_loop.run_iterations(1);
    assert!(abort_handle.is_finished());
    event_loop.assert_clean();
}

#[test]
fn stale_abort_handle_does_not_affect_later_tasks_or_loops() {
    let event_loop = create_virtual_loop();
    let token = Rc::new(());
    let finished = event_loop.spawn(std::future::ready(Rc::clone(&token))).abort_handle();
    event_loop.run_iterations(1);
    assert_eq!(Rc::strong_count(&token), 1, "the abort handle retains the output");
    let successor = event_loop.spawn(sleep(ms(5)));
    assert!(finished.is_finished());
    finished.abort();
    event_loop.block_on(successor).unwrap();

    let orphan = event_loop.spawn(pending::<()>()).abort_handle();
    drop(event_loop);
    let event_loop = create_virtual_loop();
    let successor = event_loop.spawn(sleep(ms(5)));
    assert!(orphan.is_finished());
    orphan.abort();
    event_loop.block_on(successor).unwrap();
}

#[test]
fn abort_on_drop_aborts_a_local_task_and_can_still_be_awaited() {
    let event_loop = create_virtual_loop();
    for iteration_count in [0, 2] {
        let task = event_loop.spawn(pending::<()>()).abort_on_drop();
        event_loop.run_iterations(iteration_count);
        assert_eq!(event_loop.stats().tasks, 1);
        drop(task);
        event_loop.run_iterations(1);
        event_loop.assert_clean();
    }
    let task = event_loop.spawn(sleep(ms(5)).map(|()| 7)).abort_on_drop();
    assert_eq!(event_loop.block_on(task).unwrap(), 7);
}

#[test]
fn abort_on_drop_aborts_a_remote_task_from_another_thread_and_can_still_be_awaited() {
    let event_loop = create_virtual_loop();
    let remote = event_loop.remote();
    for iteration_count in [0, 3] {
        let task = run_on_other_thread(|| remote.spawn(pending::<()>)).unwrap().abort_on_drop();
        event_loop.run_iterations(iteration_count);
        run_on_other_thread(move || drop(task));
        event_loop.run_iterations(3);
        event_loop.assert_clean();
    }
    let task = remote.spawn(|| sleep(ms(5)).map(|()| 7)).unwrap().abort_on_drop();
    assert_eq!(event_loop.block_on(task).unwrap(), 7);
}

#[test]
fn group_shutdown_returns_after_every_future_is_dropped() {
    let event_loop = create_virtual_loop();
    let (token, mut group) = (Rc::new(()), TaskGroup::new());
    (0..300).for_each(|_| group.spawn(hold_forever(Rc::clone(&token))));
    group.spawn(async {});
    group.spawn(async { panic!("boom") });
    event_loop.block_on(async {
        yield_now().await;
        group.shutdown().await;
        assert_eq!((Rc::strong_count(&token), group.len()), (1, 0));
        group.spawn(async {});
        group.join_next().await.unwrap().unwrap();
    });
    event_loop.assert_clean();
}

#[test]
fn group_join_all_returns_outputs_in_completion_order() {
    let event_loop = create_virtual_loop();
    let mut group = TaskGroup::new();
    for delay in [30, 10, 20] {
        group.spawn(sleep(ms(delay)).map(move |()| delay));
    }
    assert_eq!(event_loop.block_on(group.join_all()), [10, 20, 30]);
    assert_eq!(event_loop.block_on(TaskGroup::<u8>::new().join_all()), []);
}

#[test]
fn group_join_all_resumes_a_panic_and_aborts_the_other_tasks() {
    let event_loop = create_virtual_loop();
    let mut group = TaskGroup::new();
    group.spawn(pending::<()>());
    group.spawn(async { panic!("boom") });
    assert!(catch_panic_message(|| event_loop.block_on(group.join_all())).contains("boom"));
    event_loop.run_iterations(2);
    event_loop.assert_clean();
}

#[test]
fn group_detach_all_leaves_its_tasks_running_and_the_group_empty() {
    let event_loop = create_virtual_loop();
    let (completed, mut group) = (leak_cell(0), TaskGroup::new());
    group.spawn(async { increment(completed) });
    (0..2).for_each(|_| group.spawn(sleep(ms(5)).map(|()| increment(completed))));
    event_loop.run_iterations(1);
    group.detach_all();
    assert!(group.is_empty());
    group.spawn(sleep(ms(10)).map(|()| 100));
    assert_eq!(event_loop.block_on(group.join_next()).unwrap().unwrap(), 100);
    assert!(event_loop.block_on(group.join_next()).is_none());
    assert_eq!(completed.get(), 3);

    group.spawn(sleep(ms(5)).map(|()| increment(completed)));
    group.detach_all();
    drop(group);
    event_loop.run_for(HOUR);
    assert_eq!(completed.get(), 4);
    event_loop.assert_clean();
}
