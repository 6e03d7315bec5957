//! Neither runtime starves the other.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::task::Poll;
use std::thread;
use std::time::Duration;

use handbell::task::yield_now;
use handbell::{Interest, time};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::runtime::Handle;
use tokio::task::spawn_local;

use crate::support::{Result, create_builder, run_test, run_test_on};
use crate::{MILLISECOND, spawn_busy_task};

/// Spawns tokio tasks that are always ready, and returns their total poll count.
fn spawn_busy_tokio_tasks(task_count: usize) -> Rc<Cell<usize>> {
    let poll_count = Rc::new(Cell::new(0));
    for _ in 0..task_count {
        let poll_count = Rc::clone(&poll_count);
        spawn_local(std::future::poll_fn(move |cx| {
            poll_count.update(|count| count + 1);
            cx.waker().wake_by_ref();
            Poll::<()>::Pending
        }));
    }
    poll_count
}

async fn use_tokio_timer_and_socket() -> Result {
    let (mut writer, mut reader) = tokio::net::UnixStream::pair()?;
    tokio::spawn(async move {
        tokio::time::sleep(2 * MILLISECOND).await;
        writer.write_u8(7).await
    });
    assert_eq!(reader.read_u8().await?, 7);
    Ok(())
}

#[test]
fn tokio_runs_beside_a_task_that_is_always_ready() -> Result {
    run_test(async |_| {
        spawn_busy_task();
        use_tokio_timer_and_socket().await
    })
}

#[test]
fn tokio_runs_beside_a_channel_that_is_always_ready() -> Result {
    run_test(async |event_loop| {
        let (mut writer, reader) = UnixStream::pair()?;
        writer.write_all(b"x")?;
        event_loop.watch(reader, Interest::READABLE, |_, _| Ok(()))?;
        use_tokio_timer_and_socket().await
    })
}

#[test]
fn tokio_runs_while_the_loop_spins() -> Result {
    let builder = create_builder().busy_poll(Duration::from_secs(3600));
    run_test_on(builder, async |_| use_tokio_timer_and_socket().await)
}

#[test]
fn each_turn_polls_tokios_sockets_and_runs_their_tasks() -> Result {
    let event_loop = create_builder().build()?;
    let (mut writer, reader) = UnixStream::pair()?;
    reader.set_nonblocking(true)?;
    let read_count = Rc::new(Cell::new(0));
    let counter = Rc::clone(&read_count);
    event_loop.block_on(async {
        let mut reader = tokio::net::UnixStream::from_std(reader).unwrap();
        spawn_local(async move {
            while reader.read_u8().await.is_ok() {
                counter.update(|count| count + 1);
            }
        });
    });
    for expected in 1..=1000 {
        writer.write_all(b"x")?;
        event_loop.turn(Some(Duration::ZERO))?;
        assert_eq!(read_count.get(), expected);
    }
    Ok(())
}

#[test]
fn a_tokio_task_that_a_busy_loop_spawns_runs_in_the_next_iteration() -> Result {
    run_test(async |_| {
        for _ in 0..1000 {
            let task = tokio::spawn(async {});
            yield_now().await;
            assert!(task.is_finished());
        }
        Ok(())
    })
}

#[test]
fn the_global_queue_does_not_grow_while_the_loop_spawns_tokio_tasks() -> Result {
    run_test(async |_| {
        spawn_busy_tokio_tasks(10);
        for _ in 0..10 {
            (0..3000).for_each(|_| drop(tokio::spawn(async {})));
            yield_now().await;
            assert_eq!(Handle::current().metrics().global_queue_depth(), 0);
        }
        Ok(())
    })
}

#[test]
fn tasks_that_the_loop_wakes_get_every_second_poll() -> Result {
    run_test(async |_| {
        let busy_poll_count = spawn_busy_tokio_tasks(10);
        yield_now().await;
        busy_poll_count.set(0);
        (0..999).for_each(|_| drop(tokio::spawn(async {})));
        let busy_poll_count = spawn_local(async move { busy_poll_count.get() }).await?;
        assert!(busy_poll_count <= 1000, "{busy_poll_count}");
        Ok(())
    })
}

#[test]
fn a_slow_iteration_is_followed_by_a_poll_of_every_ready_tokio_task() -> Result {
    run_test(async |_| {
        let poll_count = spawn_busy_tokio_tasks(500);
        yield_now().await;
        for _ in 0..5 {
            thread::sleep(MILLISECOND);
            poll_count.set(0);
            yield_now().await;
            assert!((500..=1200).contains(&poll_count.get()), "{poll_count:?}");
        }
        Ok(())
    })
}

#[test]
fn the_loop_runs_beside_tokio_tasks_that_are_always_ready() -> Result {
    run_test(async |_| {
        spawn_busy_tokio_tasks(2000);
        let (writer, reader) = handbell::net::UnixStream::pair()?;
        handbell::spawn(async move {
            time::sleep(2 * MILLISECOND).await;
            writer.try_write(b"x")
        });
        Ok(reader.readable().await?)
    })
}

#[test]
fn a_stalled_tokio_task_does_not_cause_a_timeout_for_a_reply_that_has_arrived() -> Result {
    run_test(async |_| {
        let (mut writer, reader) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        let mut reader = tokio::net::UnixStream::from_std(reader)?;
        let connection_task = tokio::spawn(async move { reader.read_u8().await });
        tokio::spawn(async move {
            writer.write_all(&[7]).unwrap();
            thread::sleep(20 * MILLISECOND);
        });
        assert_eq!(time::timeout(10 * MILLISECOND, connection_task).await???, 7);
        Ok(())
    })
}

#[test]
fn a_handbell_timeout_elapses_inside_a_tokio_task_of_an_idle_loop() -> Result {
    run_test(async |_| {
        let (_writer, reader) = handbell::net::UnixStream::pair()?;
        let task = spawn_local(async move {
            for _ in 0..10 {
                assert!(time::timeout(MILLISECOND, reader.readable()).await.is_err());
            }
        });
        Ok(task.await?)
    })
}
