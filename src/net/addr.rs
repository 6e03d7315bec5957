//! Address arguments and name resolution.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use crate::sys::socket::classify_resolver_error;
use crate::task::{budget, spawn_lookup};
use crate::util::{add_context, wrap_error};

/// Resolves `host`, such as `"example.com:80"`, without blocking the loop. It returns at least one
/// address.
///
/// ```
/// let mut addrs = handbell::block_on(handbell::net::lookup_host("localhost:80"))?;
/// assert!(addrs.all(|addr| addr.ip().is_loopback() && addr.port() == 80));
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// `InvalidInput` if `host` is malformed, `NotFound` if the name does not exist, and `ResourceBusy`
/// for a temporary failure of the name server (`EAI_AGAIN`), after which a retry may succeed.
///
/// # Cancel safety
///
/// Cancel-safe. A lookup that has already started finishes in the background.
pub fn lookup_host(
    host: impl ToSocketAddrs,
) -> impl Future<Output = io::Result<std::vec::IntoIter<SocketAddr>>> {
    let target = host.to_target();
    async move { target.resolve().await.map(Vec::into_iter) }
}

/// A socket address, a list of them, or a host name with a port.
///
/// It is implemented for the same types as [`std::net::ToSocketAddrs`]: `"example.com:80"`,
/// `("::1", 80)`, a [`SocketAddr`], a slice of them and so on. Async functions resolve a host name
/// on another thread, and a literal address on the calling thread. The trait is sealed.
pub trait ToSocketAddrs {
    #[doc(hidden)]
    fn to_target(&self) -> Target;
}

/// An owned address, not yet resolved. It cannot be named outside the crate, which seals the trait.
#[derive(Clone, Debug)]
pub enum Target {
    One(SocketAddr),
    Many(Vec<SocketAddr>),
    /// Expected to have the form `host:port`.
    Text(String),
    Host(String, u16),
}

impl Target {
    /// Returns at least one address, without blocking the loop.
    pub(crate) async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        if let Self::One(_) | Self::Many(_) = self {
            budget::consume_budget().await;
            return self.resolve_blocking();
        }
        let target = self.clone();
        spawn_lookup(move || target.resolve_blocking()).await?
    }

    /// Returns at least one address.
    pub(crate) fn resolve_blocking(&self) -> io::Result<Vec<SocketAddr>> {
        use std::net::ToSocketAddrs;
        let result = match self {
            Self::One(addr) => Ok(vec![*addr]),
            Self::Many(addrs) => Ok(addrs.clone()),
            Self::Text(text) => text.to_socket_addrs().map(Vec::from_iter),
            Self::Host(host, port) => (host.as_str(), *port).to_socket_addrs().map(Vec::from_iter),
        };
        let error = match result {
            Ok(addrs) if !addrs.is_empty() => return Ok(addrs),
            Ok(_) => io::Error::new(ErrorKind::InvalidInput, "the address list is empty"),
            Err(error)
                if error.kind() == ErrorKind::InvalidInput || error.raw_os_error().is_some() =>
            {
                error
            }
            Err(error) => io::Error::new(classify_resolver_error(&error), error),
        };
        Err(add_context("resolve", self, error))
    }

    /// Combines the errors of `action` on every address. `failures` must not be empty.
    pub(crate) fn combine_errors(
        &self,
        action: &str,
        mut failures: Vec<(SocketAddr, io::Error)>,
    ) -> io::Error {
        let messages: Vec<_> =
            failures.iter().map(|(addr, error)| format!("{addr}: {error}")).collect();
        let name = match self {
            Self::One(_) | Self::Many(_) => String::new(),
            Self::Text(_) | Self::Host(..) => format!("{self} at "),
        };
        // These kinds are more informative than the error for an unsupported address family.
        use ErrorKind::{AddrInUse, ConnectionRefused, PermissionDenied, TimedOut};
        let source_index = failures.iter().position(|(_, error)| {
            matches!(error.kind(), AddrInUse | ConnectionRefused | PermissionDenied | TimedOut)
        });
        let (_, source) = failures.swap_remove(source_index.unwrap_or(0));
        wrap_error(format!("cannot {action} {name}{}", messages.join("; ")), source)
    }

    /// Calls `attempt` with each of `addrs` until it succeeds.
    pub(super) fn try_each<T>(
        &self,
        action: &str,
        addrs: Vec<SocketAddr>,
        mut attempt: impl FnMut(SocketAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        let mut failures = Vec::new();
        for addr in addrs {
            match attempt(addr) {
                Ok(value) => return Ok(value),
                Err(error) => failures.push((addr, error)),
            }
        }
        Err(self.combine_errors(action, failures))
    }
}

impl Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(addr) => addr.fmt(f),
            Self::Many(addrs) => write!(f, "{addrs:?}"),
            Self::Text(text) => text.fmt(f),
            Self::Host(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

macro_rules! impl_for_literal {
    ($($ty:ty),*) => {$(
        impl ToSocketAddrs for $ty {
            #[inline]
            fn to_target(&self) -> Target {
                Target::One((*self).into())
            }
        }
    )*};
}

impl_for_literal!(
    SocketAddr,
    SocketAddrV4,
    SocketAddrV6,
    (IpAddr, u16),
    (Ipv4Addr, u16),
    (Ipv6Addr, u16)
);

impl ToSocketAddrs for str {
    fn to_target(&self) -> Target {
        self.parse().map_or_else(|_| Target::Text(self.into()), Target::One)
    }
}

impl ToSocketAddrs for String {
    fn to_target(&self) -> Target {
        self.as_str().to_target()
    }
}

impl ToSocketAddrs for (&str, u16) {
    fn to_target(&self) -> Target {
        let (host, port) = *self;
        host.parse().map_or_else(
            |_| Target::Host(host.into(), port),
            |ip| Target::One(SocketAddr::new(ip, port)),
        )
    }
}

impl ToSocketAddrs for (String, u16) {
    fn to_target(&self) -> Target {
        (self.0.as_str(), self.1).to_target()
    }
}

impl ToSocketAddrs for [SocketAddr] {
    fn to_target(&self) -> Target {
        Target::Many(self.into())
    }
}

impl<T: ToSocketAddrs + ?Sized> ToSocketAddrs for &T {
    fn to_target(&self) -> Target {
        (**self).to_target()
    }
}
