//! Peer addresses, and their seven-byte representation.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::net as unix;

use crate::util::PagedSlab;
use crate::util::key::Key;

/// The IP address that is reported for a Unix socket.
pub(crate) const UNSPECIFIED_ADDR: SocketAddr =
    SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, 0));

#[derive(Clone)]
pub(crate) enum PeerAddr {
    Ip(SocketAddr),
    /// `None` if the peer is unnamed, as most clients are.
    Unix(Option<Box<unix::SocketAddr>>),
}

impl From<unix::SocketAddr> for PeerAddr {
    fn from(addr: unix::SocketAddr) -> Self {
        Self::Unix((!addr.is_unnamed()).then(|| Box::new(addr)))
    }
}

impl PeerAddr {
    pub(crate) fn to_ip(&self) -> SocketAddr {
        if let Self::Ip(addr) = self { *addr } else { UNSPECIFIED_ADDR }
    }
}

impl fmt::Display for PeerAddr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(addr) => addr.fmt(f),
            Self::Unix(Some(addr)) => write!(f, "{addr:?}"),
            Self::Unix(None) => f.write_str("an unnamed Unix socket"),
        }
    }
}

/// The fields are byte arrays, so that the alignment is one.
#[derive(Clone, Copy)]
pub(super) enum PackedPeer {
    V4 { ip: [u8; 4], port: [u8; 2] },
    V6 { key: [u8; 4] },
    UnnamedUnix,
    NamedUnix { key: [u8; 4] },
}

impl PackedPeer {
    #[inline]
    pub(super) fn is_unix(self) -> bool {
        matches!(self, Self::UnnamedUnix | Self::NamedUnix { .. })
    }
}

/// Stores the addresses that do not fit in a [`PackedPeer`].
pub(super) struct PeerTable(PagedSlab<PeerAddr>);

impl Default for PeerTable {
    fn default() -> Self {
        Self(PagedSlab::new())
    }
}

impl PeerTable {
    pub(super) fn insert(&mut self, peer: PeerAddr) -> PackedPeer {
        match peer {
            PeerAddr::Ip(SocketAddr::V4(addr)) => {
                PackedPeer::V4 { ip: addr.ip().octets(), port: addr.port().to_ne_bytes() }
            }
            PeerAddr::Ip(_) => PackedPeer::V6 { key: self.0.insert(peer).to_ne_bytes() },
            PeerAddr::Unix(None) => PackedPeer::UnnamedUnix,
            PeerAddr::Unix(_) => PackedPeer::NamedUnix { key: self.0.insert(peer).to_ne_bytes() },
        }
    }

    pub(super) fn get(&self, peer: PackedPeer) -> PeerAddr {
        match peer {
            PackedPeer::V4 { ip, port } => PeerAddr::Ip((ip, u16::from_ne_bytes(port)).into()),
            PackedPeer::UnnamedUnix => PeerAddr::Unix(None),
            PackedPeer::V6 { key } | PackedPeer::NamedUnix { key } => {
                self.0[Key::from_ne_bytes(key)].clone()
            }
        }
    }

    pub(super) fn remove(&mut self, peer: PackedPeer) {
        let (PackedPeer::V6 { key } | PackedPeer::NamedUnix { key }) = peer else { return };
        self.0.remove(Key::from_ne_bytes(key));
        self.0.shrink_if_sparse();
    }
}
