//! A pipe through which `splice` moves data between sockets without copying it. Linux only.

use std::io;
use std::os::fd::AsFd;

cfg_select! {
    target_os = "linux" => {
        use std::os::fd::OwnedFd;

        use rustix::io::Errno;
        use rustix::pipe::{PipeFlags, SpliceFlags, splice};

        use super::sigpipe::suppress_sigpipe;
        use super::socket::set_nonblocking;

        /// The requested pipe size, and the maximum number of bytes in one transfer.
        const CAPACITY: usize = 256 << 10;

        pub(crate) struct SplicePipe {
            reader: OwnedFd,
            writer: OwnedFd,
            len: usize,
        }

        impl SplicePipe {
            pub(crate) fn open() -> io::Result<Self> {
                let (reader, writer) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC)?;
                // This fails past `pipe-user-pages-soft`, and the smaller pipe still works.
                let _ = rustix::pipe::fcntl_setpipe_size(&writer, CAPACITY);
                Ok(Self { reader, writer, len: 0 })
            }

            /// Returns the number of bytes in the pipe.
            pub(crate) fn len(&self) -> usize {
                self.len
            }

            /// Moves input from `socket` into the empty pipe. `splice` does not advance past TCP
            /// urgent data, so neither 0 nor `WouldBlock` proves that no input remains.
            pub(crate) fn fill_from(&mut self, socket: impl AsFd) -> io::Result<usize> {
                // `SPLICE_F_NONBLOCK` covers only the pipe.
                set_nonblocking(&socket, true)?;
                self.len =
                    splice(socket, None, &self.writer, None, CAPACITY, SpliceFlags::NONBLOCK)?;
                Ok(self.len)
            }

            /// Moves data to `socket` until the pipe is empty or an error, such as `WouldBlock`.
            pub(crate) fn drain_to(&mut self, socket: impl AsFd) -> io::Result<()> {
                set_nonblocking(&socket, true)?;
                let initial_len = self.len;
                let result = suppress_sigpipe(|| {
                    while self.len > 0 {
                        let flags = SpliceFlags::NONBLOCK;
                        self.len -= splice(&self.reader, None, &socket, None, self.len, flags)?;
                    }
                    Ok(())
                });
                match result {
                    // A partial `splice` consumes and discards the socket's pending `ECONNRESET`.
                    Err(Errno::PIPE) if self.len < initial_len => Err(Errno::CONNRESET.into()),
                    result => Ok(result?),
                }
            }
        }
    }
    _ => {
        pub(crate) enum SplicePipe {}

        impl SplicePipe {
            pub(crate) fn open() -> io::Result<Self> {
                Err(io::ErrorKind::Unsupported.into())
            }

            pub(crate) fn len(&self) -> usize {
                match *self {}
            }

            pub(crate) fn fill_from(&mut self, _: impl AsFd) -> io::Result<usize> {
                match *self {}
            }

            pub(crate) fn drain_to(&mut self, _: impl AsFd) -> io::Result<()> {
                match *self {}
            }
        }
    }
}
