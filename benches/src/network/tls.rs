//! TLS 1.3 echo servers and their client. All use rustls with the ring provider.

use std::sync::{Arc, LazyLock};

use handbell::tcp::TcpServer;
use rcgen::{CertificateParams, KeyPair};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, StreamOwned,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer},
};
use tokio_rustls::TlsAcceptor;

use super::{
    LOOPBACK,
    callback::{Echo, run_server},
    load::{SpinSocket, connect_tcp},
    stream,
    tasks::serve_tcp,
};
use crate::runtime::{handbell::Defaults, tokio::Tokio};

const SERVER_NAME: &str = "localhost";

/// Returns a self-signed certificate and its key. The Ed25519 seed is fixed, so the server and
/// client processes generate the same certificate.
fn generate_identity() -> (CertificateDer<'static>, PrivatePkcs8KeyDer<'static>) {
    const PKCS8_HEADER: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let key = [PKCS8_HEADER, &[1; 32]].concat();
    let parameters = CertificateParams::new([SERVER_NAME.into()]).unwrap();
    let certificate = parameters.self_signed(&KeyPair::try_from(&key[..]).unwrap()).unwrap();
    (certificate.into(), key.into())
}

/// ring builds much faster than aws-lc-rs, and handshakes are not measured.
#[expect(deprecated, reason = "the benchmark does not need post-quantum key exchange")]
fn create_provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

fn build_server_config() -> Arc<ServerConfig> {
    let (certificate, key) = generate_identity();
    let builder = ServerConfig::builder_with_provider(create_provider())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    Arc::new(builder.with_single_cert(vec![certificate], key.into()).unwrap())
}

pub fn connect_tls(address: &str) -> StreamOwned<ClientConnection, SpinSocket> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let mut roots = RootCertStore::empty();
        roots.add(generate_identity().0).unwrap();
        let builder = ClientConfig::builder_with_provider(create_provider())
            .with_safe_default_protocol_versions()
            .unwrap();
        Arc::new(builder.with_root_certificates(roots).with_no_client_auth())
    });
    let connection = ClientConnection::new(CONFIG.clone(), SERVER_NAME.try_into().unwrap());
    StreamOwned::new(connection.unwrap(), connect_tcp(address))
}

pub fn serve_callback_echo() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.tls(build_server_config()).serve(|| Echo));
}

pub fn serve_stream_echo() {
    run_server::<Defaults>(|| {
        TcpServer::bind(LOOPBACK)?.tls(build_server_config()).serve_async(stream::echo)
    });
}

pub fn serve_tokio_echo(buffer_size: usize) {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let acceptor = TlsAcceptor::from(build_server_config());
    serve_tcp::<Tokio, _>(move |stream| {
        let handshake = acceptor.accept(stream.0);
        async move {
            let (mut stream, mut buffer) = (handshake.await.unwrap(), vec![0; buffer_size]);
            while let len @ 1.. = stream.read(&mut buffer).await.unwrap() {
                stream.write_all(&buffer[..len]).await.unwrap();
                stream.flush().await.unwrap();
            }
        }
    });
}
