//! Counts of the system calls that the core makes.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};
use std::thread;

use handbell::time::sleep;
use handbell::{Channel, Interest};

use crate::common::{assert_best_at_most, count_system_calls, run_in_subprocess};
use crate::support::*;

#[track_caller]
fn assert_calls(expected: &[(&str, usize)], f: impl FnOnce()) {
    let calls = count_system_calls(f);
    assert_eq!(calls, expected.iter().map(|&(name, count)| (name.into(), count)).collect());
}

/// Counts this thread's `write` calls during `f`. Waking another thread's poller is a `write`.
fn count_write_calls(f: impl FnOnce()) -> u64 {
    let writes = || -> u64 {
        let io = std::fs::read_to_string("/proc/thread-self/io").unwrap();
        io.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap().parse().unwrap()
    };
    let before = writes();
    f();
    writes() - before
}

#[test]
fn wakes_and_calls_on_the_running_loops_thread_write_nothing() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let (remote, count) = (event_loop.remote(), leak_cell(0));
        let task = event_loop.spawn(poll_fn(move |cx| {
            cx.waker().wake_by_ref();
            remote.queue_in_loop(|_| {}).unwrap();
            if increment(count) < 1000 { Poll::Pending } else { Poll::Ready(()) }
        }));
        assert_eq!(count_write_calls(|| event_loop.block_on(task).unwrap()), 0);
    });
}

#[test]
fn other_threads_write_only_to_a_loop_that_sleeps() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let remote = event_loop.remote();
        let send =
            || count_write_calls(|| (0..1000).for_each(|_| remote.queue_in_loop(|_| {}).unwrap()));
        let while_running = async { thread::scope(|scope| scope.spawn(send).join().unwrap()) };
        assert_eq!(event_loop.block_on(while_running), 0);
        event_loop.run_iterations(2);

        let (woken, sent) = std::sync::mpsc::channel();
        let (asleep, sleeping) = std::sync::mpsc::channel();
        event_loop.before_sleep(move |_| asleep.send(()).unwrap());
        // Block the loop in `after_wake`, so that it enters only one wait during the sends.
        event_loop.after_wake(move |_| sent.recv().unwrap());
        thread::scope(|scope| {
            scope.spawn(move || {
                sleeping.recv().unwrap();
                let writes = send();
                woken.send(()).unwrap();
                assert!(writes <= 1, "{writes} writes");
            });
            event_loop.turn(None).unwrap();
        });
    });
}

#[test]
fn adding_and_removing_an_fd_costs_three_calls_with_a_callback_or_a_waker() {
    run_in_subprocess(|| {
        let event_loop = create_real_loop();
        let (socket, _far) = create_socket_pair();
        let socket = std::rc::Rc::new(socket);
        socket.set_nonblocking(true).unwrap();
        let with_callback = || {
            assert!(event_loop.unwatch(
                event_loop.watch(socket.clone(), Interest::READABLE, |_, _| Ok(())).unwrap()
            ));
        };
        let with_waker = || {
            let cx = &mut Context::from_waker(Waker::noop());
            assert!(Channel::new(socket.clone()).unwrap().poll_readable(cx).is_pending());
        };
        for round in [&with_callback as &dyn Fn(), &with_waker] {
            round();
            assert_calls(&[("fcntl", 1), ("epoll_ctl", 2)], round);
        }
    });
}

#[test]
fn timerfd_is_created_by_the_first_wait_for_a_timer_and_set_once_for_each() {
    run_in_subprocess(|| {
        let calls = count_system_calls(|| handbell::block_on(async {}));
        assert!(!calls.contains_key("timerfd_create"), "{calls:?}");

        assert_best_at_most(20, || {
            let event_loop = create_real_loop();
            // A preempted thread can find its timer already due and skip the wait.
            let calls =
                count_system_calls(|| (0..20).for_each(|_| event_loop.block_on(sleep(ms(5)))));
            assert_eq!(calls["timerfd_create"], 1);
            calls["timerfd_settime"].max(calls["poll"])
        });
    });
}

#[test]
#[cfg(feature = "net")]
fn async_echo_costs_one_recv_and_one_send() {
    use std::io::{Read, Write};

    use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
    use handbell::net::{TcpStream, UnixStream};

    fn check(
        event_loop: &TestLoop,
        mut socket: impl AsyncRead + AsyncWrite + Unpin + 'static,
        mut peer: impl Read + Write,
    ) {
        event_loop.spawn(async move {
            let mut buf = [0; 64];
            while let Ok(len @ 1..) = socket.read(&mut buf).await {
                socket.write_all(&buf[..len]).await.unwrap();
            }
        });
        event_loop.run_iterations(2);
        for _ in 0..3 {
            peer.write_all(b"ping").unwrap();

            assert_calls(&[("poll", 1), ("recv", 1), ("send", 1)], || {
                event_loop.turn(None).unwrap()
            });
            peer.read_exact(&mut [0; 4]).unwrap();
        }
    }
    run_in_subprocess(|| {
        let (event_loop, (socket, peer)) = (create_real_loop(), create_tcp_pair());
        check(&event_loop, TcpStream::from_std(socket).unwrap(), peer);
        let (socket, peer) = create_socket_pair();
        check(&event_loop, UnixStream::from_std(socket).unwrap(), peer);
    });
}
