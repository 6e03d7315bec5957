//! `tokio(true)` on the poll(2) backend. The other backends' tests are in tests/ecosystem/tokio.

use std::io::ErrorKind;

use handbell::EventLoop;

#[test]
fn build_rejects_tokio_on_the_poll_backend() {
    let error = EventLoop::builder().tokio(true).build().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("poll(2)"), "{error}");
    assert!(EventLoop::new().is_ok());
}
