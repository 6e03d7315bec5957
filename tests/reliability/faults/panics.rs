//! Panics in the remaining kinds of user code. tests/core covers callbacks, tasks, hooks, wakers
//! and their destructors.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::net::TcpStream;
use handbell::signal::Signal;
use handbell::task::{TaskGroup, spawn_blocking};
use handbell::tcp::{Buffer, CloseCause, Connection, Handler, TcpServer};
use handbell::{Channel, EventLoop, Interest, process, time};

use super::MS;
use crate::common::{run_in_subprocess, start_watchdog};

/// Unwinds without calling the panic hook.
fn panic_silently() -> ! {
    resume_unwind(Box::new("boom"))
}

struct PanicOnDrop;

impl Drop for PanicOnDrop {
    fn drop(&mut self) {
        panic_silently();
    }
}

/// Asserts that a watched channel, an awaited channel, a timer, a task and a remote call all run,
/// and that the loop is empty afterwards.
fn assert_loop_works(event_loop: &EventLoop) {
    let (completed, remote) = (Rc::new(Cell::new(0)), event_loop.remote());
    let count = || {
        let completed = Rc::clone(&completed);
        move || completed.update(|completed| completed + 1)
    };
    let (on_read, on_tick, on_wake) = (count(), count(), count());
    let (watched, awaited) = UnixStream::pair().unwrap();
    event_loop
        .watch(watched, Interest::READABLE, move |_, watched| {
            on_read();
            watched.close();
            Ok(())
        })
        .unwrap();
    let mut ticks = 0;
    event_loop.run_every(MS, move |event_loop, timer| {
        ticks += 1;
        if ticks == 2 && event_loop.cancel(timer) {
            on_tick();
        }
    });
    event_loop.spawn(async move {
        let awaited = Channel::new(awaited).unwrap();
        time::sleep(MS).await;
        awaited.write_with(|mut awaited| awaited.write(b"!")).await.unwrap();
        awaited.readable().await.unwrap();
        on_wake();
    });
    while completed.get() < 3 {
        event_loop.turn(None).unwrap();
    }
    std::thread::spawn(move || remote.queue_in_loop(EventLoop::quit));
    event_loop.run().unwrap();
    let stats = event_loop.stats();
    assert_eq!((stats.channels, stats.timers, stats.tasks), (0, 0, 0));
}

/// Asserts that the panic that `cause` triggers is reported once, and that the loop still works.
fn assert_panic_is_caught(cause: impl FnOnce(&EventLoop)) {
    let (_watchdog, event_loop) = (start_watchdog(), EventLoop::new().unwrap());
    let panics = Rc::new(Cell::new(0));
    event_loop.on_failure({
        let panics = Rc::clone(&panics);
        move |_, failure| panics.update(|panics| panics + u32::from(failure.is_panic()))
    });
    cause(&event_loop);
    while panics.get() == 0 {
        event_loop.turn(None).unwrap();
    }
    assert_loop_works(&event_loop);
    assert_eq!(panics.get(), 1);
}

#[test]
fn panic_in_a_signal_callback_is_caught() {
    run_in_subprocess(|| {
        assert_panic_is_caught(|event_loop| {
            event_loop.on_signal(Signal::WINCH, |_, _| panic_silently()).unwrap();
            signal_hook::low_level::raise(libc::SIGWINCH).unwrap();
        });
    });
}

#[test]
fn panic_in_an_exit_callback_is_caught() {
    assert_panic_is_caught(|_| {
        process::spawn(&mut Command::new("true")).unwrap().on_exit(|_, _| panic_silently())
    });
}

#[test]
fn panic_in_a_detached_blocking_job_is_caught() {
    assert_panic_is_caught(|_| drop(spawn_blocking::<()>(|| panic_silently())));
}

#[test]
fn panic_in_a_remote_closure_is_caught() {
    let check_from_other_thread = |send: fn(handbell::Remote)| {
        assert_panic_is_caught(|event_loop| {
            let remote = event_loop.remote();
            std::thread::spawn(move || send(remote)).join().unwrap();
        });
    };
    check_from_other_thread(|remote| remote.queue_in_loop(|_| panic_silently()).unwrap());
    check_from_other_thread(|remote| _ = remote.run_every(MS, |_, _| panic_silently()).unwrap());
    check_from_other_thread(|remote| {
        drop(remote.spawn::<std::future::Ready<()>>(|| panic_silently()).unwrap())
    });
    check_from_other_thread(|remote| {
        let guard = PanicOnDrop;
        remote.cancel(remote.run_after(Duration::MAX, move |_| drop(guard)).unwrap()).unwrap();
    });
}

#[test]
fn panic_in_the_destructor_of_a_detached_tasks_output_is_caught() {
    assert_panic_is_caught(|event_loop| drop(event_loop.spawn(async { PanicOnDrop })));
    assert_panic_is_caught(|event_loop| drop(event_loop.remote().spawn(|| async { PanicOnDrop })));
}

#[test]
fn panic_in_the_destructor_of_a_task_whose_group_is_dropped_is_caught() {
    assert_panic_is_caught(|_| {
        let guard = PanicOnDrop;
        TaskGroup::new().spawn(async move { drop(guard) });
    });
}

#[test]
fn panic_in_an_fds_owner_is_caught() {
    struct Owner(Option<UnixStream>, Option<PanicOnDrop>);

    impl AsFd for Owner {
        fn as_fd(&self) -> BorrowedFd<'_> {
            self.0.as_ref().unwrap_or_else(|| panic_silently()).as_fd()
        }
    }

    impl Drop for Owner {
        fn drop(&mut self) {
            drop(self.1.take());
        }
    }

    let (closed, _) = UnixStream::pair().unwrap();
    for owner in [Owner(None, None), Owner(Some(closed), Some(PanicOnDrop))] {
        assert_panic_is_caught(|event_loop| {
            event_loop.queue_in_loop(|event_loop| {
                let watching = event_loop.watch(owner, Interest::READABLE, |_, owner| {
                    owner.close();
                    Ok(())
                });
                watching.unwrap();
            });
        });
    }
}

#[test]
fn panic_in_an_operation_on_an_awaited_channel_is_caught() {
    assert_panic_is_caught(|event_loop| {
        let channel = Channel::new(UnixStream::pair().unwrap().0).unwrap();
        event_loop.spawn(async move { channel.read_with::<()>(|_| panic_silently()).await });
    });
}

#[test]
fn panic_in_each_method_of_a_connection_handler_is_caught() {
    /// Panics in the method that it names.
    struct PanickingHandler(&'static str);

    impl PanickingHandler {
        fn panic_if_selected(&self, method: &str) -> io::Result<()> {
            if self.0 == method { panic_silently() } else { Ok(()) }
        }
    }

    impl Handler for PanickingHandler {
        fn on_connect(&mut self, _: &Connection) -> io::Result<()> {
            self.panic_if_selected("connect")
        }

        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            input.clear();
            self.panic_if_selected("message")?;
            conn.send(vec![0; 16 << 20])
        }

        fn on_high_water(&mut self, _: &Connection, _: u64) -> io::Result<()> {
            self.panic_if_selected("high water")
        }

        fn on_write_complete(&mut self, _: &Connection) -> io::Result<()> {
            self.panic_if_selected("write complete")
        }

        fn on_eof(&mut self, conn: &Connection, _: &mut Buffer) -> io::Result<()> {
            self.panic_if_selected("eof").map(|()| conn.close())
        }

        fn on_close(&mut self, _: &Connection, _: CloseCause) {
            self.panic_if_selected("close").unwrap();
        }
    }

    impl Drop for PanickingHandler {
        fn drop(&mut self) {
            self.panic_if_selected("drop").unwrap();
        }
    }

    async fn send_request(server: &TcpServer) -> io::Result<usize> {
        let mut client = TcpStream::connect(server.local_addr()).await?;
        client.write_all(b"?").await?;
        client.read_exact(&mut vec![0; 16 << 20]).await?;
        client.close().await?;
        client.read(&mut [0]).await
    }

    let methods =
        ["factory", "connect", "message", "high water", "write complete", "eof", "close", "drop"];
    for method in methods {
        let mut only_first = Some(method);
        let factory = move || match only_first.take().unwrap_or("none") {
            "factory" => panic_silently(),
            method => PanickingHandler(method),
        };
        assert_panic_is_caught(|event_loop| {
            event_loop.block_on(async {
                let server = TcpServer::bind("127.0.0.1:0").unwrap().serve(factory).unwrap();
                drop(send_request(&server).await);
                assert_eq!(send_request(&server).await.unwrap(), 0, "after a panic in {method}");
                super::wait_until(|| server.connection_count() == 0).await;
            });
        });
    }
}

#[test]
fn panic_in_a_stall_report_is_caught() {
    let builder = EventLoop::builder().stall_threshold(Duration::from_nanos(1000));
    let (_watchdog, event_loop) =
        (start_watchdog(), builder.on_stall(|_| panic_silently()).build().unwrap());
    event_loop.queue_in_loop(|_| std::thread::sleep(5 * MS));
    assert_loop_works(&event_loop);
}

#[test]
fn panic_in_the_destructor_of_a_panics_payload_is_caught() {
    run_in_subprocess(|| {
        let event_loop = EventLoop::new().unwrap();
        event_loop.spawn(async { resume_unwind(Box::new(PanicOnDrop)) });
        assert_loop_works(&event_loop);
    });
}

/// A logger that uses `println!` panics once stdout is a closed pipe.
#[test]
fn panic_in_the_logger_is_caught() {
    struct PanickingLogger;

    impl log::Log for PanickingLogger {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }

        fn log(&self, _: &log::Record<'_>) {
            panic_silently();
        }

        fn flush(&self) {}
    }

    run_in_subprocess(|| {
        log::set_logger(&PanickingLogger).unwrap();
        log::set_max_level(log::LevelFilter::Trace);
        let event_loop = EventLoop::new().unwrap();
        event_loop.spawn(async { panic_silently() });
        assert_loop_works(&event_loop);
        event_loop.queue_in_loop(|_| panic_silently());
        assert!(catch_unwind(AssertUnwindSafe(|| event_loop.run())).is_err());
        assert_loop_works(&event_loop);
    });
}
