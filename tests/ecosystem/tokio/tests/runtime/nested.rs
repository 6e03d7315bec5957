//! Iterations that run inside tokio's wait.

use std::cell::{Cell, RefCell};
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::thread;
use std::time::Instant;

use handbell::{EventLoop, Interest, time};
use tokio::sync::{mpsc, oneshot};

use crate::MILLISECOND;
use crate::common::{CountingAllocator, get_live_bytes, start_watchdog};
use crate::support::{Result, create_builder, run_test};

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

/// Returns in a nested iteration, which runs in a tokio task.
pub async fn enter_nested_iteration() {
    loop {
        tokio::spawn(tokio::time::sleep(MILLISECOND)).await.unwrap();
        if tokio::task::try_id().is_some() {
            return;
        }
    }
}

#[test]
fn num_alive_tasks_reaches_zero() -> Result {
    run_test(async |event_loop| {
        let metrics = event_loop.tokio_handle().unwrap().metrics();
        tokio::spawn(tokio::time::sleep(3 * MILLISECOND));
        for _ in 0..200 {
            tokio::time::sleep(MILLISECOND).await;
            if metrics.num_alive_tasks() == 0 {
                return Ok(());
            }
        }
        panic!("num_alive_tasks={}", metrics.num_alive_tasks());
    })
}

#[test]
fn input_is_delivered_before_a_timer_that_expired_after_it_arrived() -> Result {
    run_test(async |event_loop| {
        let (mut writer, reader) = UnixStream::pair()?;
        let order = Rc::new(RefCell::new(Vec::new()));
        let (channel_order, timer_order) = (Rc::clone(&order), Rc::clone(&order));
        event_loop.watch(reader, Interest::READABLE, move |_, reader| {
            reader.try_read(&mut [0])?;
            channel_order.borrow_mut().push("input");
            Ok(())
        })?;
        enter_nested_iteration().await;
        event_loop.run_after(20 * MILLISECOND, move |_| timer_order.borrow_mut().push("timer"));
        writer.write_all(&[0])?;
        tokio::spawn(async { thread::sleep(25 * MILLISECOND) }).await?;
        time::sleep(MILLISECOND).await;
        assert_eq!(*order.borrow(), ["input", "timer"]);
        Ok(())
    })
}

#[test]
fn an_idle_loop_releases_the_memory_of_a_burst() -> Result {
    run_test(async |event_loop| {
        enter_nested_iteration().await;
        let initial_bytes = get_live_bytes();
        // The calls and the rest of this task run in one nested iteration.
        tokio::spawn(async {
            let queue_call = |_| EventLoop::with_current(|current| current.queue_in_loop(|_| {}));
            (0..100_000).for_each(queue_call);
        })
        .await?;
        assert!(get_live_bytes() - initial_bytes > 1 << 20);
        // A tokio task takes the measurement, so that the loop stays idle until then.
        let retained_bytes = event_loop.tokio_handle().unwrap().spawn(async move {
            for _ in 0..100 {
                if get_live_bytes() - initial_bytes < 1 << 20 {
                    break;
                }
                tokio::time::sleep(50 * MILLISECOND).await;
            }
            get_live_bytes() - initial_bytes
        });
        let retained_bytes = retained_bytes.await?;
        assert!(retained_bytes < 1 << 20, "retained_bytes={retained_bytes}");
        Ok(())
    })
}

#[test]
fn the_loop_runs_again_after_a_panic() -> Result {
    let _watchdog = start_watchdog();
    let event_loop = create_builder().build()?;
    let has_run = Rc::new(Cell::new(false));
    let flag = Rc::clone(&has_run);
    let panic_in_call = async {
        enter_nested_iteration().await;
        event_loop.queue_in_loop(|_| panic!("expected"));
        event_loop.queue_in_loop(move |_| flag.set(true));
        std::future::pending::<()>().await;
    };
    assert!(catch_unwind(AssertUnwindSafe(|| event_loop.block_on(panic_in_call))).is_err());
    event_loop.block_on(async {
        let task = handbell::spawn(async {
            enter_nested_iteration().await;
            panic!("expected");
        });
        assert!(task.await.is_err());
        enter_nested_iteration().await;
    });
    assert!(has_run.get());
    Ok(())
}

#[test]
fn remote_calls_and_timers_that_race_with_nested_iterations_are_not_lost() -> Result {
    run_test(async |event_loop| {
        let (request_sender, mut requests) = mpsc::unbounded_channel::<oneshot::Sender<()>>();
        tokio::spawn(async move {
            while let Some(reply_sender) = requests.recv().await {
                reply_sender.send(()).unwrap();
            }
        });
        let (job_sender, jobs) = std::sync::mpsc::channel::<oneshot::Sender<()>>();
        let remote = event_loop.remote();
        let thread = thread::spawn(move || {
            for sender in jobs {
                remote.run_in_loop(move |_| sender.send(()).unwrap()).unwrap();
            }
        });
        for index in 0..500 {
            let (sender, remote_reply) = oneshot::channel();
            job_sender.send(sender)?;
            let (sender, timer_reply) = oneshot::channel();
            let deadline = Instant::now() + MILLISECOND / 200 * (index % 23);
            event_loop.run_at(deadline, move |_| sender.send(()).unwrap());
            for _ in 0..index % 7 {
                let (sender, reply) = oneshot::channel();
                request_sender.send(sender)?;
                reply.await?;
            }
            remote_reply.await?;
            timer_reply.await?;
        }
        drop(job_sender);
        thread.join().unwrap();
        Ok(())
    })
}
