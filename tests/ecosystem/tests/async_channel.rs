//! async-channel, between callbacks, tasks and threads.

use std::time::Duration;

use futures::StreamExt;
use handbell::EventLoopPool;

use crate::support::{Result, run_test};

#[test]
fn callback_and_task_exchange_messages() -> Result {
    run_test(async |event_loop| {
        let ((request_sender, requests), (response_sender, responses)) =
            (async_channel::bounded::<u32>(1), async_channel::bounded::<u32>(1));
        event_loop.run_every(Duration::from_micros(100), move |_, _| {
            if let Ok(n) = requests.try_recv() {
                response_sender.try_send(n * n).unwrap();
            }
        });
        for n in 0..20 {
            request_sender.send(n).await?;
            assert_eq!(responses.recv().await?, n * n);
        }
        Ok(())
    })
}

#[test]
fn pool_of_loops_shares_a_bounded_queue_and_loses_no_message() -> Result {
    run_test(async |event_loop| {
        let ((job_sender, jobs), (result_sender, results)) =
            (async_channel::bounded(2), async_channel::bounded(2));
        let pool = EventLoopPool::builder().threads(3).spawn(move |event_loop, _| {
            let (jobs, result_sender) = (jobs.clone(), result_sender.clone());
            event_loop.spawn(async move {
                while let Ok(n) = jobs.recv().await {
                    result_sender.send(n).await.unwrap();
                }
            });
            Ok(())
        })?;
        event_loop.spawn(async move {
            for n in 0..3000 {
                job_sender.send(n).await.unwrap();
            }
        });
        let mut results: Vec<_> = results.collect().await;
        results.sort();
        assert_eq!(results, Vec::from_iter(0..3000));
        Ok(pool.stop()?)
    })
}
