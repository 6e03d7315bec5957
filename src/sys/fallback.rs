//! Periodic events for the fds on which macOS's kqueue and poll(2) are unreliable.
//!
//! Both reject `/dev/tty`, and neither reports that the last writer of a named FIFO has closed it.
//! Such an fd is reported as ready at a fixed interval, and its operation then finds the real state.

use std::collections::BTreeMap;
use std::fs::Metadata;
use std::io::IsTerminal;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use mio::Token;

use super::Events;
use super::fd_calls::get_metadata;

const INTERVAL: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(crate) struct FallbackPoller {
    interests: BTreeMap<Token, Events>,
    next_event_time: Option<Instant>,
}

impl FallbackPoller {
    pub(crate) const IS_REQUIRED: bool = cfg!(target_vendor = "apple");

    /// Registers `fd` if it needs periodic events, and returns whether it does.
    pub(crate) fn register(
        &mut self,
        fd: BorrowedFd<'_>,
        token: Token,
        interest: Events,
        is_pollable: bool,
    ) -> bool {
        // An anonymous pipe belongs to no file system.
        let is_named_fifo = |file: Metadata| file.file_type().is_fifo() && file.dev() != 0;
        let is_affected =
            if is_pollable { get_metadata(fd).is_ok_and(is_named_fifo) } else { fd.is_terminal() };
        if is_affected {
            self.interests.insert(token, interest & Events::READ_WRITE);
        }
        is_affected
    }

    pub(crate) fn deregister(&mut self, token: Token) {
        self.interests.remove(&token);
    }

    /// Shortens a poll's `timeout` so that it ends when the next events are due.
    pub(crate) fn limit_timeout(
        &self,
        timeout: Option<Duration>,
        now: Instant,
    ) -> Option<Duration> {
        if self.interests.is_empty() {
            return timeout;
        }
        let remaining = self.next_event_time.unwrap_or(now).saturating_duration_since(now);
        Some(timeout.map_or(remaining, |timeout| timeout.min(remaining)))
    }

    pub(crate) fn take_due_events(
        &mut self,
        now: Instant,
    ) -> impl Iterator<Item = (Token, Events)> {
        let is_due = self.next_event_time.is_none_or(|time| time <= now);
        if is_due {
            self.next_event_time = Some(now + INTERVAL);
        }
        self.interests.iter().take_while(move |_| is_due).map(|(&token, &events)| (token, events))
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::fd::AsFd;

    use super::*;

    #[test]
    fn unpollable_terminal_gets_one_event_per_interval() {
        let (mut poller, start) = (FallbackPoller::default(), Instant::now());
        let [null, terminal] = ["/dev/null", "/dev/ptmx"].map(|path| File::open(path).unwrap());
        assert!(!poller.register(null.as_fd(), Token(0), Events::READABLE, false));
        assert!(!poller.register(terminal.as_fd(), Token(1), Events::READABLE, true));
        assert_eq!(poller.limit_timeout(None, start), None);

        assert!(poller.register(terminal.as_fd(), Token(1), Events::READABLE, false));
        assert!(poller.take_due_events(start).eq([(Token(1), Events::READABLE)]));
        assert_eq!(poller.take_due_events(start + INTERVAL / 2).count(), 0);
        assert_eq!(poller.limit_timeout(None, start + INTERVAL / 2), Some(INTERVAL / 2));
        assert_eq!(poller.take_due_events(start + INTERVAL).count(), 1);

        poller.deregister(Token(1));
        assert_eq!(poller.limit_timeout(None, start), None);
    }
}
