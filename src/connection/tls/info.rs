//! The parameters that a TLS handshake negotiated.

use rustls::pki_types::CertificateDer;
use rustls::{CipherSuite, ProtocolVersion};

use crate::connection::Connection;

/// The parameters that a TLS handshake negotiated, from [`Connection::tls_info`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TlsInfo {
    /// The protocol selected by ALPN, such as `h2`.
    pub alpn_protocol: Option<Vec<u8>>,
    /// On a server, the name that the client requested by SNI.
    pub server_name: Option<String>,
    /// The peer's certificate chain, end-entity first. Empty if the peer presented none.
    pub peer_certificates: Vec<CertificateDer<'static>>,
    /// The TLS version.
    pub protocol_version: ProtocolVersion,
    /// The cipher suite.
    pub cipher_suite: CipherSuite,
}

impl Connection {
    /// The parameters of the TLS session. `None` without TLS, or once the connection has closed.
    pub fn tls_info(&self) -> Option<TlsInfo> {
        let state = self.state();
        let session = state.tls()?.rustls();
        Some(TlsInfo {
            alpn_protocol: session.alpn_protocol().map(Vec::from),
            server_name: match session {
                rustls::Connection::Server(server) => server.server_name().map(String::from),
                rustls::Connection::Client(_) => None,
            },
            peer_certificates: session.peer_certificates().unwrap_or_default().to_vec(),
            protocol_version: session.protocol_version()?,
            cipher_suite: session.negotiated_cipher_suite()?.suite(),
        })
    }
}
