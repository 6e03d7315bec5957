//! QUIC with quinn on handbell, without a tokio runtime. A client sends 8 MiB on loopback, and
//! verifies the server's echo.
//!
//! ```text
//! cargo run --release -p handbell-ecosystem --example quic
//! ```

mod runtime;

use std::net::UdpSocket;
use std::sync::Arc;

use anyhow::{Context, ensure};
use quinn::rustls::RootCertStore;
use quinn::{ClientConfig, Endpoint, EndpointConfig, ServerConfig};
use runtime::HandbellRuntime;

const TRANSFER_SIZE: usize = 8 << 20;

fn main() -> anyhow::Result<()> {
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()])?;
    let mut roots = RootCertStore::empty();
    roots.add(identity.cert.der().clone())?;
    let client_config = ClientConfig::with_root_certificates(Arc::new(roots))?;
    let server_config =
        ServerConfig::with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;

    handbell::block_on(async {
        let (server, mut client) = (bind_endpoint(Some(server_config))?, bind_endpoint(None)?);
        client.set_default_client_config(client_config);
        futures::try_join!(serve_echo(&server), run_client(&client, &server))?;
        Ok(())
    })
}

fn bind_endpoint(server_config: Option<ServerConfig>) -> std::io::Result<Endpoint> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    Endpoint::new(EndpointConfig::default(), server_config, socket, Arc::new(HandbellRuntime))
}

/// Echoes one stream of one connection.
async fn serve_echo(server: &Endpoint) -> anyhow::Result<()> {
    let connection = server.accept().await.context("the endpoint is closed")?.await?;
    let (mut writer, mut reader) = connection.accept_bi().await?;
    writer.write_all(&reader.read_to_end(TRANSFER_SIZE).await?).await?;
    writer.finish()?;
    connection.closed().await;
    Ok(())
}

async fn run_client(client: &Endpoint, server: &Endpoint) -> anyhow::Result<()> {
    let connection = client.connect(server.local_addr()?, "localhost")?.await?;
    let (mut writer, mut reader) = connection.open_bi().await?;
    let data = Vec::from_iter((0..TRANSFER_SIZE).map(|index| (index % 251) as u8));
    writer.write_all(&data).await?;
    writer.finish()?;
    ensure!(reader.read_to_end(TRANSFER_SIZE).await? == data, "the echo differs from the data");
    println!("echoed {TRANSFER_SIZE} bytes");

    connection.close(0_u32.into(), b"done");
    // Waits for quinn's drain timer.
    client.wait_idle().await;
    Ok(())
}
