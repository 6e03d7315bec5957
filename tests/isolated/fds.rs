//! Fd numbers, the fd limit, standard streams and forks.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::os::unix::net::UnixStream;

use handbell::time::sleep;
use handbell::{Channel, ChannelId, EventLoop, Interest};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::common::{assert_best_at_most, count_open_fds, run_in_subprocess};
use crate::support::*;

#[test]
fn channel_that_reuses_a_slot_and_an_fd_within_a_batch_gets_no_stale_event() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let watched = leak_cell([None::<(ChannelId, i32)>; 2]);
        let (calls, new_peer) = (Log::new(), leak_cell(None));
        let pairs = [create_readable_pair(), create_readable_pair()];
        let mut peers = Vec::new();
        for (index, (socket, peer)) in pairs.into_iter().enumerate() {
            peers.push(peer);
            let fd = socket.as_raw_fd();
            let id = event_loop.watch(socket, Interest::READABLE, move |event_loop, socket| {
                calls.push("old");
                let (other, fd) = watched.get()[1 - index].unwrap();
                assert!(event_loop.unwatch(other));
                let (idle, peer) = create_socket_pair();
                assert_eq!(idle.as_raw_fd(), fd);
                new_peer.set(Some(peer));
                event_loop.watch(idle, Interest::READABLE, move |_, idle| {
                    calls.push("new");
                    idle.disable_reading()
                })?;
                assert!(!event_loop.unwatch(other));
                let _ = event_loop.set_interest(other, Interest::WRITABLE);
                socket.disable_reading()
            });
            let mut all = watched.get();
            all[index] = Some((id.unwrap(), fd));
            watched.set(all);
        }
        event_loop.run_iterations(3);
        assert_eq!(calls.take(), ["old"]);
        drop(new_peer.take());
        event_loop.run_iterations(1);
        assert_eq!(calls.take(), ["new"]);
    });
}

#[test]
fn callback_can_close_its_fd_and_watch_a_new_one_with_the_same_number() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let (socket, _far) = create_readable_pair();
        let (fd, calls) = (socket.into_raw_fd(), leak_cell(0));
        let replace = move |event_loop: &EventLoop, old: &Channel<BorrowedFd<'static>>| {
            assert!(event_loop.unwatch(old.id()));
            // SAFETY: the test owns `fd`, and nothing watches it now.
            drop(unsafe { OwnedFd::from_raw_fd(fd) });
            let (socket, peer) = create_readable_pair();
            assert_eq!(socket.as_raw_fd(), fd);
            let count = move |_: &EventLoop, _: &Channel<UnixStream>| {
                let _open = &peer;
                increment(calls);
                Ok(())
            };
            event_loop.watch(socket, Interest::READABLE, count).map(drop)
        };
        // SAFETY: `fd` stays open until it is unwatched.
        unsafe { event_loop.watch_raw(fd, Interest::READABLE, replace) }.unwrap();
        event_loop.run_iterations(4);
        assert_eq!(calls.get(), 3);
    });
}

#[test]
fn closed_fd_is_rejected_and_its_number_stays_usable() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let closed = create_socket_pair().0.as_raw_fd();
        // SAFETY: no other thread opens fds, so the number stays closed and nothing is watched.
        let error =
            unsafe { event_loop.watch_raw(closed, Interest::READABLE, |_, _| Ok(())) }.unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EBADF));
        event_loop.assert_clean();
        let (socket, _far) = create_readable_pair();
        assert_eq!(socket.as_raw_fd(), closed);
        event_loop.block_on(Channel::new(socket).unwrap().readable()).unwrap();
    });
}

#[test]
fn loop_without_enough_fds_is_an_error_that_leaks_nothing() {
    run_in_subprocess(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..limit }).unwrap();
        let before = count_open_fds();
        let mut open_files = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/").ok()));
        let message = catch_panic_message(|| handbell::block_on(async {}));
        assert!(message.contains("open files"), "{message}");
        let event_loop = loop {
            match EventLoop::new() {
                Ok(event_loop) => break event_loop,
                Err(error) => assert_eq!(error.raw_os_error(), Some(libc::EMFILE)),
            }
            open_files.pop().expect("a loop needs only a few fds");
        };
        // An existing loop needs no further fd for its timers.
        event_loop.block_on(sleep(ms(1)));
        drop((event_loop, open_files));
        assert_eq!(count_open_fds(), before);
    });
}

/// Runs `f` with `RLIMIT_NOFILE` at 3, which the standard streams exhaust.
fn run_with_fds_exhausted(f: impl FnOnce()) {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(3), ..limit }).unwrap();
    f();
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
fn timers_fire_when_fds_are_exhausted() {
    run_in_subprocess(|| {
        assert_best_at_most(5, || {
            let event_loop = create_real_loop();
            let start = event_loop.now();
            run_with_fds_exhausted(|| (0..5).for_each(|_| event_loop.block_on(sleep(ms(2)))));
            assert!(event_loop.now() >= start + ms(10));
            event_loop.stats().wakeups
        });
    });
}

#[test]
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
fn host_does_not_spin_when_fds_are_exhausted() {
    use rustix::event::{PollFd, PollFlags, poll};
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let mut host = [PollFd::from_borrowed_fd(event_loop.as_fd(), PollFlags::IN)];
        run_with_fds_exhausted(|| {
            let task = event_loop.spawn(sleep(ms(20)));
            while !task.is_finished() {
                poll(&mut host, None).unwrap();
                event_loop.run_iterations(1);
            }
        });
        assert!(event_loop.stats().turns <= 3, "{:?}", event_loop.stats());
    });
}

#[test]
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
fn loop_creates_its_timerfd_when_fds_are_exhausted() {
    run_in_subprocess(|| {
        let (event_loop, limit) = (create_real_loop(), getrlimit(Resource::Nofile));
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..limit }).unwrap();
        let open_files = Vec::from_iter(std::iter::from_fn(|| std::fs::File::open("/").ok()));
        while event_loop.stats().wakeups == 0 {
            event_loop.block_on(sleep(ms(1)));
        }
        drop(open_files);
        let mut files = (0..64).flat_map(|fd| std::fs::read_link(format!("/proc/self/fd/{fd}")));
        assert!(files.any(|file| file.ends_with("anon_inode:[timerfd]")));
    });
}

#[test]
fn dropped_loop_leaks_no_fd_while_its_handles_are_alive() {
    run_in_subprocess(|| {
        let before = count_open_fds();
        let event_loop = create_real_loop();
        event_loop.watch(create_socket_pair().0, Interest::READABLE, |_, _| Ok(())).unwrap();
        let task = event_loop.spawn(hold_forever(Channel::new(create_socket_pair().0).unwrap()));
        let _handles = (
            event_loop.remote(),
            event_loop.spawner(),
            event_loop.block_on(get_current_waker()),
            task,
        );
        drop(event_loop);
        assert_eq!(count_open_fds(), before);
    });
}

#[test]
#[cfg(target_os = "linux")]
fn dropped_loop_leaks_no_stall_monitor_thread() {
    run_in_subprocess(|| {
        let before = crate::common::count_threads();
        drop(EventLoop::builder().stall_threshold(HOUR).build().unwrap());
        // A thread stays listed in /proc briefly after it has been joined.
        while crate::common::count_threads() > before {
            std::thread::yield_now();
        }
    });
}

#[test]
fn every_fd_of_the_loop_is_close_on_exec() {
    run_in_subprocess(|| {
        // SAFETY: `F_GETFD` only reads, and returns `EBADF` for a number that is not open.
        let inheritable = || (0..256).filter(|&fd| unsafe { libc::fcntl(fd, libc::F_GETFD) } == 0);
        let before = inheritable().count();
        let event_loop = create_real_loop();
        let _stdout = Channel::new(io::stdout()).unwrap();
        event_loop.block_on(sleep(ms(1)));
        assert_eq!(inheritable().count(), before);
    });
}

#[test]
fn more_ready_fds_than_one_poll_reports_are_all_dispatched() {
    run_in_subprocess(|| {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: Some(2000), ..limit }).unwrap();
        let event_loop = create_real_loop();
        let (socket, _far) = create_readable_pair();
        let dispatch_count = leak_cell(0);
        for _ in 0..1500 {
            let mut first = true;
            event_loop
                .watch(socket.try_clone().unwrap(), Interest::READABLE, move |_, _| {
                    dispatch_count
                        .set(dispatch_count.get() + u32::from(std::mem::take(&mut first)));
                    Ok(())
                })
                .unwrap();
        }
        event_loop.run_iterations(5);
        assert_eq!(dispatch_count.get(), 1500);
    });
}

#[test]
fn standard_streams_are_never_made_nonblocking_and_still_never_block_the_loop() {
    run_in_subprocess(|| {
        let (reader, writer) = io::pipe().unwrap();
        let (socket, peer) = create_socket_pair();
        let (master, tty) = open_pty();
        let streams: [(OwnedFd, OwnedFd); 3] = [
            (reader.into(), writer.into()),
            (socket.into(), peer.into()),
            (tty.into(), master.into()),
        ];
        for (input, source) in streams {
            rustix::stdio::dup2_stdin(&input).unwrap();
            let event_loop = create_real_loop();
            let (total, mut source) = (leak_cell(0), std::fs::File::from(source));
            let id = event_loop.watch(io::stdin(), Interest::READABLE, |_, stdin| {
                loop {
                    total.set(total.get() + stdin.try_read(&mut [0; 2])?);
                }
            });
            source.write_all(b"line\n").unwrap();
            event_loop.run_until(|| total.get() == 5);
            assert!(!is_nonblocking(&input));
            event_loop.unwatch(id.unwrap());
            assert!(!is_nonblocking(&input));

            // A duplicate shares its flags with the stream.
            let duplicate = Channel::new(input.try_clone().unwrap()).unwrap();
            assert_eq!(duplicate.try_read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
            drop(duplicate);
            assert!(!is_nonblocking(&input));
        }
    });
}

/// Redirects stdout to `output`, which has no active reader, and writes until `WouldBlock`.
fn assert_full_stdout_does_not_block(output: impl AsFd) {
    let original = rustix::io::dup(io::stdout()).unwrap();
    rustix::stdio::dup2_stdout(&output).unwrap();
    let _restore = run_on_drop(|| rustix::stdio::dup2_stdout(&original).unwrap());
    let _event_loop = create_real_loop();
    let stdout = Channel::new(io::stdout()).unwrap();
    let text = "a line\n".repeat(100_000);
    let written: usize = std::iter::from_fn(|| stdout.try_write(text.as_bytes()).ok()).sum();
    assert!(written > 0 && !is_nonblocking(&output));
}

#[test]
fn full_pipe_as_stdout_does_not_block_the_loop() {
    run_in_subprocess(|| assert_full_stdout_does_not_block(&io::pipe().unwrap().1));
}

#[test]
fn full_terminal_as_stdout_does_not_block_the_loop() {
    run_in_subprocess(|| assert_full_stdout_does_not_block(&open_pty().1));
}

#[test]
fn forked_child_that_drops_the_loop_does_not_affect_the_parent() {
    run_in_subprocess(|| {
        // Threads do not survive a fork, so the child must not wait for the stall monitor.
        let event_loop = EventLoop::builder().stall_threshold(HOUR).build().unwrap();
        let ((watched, first_peer), (awaited, second_peer)) =
            (create_socket_pair(), create_socket_pair());
        let calls = leak_cell(0);
        event_loop
            .watch(watched, Interest::READABLE, |_, socket| {
                increment(calls);
                socket.disable_reading()
            })
            .unwrap();
        let awaited = Channel::new(awaited).unwrap();
        let task = event_loop.spawn(async move { awaited.readable().await });
        let sleeper = event_loop.spawn(sleep(ms(100)));
        event_loop.turn(None).unwrap();
        event_loop.turn(Some(ms(1))).unwrap();

        // SAFETY: the other threads are parked and hold no lock that the child needs.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let dropped =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| drop(event_loop)));
            // SAFETY: ends the child without running the parent's exit handlers.
            unsafe { libc::_exit(dropped.is_err().into()) };
        }
        let child = rustix::process::Pid::from_raw(child);
        let (_, status) = rustix::process::waitpid(child, rustix::process::WaitOptions::empty())
            .unwrap()
            .unwrap();
        assert_eq!(status.exit_status(), Some(0));

        event_loop.block_on(sleeper).unwrap();
        for mut peer in [&first_peer, &second_peer] {
            peer.write_all(b"x").unwrap();
        }
        event_loop.block_on(task).unwrap().unwrap();
        assert_eq!(calls.get(), 1);
    });
}
