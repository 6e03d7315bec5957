//! The connection engine, which [`tcp`](crate::tcp) exposes.
//!
//! [`reader`] and [`writer`] are state machines without I/O, and [`transport`] does the I/O. The
//! public methods of a [`Connection`] only update that state and schedule the connection with its
//! [`driver`]. Handlers are called from two places, neither of which runs inside a handler:
//! [`receive`] on a socket event, and [`process`] in the loop's flush phase. Every connection ends
//! in [`close`]. No user code runs while a connection's state is borrowed.

mod cause;
mod close;
mod driver;
mod handle;
mod handler;
mod idle;
mod input;
mod limiter;
mod linger;
mod mailbox;
mod memory;
mod output;
mod peer;
mod process;
mod reader;
mod receive;
mod remote;
mod send;
mod set;
mod settings;
mod state;
mod stream;
mod task;
mod tls;
mod transport;
mod writer;

pub use cause::CloseCause;
pub(crate) use cause::duplicate_error;
pub use handle::{Connection, ConnectionId};
pub use handler::Handler;
pub use input::Buffer;
pub(crate) use limiter::{ConnectionLimiter, ConnectionPermit};
pub(crate) use peer::{PeerAddr, UNSPECIFIED_ADDR};
pub use remote::RemoteConnection;
pub(crate) use set::ConnectionSet;
pub(crate) use settings::Settings;
pub use stream::Stream;
pub(crate) use task::AsyncHandler;
#[cfg(feature = "rustls")]
pub(crate) use tls::TlsConfig;
#[cfg(feature = "rustls")]
pub use tls::TlsInfo;
pub(crate) use transport::Socket;
