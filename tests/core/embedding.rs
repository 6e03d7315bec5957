//! Driving the loop from a host: its fd, `next_timeout` and the hooks.

use std::time::Duration;

use handbell::Interest;

use crate::support::*;

#[test]
fn next_timeout_is_the_time_until_there_is_work() {
    let event_loop = create_virtual_loop();
    assert_eq!(event_loop.next_timeout(), None);
    event_loop.run_after(Duration::MAX, |_| {});
    assert_eq!(event_loop.next_timeout(), None);
    event_loop.run_after(HOUR, |_| {});
    let earlier = event_loop.run_after(ms(1234), |_| {});
    assert_eq!(event_loop.next_timeout(), Some(ms(1234)));
    event_loop.cancel(earlier);
    assert_eq!(event_loop.next_timeout(), Some(HOUR));
    event_loop.advance(HOUR * 2);
    assert_eq!(event_loop.next_timeout(), Some(Duration::ZERO));
}

#[test]
fn next_timeout_is_zero_while_work_is_queued() {
    let event_loop = create_real_loop();
    let check = || {
        assert_eq!(event_loop.next_timeout(), Some(Duration::ZERO));
        event_loop.run_iterations(1);
        assert_eq!(event_loop.next_timeout(), None);
    };
    event_loop.queue_in_loop(|_| {});
    check();
    event_loop.spawn(async {});
    check();
    let remote = event_loop.remote();
    std::thread::spawn(move || remote.queue_in_loop(|_| {})).join().unwrap().unwrap();
    check();
    event_loop
        .watch(create_temp_file(b""), Interest::READABLE, |_, file| file.disable_reading())
        .unwrap();
    check();
}

#[test]
fn hooks_run_around_each_real_wait_and_in_no_other_iteration() {
    let event_loop = create_real_loop();
    let log = Log::new();
    event_loop.before_sleep(move |_| log.push("sleep"));
    event_loop.after_wake(move |_| log.push("wake"));
    event_loop.run_iterations(2);
    event_loop.queue_in_loop(|_| {});
    event_loop.turn(None).unwrap();
    assert_eq!(log.len(), 0);
    let (socket, _far) = create_readable_pair();
    event_loop
        .watch(socket, Interest::READABLE, move |_, socket| {
            log.push("channel");
            socket.disable_reading()
        })
        .unwrap();
    event_loop.turn(None).unwrap();
    assert_eq!(log.take(), ["sleep", "wake", "channel"]);
}

#[test]
fn work_added_by_the_before_sleep_hook_prevents_the_wait() {
    let actions: [fn(&handbell::EventLoop); 4] = [
        |event_loop| event_loop.quit(),
        |event_loop| event_loop.queue_in_loop(|event_loop| event_loop.quit()),
        |event_loop| _ = event_loop.run_after(ms(1), |event_loop| event_loop.quit()),
        |event_loop| {
            _ = event_loop
                .spawn(async { handbell::EventLoop::with_current(|event_loop| event_loop.quit()) })
        },
    ];
    for action in actions {
        let event_loop = create_real_loop();
        event_loop.before_sleep(action);
        event_loop.run().unwrap();
    }
}

#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
mod by_fd {
    use std::io::Write;
    use std::os::fd::{AsFd, OwnedFd};
    use std::thread;
    use std::time::Instant;

    use futures::channel::oneshot;
    use handbell::task::yield_now;
    use handbell::time::sleep;
    use rustix::buffer::spare_capacity;
    use rustix::event::{Timespec, epoll};

    use super::*;

    /// A host loop that waits for the loop's fd and then runs one iteration.
    struct Host {
        event_loop: TestLoop,
        epoll: OwnedFd,
    }

    impl Host {
        fn wait(&self, timeout: Option<Duration>) -> bool {
            let timeout = timeout.map(|timeout| Timespec::try_from(timeout).unwrap());
            let mut events = Vec::with_capacity(1);
            let wait = || epoll::wait(&self.epoll, spare_capacity(&mut events), timeout.as_ref());
            rustix::io::retry_on_intr(wait).unwrap() > 0
        }

        fn drive_until(&self, is_done: impl Fn() -> bool) {
            while !is_done() {
                self.wait(None);
                self.event_loop.run_iterations(1);
            }
        }

        /// Iterates until the fd is no longer readable, which must take fewer than 5 iterations.
        fn run_until_idle(&self) {
            let busy = (0..5).take_while(|_| self.wait(Some(Duration::ZERO)));
            assert!(
                busy.map(|_| self.event_loop.run_iterations(1)).count() < 5,
                "the fd stays readable"
            );
        }
    }

    /// Runs `test` with a level-triggered host, then with an edge-triggered one.
    fn with_each_host(test: impl Fn(&Host, &TestLoop)) {
        for mode in [epoll::EventFlags::empty(), epoll::EventFlags::ET] {
            let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
            let (event_loop, data) = (create_real_loop(), epoll::EventData::new_u64(0));
            epoll::add(&epoll, event_loop.as_fd(), data, epoll::EventFlags::IN | mode).unwrap();
            let host = Host { event_loop, epoll };
            host.run_until_idle();
            test(&host, &host.event_loop);
            host.run_until_idle();
        }
    }

    #[test]
    fn work_added_before_the_fd_was_requested_is_not_missed() {
        let event_loop = create_real_loop();
        event_loop.queue_in_loop(|_| {});
        assert!(is_readable_within(&*event_loop, Duration::ZERO));
        drop(event_loop);
        let event_loop = create_real_loop();
        event_loop.run_after(ms(1), |_| {});
        assert!(is_readable_within(&*event_loop, HOUR));
    }

    #[test]
    fn host_misses_no_work_added_between_iterations() {
        with_each_host(|host, event_loop| {
            let count = leak_cell(0);
            let wait_for_count = |n| {
                host.drive_until(|| count.get() == n);
                host.run_until_idle();
            };
            event_loop.queue_in_loop(|_| _ = increment(count));
            wait_for_count(1);
            event_loop.run_after(Duration::ZERO, |_| _ = increment(count));
            wait_for_count(2);
            let (tx, rx) = oneshot::channel();
            let task = event_loop.spawn(async {
                increment(count);
                rx.await.unwrap();
                increment(count);
                hold_forever(run_on_drop(|| _ = increment(count))).await
            });
            wait_for_count(3);
            tx.send(()).unwrap();
            wait_for_count(4);
            task.abort();
            wait_for_count(5);
            let file = event_loop.watch(create_temp_file(b""), Interest::READABLE, |_, file| {
                increment(count);
                file.disable_reading()
            });
            wait_for_count(6);
            event_loop.set_interest(file.unwrap(), Interest::READABLE).unwrap();
            wait_for_count(7);
        });
    }

    #[test]
    fn host_misses_no_timer() {
        with_each_host(|host, event_loop| {
            let count = leak_cell(0);
            let distant = event_loop.run_after(HOUR, |_| _ = increment(count));
            host.run_until_idle();
            let when = Instant::now() + ms(2);
            event_loop
                .run_at(when, move |_| assert!(Instant::now() >= when && increment(count) == 1));
            host.drive_until(|| count.get() == 1);
            event_loop.reschedule(distant, event_loop.now() + ms(2));
            host.drive_until(|| count.get() == 2);
            event_loop.run_every(ms(1), |event_loop, id| {
                _ = increment(count) == 10 && event_loop.cancel(id)
            });
            host.drive_until(|| count.get() == 10);
            let task = event_loop.spawn(sleep(ms(2)));
            host.drive_until(|| task.is_finished());
        });
    }

    #[test]
    fn host_misses_no_work_deferred_by_an_iteration() {
        with_each_host(|host, event_loop| {
            let task = event_loop.spawn(async {
                for _ in 0..20 {
                    yield_now().await;
                }
            });
            host.drive_until(|| task.is_finished());
            let (socket, mut peer) = create_socket_pair();
            peer.write_all(&[0; 20]).unwrap();
            let total = leak_cell(0);
            let id = event_loop.watch(socket, Interest::READABLE, |_, socket| {
                total.set(total.get() + socket.try_read(&mut [0])?);
                Ok(())
            });
            host.drive_until(|| total.get() == 20);
            event_loop.unwatch(id.unwrap());
        });
    }

    #[test]
    fn host_misses_no_failure() {
        with_each_host(|host, event_loop| {
            for _ in 0..2 {
                let fail = |_: &_, _: &_| Err(std::io::Error::other("boom"));
                event_loop.watch(create_temp_file(b""), Interest::READABLE, fail).unwrap();
            }
            for _ in 0..2 {
                host.wait(None);
                event_loop.turn(Some(Duration::ZERO)).unwrap_err();
            }
            event_loop.queue_in_loop(|_| panic!("boom"));
            let task = event_loop.spawn(yield_now());
            host.wait(None);
            catch_panic_message(|| event_loop.run_iterations(1));
            host.drive_until(|| task.is_finished());
        });
    }

    #[test]
    fn host_misses_nothing_from_other_threads() {
        with_each_host(|host, event_loop| {
            let remote = event_loop.remote();
            let (tx, rx) = oneshot::channel();
            let task = event_loop.spawn(rx);
            let other = thread::spawn(move || {
                for n in 0..500 {
                    let task = remote.spawn(move || async move { n }).unwrap();
                    assert_eq!(futures::executor::block_on(task).unwrap(), n);
                }
                remote.run_after(ms(1), |_| tx.send(()).unwrap()).unwrap();
            });
            host.drive_until(|| task.is_finished());
            other.join().unwrap();
        });
    }

    #[test]
    fn host_can_drive_the_loop_again_after_block_on() {
        with_each_host(|host, event_loop| {
            let task = event_loop.block_on(async {
                sleep(ms(1)).await;
                [handbell::spawn(sleep(ms(2)))]
            });
            host.drive_until(|| task[0].is_finished());
        });
    }

    #[test]
    fn idle_loop_does_not_wake_its_host() {
        with_each_host(|host, event_loop| {
            let (socket, _far) = create_socket_pair();
            let id = event_loop.watch(socket, Interest::READABLE, |_, _| Ok(())).unwrap();
            event_loop.spawn(sleep(HOUR));
            host.run_until_idle();
            assert!(!host.wait(Some(ms(30))));
            event_loop.unwatch(id);
        });
    }
}

#[test]
fn next_timeout_does_not_add_a_new_timer_to_the_running_batch() {
    fn rearm_timer(
        event_loop: &handbell::EventLoop,
        past: std::time::Instant,
        calls: Log<Option<Duration>>,
    ) {
        if calls.len() < 100 {
            event_loop.run_at(past, move |event_loop| rearm_timer(event_loop, past, calls));
            calls.push(event_loop.next_timeout());
        }
    }
    let event_loop = create_virtual_loop();
    let calls = Log::new();
    rearm_timer(&event_loop, event_loop.now() - ms(1), calls);
    event_loop.run_iterations(2);
    assert_eq!(calls.take(), [Some(Duration::ZERO); 3]);
}
