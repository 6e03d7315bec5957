//! UDP segmentation offload (GSO) and receive offload (GRO). Other systems than Linux have neither.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::os::fd::AsFd;

use super::socket::RecvMode;

/// `UDP_MAX_SEGMENTS` on the oldest kernels that have it.
pub(crate) const MAX_SEGMENTS: usize = 64;

/// The result of one receive: a datagram, or several that GRO has coalesced.
pub(crate) struct Segments {
    pub(crate) len: usize,
    /// The length of every datagram except the last, which may be shorter.
    pub(crate) segment_size: usize,
    pub(crate) source: Option<SocketAddr>,
}

fn make_truncation_error(capacity: usize) -> io::Error {
    let message = format!("discarded a datagram larger than the {capacity}-byte receive buffer");
    io::Error::new(ErrorKind::InvalidData, message)
}

cfg_select! {
    target_os = "linux" => {
        use std::ffi::c_int;
        use std::mem;
        use std::os::fd::AsRawFd;
        use std::sync::OnceLock;

        use rustix::net::SocketAddrAny;
        use rustix::net::addr::{SocketAddrArg, SocketAddrStorage};

        use super::socket::{get_option, prepare_send, set_option};

        /// Returns false if the kernel has no GRO.
        pub(crate) fn set_gro(socket: impl AsFd, enabled: bool) -> bool {
            set_option(socket, libc::SOL_UDP, libc::UDP_GRO, c_int::from(enabled)).is_ok()
        }

        /// `SO_PEEK_OFF`: while it is enabled, each peek continues where the previous one ended.
        pub(crate) fn set_peek_advances(socket: impl AsFd, enabled: bool) -> io::Result<()> {
            let offset: c_int = if enabled { 0 } else { -1 };
            set_option(socket, libc::SOL_SOCKET, libc::SO_PEEK_OFF, offset)
        }

        pub(crate) fn is_gro_enabled(socket: impl AsFd) -> bool {
            get_udp_option(socket, libc::UDP_GRO).is_ok_and(|value| value != 0)
        }

        #[expect(unsafe_code)]
        fn get_udp_option(socket: impl AsFd, name: c_int) -> io::Result<c_int> {
            // SAFETY: the value is an integer.
            unsafe { get_option(socket, libc::SOL_UDP, name) }
        }

        /// Sends `data` as datagrams of `segment_size` bytes in one call. Returns false, having sent
        /// nothing, if offload is not available for this kernel, route or size.
        #[expect(unsafe_code)]
        pub(crate) fn send_segments(
            socket: impl AsFd,
            data: &[u8],
            segment_size: u16,
            addr: SocketAddr,
        ) -> io::Result<bool> {
            /// A `UDP_SEGMENT` control message; padding extends it to `CMSG_SPACE`.
            #[repr(C)]
            struct Control {
                header: libc::cmsghdr,
                segment_size: u16,
            }

            // A kernel before 4.18 ignores the control message, and would send a single datagram.
            static HAS_GSO: OnceLock<bool> = OnceLock::new();
            if !HAS_GSO.get_or_init(|| get_udp_option(&socket, libc::UDP_SEGMENT).is_ok()) {
                return Ok(false);
            }
            let (fd, flags) = (socket.as_fd().as_raw_fd(), prepare_send(&socket)?.bits() as c_int);
            let mut iov =
                libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
            // SAFETY: zeroed headers are valid. The kernel only reads the address, `data` and
            // `control`, which outlive the call and have the lengths given.
            let result = unsafe {
                let mut control = Control { header: mem::zeroed(), segment_size };
                control.header.cmsg_len = libc::CMSG_LEN(size_of::<u16>() as _) as _;
                control.header.cmsg_level = libc::SOL_UDP;
                control.header.cmsg_type = libc::UDP_SEGMENT;
                addr.with_sockaddr(|name, name_len| {
                    let mut header: libc::msghdr = mem::zeroed();
                    (header.msg_name, header.msg_namelen) = (name.cast_mut().cast(), name_len);
                    (header.msg_iov, header.msg_iovlen) = (&raw mut iov, 1);
                    header.msg_control = (&raw mut control).cast();
                    header.msg_controllen = size_of::<Control>() as _;
                    libc::sendmsg(fd, &header, flags)
                })
            };
            if result >= 0 {
                return Ok(true);
            }
            let error = io::Error::last_os_error();
            match error.raw_os_error() {
                // `segment_size` exceeds the MTU, checksums are disabled, or the device or an IPsec
                // route cannot offload them.
                Some(libc::EMSGSIZE | libc::EINVAL | libc::EIO) => Ok(false),
                _ => Err(error),
            }
        }

        /// Receives one datagram, or several that GRO has coalesced.
        #[expect(unsafe_code)]
        pub(crate) fn recv_segments(
            socket: impl AsFd,
            buf: &mut [u8],
            mode: RecvMode,
        ) -> io::Result<Segments> {
            // Aligned for `cmsghdr`, and large enough for the timestamps that can precede `UDP_GRO`.
            let mut control = mem::MaybeUninit::<[u64; 32]>::uninit();
            let mut name = mem::MaybeUninit::<SocketAddrStorage>::uninit();
            let mut iov = libc::iovec { iov_base: buf.as_mut_ptr().cast(), iov_len: buf.len() };
            let (fd, flags) = (socket.as_fd().as_raw_fd(), mode.to_flags().bits() as c_int);
            // SAFETY: a zeroed `msghdr` is valid, and each buffer has the length given. Afterwards
            // only the parts that the kernel reports as written are read.
            unsafe {
                let mut header: libc::msghdr = mem::zeroed();
                (header.msg_name, header.msg_namelen) =
                    (name.as_mut_ptr().cast(), size_of_val(&name) as _);
                (header.msg_iov, header.msg_iovlen) = (&raw mut iov, 1);
                (header.msg_control, header.msg_controllen) =
                    (control.as_mut_ptr().cast(), size_of_val(&control) as _);
                let len = usize::try_from(libc::recvmsg(fd, &mut header, flags))
                    .map_err(|_| io::Error::last_os_error())?;
                if header.msg_flags & libc::MSG_TRUNC != 0 {
                    return Err(make_truncation_error(buf.len()));
                }
                let mut segment_size = len;
                let mut message = libc::CMSG_FIRSTHDR(&header);
                while let Some(current) = message.as_ref() {
                    if (current.cmsg_level, current.cmsg_type) == (libc::SOL_UDP, libc::UDP_GRO) {
                        segment_size = libc::CMSG_DATA(message).cast::<c_int>().read() as usize;
                        break;
                    }
                    message = libc::CMSG_NXTHDR(&header, message);
                }
                let source = match header.msg_namelen {
                    0 => None,
                    name_len => Some(SocketAddrAny::new(name, name_len).try_into()?),
                };
                Ok(Segments { len, segment_size, source })
            }
        }
    }
    _ => {
        pub(crate) fn set_gro(_: impl AsFd, _: bool) -> bool {
            false
        }

        pub(crate) fn set_peek_advances(_: impl AsFd, _: bool) -> io::Result<()> {
            Err(ErrorKind::Unsupported.into())
        }

        pub(crate) fn is_gro_enabled(_: impl AsFd) -> bool {
            false
        }

        pub(crate) fn send_segments(
            _: impl AsFd,
            _: &[u8],
            _: u16,
            _: SocketAddr,
        ) -> io::Result<bool> {
            Ok(false)
        }

        /// Receives one datagram. `buf` must be longer than any valid one.
        pub(crate) fn recv_segments(
            socket: impl AsFd,
            buf: &mut [u8],
            mode: RecvMode,
        ) -> io::Result<Segments> {
            match super::socket::recv_from(socket, buf, mode)? {
                (len, _) if len == buf.len() => Err(make_truncation_error(len)),
                (len, source) => Ok(Segments { len, segment_size: len, source }),
            }
        }
    }
}
