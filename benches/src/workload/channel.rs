//! Bounded channels between two tasks on one thread.

use super::sum_below;
use crate::{
    measure::{Sample, measure_cpu},
    runtime::{Runtime, handbell::Handbell, tokio::Tokio},
};

pub fn measure_handbell(capacity: u64) -> Sample {
    measure_transfer::<Handbell, _, _>(
        move || handbell::sync::mpsc::channel(capacity as usize),
        async |sender, value| sender.send(value).await.unwrap(),
        async |receiver| receiver.recv().await,
    )
}

pub fn measure_tokio(capacity: u64) -> Sample {
    measure_transfer::<Tokio, _, _>(
        move || tokio::sync::mpsc::channel(capacity as usize),
        async |sender, value| sender.send(value).await.unwrap(),
        async |receiver| receiver.recv().await,
    )
}

/// local-sync works on any runtime, and its cost includes that runtime's wake-ups.
pub fn measure_local_sync<R: Runtime>(capacity: u64) -> Sample {
    measure_transfer::<R, _, _>(
        move || local_sync::mpsc::bounded::channel(capacity as usize),
        async |sender, value| sender.send(value).await.unwrap(),
        async |receiver| receiver.recv().await,
    )
}

/// Measures sending and receiving one `u64`.
fn measure_transfer<R: Runtime, Sender: 'static, Receiver: 'static>(
    create_channel: impl Fn() -> (Sender, Receiver) + 'static,
    send: impl AsyncFn(&Sender, u64) + Copy + 'static,
    receive: impl AsyncFn(&mut Receiver) -> Option<u64> + 'static,
) -> Sample {
    R::run_in_task(measure_cpu(1, async move |message_count| {
        let (sender, mut receiver) = create_channel();
        R::spawn_detached(async move {
            for value in 0..message_count {
                send(&sender, value).await;
            }
        });
        let mut sum = 0;
        while let Some(value) = receive(&mut receiver).await {
            sum += value;
        }
        assert_eq!(sum, sum_below(message_count));
    }))
}
