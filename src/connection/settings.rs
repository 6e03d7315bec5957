//! The limits and options that a server or a client applies to each connection.

use std::time::Duration;

use super::tls::TlsConfig;

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(crate) high_water: u64,
    /// Whether a growing output queue stops reading. If both ends did so, they could deadlock.
    pub(crate) throttles: bool,
    pub(crate) input_limit: usize,
    pub(crate) output_limit: usize,
    pub(crate) idle_timeout: Option<Duration>,
    pub(crate) close_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) nodelay: bool,
    pub(crate) keepalive: Option<Duration>,
    pub(crate) tls: Option<TlsConfig>,
}

impl Settings {
    pub(crate) const SERVER: Self = Self::new(true);
    pub(crate) const CLIENT: Self = Self::new(false);

    const fn new(throttles: bool) -> Self {
        Self {
            high_water: 1 << 20,
            throttles,
            input_limit: 64 << 20,
            output_limit: 64 << 20,
            idle_timeout: None,
            close_timeout: Duration::from_secs(30),
            handshake_timeout: Duration::from_secs(10),
            nodelay: true,
            keepalive: None,
            tls: None,
        }
    }
}
