//! The `futures` crate's channels, combinators and I/O helpers.

use std::io::Write;
use std::pin::pin;
use std::thread;
use std::time::Duration;

use futures::channel::{mpsc, oneshot};
use futures::future::try_join3;
use futures::io::BufReader;
use futures::stream::FuturesUnordered;
use futures::task::{LocalSpawnExt, SpawnExt};
use futures::{
    AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, FutureExt, SinkExt, StreamExt, TryStreamExt,
    select, stream,
};
use handbell::time::{interval, now, sleep};
use handbell::{EventLoop, EventLoopThread, Interest};

use crate::support::{MIB, Result, create_tcp_pair, generate_pattern, run_test, run_test_on};

fn run_in_virtual_time(test: impl AsyncFnOnce(&EventLoop) -> Result) -> Result {
    run_test_on(EventLoop::builder().virtual_time(true).build()?, test)
}

#[test]
fn oneshot_delivers_a_callbacks_result_to_a_task() -> Result {
    run_test(async |event_loop| {
        let (tx, rx) = oneshot::channel();
        event_loop.run_after(Duration::from_millis(1), |_| tx.send("ping").unwrap());
        assert_eq!(rx.await?, "ping");

        let (tx, rx) = oneshot::channel();
        event_loop.cancel(event_loop.run_after(Duration::MAX, |_| tx.send(()).unwrap()));
        assert_eq!(rx.await, Err(oneshot::Canceled));
        Ok(())
    })
}

#[test]
fn mpsc_converts_an_fd_callback_into_a_stream() -> Result {
    run_test(async |event_loop| {
        let ((reader, mut writer), (tx, rx)) = (std::io::pipe()?, mpsc::unbounded());
        event_loop.watch(reader, Interest::READABLE, move |_, reader| {
            let mut byte = [0];
            match reader.try_read(&mut byte)? {
                0 => reader.close(),
                _ => tx.unbounded_send(byte[0]).unwrap(),
            }
            Ok(())
        })?;
        writer.write_all(b"ping")?;
        drop(writer);
        assert_eq!(rx.collect::<Vec<_>>().await, b"ping");
        Ok(())
    })
}

#[test]
fn bounded_mpsc_applies_backpressure_to_another_executor() -> Result {
    run_test(async |_| {
        let (mut tx, rx) = mpsc::channel(0);
        let producer = thread::spawn(move || {
            futures::executor::block_on(tx.send_all(&mut stream::iter(0..2000).map(Ok)))
        });
        assert_eq!(rx.collect::<Vec<_>>().await, Vec::from_iter(0..2000));
        Ok(producer.join().unwrap()?)
    })
}

#[test]
fn select_returns_ticks_messages_and_a_deadline_in_time_order() -> Result {
    run_in_virtual_time(async |event_loop| {
        let (start, (tx, mut rx)) = (now(), mpsc::unbounded());
        event_loop
            .run_after(Duration::from_secs(15), move |_| tx.unbounded_send("message").unwrap());
        let mut ticks = interval(Duration::from_secs(10)).fuse();
        let mut deadline = pin!(sleep(Duration::from_secs(25)).fuse());
        let mut log = Vec::new();
        loop {
            let event = select! {
                _ = ticks.next() => "tick",
                message = rx.select_next_some() => message,
                () = deadline => break,
            };
            log.push(((now() - start).as_secs(), event));
        }
        assert_eq!(log, [(0, "tick"), (10, "tick"), (15, "message"), (20, "tick")]);
        Ok(())
    })
}

#[test]
fn futures_unordered_yields_many_sleeps_in_deadline_order() -> Result {
    run_in_virtual_time(async |_| {
        let delays = (0..1000).map(|n| n * 7 % 1000);
        let sleeps: FuturesUnordered<_> =
            delays.map(|n| sleep(Duration::from_secs(n)).map(move |()| n)).collect();
        assert_eq!(sleeps.collect::<Vec<_>>().await, Vec::from_iter(0..1000));
        Ok(())
    })
}

#[test]
fn futures_unordered_of_always_ready_sockets_starves_no_timer() -> Result {
    run_test(async |_| {
        let (client_io, _server_io) = create_tcp_pair().await?;
        let busy_loop = async |_| {
            loop {
                client_io.writable().await.unwrap();
            }
        };
        let mut busy_loops: FuturesUnordered<_> = (0..100).map(busy_loop).collect();
        select! {
            _ = busy_loops.next() => unreachable!("a busy loop completed"),
            () = sleep(Duration::from_millis(2)).fuse() => Ok(()),
        }
    })
}

#[test]
fn buffered_stream_keeps_order_and_limits_concurrency() -> Result {
    run_in_virtual_time(async |_| {
        let start = now();
        let jobs = stream::iter(0..12).map(|n| sleep(Duration::from_secs(1)).map(move |()| n));
        assert_eq!(jobs.buffered(4).collect::<Vec<_>>().await, Vec::from_iter(0..12));
        assert_eq!(now() - start, Duration::from_secs(3));
        Ok(())
    })
}

#[test]
fn copy_echoes_through_one_shared_socket() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tcp_pair().await?;
        let (sent, mut received) = (generate_pattern(5, 8 * MIB), Vec::new());
        let send = async {
            (&client_io).write_all(&sent).await?;
            (&client_io).close().await
        };
        let echo = async move { futures::io::copy(&server_io, &mut &server_io).await };
        let (_, copied, _) = try_join3(send, echo, (&client_io).read_to_end(&mut received)).await?;
        assert_eq!(copied, 8 * MIB as u64);
        assert!(received == sent);
        Ok(())
    })
}

#[test]
fn lines_are_joined_across_reads() -> Result {
    run_test(async |event_loop| {
        let (mut client_io, server_io) = create_tcp_pair().await?;
        event_loop.spawn(async move {
            for chunk in ["pi", "ng\r\npo", "ng\n\n", "end"] {
                client_io.write_all(chunk.as_bytes()).await.unwrap();
                sleep(Duration::from_millis(1)).await;
            }
        });
        let lines: Vec<_> = BufReader::new(server_io).lines().try_collect().await?;
        assert_eq!(lines, ["ping", "pong", "", "end"]);
        Ok(())
    })
}

#[test]
fn spawn_traits_work_on_the_local_and_a_remote_loop() -> Result {
    run_test(async |event_loop| {
        let name = async || thread::current().name().map(String::from);
        let worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
        assert_eq!(event_loop.spawner().spawn_local_with_handle(name())?.await, name().await);
        assert_eq!(worker.remote().spawn_with_handle(name())?.await.unwrap(), "worker");
        Ok(worker.stop()?)
    })
}
