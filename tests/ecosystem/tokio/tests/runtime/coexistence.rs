//! `tokio::signal` and `tokio::process` beside handbell's modules of the same names.

use std::process::Command;

use handbell::signal::{Signal, Signals};
use tokio::signal::unix::{SignalKind, signal};

use crate::support::run_test_without_threads;

fn raise_user_signal() {
    // SAFETY: `raise` has no preconditions.
    assert_eq!(unsafe { libc::raise(libc::SIGUSR1) }, 0);
}

#[test]
fn both_runtimes_receive_a_signal_in_either_order_of_registration() {
    fn create_watcher() -> std::io::Result<Signals> {
        Signals::new([Signal::USR1])
    }

    run_test_without_threads(async || {
        // tokio installs its handler once, after the first watcher and before the later ones.
        let mut first_watcher = Some(create_watcher()?);
        let mut tokio_watcher = signal(SignalKind::user_defined1())?;
        for _ in 0..3 {
            let mut watcher = first_watcher.take().map_or_else(create_watcher, Ok)?;
            raise_user_signal();
            assert_eq!(watcher.recv().await, Signal::USR1);
            assert_eq!(tokio_watcher.recv().await, Some(()));
            drop(watcher);
            raise_user_signal();
            assert_eq!(tokio_watcher.recv().await, Some(()));
        }
        Ok(())
    });
}

#[test]
fn a_tokio_signal_handler_that_was_installed_first_outlives_a_watcher() {
    run_test_without_threads(async || {
        let mut tokio_watcher = signal(SignalKind::user_defined1())?;
        let mut watcher = Signals::new([Signal::USR1])?;
        raise_user_signal();
        assert_eq!(watcher.recv().await, Signal::USR1);
        assert_eq!(tokio_watcher.recv().await, Some(()));
        drop(watcher);
        raise_user_signal();
        assert_eq!(tokio_watcher.recv().await, Some(()));
        Ok(())
    });
}

#[test]
fn each_runtime_reaps_only_its_own_children() {
    fn create_command(exit_code: i32) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("echo {exit_code}; exit {exit_code}")]);
        command
    }

    run_test_without_threads(async || {
        let outputs = (0..10).map(async |index| {
            let mut command = create_command(index);
            futures::join!(
                handbell::process::output(&mut command),
                tokio::process::Command::from(create_command(index + 100)).output(),
            )
        });
        for (index, (first, second)) in (0..).zip(futures::future::join_all(outputs).await) {
            for (output, exit_code) in [(first?, index), (second?, index + 100)] {
                assert_eq!(output.status.code(), Some(exit_code));
                assert_eq!(output.stdout, format!("{exit_code}\n").as_bytes());
            }
        }
        Ok(())
    });
}
