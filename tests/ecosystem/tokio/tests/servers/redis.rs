//! The `redis` crate.

use futures::StreamExt;
use redis::aio::MultiplexedConnection;
use redis::{AsyncCommands, AsyncConnectionConfig, Client, RedisResult};

use crate::read_variable;
use crate::support::run_test_without_threads;

pub fn get_redis_url() -> String {
    read_variable("HANDBELL_TEST_REDIS_URL")
}

/// Connects without the default timeouts, of which the shorter is 500 ms.
async fn open_connection(client: &Client) -> RedisResult<MultiplexedConnection> {
    let config =
        AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

#[test]
fn tasks_share_a_multiplexed_connection() {
    run_test_without_threads(async || {
        let client = Client::open(get_redis_url())?;
        let mut connection = open_connection(&client).await?;
        let () = connection.set("counter", 0).await?;
        let spawn_increments = |_| {
            let mut connection = connection.clone();
            handbell::spawn(async move {
                for _ in 0..20 {
                    let _: u64 = connection.incr("counter", 1).await?;
                }
                RedisResult::Ok(())
            })
        };
        for task in Vec::from_iter((0..50).map(spawn_increments)) {
            task.await??;
        }

        let value = vec![7_u8; 1 << 20];
        let mut pipeline = redis::pipe();
        pipeline.atomic().set("large", &value).ignore().get("counter").get("large");
        let (counter, stored): (u64, Vec<u8>) = pipeline.query_async(&mut connection).await?;
        assert_eq!(counter, 1000);
        assert!(stored == value);
        Ok(())
    });
}

#[test]
fn a_subscriber_receives_what_a_timer_callback_publishes() {
    run_test_without_threads(async || {
        let client = Client::open(get_redis_url())?;
        let mut subscriber = client.get_async_pubsub().await?;
        subscriber.subscribe("events").await?;
        let mut connection = open_connection(&client).await?;
        handbell::EventLoop::with_current(|event_loop| {
            event_loop.run_after(std::time::Duration::from_millis(1), |_| {
                tokio::spawn(async move { connection.publish::<_, _, ()>("events", 7).await });
            })
        });
        let message = subscriber.on_message().next().await.ok_or("the subscription ended")?;
        assert_eq!(message.get_payload::<u32>()?, 7);
        Ok(())
    });
}
