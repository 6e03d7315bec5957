//! A WebSocket echo server over TLS, and a client, with a certificate generated at startup.
//!
//! ```text
//! cargo run -p handbell-ecosystem --example wss_echo -- ping pong
//! ```

mod tls;

use std::{env, io};

use anyhow::Context;
use async_tungstenite::tungstenite::{Message, Result};
use futures::{StreamExt, TryFutureExt, TryStreamExt, future};
use futures_rustls::TlsConnector;
use handbell::net::TcpStream;
use handbell::tcp::{Stream, TcpServer};

async fn echo(stream: Stream) -> Result<()> {
    let (sink, messages) = StreamExt::split(async_tungstenite::accept_async(stream).await?);
    // The library answers pings and the closing handshake itself.
    messages.try_filter(|m| future::ready(m.is_text() || m.is_binary())).forward(sink).await
}

fn main() -> anyhow::Result<()> {
    anyhow::ensure!(env::args().len() > 1, "usage: wss_echo WORD...");
    let (server_config, client_config) = tls::create_self_signed("localhost")?;
    handbell::block_on(async {
        let builder = TcpServer::bind("127.0.0.1:0")?.tls(server_config);
        let server = builder.serve_async(|stream| echo(stream).map_err(io::Error::other))?;

        let tcp = TcpStream::connect(server.local_addr()).await?;
        let tls = TlsConnector::from(client_config).connect("localhost".try_into()?, tcp).await?;
        let (mut socket, _) = async_tungstenite::client_async("wss://localhost/", tls).await?;
        for word in env::args().skip(1) {
            socket.send(Message::text(word)).await?;
            println!("received {}", socket.next().await.context("unexpected EOF")??);
        }
        Ok(socket.close(None).await?)
    })
}
