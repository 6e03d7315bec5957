//! Dropping a loop that has a tokio runtime.

use std::cell::RefCell;
use std::future::pending;
use std::mem::DropGuard;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use handbell::EventLoop;
use rustix::process::{Pid, WaitOptions, waitpid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;

use crate::MILLISECOND;
use crate::common::{capture_subprocess_output, count_open_fds, run_in_subprocess, start_watchdog};
use crate::support::{Result, create_builder};

/// A future that never completes, and calls `on_drop` when it is dropped.
fn create_pending_future(on_drop: impl FnOnce()) -> impl Future<Output = ()> {
    let guard = DropGuard::new(on_drop, |on_drop| on_drop());
    async move {
        let _guard = guard;
        pending().await
    }
}

#[test]
fn the_loop_is_emptied_before_and_after_tokios_tasks_are_dropped() -> Result {
    let event_loop = create_builder().build()?;
    let (sender, receiver) = mpsc::channel();
    let report = move |name| sender.send((name, Handle::try_current().is_ok())).unwrap();
    let report_from_tokio = report.clone();
    event_loop.tokio_handle().unwrap().spawn(create_pending_future(move || {
        report_from_tokio("tokio task");
        handbell::spawn(create_pending_future(move || report_from_tokio("last task")));
    }));
    event_loop.spawn(create_pending_future(move || report("handbell task")));
    drop(event_loop);
    let expected = [("handbell task", true), ("tokio task", true), ("last task", true)];
    assert_eq!(Vec::from_iter(receiver.try_iter()), expected);
    Ok(())
}

#[test]
fn a_loop_can_be_dropped_inside_another_runtime() {
    let Some(output) = capture_subprocess_output(|| {
        let event_loop = create_builder().build().unwrap();
        event_loop.block_on(async { tokio::task::spawn_blocking(|| ()).await }).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(async { drop(event_loop) });
    }) else {
        return;
    };
    // The loop would catch a panic from tokio's destructor, and report it here.
    assert_eq!(String::from_utf8_lossy(&output.stderr), "");
    assert!(output.status.success());
}

#[test]
fn a_loop_in_a_thread_local_can_outlive_tokios_thread_locals() {
    thread_local! {
        static EVENT_LOOP: RefCell<Option<EventLoop>> = const { RefCell::new(None) };
    }

    run_in_subprocess(|| {
        let (sender, receiver) = mpsc::channel();
        let run_thread = move || {
            // Destructors run in the reverse order of first use.
            EVENT_LOOP.with_borrow_mut(|slot| {
                let event_loop = slot.insert(create_builder().build().unwrap());
                event_loop.block_on(async {
                    tokio::spawn(create_pending_future(move || sender.send(()).unwrap()));
                    handbell::spawn(tokio::time::sleep(Duration::from_secs(3600)));
                    tokio::time::sleep(MILLISECOND).await;
                });
            });
        };
        thread::spawn(run_thread).join().unwrap();
        receiver.try_recv().unwrap();
    });
}

#[test]
fn a_forked_child_that_drops_the_loop_does_not_affect_the_parent() {
    run_in_subprocess(|| {
        let event_loop = create_builder().build().unwrap();
        let (mut writer, task) = event_loop.block_on(async {
            let (writer, mut reader) = tokio::net::UnixStream::pair().unwrap();
            let (mut inner_writer, mut inner_reader) = tokio::net::UnixStream::pair().unwrap();
            tokio::spawn(async move { inner_writer.write_u8(reader.read_u8().await?).await });
            (writer, handbell::spawn(async move { inner_reader.read_u8().await }))
        });
        event_loop.block_on(handbell::time::sleep(MILLISECOND));

        // SAFETY: the other threads of the subprocess are blocked, and hold no lock.
        let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
            // SAFETY: `alarm` has no preconditions. It replaces the watchdog thread.
            unsafe { libc::alarm(40) };
            let result = catch_unwind(AssertUnwindSafe(|| {
                drop(event_loop);
                handbell::tokio::block_on(async { tokio::time::sleep(MILLISECOND).await });
            }));
            // SAFETY: `_exit` has no preconditions.
            unsafe { libc::_exit(result.is_err().into()) }
        };
        let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
        assert_eq!(status.exit_status(), Some(0));

        event_loop.block_on(async {
            handbell::time::sleep(MILLISECOND).await;
            writer.write_u8(7).await.unwrap();
            assert_eq!(task.await.unwrap().unwrap(), 7);
        });
    });
}

#[test]
fn dropping_the_loop_waits_for_a_blocking_job_that_waits_for_a_tokio_task() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().shutdown_timeout(Duration::from_secs(3600)).build()?;
    let handle = event_loop.tokio_handle().unwrap();
    let (job_sender, job_receiver) = mpsc::channel();
    let (task_sender, task_receiver) = mpsc::channel();
    handle.spawn(create_pending_future(move || task_sender.send(()).unwrap()));
    handle.spawn_blocking(move || {
        job_sender.send("started").unwrap();
        task_receiver.recv().unwrap();
        thread::sleep(20 * MILLISECOND);
        job_sender.send("finished").unwrap();
    });
    assert_eq!(job_receiver.recv()?, "started");
    drop(event_loop);
    assert_eq!(job_receiver.try_recv()?, "finished");
    Ok(())
}

#[test]
fn a_blocking_job_that_exceeds_shutdown_timeout_is_reported() {
    let Some(output) = capture_subprocess_output(|| {
        let event_loop = create_builder().shutdown_timeout(20 * MILLISECOND).build().unwrap();
        let (sender, receiver) = mpsc::channel();
        event_loop.tokio_handle().unwrap().spawn_blocking(move || {
            sender.send(()).unwrap();
            thread::sleep(Duration::from_secs(3600));
        });
        receiver.recv().unwrap();
        let start = Instant::now();
        drop(event_loop);
        assert!(start.elapsed() >= 20 * MILLISECOND);
    }) else {
        return;
    };
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{stderr}");
    assert!(
        stderr.contains("1 of tokio's blocking threads after shutdown_timeout=20ms"),
        "{stderr}"
    );
}

#[test]
fn dropping_the_loop_closes_tokios_fds() {
    run_in_subprocess(|| {
        let run_loop = || {
            handbell::tokio::block_on(async {
                let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
                tokio::spawn(async move { listener.accept().await });
                tokio::time::sleep(MILLISECOND).await;
            });
        };
        // The first runtime creates tokio's process-wide signal pipe.
        run_loop();
        let fd_count = count_open_fds();
        run_loop();
        assert_eq!(count_open_fds(), fd_count);
    });
}
