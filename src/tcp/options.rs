//! The builder methods that servers and clients have in common.

/// Generates the setters of a builder that has a `settings` field.
macro_rules! connection_options {
    () => {
        /// With more than `bytes` of output queued,
        /// [`on_high_water`](crate::tcp::Handler::on_high_water) is called, and writes to a
        /// [`Stream`](crate::tcp::Stream) wait. If the queue grows by another `bytes` while a server
        /// keeps reading from that peer, it stops reading. The default is 1 MiB.
        pub fn high_water_mark(mut self, bytes: usize) -> Self {
            self.settings.high_water = bytes as u64;
            self
        }

        /// Resets a connection whose handler leaves more than `bytes` of input unconsumed. The
        /// default is 64 MiB.
        pub fn input_limit(mut self, bytes: usize) -> Self {
            self.settings.input_limit = bytes;
            self
        }

        /// Resets a connection if a send finds more than `bytes` queued. The largest single send does
        /// not count, and an open file counts as 128 KiB whatever its size. The default is 64 MiB.
        pub fn output_limit(mut self, bytes: usize) -> Self {
            self.settings.output_limit = bytes;
            self
        }

        /// Closes a connection whose peer has made no progress for `timeout`, or up to a quarter
        /// longer. Progress is sending input or accepting output. Time does not count while reading
        /// is paused, or a `Stream` is not being read, unless output is waiting for the peer. By
        /// default there is no timeout.
        pub fn idle_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.idle_timeout = Some(timeout);
            self
        }

        /// How long a [closing](crate::tcp::Connection::close) connection waits without progress:
        /// for the peer to accept output, or for a
        /// [pending reply](crate::tcp::Connection::close_after_replies). The default is 30 s.
        pub fn close_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.close_timeout = timeout;
            self
        }

        /// The time limit for a TLS handshake. The default is 10 s.
        #[cfg(feature = "rustls")]
        pub fn handshake_timeout(mut self, timeout: std::time::Duration) -> Self {
            self.settings.handshake_timeout = timeout;
            self
        }

        /// Sets `TCP_NODELAY` on each TCP connection. It is enabled by default.
        pub fn nodelay(mut self, enabled: bool) -> Self {
            self.settings.nodelay = enabled;
            self
        }

        /// Enables TCP keepalive probes after `idle` without traffic. They are disabled by default.
        pub fn keepalive(mut self, idle: std::time::Duration) -> Self {
            self.settings.keepalive = Some(idle);
            self
        }
    };
}

pub(super) use connection_options;
