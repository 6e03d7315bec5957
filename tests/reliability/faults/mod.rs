//! Fault injection. After each fault, the loop must keep working.

mod connections;
mod fds;
mod panics;
mod signals;

use std::io;
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::net::TcpStream;
use handbell::time;

const MS: Duration = Duration::from_millis(1);

/// Runs `test` on a loop, under a watchdog.
fn run_test(test: impl Future<Output = io::Result<()>>) {
    let _watchdog = crate::common::start_watchdog();
    handbell::block_on(test).unwrap();
}

/// Polls `condition`, for state changes that raise no event. The watchdog bounds the wait.
async fn wait_until(mut condition: impl FnMut() -> bool) {
    while !condition() {
        time::sleep(MS).await;
    }
}

/// Generates bytes with a prime period, to detect a lost or repeated range.
fn generate_pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(0..251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// Sends `len` bytes to an echo server, and asserts that it returns them unchanged.
async fn assert_echoes(stream: &TcpStream, len: usize) -> io::Result<()> {
    let (sent, mut received) = (generate_pattern(len), vec![0; len]);
    let (mut reader, mut writer) = (stream, stream);
    futures::try_join!(writer.write_all(&sent), reader.read_exact(&mut received))?;
    assert!(sent == received, "the echoed bytes differ");
    Ok(())
}
