//! Servers and clients over TCP, Unix sockets and TLS, with a [`Handler`] or an
//! [async fn](ServerBuilder::serve_async) for each connection.
//!
//! ```
//! use std::io;
//! use std::time::Duration;
//!
//! use futures::{AsyncReadExt, AsyncWriteExt};
//! use handbell::net::TcpStream;
//! use handbell::tcp::{Buffer, Connection, Handler, TcpServer};
//!
//! struct Echo;
//!
//! impl Handler for Echo {
//!     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
//!         conn.send(input.split())
//!     }
//! }
//!
//! handbell::block_on(async {
//!     let server = TcpServer::bind("127.0.0.1:0")?.serve(|| Echo)?;
//!
//!     let mut client = TcpStream::connect(server.local_addr()).await?;
//!     client.write_all(b"hello").await?;
//!     client.close().await?;
//!     let mut reply = String::new();
//!     client.read_to_string(&mut reply).await?;
//!     assert_eq!(reply, "hello");
//!
//!     server.shutdown(Duration::from_secs(5)).await
//! })?;
//! # io::Result::Ok(())
//! ```
//!
//! [`UnixServer`] and [`UnixClient`] return the same builders. With the `rustls` feature, each
//! builder has a `tls` method.
//!
//! # Defaults
//!
//! | Condition | Behavior |
//! |---|---|
//! | The peer sends EOF, or the server shuts down | The connection closes [after its pending replies](Connection::close_after_replies). |
//! | More than 1 MiB of output is queued | Writes to a [`Stream`] wait. If the queue grows by another 1 MiB, a server stops reading from that peer. |
//! | Unconsumed input or queued output exceeds 64 MiB | The connection is reset, with a [`CloseCause`] that names the limit. |
//! | All of a server's buffers exceed 1 GiB | The connection that holds the most is reset. |
//! | A handler or a task returns an error or panics | That connection closes after its queued output, and the [`Failure`](crate::Failure) is reported. A panic or a task's error ends it with a reset. |
//! | A closing connection makes no progress for 30 s | It ends, with a reset if output is missing. |
//! | A TLS handshake takes 10 s | The connection closes. |
//!
//! # Cost
//!
//! The sends of one iteration on a connection leave in one system call at its end, so `TCP_NODELAY`
//! is enabled. Only kilobytes of output are written earlier, while they are in the CPU cache.
//! Connections borrow their buffers from the loop, so an idle one holds none, apart from rustls's.

mod acceptor;
mod client;
mod connector;
mod listener;
mod options;
mod server;

pub use acceptor::Acceptor;
#[doc(no_inline)]
pub use bytes::{Buf, BufMut, Bytes};
pub use client::{ClientBuilder, TcpClient, UnixClient};
pub use connector::{Connector, FailedAttempt};
/// The version of rustls whose configurations the `tls` methods accept.
#[cfg(feature = "rustls")]
#[doc(no_inline)]
pub use rustls;
pub use server::{CurrentLoop, ServerBuilder, TcpServer, Threads, UnixServer};

#[cfg(feature = "rustls")]
pub use crate::connection::TlsInfo;
pub use crate::connection::{
    Buffer, CloseCause, Connection, ConnectionId, Handler, RemoteConnection, Stream,
};
