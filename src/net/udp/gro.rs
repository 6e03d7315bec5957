//! Preserving datagram boundaries on a socket with receive offload (GRO).
//!
//! With GRO, one entry of the kernel's queue can hold several datagrams. A plain receive peeks at
//! the entry, returns one datagram, and dequeues the entry with its last datagram. No datagram is
//! ever held only in user space, so the kernel's readiness stays accurate.

use std::cell::{Cell, RefCell};
use std::fmt;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use super::{RecvBatch, UdpSocket};
use crate::sys::socket::{self, RecvMode};
use crate::sys::udp_offload;

/// Bounds the work of [`GroState::try_disable`] while datagrams keep arriving.
const MAX_SCANNED_ENTRIES: usize = 1 << 16;

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    NotRequested,
    Unsupported,
    Enabled,
}

/// It is `pub` because a hidden method of `StdDatagram` names it; it is not exported.
#[derive(Default)]
#[expect(missing_debug_implementations)]
pub struct GroState {
    mode: Cell<Mode>,
    /// The datagrams of the first queue entry that plain receives have not yet returned.
    first_entry: RefCell<Option<Box<RecvBatch>>>,
}

impl GroState {
    /// Returns the state of a socket that was configured elsewhere.
    pub(in crate::net) fn detect(socket: impl AsFd) -> Self {
        let mode =
            if udp_offload::is_gro_enabled(socket) { Mode::Enabled } else { Mode::NotRequested };
        Self { mode: Cell::new(mode), ..Self::default() }
    }

    #[inline]
    pub(in crate::net) fn is_enabled(&self) -> bool {
        self.mode.get() == Mode::Enabled
    }

    /// Fills `batch`, and returns its length. The first call enables GRO.
    #[inline]
    pub(super) fn recv_batch(&self, socket: impl AsFd, batch: &mut RecvBatch) -> io::Result<usize> {
        if self.mode.get() == Mode::NotRequested {
            let is_supported = udp_offload::set_gro(&socket, true);
            self.mode.set(if is_supported { Mode::Enabled } else { Mode::Unsupported });
        }
        batch.fill(socket, RecvMode::Consume)?;
        if let Some(entry) =
            self.first_entry.borrow_mut().as_mut().filter(|entry| !entry.is_empty())
        {
            batch.keep_last(entry.len());
            entry.clear();
        }
        Ok(batch.len())
    }

    /// Receives exactly one datagram from a socket on which GRO is enabled.
    pub(in crate::net) fn recv_from(
        &self,
        socket: impl AsFd,
        buf: &mut [u8],
        mode: RecvMode,
    ) -> io::Result<(usize, SocketAddr)> {
        let mut entry = self.first_entry.borrow_mut();
        let entry = entry.get_or_insert_default();
        if entry.is_empty() {
            entry.fill(&socket, RecvMode::Peek)?;
        }
        let (datagram, source) = entry.iter().next().expect("a filled batch is not empty");
        let len = datagram.len().min(buf.len());
        buf[..len].copy_from_slice(&datagram[..len]);
        if mode == RecvMode::Consume {
            if entry.len() == 1 {
                // A pending ICMP error takes precedence, and leaves the entry queued.
                match socket::recv(socket, &mut [], RecvMode::Consume) {
                    Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error),
                    _ => {}
                }
            }
            entry.keep_last(entry.len() - 1);
        }
        Ok((len, source))
    }

    /// Disables GRO and returns true, unless a queued entry holds several datagrams: the kernel does
    /// not split those, so a std socket would return each as one datagram. It dequeues nothing.
    pub(in crate::net) fn try_disable(&self, socket: BorrowedFd<'_>) -> io::Result<bool> {
        if !self.is_enabled() {
            return Ok(true);
        }
        let is_queue_end = |result: io::Result<usize>| {
            result.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
        };
        let (mut entry, mut is_disabled) = (RecvBatch::new(), false);
        udp_offload::set_peek_advances(socket, true)?;
        for _ in 0..MAX_SCANNED_ENTRIES {
            if is_queue_end(entry.fill(socket, RecvMode::Peek).map(|()| 0)) {
                udp_offload::set_gro(socket, false);
                // Another entry may have just arrived, and only with GRO does a peek describe it.
                is_disabled = is_queue_end(socket::recv(socket, &mut [], RecvMode::Peek));
                if !is_disabled {
                    udp_offload::set_gro(socket, true);
                }
            }
            if is_disabled || entry.len() > 1 {
                break;
            }
        }
        udp_offload::set_peek_advances(socket, false)?;
        Ok(is_disabled)
    }
}

/// The error of [`UdpSocket::into_std`](UdpSocket#method.into_std) while coalesced datagrams are
/// queued. It owns the socket, with all its datagrams, and is `Send`.
///
/// ```
/// use handbell::net::{CoalescedDatagramsError, UdpSocket};
///
/// fn drain_into_std(mut socket: UdpSocket) -> std::io::Result<std::net::UdpSocket> {
///     let mut buf = [0; 2048];
///     loop {
///         socket = match socket.into_std() {
///             Ok(socket) => return Ok(socket),
///             Err(error) => error.downcast::<CoalescedDatagramsError>()?.into_socket()?,
///         };
///         while let Ok((len, source)) = socket.try_recv_from(&mut buf) {
///             println!("{len} bytes from {source}");
///         }
///     }
/// }
/// ```
#[derive(Debug)]
pub struct CoalescedDatagramsError {
    socket: OwnedFd,
    first_entry: Option<Box<RecvBatch>>,
}

impl CoalescedDatagramsError {
    pub(in crate::net) fn new(socket: OwnedFd, gro: GroState) -> Self {
        Self { socket, first_entry: gro.first_entry.into_inner() }
    }

    /// Registers the socket with this thread's loop, which need not be its previous one.
    ///
    /// # Errors
    ///
    /// As for [`UdpSocket::from_std`](UdpSocket#method.from_std).
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn into_socket(self) -> io::Result<UdpSocket> {
        let socket = UdpSocket::from_std(self.socket.into())?;
        socket.kind.gro.first_entry.replace(self.first_entry);
        Ok(socket)
    }
}

impl fmt::Display for CoalescedDatagramsError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("cannot convert to a std socket: datagrams that GRO has coalesced are queued")
    }
}

impl std::error::Error for CoalescedDatagramsError {}
