//! Signals. A test that watches one has a process of its own.

use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};

use futures::StreamExt;
use handbell::signal::{Signal, Signals, ctrl_c};
use handbell::{EventLoop, EventLoopPool};

use crate::children::create_shell_command;
use crate::common::{capture_subprocess_output, count_open_fds, run_in_subprocess};
use crate::{assert_waits, run};

/// Its handler has run by the time this returns.
pub fn raise(signal: Signal) {
    // SAFETY: `raise` has no preconditions.
    assert_eq!(unsafe { libc::raise(signal.as_raw()) }, 0);
}

/// Any thread may run the handler.
fn send_to_process(signal: Signal) {
    let signal = rustix::process::Signal::from_named_raw(signal.as_raw()).unwrap();
    rustix::process::kill_process(rustix::process::getpid(), signal).unwrap();
}

#[test]
fn every_loop_that_watches_receives_the_signal() {
    run_in_subprocess(|| {
        let (sender, receiver) = mpsc::channel();
        let init = move |event_loop: &EventLoop, index| {
            let sender = sender.clone();
            event_loop
                .on_signal(Signal::USR1, move |_, signal| sender.send((index, signal)).unwrap())
                .map(drop)
        };
        let _pool = EventLoopPool::builder().threads(2).spawn(init).unwrap();
        for _ in 0..3 {
            send_to_process(Signal::USR1);
            let mut received = [receiver.recv().unwrap(), receiver.recv().unwrap()];
            received.sort();
            assert_eq!(received, [(0, Signal::USR1), (1, Signal::USR1)]);
        }
    });
}

#[test]
fn stream_yields_each_kind_once_and_survives_cancellation() {
    run_in_subprocess(|| {
        run(async {
            let mut signals = Signals::new([Signal::HUP, Signal::USR2, Signal::HUP])?;
            assert_waits(signals.recv()).await;
            raise(Signal::HUP);
            raise(Signal::USR2);
            let mut received: Vec<_> = signals.by_ref().take(2).collect().await;
            received.sort();
            assert_eq!(received, [Signal::HUP, Signal::USR2]);
            assert_waits(signals.recv()).await;
            Ok(())
        });
    });
}

#[test]
fn thousand_waiters_for_ctrl_c_share_their_fds() {
    run_in_subprocess(|| {
        run(async {
            let before = count_open_fds();
            let waiters = Vec::from_iter((0..1000).map(|_| handbell::spawn(ctrl_c())));
            assert_eq!(count_open_fds(), before + 2);
            raise(Signal::INT);
            for waiter in waiters {
                waiter.await.unwrap()?;
            }
            assert_eq!(count_open_fds(), before);
            Ok(())
        });
    });
}

#[test]
fn watching_sigterm_does_not_affect_a_child() {
    run_in_subprocess(|| {
        run(async {
            let _other_thread = handbell::EventLoopThread::spawn("other", |_| Ok(()))?;
            let mut signals = Signals::new([Signal::TERM])?;
            let mut child = handbell::process::spawn(Command::new("sleep").arg("100"))?;
            child.signal(Signal::TERM)?;
            assert_eq!(child.wait().await?.signal(), Some(libc::SIGTERM));
            assert_waits(signals.recv()).await;
            send_to_process(Signal::TERM);
            assert_eq!(signals.recv().await, Signal::TERM);
            Ok(())
        });
    });
}

#[test]
fn default_action_returns_after_the_last_watcher() {
    let output = capture_subprocess_output(|| {
        // SAFETY: the default action needs no handler. A shell ignores SIGINT for a background job.
        unsafe { libc::signal(libc::SIGINT, libc::SIG_DFL) };
        let event_loop = EventLoop::new().unwrap();
        for _ in 0..2 {
            let callback = event_loop.on_signal(Signal::INT, |_, _| ()).unwrap();
            let first = ctrl_c();
            event_loop.unwatch(callback);
            raise(Signal::INT);
            event_loop.block_on(first).unwrap();
        }
        println!("survived while watching");
        raise(Signal::INT);
    });
    if let Some(output) = output {
        assert!(String::from_utf8_lossy(&output.stdout).contains("survived while watching"));
        assert_eq!(output.status.signal(), Some(libc::SIGINT));
    }
}

#[test]
fn ignored_signal_is_ignored_again_afterwards() {
    run_in_subprocess(|| {
        // SAFETY: ignoring needs no handler.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
        run(async {
            let mut signals = Signals::new([Signal::HUP])?;
            raise(Signal::HUP);
            assert_eq!(signals.recv().await, Signal::HUP);
            Ok(())
        });
        raise(Signal::HUP);
    });
}

#[test]
fn signals_that_cannot_be_watched_are_rejected() {
    let event_loop = EventLoop::new().unwrap();
    for number in [libc::SIGKILL, libc::SIGSTOP, libc::SIGSEGV, libc::SIGBUS, 0, -1, 1000] {
        let signal = Signal::from_raw(number);
        let error = event_loop.on_signal(signal, |_, _| ()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(&signal.to_string()), "{error}");
    }
}

#[test]
#[cfg(target_os = "linux")]
fn real_time_signal_ends_the_process_again_after_the_last_watcher() {
    assert_fatal_once_unwatched(Signal::from_raw(libc::SIGRTMIN() + 1));
}

#[test]
#[cfg(target_os = "linux")]
fn sigio_ends_the_process_again_after_the_last_watcher() {
    assert_fatal_once_unwatched(Signal::from_raw(libc::SIGIO));
}

#[cfg(target_os = "linux")]
fn assert_fatal_once_unwatched(signal: Signal) {
    let output = capture_subprocess_output(|| {
        run(async {
            let mut signals = Signals::new([signal])?;
            raise(signal);
            assert_eq!(signals.recv().await, signal);
            Ok(())
        });
        println!("survived while watching");
        raise(signal);
    });
    if let Some(output) = output {
        assert!(String::from_utf8_lossy(&output.stdout).contains("survived while watching"));
        assert_eq!(output.status.signal(), Some(signal.as_raw()));
    }
}

#[test]
fn dump_names_the_line_that_called_ctrl_c_before_there_was_a_loop() {
    run_in_subprocess(|| {
        let (mut early, line) = (Box::pin(ctrl_c()), line!());
        let event_loop = EventLoop::new().unwrap();
        event_loop.block_on(assert_waits(&mut early));
        let location = event_loop.dump().channels[0].location;
        assert_eq!((location.file(), location.line()), (file!(), line));
    });
}

fn get_handler(signal: Signal) -> libc::sighandler_t {
    // SAFETY: all zeroes are a valid `sigaction`, and without a new action the call only writes it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        assert_eq!(libc::sigaction(signal.as_raw(), std::ptr::null(), &mut action), 0);
        action.sa_sigaction
    }
}

#[test]
fn child_inherits_an_ignored_signal_after_the_last_watcher() {
    run_in_subprocess(|| {
        // SAFETY: ignoring needs no handler.
        unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
        run(async {
            drop(Signals::new([Signal::HUP])?);
            assert_eq!(get_handler(Signal::HUP), libc::SIG_IGN);
            let mut command = create_shell_command("kill -HUP $$; echo survived");
            assert_eq!(handbell::process::output(&mut command).await?.stdout, b"survived\n");
            Ok(())
        });
    });
}

#[test]
fn new_watcher_receives_the_signal_whatever_happened_to_its_disposition() {
    run_in_subprocess(|| {
        run(async {
            let mut earlier = Vec::new();
            for round in 0..40 {
                let disposition = [libc::SIG_IGN, libc::SIG_DFL][round % 2];
                // SAFETY: neither disposition needs a handler.
                unsafe { libc::signal(libc::SIGUSR1, disposition) };
                let mut signals = Signals::new([Signal::USR1])?;
                raise(Signal::USR1);
                signals.recv().await;
                if round < 20 {
                    drop(signals);
                    assert_eq!(get_handler(Signal::USR1), disposition);
                } else {
                    earlier.push(signals);
                }
            }
            Ok(())
        });
    });
}

#[test]
fn handler_of_another_library_works_whether_installed_before_during_or_after_a_watcher() {
    run_in_subprocess(|| {
        run(async {
            for (signal, order) in [(Signal::HUP, 0), (Signal::USR1, 1), (Signal::USR2, 2)] {
                let flag = Arc::new(AtomicBool::new(false));
                let register_at = |step| {
                    if step == order {
                        signal_hook::flag::register(signal.as_raw(), Arc::clone(&flag)).unwrap();
                    }
                };
                register_at(0);
                let first = Signals::new([signal])?;
                register_at(1);
                drop(first);
                register_at(2);
                for _ in 0..20 {
                    raise(signal);
                    assert!(flag.swap(false, SeqCst));
                    let mut signals = Signals::new([signal])?;
                    raise(signal);
                    assert!(flag.swap(false, SeqCst));
                    signals.recv().await;
                }
            }
            Ok(())
        });
    });
}

#[test]
fn default_action_applies_when_another_library_restores_our_handler_late() {
    let output = capture_subprocess_output(|| {
        let _event_loop = EventLoop::new().unwrap();
        let signals = Signals::new([Signal::TERM]).unwrap();
        // SAFETY: the action is restored exactly as `sigaction` returned it.
        unsafe {
            let (mut ignore, mut saved): (libc::sigaction, libc::sigaction) = std::mem::zeroed();
            ignore.sa_sigaction = libc::SIG_IGN;
            libc::sigaction(libc::SIGTERM, &ignore, &mut saved);
            drop(signals);
            assert_eq!(get_handler(Signal::TERM), libc::SIG_IGN);
            libc::sigaction(libc::SIGTERM, &saved, std::ptr::null_mut());
        }
        raise(Signal::TERM);
    });
    if let Some(output) = output {
        assert_eq!(output.status.signal(), Some(libc::SIGTERM));
    }
}

#[test]
fn blocked_signal_is_delivered_while_watched_and_blocked_again_afterwards() {
    run_in_subprocess(|| {
        // SAFETY: the set is initialized before use.
        unsafe {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            libc::sigaddset(&mut set, libc::SIGTERM);
            libc::pthread_sigmask(libc::SIG_BLOCK, &set, std::ptr::null_mut());
        }
        let event_loop = EventLoop::new().unwrap();
        for _ in 0..2 {
            // Fatal unless it is blocked. It stays pending until there is a watcher.
            raise(Signal::TERM);
            let first = event_loop.on_signal(Signal::TERM, |event_loop, _| event_loop.quit());
            event_loop.run().unwrap();
            let mut second = Signals::new([Signal::TERM]).unwrap();
            event_loop.unwatch(first.unwrap());
            raise(Signal::TERM);
            event_loop.block_on(second.recv());
        }
    });
}

#[test]
fn watchers_are_added_and_dropped_on_several_threads_during_deliveries() {
    run_in_subprocess(|| {
        let watch_repeatedly = async || {
            for _ in 0..300 {
                let mut signals = Signals::new([Signal::WINCH]).unwrap();
                send_to_process(Signal::WINCH);
                signals.recv().await;
            }
        };
        let fd_count = count_open_fds();
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| handbell::block_on(watch_repeatedly()));
            }
        });
        assert_eq!((get_handler(Signal::WINCH), count_open_fds()), (libc::SIG_DFL, fd_count));
    });
}
