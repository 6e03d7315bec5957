//! TCP, UDP and Unix sockets for async code, with the names and shapes of `std::net`.
//!
//! ```
//! use futures::{AsyncReadExt, AsyncWriteExt};
//! use handbell::net::{TcpListener, TcpStream};
//!
//! handbell::block_on(async {
//!     let listener = TcpListener::bind("127.0.0.1:0")?;
//!     let mut client = TcpStream::connect(listener.local_addr()?).await?;
//!     client.write_all(b"ping").await?;
//!     client.close().await?;
//!
//!     let (mut server, _) = listener.accept().await?;
//!     let mut received = String::new();
//!     server.read_to_string(&mut received).await?;
//!     assert_eq!(received, "ping");
//!     std::io::Result::Ok(())
//! })?;
//! # std::io::Result::Ok(())
//! ```
//!
//! | Generic type | IP | Unix |
//! |---|---|---|
//! | [`Listener`] | [`TcpListener`] | [`UnixListener`] |
//! | [`StreamSocket`] | [`TcpStream`] | [`UnixStream`] |
//! | [`DatagramSocket`] | [`UdpSocket`] | [`UnixDatagram`] |
//!
//! A socket is registered with the loop of the thread that created it, and is not `Send`. To move
//! one to another loop, send the result of `into_std` and call `from_std` there.
//!
//! No write raises `SIGPIPE`. An error from binding or connecting names the address, has the
//! kind of the OS error, and returns that error from [`source`](std::error::Error::source).

pub(crate) mod accept;
pub(crate) mod addr;
pub(crate) mod connect;
mod datagram;
mod listener;
mod options;
mod relay;
mod socket;
mod std_socket;
mod stream;
mod tcp;
mod udp;
pub(crate) mod unix;

pub use addr::{ToSocketAddrs, lookup_host};
pub use datagram::DatagramSocket;
pub use listener::{Incoming, Listener};
pub use options::{BindOptions, ConnectOptions};
pub use relay::relay;
pub use socket::Socket;
pub use std_socket::{StdDatagram, StdListener, StdSocket, StdStream};
pub use stream::StreamSocket;
pub use tcp::{TcpListener, TcpStream};
pub use udp::{CoalescedDatagramsError, RecvBatch, UdpSocket};
pub use unix::{UnixDatagram, UnixListener, UnixStream};

pub use crate::sys::socket::UCred;
