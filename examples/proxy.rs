//! A TCP proxy. `net::relay` forwards data, half-closes and resets in both directions.
//!
//! ```text
//! cargo run --example echo
//! cargo run --example proxy -- 127.0.0.1:2008 localhost:2007
//! echo ping | nc -N 127.0.0.1 2008
//! ```

use std::{env, io};

use handbell::net::{TcpListener, TcpStream, lookup_host, relay};

fn main() -> anyhow::Result<()> {
    let args: Vec<_> = env::args().skip(1).collect();
    let [addr, upstream] = &args[..] else {
        anyhow::bail!("usage: proxy LISTEN_ADDRESS UPSTREAM_ADDRESS");
    };
    handbell::block_on(async {
        // Reports an invalid address at startup. Each connection resolves it again.
        lookup_host(upstream).await?;
        let listener = TcpListener::bind(addr)?;
        println!("listening on {}", listener.local_addr()?);
        loop {
            match listener.accept().await {
                Ok((client, peer)) => {
                    let upstream = upstream.clone();
                    handbell::spawn(async move {
                        if let Err(error) = forward(client, &upstream).await {
                            eprintln!("{peer}: {error}");
                        }
                    });
                }
                Err(error) => eprintln!("cannot accept: {error}"),
            }
        }
    })
}

async fn forward(client: TcpStream, upstream: &str) -> io::Result<()> {
    let server = TcpStream::connect(upstream).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    relay(&client, &server).await.map(drop)
}
