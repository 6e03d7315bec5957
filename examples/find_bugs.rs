//! Diagnoses two deliberate bugs: a blocking call from its stall report, and a leaked task from
//! the dump.
//!
//! `cargo run --example find_bugs`

use std::time::Duration;
use std::{io, thread};

use handbell::time::sleep;
use handbell::{EventLoop, spawn};

async fn load_settings() {
    // The first bug: this blocks the thread, and therefore every other task on the loop.
    thread::sleep(Duration::from_millis(300));
}

async fn keep_alive() {
    loop {
        sleep(Duration::from_secs(30)).await;
    }
}

async fn serve_request() {
    // The second bug: dropping a handle does not stop its task. Spawning into a `TaskGroup` would
    // abort it when the request completes.
    spawn(keep_alive()).named("keep-alive");
    sleep(Duration::from_millis(1)).await;
}

fn main() -> io::Result<()> {
    let event_loop = EventLoop::builder()
        .stall_threshold(Duration::from_millis(100))
        .on_stall(|stall| println!("stall: {stall}"))
        .build()?;

    event_loop.block_on(async {
        spawn(load_settings()).await?;
        for _ in 0..100 {
            serve_request().await;
        }
        io::Result::Ok(())
    })?;

    println!("\nAll requests have completed, but {} tasks are alive:\n", event_loop.stats().tasks);
    println!("{}", event_loop.dump());
    Ok(())
}
