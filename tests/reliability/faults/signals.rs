//! Signal storms, and being stopped and continued.

use std::cell::{Cell, RefCell};
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;
use std::{io, thread};

use handbell::net::TcpStream;
use handbell::signal::{Signal, Signals};
use handbell::task::spawn_blocking;
use handbell::{EventLoop, process, time};

use super::connections::{STYLES, Server};
use super::{MS, assert_echoes, run_test};
use crate::common::run_in_subprocess;

/// Makes every kind of system call that a loop does, and checks each result.
async fn run_workload() -> io::Result<()> {
    for style in STYLES {
        let server = Server::start(style)?;
        assert_echoes(&TcpStream::connect(server.addr).await?, 1 << 20).await?;
        server.idle().await;
    }
    let start = Instant::now();
    time::sleep(2 * MS).await;
    assert!(start.elapsed() >= 2 * MS);
    assert_eq!(spawn_blocking(|| 7).await?, 7);
    assert_eq!(process::output(Command::new("echo").arg("ping")).await?.stdout, b"ping\n");
    Ok(())
}

extern "C" fn ignore(_: libc::c_int) {}

fn signal_self(signal: rustix::process::Signal) -> io::Result<()> {
    Ok(rustix::process::kill_process(rustix::process::getpid(), signal)?)
}

#[test]
fn storm_of_signals_that_interrupt_system_calls_causes_no_error() {
    run_in_subprocess(|| {
        // SAFETY: the action is valid, and its handler does nothing. It lacks SA_RESTART.
        let loop_thread = unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = ignore as *const () as usize;
            assert_eq!(libc::sigaction(libc::SIGALRM, &action, std::ptr::null_mut()), 0);
            libc::pthread_self() as usize
        };
        let stop_requested = Arc::new(AtomicBool::new(false));
        let storm = thread::spawn({
            let stop_requested = Arc::clone(&stop_requested);
            move || {
                while !stop_requested.load(Relaxed) {
                    // SAFETY: that thread joins this one.
                    unsafe { libc::pthread_kill(loop_thread as libc::pthread_t, libc::SIGALRM) };
                    thread::sleep(MS / 50);
                }
            }
        });
        (0..10).for_each(|_| run_test(run_workload()));
        stop_requested.store(true, Relaxed);
        storm.join().unwrap();
    });
}

/// On Linux, a read that starts at the urgent mark while a signal is pending returns `EAGAIN`, even
/// if input follows.
#[test]
#[cfg(target_os = "linux")]
fn storm_of_signals_does_not_stall_input_after_urgent_data() {
    use futures::AsyncReadExt;
    use rustix::net::{SendFlags, send};

    use super::connections::Style;

    run_in_subprocess(|| {
        // Unlike a thread that has to wait for a core, a timer can interrupt a running call.
        // SAFETY: zeroes are valid for these types, each pointer is to a local or is an optional
        // one, and the handler does nothing.
        unsafe {
            libc::signal(libc::SIGALRM, ignore as *const () as usize);
            let (mut event, mut timer): (libc::sigevent, _) = std::mem::zeroed();
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, libc::SIGALRM);
            event.sigev_notify_thread_id = libc::gettid();
            assert_eq!(libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer), 0);
            let period = libc::timespec { tv_sec: 0, tv_nsec: 100_000 };
            let repeat = libc::itimerspec { it_interval: period, it_value: period };
            assert_eq!(libc::timer_settime(timer, 0, &repeat, std::ptr::null_mut()), 0);
        }
        run_test(async {
            for style in [Style::Tasks, Style::Handlers] {
                let server = Server::start(style)?;
                for _ in 0..1000 {
                    let mut peer = TcpStream::connect(server.addr).await?;
                    assert_echoes(&peer, 1).await?;
                    send(&peer, b"!", SendFlags::OOB)?;
                    send(&peer, b"ping", SendFlags::empty())?;
                    let mut echo = [0; 4];
                    peer.read_exact(&mut echo).await?;
                    assert_eq!(&echo, b"ping");
                }
            }
            Ok(())
        });
    });
}

#[test]
fn storm_of_a_watched_signal_loses_neither_another_signal_nor_a_later_delivery() {
    use rustix::process::Signal as Raw;

    run_in_subprocess(|| {
        run_test(async {
            let mut frequent = Signals::new([Signal::USR1])?;
            let mut both = Signals::new([Signal::USR1, Signal::USR2])?;
            // The loop is not running, so this fills the watcher's socket.
            (0..20_000).try_for_each(|_| signal_self(Raw::USR1))?;
            let storm = spawn_blocking(|| (0..20_000).try_for_each(|_| signal_self(Raw::USR1)));
            signal_self(Raw::USR2)?;
            while both.recv().await != Signal::USR2 {}
            run_workload().await?;
            storm.await??;

            while time::timeout(20 * MS, frequent.recv()).await.is_ok() {}
            signal_self(Raw::USR1)?;
            assert_eq!(frequent.recv().await, Signal::USR1);
            Ok(())
        });
    });
}

#[test]
fn process_that_is_stopped_and_continued_loses_no_byte_and_no_timer() {
    run_in_subprocess(|| {
        run_test(async {
            let fired = Rc::new(RefCell::new(Vec::new()));
            let start = Instant::now();
            for n in 0..100 {
                let (fired, deadline) = (Rc::clone(&fired), start + 3 * n * MS);
                let fire =
                    move |_: &EventLoop| fired.borrow_mut().push((n, Instant::now() >= deadline));
                EventLoop::with_current(|event_loop| event_loop.run_at(deadline, fire));
            }
            let script = "for i in 1 2 3 4 5 6; do
                kill -STOP $PPID; sleep 0.03; kill -CONT $PPID; sleep 0.02
            done";
            let stopper = process::spawn(Command::new("sh").args(["-c", script]))?;
            let succeeded = Rc::new(Cell::new(false));
            stopper.on_exit({
                let succeeded = Rc::clone(&succeeded);
                move |_, status| succeeded.set(status.is_ok_and(|status| status.success()))
            });
            while !succeeded.get() {
                run_workload().await?;
                time::sleep(15 * MS).await;
            }
            time::sleep_until(start + 300 * MS).await;
            assert_eq!(fired.take(), Vec::from_iter((0..100).map(|n| (n, true))));
            Ok(())
        });
    });
}

#[test]
fn child_that_is_stopped_has_not_exited() {
    run_test(async {
        let mut child = process::spawn(Command::new("sleep").arg("60"))?.kill_on_drop(true);
        for signal in [Signal::STOP, Signal::CONT, Signal::STOP] {
            child.signal(signal)?;
            assert!(time::timeout(10 * MS, child.wait()).await.is_err());
        }
        child.kill()?;
        assert!(!child.wait().await?.success());
        Ok(())
    });
}
