//! tokio's context is available to all code that the loop runs, and on the threads that it starts.

use std::cell::Cell;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread;

use futures::AsyncReadExt;
use handbell::tcp::{Buffer, Connection, Handler, TcpServer};
use handbell::{EventLoop, EventLoopPool, EventLoopThread, Interest};
use tokio::runtime::Handle;

use crate::MILLISECOND;
use crate::common::start_watchdog;
use crate::support::{Result, create_builder, run_test};

#[test]
fn every_kind_of_callback_can_spawn_a_tokio_task() -> Result {
    run_test(async |event_loop| {
        let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
        let create_callback = |name: &'static str| {
            let mut sender = Some(sender.clone());
            move |_: &EventLoop| {
                if let Some(sender) = sender.take() {
                    tokio::spawn(async move { sender.send((name, thread::current().id())) });
                }
            }
        };
        event_loop.queue_in_loop(create_callback("call"));
        event_loop.run_after(MILLISECOND, create_callback("timer"));
        event_loop.before_sleep(create_callback("before_sleep"));
        event_loop.after_wake(create_callback("after_wake"));
        let (mut writer, reader) = UnixStream::pair()?;
        writer.write_all(b"x")?;
        let mut on_readable = create_callback("channel");
        event_loop.watch(reader, Interest::READABLE, move |event_loop, reader| {
            on_readable(event_loop);
            reader.try_read(&mut [0]).map(drop)
        })?;
        drop(sender);

        let mut names = Vec::new();
        while let Some((name, thread_id)) = receiver.recv().await {
            assert_eq!(thread_id, thread::current().id());
            names.push(name);
        }
        names.sort();
        assert_eq!(names, ["after_wake", "before_sleep", "call", "channel", "timer"]);
        Ok(())
    })
}

#[test]
fn spawn_local_accepts_a_future_that_is_not_send() -> Result {
    run_test(async |_| {
        let value = Rc::new(Cell::new(1));
        assert_eq!(tokio::task::spawn_local(async move { value.get() }).await?, 1);
        Ok(())
    })
}

#[test]
fn the_context_ends_when_the_loop_returns() -> Result {
    let event_loop = create_builder().build()?;
    let id = event_loop.block_on(async { Handle::current().id() });
    assert_eq!(event_loop.tokio_handle().map(Handle::id), Some(id));
    assert!(Handle::try_current().is_err());
    Ok(())
}

#[test]
fn tokio_is_disabled_by_default() -> Result {
    for builder in [EventLoop::builder(), create_builder().tokio(false)] {
        let event_loop = builder.build()?;
        assert!(event_loop.tokio_handle().is_none());
        assert!(event_loop.block_on(async { Handle::try_current().is_err() }));
    }
    Ok(())
}

#[test]
fn block_on_uses_the_existing_loop() -> Result {
    let event_loop = create_builder().build()?;
    let task = event_loop.tokio_handle().unwrap().spawn(async { 7 });
    assert_eq!(handbell::tokio::block_on(task)?, 7);
    Ok(())
}

#[test]
fn a_loop_threads_init_has_the_context_and_can_run_the_loop() -> Result {
    let _watchdog = start_watchdog();
    let (sender, receiver) = mpsc::channel();
    let worker = EventLoopThread::builder().event_loop(create_builder()).spawn(|event_loop| {
        event_loop.block_on(tokio::time::sleep(MILLISECOND));
        tokio::spawn(async move {
            tokio::time::sleep(MILLISECOND).await;
            sender.send(())
        });
        Ok(())
    })?;
    receiver.recv()?;
    Ok(worker.stop()?)
}

#[test]
fn calls_that_a_loop_thread_accepted_before_quit_have_the_context() -> Result {
    let _watchdog = start_watchdog();
    let worker = EventLoopThread::builder().event_loop(create_builder()).spawn(|_| Ok(()))?;
    let ((sender, receiver), remote) = (mpsc::channel(), worker.remote().clone());
    worker.remote().run_in_loop(move |event_loop| {
        event_loop.quit();
        let report = move |_: &EventLoop| sender.send(Handle::try_current().is_ok()).unwrap();
        thread::spawn(move || remote.run_in_loop(report).unwrap()).join().unwrap();
    })?;
    assert!(receiver.recv()?);
    Ok(worker.join()?)
}

#[test]
fn loop_threads_and_pools_inherit_tokio_with_a_runtime_each() -> Result {
    run_test(async |_| {
        let worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
        let settings = EventLoop::builder().timer_slack(MILLISECOND);
        let pool = EventLoopPool::builder().threads(2).event_loop(settings).spawn(|_, _| Ok(()))?;
        let mut ids = vec![Handle::current().id()];
        for remote in pool.loops().iter().chain([worker.remote()]) {
            let id = remote.spawn(|| tokio::spawn(async { Handle::current().id() }))?.await??;
            assert!(!ids.contains(&id));
            ids.push(id);
        }
        Ok(())
    })
}

#[test]
fn a_loop_thread_does_not_inherit_tokio_if_its_settings_exclude_it() -> Result {
    run_test(async |_| {
        for settings in [EventLoop::builder().tokio(false), EventLoop::builder().virtual_time(true)]
        {
            let worker = EventLoopThread::builder().event_loop(settings).spawn(|event_loop| {
                assert!(event_loop.tokio_handle().is_none());
                Ok(())
            })?;
            worker.stop()?;
        }
        Ok(())
    })
}

#[test]
fn a_threaded_server_inherits_tokio() -> Result {
    struct DelayedReply;

    impl Handler for DelayedReply {
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            let (conn, request) = (conn.clone(), input.split());
            tokio::task::spawn_local(async move {
                tokio::time::sleep(MILLISECOND).await;
                conn.send(request)
            });
            Ok(())
        }
    }

    run_test(async |_| {
        let server = TcpServer::bind("127.0.0.1:0")?.threads(2).serve(|| DelayedReply)?;
        for byte in 0..4 {
            let mut client = handbell::net::TcpStream::connect(server.local_addr()).await?;
            futures::AsyncWriteExt::write_all(&mut client, &[byte]).await?;
            let mut reply = [u8::MAX];
            client.read_exact(&mut reply).await?;
            assert_eq!(reply, [byte]);
        }
        Ok(())
    })
}
