//! What cannot work fails with an error or a panic, and never hangs.

use std::io::ErrorKind;
use std::os::fd::{AsFd, AsRawFd};
use std::panic::{self, AssertUnwindSafe};
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};

use handbell::{EventLoop, Kind};
use tokio::runtime::Handle;

use crate::MILLISECOND;
use crate::common::{run_in_subprocess, start_watchdog};
use crate::support::{Result, create_builder, run_test};

/// Asserts that `f` panics at the caller's line. It replaces the process's panic hook.
#[track_caller]
fn assert_panics_at_caller<R>(expected_text: &str, f: impl FnOnce() -> R) {
    let (sender, receiver) = mpsc::channel();
    panic::set_hook(Box::new(move |info| _ = sender.send(info.to_string())));
    let result = panic::catch_unwind(AssertUnwindSafe(f));
    drop(panic::take_hook());
    assert!(result.is_err());
    let (message, caller) = (receiver.recv().unwrap(), panic::Location::caller());
    assert!(message.contains(&format!("{}:{}:", caller.file(), caller.line())), "{message}");
    assert!(message.contains(expected_text), "{message}");
}

#[test]
fn build_rejects_virtual_time() {
    let error = create_builder().virtual_time(true).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert_eq!(error.to_string(), "tokio(true) cannot be combined with virtual_time");
}

#[test]
fn embedding_panics_at_the_callers_line() {
    run_in_subprocess(|| {
        let event_loop = create_builder().build().unwrap();
        assert_panics_at_caller("cannot be embedded", || event_loop.as_fd());
        assert_panics_at_caller("cannot be embedded", || event_loop.as_raw_fd());
        assert_panics_at_caller("cannot be embedded", || event_loop.next_timeout());
    });
}

#[test]
fn running_inside_another_runtime_panics_at_the_callers_line() {
    run_in_subprocess(|| {
        let event_loop = create_builder().build().unwrap();
        tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
            assert_panics_at_caller("within a runtime", || event_loop.run());
            assert_panics_at_caller("within a runtime", || event_loop.turn(None));
            assert_panics_at_caller("within a runtime", || handbell::tokio::block_on(async {}));
        });
        event_loop.block_on(async { tokio::time::sleep(MILLISECOND).await });
    });
}

#[test]
fn a_loop_runs_in_another_runtimes_blocking_job() -> Result {
    let _watchdog = start_watchdog();
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    let job = || handbell::tokio::block_on(async { tokio::time::sleep(MILLISECOND).await });
    Ok(runtime.block_on(runtime.spawn_blocking(job))?)
}

#[test]
fn block_on_panics_on_a_loop_without_tokio() {
    run_in_subprocess(|| {
        let _event_loop = EventLoop::new().unwrap();
        assert_panics_at_caller("without tokio(true)", || handbell::tokio::block_on(async {}));
    });
}

#[test]
fn blocking_on_tokio_inside_a_task_panics() -> Result {
    fn block_on_sleep() {
        Handle::current().block_on(tokio::time::sleep(MILLISECOND));
    }

    run_test(async |_| {
        let direct = handbell::spawn(async { block_on_sleep() });
        let in_place = handbell::spawn(async { tokio::task::block_in_place(block_on_sleep) });
        assert!(direct.await.is_err_and(|error| error.is_panic()));
        assert!(in_place.await.is_err_and(|error| error.is_panic()));
        Ok(())
    })
}

#[test]
fn a_panic_in_a_tokio_task_goes_to_its_join_handle() -> Result {
    run_test(async |_| {
        assert!(tokio::spawn(async { panic!("expected") }).await.unwrap_err().is_panic());
        Ok(tokio::spawn(async {}).await?)
    })
}

#[test]
fn a_panic_in_a_waker_that_tokio_calls_does_not_end_the_iteration() -> Result {
    struct PanicOnWake;

    impl Wake for PanicOnWake {
        fn wake(self: Arc<Self>) {
            panic!("expected");
        }
    }

    run_test(async |event_loop| {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        event_loop.on_failure(move |_, failure| sender.send(failure.kind()).unwrap());
        let mut sleep = pin!(tokio::time::sleep(MILLISECOND));
        let waker = Waker::from(Arc::new(PanicOnWake));
        assert!(sleep.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        assert_eq!(receiver.recv().await, Some(Kind::TokioTask));
        tokio::time::sleep(MILLISECOND).await;
        Ok(())
    })
}
