//! Servers on Unix sockets.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::{self, Path, PathBuf};

use super::ServerBuilder;
use crate::net::unix::{add_addr_context, make_addr};
use crate::sys::fork::ProcessId;
use crate::sys::stream::is_stale_socket_file;
use crate::tcp::listener::Listener;

/// The constructors of a server on a Unix socket. They return the same [`ServerBuilder`] as
/// [`TcpServer::bind`](super::TcpServer::bind), so a program can choose the transport at run time.
///
/// ```
/// # use handbell::tcp::{Buffer, Connection, Handler};
/// use handbell::tcp::{UnixClient, UnixServer};
/// # struct Echo;
/// # impl Handler for Echo {
/// #     fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> std::io::Result<()> {
/// #         conn.send(input.split())
/// #     }
/// # }
///
/// let path = std::env::temp_dir().join(format!("echo-{}.sock", std::process::id()));
/// handbell::block_on(async {
///     let _server = UnixServer::bind(&path)?.serve(|| Echo)?;
///     let client = UnixClient::connect(&path, || Echo);
///     println!("the server is {:?}", client.connected().await?.peer_cred()?);
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug)]
pub enum UnixServer {}

impl UnixServer {
    /// Creates a socket file at `path`, and listens on it. The server removes the file when it stops
    /// listening, unless it has been replaced.
    ///
    /// # Errors
    ///
    /// `AddrInUse` if `path` exists; the message says so if it is a stale socket file, as a process
    /// that was killed leaves behind. Otherwise the OS error, with `path` in the message.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<ServerBuilder> {
        Self::bind_addr(&make_addr(path.as_ref())?)
    }

    /// Like [`bind`](Self::bind), for an address that may be abstract.
    ///
    /// # Errors
    ///
    /// As for `bind`.
    pub fn bind_addr(addr: &SocketAddr) -> io::Result<ServerBuilder> {
        let describe = |error: io::Error| match addr.as_pathname() {
            Some(path) if error.kind() == ErrorKind::AddrInUse && is_stale_socket_file(path) => {
                let message = "it is a stale socket file on which no process listens; remove it";
                io::Error::new(ErrorKind::AddrInUse, message)
            }
            _ => error,
        };
        let listener = UnixListener::bind_addr(addr)
            .map_err(describe)
            .map_err(add_addr_context("bind", addr))?;
        let file = addr.as_pathname().map(SocketFile::new).transpose()?;
        Ok(ServerBuilder::new(Listener::from_unix(listener)?, None, file))
    }

    /// Like [`bind`](Self::bind), for a socket that is listening already. Its file is not removed.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if `listener` is not a listening stream socket.
    pub fn from_std(listener: UnixListener) -> io::Result<ServerBuilder> {
        Ok(ServerBuilder::new(Listener::from_unix(listener)?, None, None))
    }
}

/// Removes a socket file on drop.
#[derive(Debug)]
pub(super) struct SocketFile {
    /// Absolute, because the working directory can change.
    path: PathBuf,
    /// The device and inode numbers.
    identity: (u64, u64),
    /// A forked child must leave the file to its parent.
    owner: ProcessId,
}

impl SocketFile {
    fn new(path: &Path) -> io::Result<Self> {
        let path = path::absolute(path)?;
        Ok(Self { identity: get_identity(&path)?, path, owner: ProcessId::current()? })
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if self.owner.is_current()
            && get_identity(&self.path).is_ok_and(|identity| identity == self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            log!(Warn, "cannot remove {}: {error}", self.path.display());
        }
    }
}

fn get_identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|metadata| (metadata.dev(), metadata.ino()))
}
