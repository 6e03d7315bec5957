//! TLS with futures-rustls and self-signed certificates.

use std::io::ErrorKind;

use futures::future::{join, try_join, try_join3};
use futures::{AsyncReadExt, AsyncWriteExt};
use futures_rustls::rustls::Error;
use futures_rustls::{TlsAcceptor, TlsConnector, client, server};
use handbell::net::TcpStream;

use crate::support::{MIB, Result, create_tcp_pair, generate_pattern, run_test};
use crate::tls_config::create_self_signed;

fn create_endpoints(name: &str) -> Result<(TlsAcceptor, TlsConnector)> {
    let (server_config, client_config) = create_self_signed(name)?;
    Ok((server_config.into(), client_config.into()))
}

/// Returns the client and server ends of a TLS connection.
pub async fn create_tls_pair()
-> Result<(client::TlsStream<TcpStream>, server::TlsStream<TcpStream>)> {
    let ((acceptor, connector), (client_io, server_io)) =
        (create_endpoints("localhost")?, create_tcp_pair().await?);
    Ok(try_join(connector.connect("localhost".try_into()?, client_io), acceptor.accept(server_io))
        .await?)
}

#[test]
fn payload_larger_than_the_socket_buffers_is_echoed_and_closed_cleanly() -> Result {
    run_test(async |_| {
        let (client_io, server_io) = create_tls_pair().await?;
        let ((mut reader, mut writer), (server_reader, mut server_writer)) =
            (client_io.split(), server_io.split());
        let (sent, mut received) = (generate_pattern(3, 8 * MIB), Vec::new());
        let send = async {
            writer.write_all(&sent).await?;
            writer.close().await
        };
        let echo = async {
            futures::io::copy(server_reader, &mut server_writer).await?;
            server_writer.close().await
        };
        try_join3(send, echo, reader.read_to_end(&mut received)).await?;
        assert!(received == sent);
        Ok(())
    })
}

#[test]
fn untrusted_certificate_fails_both_ends() -> Result {
    run_test(async |_| {
        let (acceptor, connector) =
            (create_endpoints("localhost")?.0, create_endpoints("localhost")?.1);
        let (client_io, server_io) = create_tcp_pair().await?;
        let (client, server) =
            join(connector.connect("localhost".try_into()?, client_io), acceptor.accept(server_io))
                .await;
        assert!(matches!(client.unwrap_err().downcast()?, Error::InvalidCertificate(_)));
        assert!(server.is_err());
        Ok(())
    })
}

#[test]
fn eof_without_close_notify_is_an_error_after_the_data() -> Result {
    run_test(async |_| {
        let (mut client_io, mut server_io) = create_tls_pair().await?;
        server_io.write_all(b"ping").await?;
        server_io.flush().await?;
        drop(server_io);
        let mut received = [0; 4];
        client_io.read_exact(&mut received).await?;
        assert_eq!(&received, b"ping");
        assert_eq!(
            client_io.read(&mut received).await.unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
        Ok(())
    })
}

#[test]
fn close_notify_to_a_cleanly_closed_peer_succeeds() -> Result {
    run_test(async |_| {
        let (mut client_io, mut server_io) = create_tls_pair().await?;
        // The read also consumes the session tickets. Closing with unread input would send an RST.
        server_io.write_all(b"!").await?;
        client_io.read_exact(&mut [0]).await?;
        client_io.close().await?;
        drop(client_io);
        assert_eq!(server_io.read(&mut [0]).await?, 0);
        Ok(server_io.close().await?)
    })
}
