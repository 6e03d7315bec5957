//! rustls configurations for the examples and tests.

#![allow(dead_code, reason = "each program uses a different part")]

use std::sync::Arc;

use handbell::tcp::rustls::crypto::{CryptoProvider, ring};
use handbell::tcp::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use handbell::tcp::rustls::{ClientConfig, RootCertStore, ServerConfig};

#[allow(deprecated, reason = "ring has no post-quantum algorithms, but is the simplest to build")]
pub fn create_provider() -> Arc<CryptoProvider> {
    Arc::new(ring::default_provider())
}

pub fn create_server_config(
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
) -> anyhow::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(create_provider());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?)
}

/// Returns a configuration that trusts only `root`.
pub fn create_client_config(root: CertificateDer<'static>) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add(root)?;
    let builder = ClientConfig::builder_with_provider(create_provider());
    Ok(builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth())
}

/// Returns a server configuration with a new certificate for `name`, and a client's that trusts it.
pub fn create_self_signed(name: &str) -> anyhow::Result<(Arc<ServerConfig>, Arc<ClientConfig>)> {
    let rcgen::CertifiedKey { cert, signing_key } =
        rcgen::generate_simple_self_signed([name.into()])?;
    let server = create_server_config(vec![cert.der().clone()], signing_key.into())?;
    Ok((server.into(), create_client_config(cert.into())?.into()))
}
