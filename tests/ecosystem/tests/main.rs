//! Third-party libraries on the loop, over loopback.

#[path = "../../common/mod.rs"]
mod common;
#[path = "../../tcp/lifecycle_model.rs"]
mod lifecycle_model;
#[path = "../examples/tls/mod.rs"]
mod tls_config;

mod async_channel;
mod async_fs;
mod axum;
mod curl;
mod examples;
mod futures;
mod hyper;
// The models do not use the poller, so one backend is enough.
#[cfg(not(mio_unsupported_force_poll_poll))]
mod loom;
mod real_clients;
mod rustls;
mod serve_hyper;
mod support;
mod sync_model;
mod tls;
mod tokio;
mod tungstenite;
