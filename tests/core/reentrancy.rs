//! Every method may be called from every callback, task, waker and destructor.

use std::cell::Cell;
use std::io::{self, Read};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::task::LocalSpawn;
use handbell::task::TaskGroup;
use handbell::time::sleep;
use handbell::{Channel, EventLoop, Interest};

use crate::support::*;

thread_local! {
    static CALL_COUNT: Cell<u32> = const { Cell::new(0) };
    static EFFECT_COUNT: Cell<u32> = const { Cell::new(0) };
}

/// Calls every method except those that run the loop. Schedules six calls of `record_effect`.
fn call_every_method(event_loop: &EventLoop) {
    fn record_effect(_: &EventLoop) {
        EFFECT_COUNT.with(increment);
    }
    let timer = event_loop.run_at(event_loop.now() + HOUR, record_effect);
    event_loop.name_timer(timer, "timer");
    assert!(event_loop.reschedule(timer, event_loop.now()));
    assert!(event_loop.cancel(event_loop.run_every(ms(1), |_, _| panic!("cancelled"))));
    event_loop.run_after(Duration::ZERO, record_effect);
    event_loop.queue_in_loop(record_effect);

    let watch = || {
        let id = event_loop.watch(create_socket_pair().0, Interest::NONE, |event_loop, socket| {
            record_effect(event_loop);
            socket.close();
            Ok(())
        });
        event_loop.set_interest(*id.as_ref().unwrap(), Interest::WRITABLE).unwrap();
        id.unwrap()
    };
    event_loop.name_channel(watch(), "channel");
    assert!(event_loop.unwatch(watch()));
    Channel::new(create_socket_pair().0).unwrap().set_name("dropped");

    event_loop.spawn(async { EventLoop::with_current(record_effect) }).named("task");
    handbell::spawn(async { panic!("aborted") }).abort();
    TaskGroup::new().spawn(async { panic!("aborted") });
    assert!(event_loop.spawner().status_local().is_ok());
    event_loop.remote().run_in_loop(|event_loop| event_loop.queue_in_loop(record_effect)).unwrap();

    event_loop.before_sleep(|_| {});
    event_loop.after_wake(|_| {});
    assert!(event_loop.dump().timers.len() >= 2 && event_loop.stats().tasks >= 1);
    assert_eq!(event_loop.next_timeout(), Some(Duration::ZERO));
    event_loop.quit();
    CALL_COUNT.with(increment);
}

fn call_every_method_on_current() {
    EventLoop::with_current(call_every_method);
}

/// Asserts that `arrange` causes `call_count` calls of [`call_every_method`], with all effects.
#[track_caller]
fn assert_all_effects_occur(call_count: u32, arrange: impl FnOnce(&TestLoop)) {
    CALL_COUNT.set(0);
    EFFECT_COUNT.set(0);
    let event_loop = create_real_loop();
    arrange(&event_loop);
    event_loop.run_until(|| EFFECT_COUNT.get() >= call_count * 6);
    event_loop.run_iterations(2);
    assert_eq!((CALL_COUNT.get(), EFFECT_COUNT.get()), (call_count, call_count * 6));
    event_loop.assert_clean();
}

#[test]
fn every_method_works_from_calls_timers_and_tasks() {
    assert_all_effects_occur(7, |event_loop| {
        event_loop.queue_in_loop(call_every_method);
        event_loop.run_after(ms(1), call_every_method);
        event_loop.run_every(ms(1), |event_loop, id| {
            call_every_method(event_loop);
            event_loop.cancel(id);
        });
        event_loop.spawn(async { call_every_method_on_current() });
        event_loop.block_on(async { call_every_method_on_current() });
        let remote = event_loop.remote();
        let other = std::thread::spawn(move || {
            remote.run_in_loop(call_every_method).unwrap();
            remote.run_after(ms(1), call_every_method).unwrap();
        });
        other.join().unwrap();
    });
}

#[test]
fn every_method_works_from_channel_callbacks() {
    assert_all_effects_occur(4, |event_loop| {
        let call_and_close = |event_loop: &EventLoop, socket: &Channel<_>| {
            call_every_method(event_loop);
            socket.close();
            Ok(())
        };
        event_loop.watch(create_socket_pair().0, Interest::READABLE, call_and_close).unwrap();
        let callbacks =
            Channel::new(create_socket_pair().0).unwrap().callbacks().on_read(call_and_close);
        let callbacks = callbacks.on_close(|event_loop, socket| {
            call_every_method(event_loop);
            socket.try_io(Interest::WRITABLE, |_| {
                call_every_method(event_loop);
                Ok(())
            })
        });
        callbacks.watch().unwrap();
    });
}

#[test]
fn every_method_works_from_hooks_and_the_failure_handler() {
    let create_one_shot_hook = || {
        let mut first = true;
        move |event_loop: &EventLoop| {
            if std::mem::take(&mut first) {
                call_every_method(event_loop);
            }
        }
    };
    assert_all_effects_occur(1, |event_loop| event_loop.before_sleep(create_one_shot_hook()));
    assert_all_effects_occur(1, |event_loop| {
        event_loop.after_wake(create_one_shot_hook());
        while CALL_COUNT.get() == 0 {
            event_loop.turn(Some(ms(5))).unwrap();
        }
    });
    assert_all_effects_occur(1, |event_loop| {
        event_loop.on_failure(|event_loop, _| call_every_method(event_loop));
        event_loop.queue_in_loop(|_| panic!("boom"));
    });
}

#[test]
fn every_method_works_from_destructors() {
    assert_all_effects_occur(8, |event_loop| {
        let [timer, periodic, watched, closing, handler] =
            [(); 5].map(|()| run_on_drop(call_every_method_on_current));
        event_loop.cancel(event_loop.run_after(HOUR, |_| drop(timer)));
        event_loop.run_every(ms(1), move |event_loop, id| {
            let _captured = &periodic;
            event_loop.cancel(id);
        });
        let create_closing_callback = |captured| {
            move |_: &EventLoop, socket: &Channel<_>| {
                let _captured = &captured;
                socket.close();
                Ok(())
            }
        };
        event_loop.unwatch(
            event_loop
                .watch(create_socket_pair().0, Interest::READABLE, create_closing_callback(watched))
                .unwrap(),
        );
        event_loop
            .watch(create_socket_pair().0, Interest::READABLE, create_closing_callback(closing))
            .unwrap();
        event_loop.on_failure(move |_, _| _ = &handler);
        event_loop.on_failure(|_, failure| panic!("{failure}"));
        event_loop.spawn(hold_forever(run_on_drop(call_every_method_on_current))).abort();
        event_loop.spawn(async { run_on_drop(call_every_method_on_current) });
        let unread = event_loop.spawn(async { run_on_drop(call_every_method_on_current) });
        event_loop.run_until(|| unread.is_finished());
    });
}

#[test]
fn every_method_works_from_the_destructor_of_a_watched_object() {
    struct Object<T>(std::os::unix::net::UnixStream, T);
    impl<T> std::os::fd::AsFd for Object<T> {
        fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
            EventLoop::with_current(EventLoop::dump);
            self.0.as_fd()
        }
    }
    assert_all_effects_occur(2, |event_loop| {
        let object = || Object(create_socket_pair().0, run_on_drop(call_every_method_on_current));
        event_loop.unwatch(event_loop.watch(object(), Interest::READABLE, |_, _| Ok(())).unwrap());
        drop(Channel::new(object()));
    });
}

#[test]
fn every_method_works_from_a_wakers_wake_and_drop() {
    struct ReentrantWaker;
    impl Wake for ReentrantWaker {
        fn wake(self: Arc<Self>) {
            call_every_method_on_current();
        }
    }
    impl Drop for ReentrantWaker {
        fn drop(&mut self) {
            call_every_method_on_current();
        }
    }
    fn poll_with_reentrant_waker(future: &mut (impl Future + Unpin)) {
        let waker = Waker::from(Arc::new(ReentrantWaker));
        assert!(pin!(future).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    // The first waker of each pair is replaced and dropped. The second is woken and dropped.
    assert_all_effects_occur(3, |event_loop| {
        let mut sleep_future = sleep(HOUR);
        (0..2).for_each(|_| poll_with_reentrant_waker(&mut sleep_future));
        sleep_future.reset(event_loop.now() + ms(1));
        event_loop.run_until(|| CALL_COUNT.get() == 3);
    });
    assert_all_effects_occur(3, |event_loop| {
        let mut task = event_loop.spawn(async {});
        (0..2).for_each(|_| poll_with_reentrant_waker(&mut task));
        event_loop.run_until(|| CALL_COUNT.get() == 3);
    });
    assert_all_effects_occur(2, |event_loop| {
        let (socket, peer) = create_socket_pair();
        let socket = Channel::new(socket).unwrap();
        let mut readable = Box::pin(socket.readable());
        poll_with_reentrant_waker(&mut readable);
        drop(peer);
        event_loop.run_until(|| CALL_COUNT.get() == 2);
    });
    assert_all_effects_occur(1, |_| poll_with_reentrant_waker(&mut sleep(HOUR)));
}

#[test]
fn dropping_the_loop_drops_all_tasks_and_callbacks_without_running_them() {
    let event_loop = create_real_loop();
    let token = Rc::new(());
    let (socket, mut peer) = create_socket_pair();
    let [a, b, c, d, e, f] = [(); 6].map(|()| token.clone());
    event_loop.spawn(hold_forever(token.clone()));
    event_loop.run_iterations(1);
    let _handle = event_loop.spawn(hold_forever(token.clone()));
    event_loop.queue_in_loop(move |_| panic!("{a:?}"));
    event_loop.run_after(Duration::ZERO, move |_| panic!("{b:?}"));
    event_loop.watch(socket, Interest::WRITABLE, move |_, _| panic!("{c:?}")).unwrap();
    event_loop.before_sleep(move |_| panic!("{d:?}"));
    event_loop.after_wake(move |_| panic!("{e:?}"));
    event_loop.on_failure(move |_, _| panic!("{f:?}"));
    let _handles = (event_loop.remote(), event_loop.spawner());
    drop(event_loop);
    assert_eq!(Rc::strong_count(&token), 1);
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
}

#[test]
fn destructors_can_spawn_wake_cancel_and_unwatch_while_the_loop_drops() {
    /// Registers one source of each kind, whose destructors recurse up to `depth` levels.
    fn register_sources(event_loop: &EventLoop, depth: u32, token: &Rc<()>, waker: &Waker) {
        let timer = event_loop.run_after(HOUR, |_| {});
        let channel =
            event_loop.watch(create_socket_pair().0, Interest::READABLE, |_, _| Ok(())).unwrap();
        let [task, periodic, call, watch] = [(); 4].map(|()| {
            let (token, waker) = (token.clone(), waker.clone());
            run_on_drop(move || {
                waker.wake_by_ref();
                EventLoop::with_current(|event_loop| {
                    event_loop.cancel(timer);
                    event_loop.unwatch(channel);
                    if depth > 0 {
                        register_sources(event_loop, depth - 1, &token, &waker);
                    }
                });
                EFFECT_COUNT.with(increment);
            })
        });
        handbell::spawn(hold_forever(task));
        event_loop.run_every(HOUR, move |_, _| _ = &periodic);
        event_loop.queue_in_loop(move |_| drop(call));
        let callback = move |_: &EventLoop, _: &_| -> io::Result<()> {
            let _captured = &watch;
            Ok(())
        };
        event_loop.watch(create_socket_pair().0, Interest::NONE, callback).unwrap();
    }
    let event_loop = create_real_loop();
    let token = Rc::new(());
    register_sources(
        &event_loop,
        2,
        &token,
        &event_loop.block_on(event_loop.spawn(get_current_waker())).unwrap(),
    );
    drop(event_loop);
    assert_eq!((Rc::strong_count(&token), EFFECT_COUNT.get()), (1, 4 + 16 + 64));
}

#[test]
fn queued_remote_call_can_use_the_remote_in_its_destructor() {
    let event_loop = create_real_loop();
    let (remote, dropped) = (event_loop.remote(), Arc::new(AtomicU32::new(0)));
    let send = || {
        let (inner, dropped) = (remote.clone(), dropped.clone());
        let guard = run_on_drop(move || {
            let _ = inner.queue_in_loop(|_| {});
            dropped.fetch_add(1, SeqCst);
        });
        let _ = remote.queue_in_loop(move |_| drop(guard));
    };
    std::thread::scope(|scope| drop(scope.spawn(send)));
    drop(event_loop);
    let _watchdog = crate::common::start_watchdog();
    std::thread::scope(|scope| drop(scope.spawn(send)));
    assert_eq!(dropped.load(SeqCst), 2);
}

#[test]
fn loop_dropped_while_it_is_borrowed_stays_valid_for_the_borrower() {
    let event_loop = create_real_loop();
    let token = Rc::new(());
    EventLoop::with_current(|borrowed| {
        drop(event_loop);
        let captured = token.clone();
        borrowed.run_after(HOUR, move |_| drop(captured));
        borrowed.spawn(hold_forever(token.clone()));
    });
    assert_eq!(Rc::strong_count(&token), 1);

    let event_loop = create_virtual_loop();
    let task = handbell::spawn(async move { drop(event_loop) });
    handbell::block_on(task).unwrap();
    assert!(EventLoop::new().is_ok());
}
