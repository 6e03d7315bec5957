//! Helpers shared by the test modules.

use std::error::Error;

use handbell::EventLoop;
use handbell::net::{TcpListener, TcpStream};

use crate::common::start_watchdog;

pub type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

pub const MIB: usize = 1 << 20;

/// Runs a test on a new loop, with a watchdog and no tokio runtime.
pub fn run_test(test: impl AsyncFnOnce(&EventLoop) -> Result) -> Result {
    run_test_on(EventLoop::new()?, test)
}

pub fn run_test_on(event_loop: EventLoop, test: impl AsyncFnOnce(&EventLoop) -> Result) -> Result {
    let _watchdog = start_watchdog();
    event_loop.on_failure(|_, failure| panic!("{failure}"));
    event_loop.block_on(async {
        assert!(tokio::runtime::Handle::try_current().is_err());
        test(&event_loop).await
    })
}

/// Returns the client and server ends of a loopback TCP connection.
pub async fn create_tcp_pair() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let client = TcpStream::connect(listener.local_addr()?).await?;
    let (server, _) = listener.accept().await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    Ok((client, server))
}

/// Generates bytes with a prime period, to detect a lost, repeated or reordered buffer.
pub fn generate_pattern(seed: u8, len: usize) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|byte| byte ^ seed).collect();
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}
