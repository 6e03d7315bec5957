//! A task, a sleep, a repeating timer and an fd callback, all on one loop.
//!
//! `cargo run --release --example bell`

use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use handbell::time::sleep;
use handbell::{EventLoop, Interest};

fn main() -> io::Result<()> {
    let event_loop = EventLoop::new()?;
    let (mut writer, reader) = UnixStream::pair()?;

    // Any fd works. The loop takes ownership of it, and passes the callback a reference.
    event_loop.watch(reader, Interest::READABLE, |event_loop, reader| {
        let mut buf = [0; 64];
        match reader.try_read(&mut buf)? {
            0 => event_loop.quit(),
            n => println!("received {}", buf[..n].escape_ascii()),
        }
        Ok(())
    })?;

    event_loop.run_every(Duration::from_millis(160), |_, _| println!("tick"));

    // The task drops `writer` when it completes, so the callback reads EOF and quits the loop.
    event_loop.spawn(async move {
        for _ in 0..3 {
            sleep(Duration::from_millis(200)).await;
            writer.write_all(b"ping").expect("write failed");
        }
    });

    event_loop.run()
}
