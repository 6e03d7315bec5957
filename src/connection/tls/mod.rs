//! TLS. Without the `rustls` feature its types are uninhabited, so callers need no `cfg`.

cfg_select! {
    feature = "rustls" => {
        mod info;
        mod session;

        pub use info::TlsInfo;
        pub(crate) use session::{TlsConfig, TlsSession};
    }
    _ => {
        mod disabled;

        pub(crate) use disabled::{TlsConfig, TlsSession};
    }
}
