//! `tokio::sync`, which needs no runtime, and a tokio runtime on another thread.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use futures::AsyncWriteExt;
use futures::future::try_join_all;
use handbell::net::TcpListener;
use handbell::task::yield_now;
use handbell::time::sleep;
use tokio::sync::{Mutex, Notify, Semaphore, broadcast, mpsc, oneshot, watch};

use crate::support::{Result, run_test, run_test_on};

/// Runs `test` on a loop while a tokio runtime runs on another thread.
fn run_with_tokio_thread(test: impl AsyncFnOnce(&tokio::runtime::Handle) -> Result) -> Result {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (handle, (stop, stopped)) = (runtime.handle().clone(), oneshot::channel::<()>());
    let thread = thread::spawn(move || _ = runtime.block_on(stopped));
    let result = run_test(async |_| test(&handle).await);
    drop(stop);
    thread.join().unwrap();
    result
}

#[test]
fn callback_wakes_tasks_through_notify_watch_and_broadcast() -> Result {
    run_test(async |event_loop| {
        let notify = Rc::new(Notify::new());
        let ((set, mut value), (broadcaster, mut first)) =
            (watch::channel(0), broadcast::channel(1));
        let (mut second, notified) = (broadcaster.subscribe(), Rc::clone(&notify));
        let waiting = event_loop.spawn(async move {
            let (_, value, first, second) = futures::join!(
                notified.notified(),
                value.wait_for(|&n| n == 7),
                first.recv(),
                second.recv()
            );
            Result::Ok((*value?, first?, second?))
        });
        event_loop.run_after(Duration::from_millis(1), move |_| {
            notify.notify_one();
            set.send(7).unwrap();
            broadcaster.send("ping").unwrap();
        });
        assert_eq!(waiting.await??, (7, "ping", "ping"));
        Ok(())
    })
}

#[test]
fn semaphore_limits_the_number_of_concurrent_tasks() -> Result {
    run_test_on(handbell::EventLoop::builder().virtual_time(true).build()?, async |event_loop| {
        let (permits, active_count) = (Rc::new(Semaphore::new(3)), Rc::new(Cell::new(0)));
        let tasks = (0..20).map(|_| {
            let (permits, active_count) = (Rc::clone(&permits), Rc::clone(&active_count));
            event_loop.spawn(async move {
                let _permit = permits.acquire().await.unwrap();
                active_count.set(active_count.get() + 1);
                sleep(Duration::from_micros(100)).await;
                active_count.replace(active_count.get() - 1)
            })
        });
        assert_eq!(try_join_all(tasks).await?.into_iter().max(), Some(3));
        Ok(())
    })
}

#[test]
fn messages_round_trip_between_the_runtimes() -> Result {
    run_with_tokio_thread(async |tokio| {
        let ((request_sender, mut requests), (response_sender, mut responses)) =
            (mpsc::channel(1), mpsc::channel(1));
        tokio.spawn(async move {
            while let Some(n) = requests.recv().await {
                response_sender.send(n + 1).await.unwrap();
            }
        });
        for n in 0..2000 {
            request_sender.send(n).await?;
            assert_eq!(responses.recv().await, Some(n + 1));
        }
        Ok(())
    })
}

#[test]
fn mutex_is_shared_between_the_runtimes() -> Result {
    async fn increment_total(total: Arc<Mutex<u32>>) {
        for _ in 0..1000 {
            let mut total = total.lock().await;
            let before = *total;
            yield_now().await;
            *total = before + 1;
        }
    }

    run_with_tokio_thread(async |tokio| {
        let total = Arc::new(Mutex::new(0));
        let tokio_task = tokio.spawn(increment_total(Arc::clone(&total)));
        increment_total(Arc::clone(&total)).await;
        tokio_task.await?;
        assert_eq!(*total.lock().await, 2000);
        Ok(())
    })
}

#[test]
fn task_awaits_work_that_needs_tokios_sockets_and_timers() -> Result {
    run_with_tokio_thread(async |tokio| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let addr = listener.local_addr()?;
        let tokio_task = tokio.spawn(async move {
            tokio::time::sleep(Duration::from_millis(1)).await;
            let mut byte = [0];
            tokio::net::TcpStream::connect(addr).await?.peek(&mut byte).await?;
            std::io::Result::Ok(byte)
        });
        listener.accept().await?.0.write_all(b"!").await?;
        assert_eq!(&tokio_task.await??, b"!");
        Ok(())
    })
}

#[test]
fn tokio_task_awaits_a_callback_and_a_task_on_the_loop() -> Result {
    run_with_tokio_thread(async |tokio| {
        let remote = handbell::EventLoop::with_current(|event_loop| event_loop.remote());
        let tokio_task = tokio.spawn(async move {
            let (tx, rx) = oneshot::channel();
            remote
                .run_after(Duration::from_millis(1), |_| tx.send(thread::current().id()).unwrap())
                .unwrap();
            let task = remote.spawn(async || {
                let not_send = Rc::new(thread::current().id());
                sleep(Duration::from_millis(1)).await;
                *not_send
            });
            [rx.await.unwrap(), task.unwrap().await.unwrap()]
        });
        assert_eq!(tokio_task.await?, [thread::current().id(); 2]);
        Ok(())
    })
}

#[test]
fn tokio_sleep_panics_in_the_task_and_leaves_the_loop_usable() -> Result {
    run_test(async |event_loop| {
        let error =
            event_loop.spawn(async { tokio::time::sleep(Duration::ZERO).await }).await.unwrap_err();
        assert!(error.to_string().contains("Tokio 1.x runtime"), "{error}");
        assert_eq!(event_loop.spawn(async { 7 }).await?, 7);
        Ok(())
    })
}
