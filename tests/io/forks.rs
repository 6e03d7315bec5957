//! Forked children. Each test runs in a subprocess, so that no other test holds a lock at the fork.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use handbell::signal::{Signal, Signals};
use handbell::task::{ThreadPool, spawn_blocking, unblock};
use handbell::{EventLoop, EventLoopThread, Interest, process, time};
use rustix::process::{Pid, WaitOptions, kill_process, test_kill_process, waitpid};

use crate::common::run_in_subprocess;
use crate::signals::raise;
use crate::{assert_waits, wait_until};

/// Runs `body` in a forked child, which exits with status 1 if it panics. The parent gets `body`'s
/// argument back.
fn fork_with<T>(value: T, body: impl FnOnce(T)) -> (Pid, T) {
    // SAFETY: the other threads of the subprocess are the harness's and those under test.
    let pid = unsafe { libc::fork() };
    if let Some(pid) = Pid::from_raw(pid) {
        return (pid, value);
    }
    // SAFETY: `alarm` has no preconditions. It replaces the watchdog thread.
    unsafe { libc::alarm(40) };
    let result = catch_unwind(AssertUnwindSafe(|| body(value)));
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(result.is_err().into()) }
}

/// std holds a lock while a thread starts or exits, which a child needs for its own threads. Call
/// this before forking a child that starts one. It does nothing on a system without `/proc`.
fn wait_until_other_threads_sleep() {
    let Ok(own_path) = std::fs::canonicalize("/proc/thread-self") else { return };
    let is_sleeping = |path: &Path| {
        std::fs::read_to_string(path.join("status")).is_ok_and(|text| text.contains("State:\tS"))
    };
    wait_until(|| {
        let threads = own_path.parent().unwrap().read_dir().unwrap();
        threads
            .map(|entry| entry.unwrap().path())
            .all(|path| path == own_path || is_sleeping(&path))
    });
}

fn wait_for_exit(pid: Pid) -> ExitStatus {
    let result = rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()));
    ExitStatus::from_raw(result.unwrap().unwrap().1.as_raw())
}

#[track_caller]
fn run_in_fork<T>(value: T, body: impl FnOnce(T)) -> T {
    let (pid, value) = fork_with(value, body);
    assert_eq!(wait_for_exit(pid).code(), Some(0));
    value
}

#[track_caller]
fn assert_names_the_fork<T: std::fmt::Debug>(result: Result<T, impl ToString>) {
    let message = result.map_err(|error| error.to_string()).unwrap_err();
    assert!(message.contains("fork"), "{message}");
}

/// Uses each feature that has process-wide state.
async fn use_every_feature(pool: &ThreadPool) -> io::Result<()> {
    assert_eq!(spawn_blocking(|| 1).await? + pool.spawn(|| 2).await?, 3);
    let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    handbell::net::TcpStream::connect(("localhost", listener.local_addr()?.port())).await?;
    let mut signals = Signals::new([Signal::USR1])?;
    raise(Signal::USR1);
    signals.recv().await;
    assert_eq!(process::output(Command::new("echo").arg("x")).await?.stdout, b"x\n");
    EventLoopThread::spawn("worker", |_| Ok(()))?.stop()?;
    time::sleep(Duration::from_micros(100)).await;
    Ok(())
}

#[test]
fn child_uses_every_feature_on_a_new_loop_whether_or_not_it_drops_the_inherited_one() {
    run_in_subprocess(|| {
        let pool = ThreadPool::new(2, 2).unwrap();
        let mut inherited = (EventLoop::new().unwrap(), Signals::new([Signal::USR1]).unwrap());
        for round in 0..9 {
            inherited.0.block_on(use_every_feature(&pool)).unwrap();
            wait_until_other_threads_sleep();
            // The fork follows a cross-thread wake-up closely, while the worker may hold locks.
            inherited.0.block_on(unblock(|| ()));
            inherited = run_in_fork(inherited, |inherited| {
                let mut inherited = (round % 3 != 0).then_some(inherited);
                let event_loop = EventLoop::new().unwrap();
                inherited.take_if(|_| round % 3 == 1);
                event_loop.block_on(use_every_feature(&pool)).unwrap();
            });
        }
    });
}

#[test]
fn inherited_loop_returns_errors_that_name_the_fork_and_the_parent_is_unaffected() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::new().unwrap();
        let (mut writer, reader) = UnixStream::pair().unwrap();
        let quit = |event_loop: &EventLoop, _: &_| {
            event_loop.quit();
            Ok(())
        };
        let channel = event_loop.watch(reader, Interest::READABLE, quit).unwrap();
        let event_loop = run_in_fork(event_loop, |event_loop| {
            assert_names_the_fork(event_loop.watch(
                UnixStream::pair().unwrap().0,
                Interest::READABLE,
                quit,
            ));
            assert_names_the_fork(event_loop.set_interest(channel, Interest::WRITABLE));
            assert_names_the_fork(event_loop.set_interest(channel, Interest::NONE));
            assert_names_the_fork(event_loop.turn(Some(Duration::ZERO)));
            assert_names_the_fork(event_loop.run());
            assert!(event_loop.remote().queue_in_loop(|_| ()).is_err());
        });
        writer.write_all(b"x").unwrap();
        event_loop.run().unwrap();
    });
}

#[test]
fn child_forked_in_a_task_creates_its_loop_on_another_thread() {
    run_in_subprocess(|| {
        let pool = ThreadPool::new(1, 0).unwrap();
        handbell::block_on(async {
            wait_until_other_threads_sleep();
            run_in_fork((), |()| {
                assert_names_the_fork(EventLoop::new());
                let run = move || handbell::block_on(use_every_feature(&pool));
                std::thread::spawn(run).join().unwrap().unwrap();
            });
        });
    });
}

#[test]
fn signal_to_a_forked_child_has_its_default_effect_and_does_not_reach_the_parent() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::new().unwrap();
        let mut signals = Signals::new([Signal::TERM]).unwrap();
        for _ in 0..20 {
            let (pid, ()) = fork_with((), |()| std::thread::sleep(Duration::MAX));
            kill_process(pid, rustix::process::Signal::TERM).unwrap();
            assert_eq!(wait_for_exit(pid).signal(), Some(libc::SIGTERM));
        }
        event_loop.block_on(assert_waits(signals.recv()));
    });
}

#[test]
fn child_drops_inherited_handles_without_waiting_or_affecting_the_parent() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::builder().shutdown_timeout(Duration::MAX).build().unwrap();
        let worker = EventLoopThread::spawn("worker", |_| Ok(())).unwrap();
        let (pool, (release, released)) = (ThreadPool::new(1, 1).unwrap(), mpsc::channel());
        let jobs = (pool.spawn(move || released.recv()), pool.spawn(|| 7));
        let cat = process::spawn(Command::new("cat").stdin(Stdio::piped())).unwrap();
        let handles = (worker, pool, jobs, cat.kill_on_drop(true), event_loop);
        let (worker, _pool, jobs, mut cat, event_loop) = run_in_fork(handles, |mut handles| {
            assert!(handles.0.is_finished() && handles.0.remote().queue_in_loop(|_| ()).is_err());
            assert_names_the_fork(futures::executor::block_on(&mut handles.2.0));
            assert_names_the_fork(handles.0.stop());
        });
        release.send(()).unwrap();
        assert_eq!(event_loop.block_on(jobs.1).unwrap(), 7);
        assert!(event_loop.block_on(cat.wait()).unwrap().success());
        assert!(!worker.is_finished());
    });
}

#[test]
fn child_reaps_its_own_orphans_while_the_reaper_thread_of_the_parent_is_running() {
    run_in_subprocess(|| {
        let spawn_orphan = || {
            let spawn = async { process::spawn(Command::new("cat").stdin(Stdio::piped())) };
            let mut child = handbell::block_on(spawn).unwrap();
            (Pid::from_raw(child.id() as i32).unwrap(), child.stdin.take())
        };
        let _parent_orphan = spawn_orphan();
        wait_until_other_threads_sleep();
        run_in_fork((), |()| {
            let pid = spawn_orphan().0;
            wait_until(|| test_kill_process(pid).is_err());
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn init_process_ignores_sigterm_after_the_last_watcher() {
    run_in_subprocess(|| {
        let (mut reader, mut writer) = io::pipe().unwrap();
        run_in_fork((), |()| {
            // SAFETY: the new namespaces apply only to this single-threaded child's descendants.
            if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWPID) } != 0 {
                return writer.write_all(b"unsupported").unwrap();
            }
            run_in_fork((), |()| {
                assert_eq!(std::process::id(), 1);
                let _event_loop = EventLoop::new().unwrap();
                drop(Signals::new([Signal::TERM]).unwrap());
                raise(Signal::TERM);
                writer.write_all(b"survived").unwrap();
            });
        });
        let mut outcome = String::new();
        drop(writer);
        reader.read_to_string(&mut outcome).unwrap();
        // Some containers forbid new namespaces.
        assert!(["survived", "unsupported"].contains(&outcome.as_str()), "{outcome:?}");
    });
}

#[test]
fn child_that_drops_an_inherited_relay_does_not_reset_the_connection_of_the_parent() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::new().unwrap();
        let (client, a) = event_loop.block_on(crate::connect_tcp_pair()).unwrap();
        let (b, _server) = event_loop.block_on(crate::connect_tcp_pair()).unwrap();
        let mut relay = Box::pin(handbell::net::relay(&a, &b));
        event_loop.block_on(assert_waits(&mut relay));
        client.try_write(b"unread").unwrap();
        event_loop.block_on(a.peek(&mut [0])).unwrap();
        let _relay = run_in_fork(relay, drop);
        assert_eq!(b.linger().unwrap(), None);
    });
}

#[test]
fn inherited_execute_future_panics_instead_of_waiting_for_the_queue_of_the_parent() {
    run_in_subprocess(|| {
        let (pool, (release, released)) = (ThreadPool::new(1, 0).unwrap(), mpsc::channel::<()>());
        let _running = pool.spawn(move || released.recv());
        let waiting = run_in_fork(pool.execute(|| ()), |waiting| {
            let wait = AssertUnwindSafe(|| futures::executor::block_on(waiting));
            let payload = catch_unwind(wait).unwrap_err();
            assert!(payload.downcast_ref::<String>().unwrap().contains("fork"));
        });
        drop(release);
        futures::executor::block_on(waiting);
    });
}

#[test]
fn child_reads_an_inherited_stdin_handle_whose_read_was_cancelled() {
    use futures::AsyncReadExt;
    run_in_subprocess(|| {
        let (reader, mut writer) = io::pipe().unwrap();
        rustix::stdio::dup2_stdin(reader).unwrap();
        let (event_loop, mut input) = (EventLoop::new().unwrap(), handbell::io::stdin());
        event_loop.block_on(assert_waits(input.read(&mut [0])));
        run_in_fork(input, |mut input| {
            EventLoop::new().unwrap().block_on(async {
                assert_waits(input.read(&mut [0])).await;
                writer.write_all(b"x").unwrap();
                input.read_exact(&mut [0]).await.unwrap();
            });
        });
    });
}
