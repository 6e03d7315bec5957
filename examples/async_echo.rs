//! An echo server, with one task per connection. It closes a connection that has been idle for a
//! minute.
//!
//! ```text
//! cargo run --example async_echo -- [ADDRESS] [IDLE_MILLISECONDS]
//! nc 127.0.0.1 2007
//! ```

use std::time::Duration;
use std::{env, io};

use anyhow::Context;
use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::net::{TcpListener, TcpStream};
use handbell::time::timeout;

fn main() -> anyhow::Result<()> {
    let mut args = env::args().skip(1);
    let addr = args.next().unwrap_or("127.0.0.1:2007".into());
    let millis = args.next().map_or(Ok(60_000), |text| text.parse());
    let idle_timeout =
        Duration::from_millis(millis.context("IDLE_MILLISECONDS must be a non-negative integer")?);

    handbell::block_on(async {
        let listener = TcpListener::bind(addr)?;
        println!("listening on {}", listener.local_addr()?);
        loop {
            match listener.accept().await {
                Ok((stream, peer)) => {
                    handbell::spawn(async move {
                        if let Err(error) = echo(stream, idle_timeout).await {
                            eprintln!("{peer}: {error}");
                        }
                    });
                }
                // At the fd limit, the listener delays the next attempt.
                Err(error) => eprintln!("cannot accept: {error}"),
            }
        }
    })
}

async fn echo(mut stream: TcpStream, idle_timeout: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut buf = vec![0; 16 << 10];
    loop {
        let len = timeout(idle_timeout, stream.read(&mut buf)).await??;
        if len == 0 {
            return Ok(());
        }
        // The timeout also covers a client that has stopped reading.
        timeout(idle_timeout, stream.write_all(&buf[..len])).await??;
    }
}
