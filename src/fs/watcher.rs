//! Watching paths, as a stream or with a callback.

use std::future::poll_fn;
use std::mem::DropGuard;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use super::Event;
use super::watch_set::WatchSet;
use crate::sys::path_monitor::PathMonitor;
use crate::task::budget;
use crate::util::{add_context, report_error};
use crate::{Channel, ChannelId, EventLoop, Interest};

/// The changes to files and directories, as a [`Stream`](futures_core::Stream) that never ends.
///
/// It watches the path, not the file that the path first referred to. Events continue after an
/// editor saves by rename, the file is deleted and created again, or a symbolic link in the path
/// is retargeted. For a directory it also reports changes to the direct entries.
///
/// Changes that are close together may produce one event or several. If events are not received
/// fast enough, some are replaced by [`EventKind::Overflow`](super::EventKind::Overflow).
///
/// Paths are resolved on the calling thread, so watch only local filesystems; on a network mount
/// the kernel does not report the changes of other hosts anyway. Linux uses inotify, with no extra
/// thread and by default at most 128 watchers per user, so [`add`](Self::add) many paths to one.
///
/// ```no_run
/// use handbell::fs::{self, EventKind, Watcher};
///
/// async fn reload_on_change() -> std::io::Result<()> {
///     let mut watcher = Watcher::new("app.toml")?;
///     loop {
///         if watcher.recv().await?.kind != EventKind::Removed {
///             println!("{}", fs::read_to_string("app.toml").await?);
///         }
///     }
/// }
/// ```
#[must_use = "dropping a watcher stops it"]
pub struct Watcher {
    channel: Channel<Source>,
    watch_set: WatchSet,
}

impl Watcher {
    /// Starts to watch `path`. Every change after this call is reported.
    ///
    /// # Errors
    ///
    /// If `path` does not exist or is not readable, or a limit of the system is reached.
    ///
    /// # Panics
    ///
    /// If this thread has no loop.
    #[track_caller]
    pub fn new(path: impl AsRef<Path>) -> io::Result<Self> {
        let (source, watch_set) = start_watching(path.as_ref())?;
        Ok(Self { channel: Channel::new(source)?, watch_set })
    }

    /// Watches `path` too. It has no effect if `path` is already watched.
    ///
    /// # Errors
    ///
    /// As for [`new`](Self::new).
    pub fn add(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.watch_set.add_path(self.channel.get_ref().monitor(), path.as_ref())
    }

    /// Stops watching `path`, and returns whether it was watched. Its earlier events may still be
    /// received.
    pub fn remove(&mut self, path: impl AsRef<Path>) -> bool {
        self.watch_set.remove_path(self.channel.get_ref().monitor(), path.as_ref())
    }

    /// Waits for the next event.
    ///
    /// # Errors
    ///
    /// If a path was replaced and its new target cannot be watched, or the loop has been dropped.
    /// The other paths stay watched, and this one is retried when it is replaced or its permissions
    /// change.
    ///
    /// # Cancel safety
    ///
    /// Cancel-safe: no event is lost.
    pub async fn recv(&mut self) -> io::Result<Event> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    /// The poll form of [`recv`](Self::recv).
    pub fn poll_recv(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Event>> {
        if self.watch_set.has_events() {
            ready!(budget::poll_spend(cx, self));
        }
        loop {
            if let Some(event) = self.watch_set.pop_event() {
                return Poll::Ready(event);
            }
            let read = |source: &Source| source.monitor().read_notifications();
            let batch = ready!(self.channel.poll_read_with(cx, read))?;
            self.watch_set.process_batch(self.channel.get_ref().monitor(), batch);
        }
    }
}

impl futures_core::Stream for Watcher {
    type Item = io::Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.poll_recv(cx).map(Some)
    }
}

impl fmt::Debug for Watcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.watch_set.paths()).finish()
    }
}

impl EventLoop {
    /// Calls `callback` for each change to `path`, until the id is passed to
    /// [`unwatch`](Self::unwatch). See [`Watcher`] for the events.
    ///
    /// ```no_run
    /// let event_loop = handbell::EventLoop::new()?;
    /// event_loop.watch_path("app.toml", |_, event| println!("{event:?}"))?;
    /// event_loop.run()?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`Watcher::new`]. If `path` is later replaced by something that cannot be watched,
    /// the error is logged, and the watch resumes as for [`Watcher::recv`].
    #[track_caller]
    pub fn watch_path(
        &self,
        path: impl AsRef<Path>,
        mut callback: impl FnMut(&Self, Event) + 'static,
    ) -> io::Result<ChannelId> {
        let (source, mut watch_set) = start_watching(path.as_ref())?;
        self.watch(source, Interest::READABLE, move |event_loop, channel| {
            let monitor = channel.get_ref().monitor();
            let batch = channel.try_io(Interest::READABLE, |_| monitor.read_notifications())?;
            watch_set.process_batch(monitor, batch);
            // The interest is `NONE` once `callback` has ended the watch.
            while channel.interest() != Interest::NONE
                && let Some(event) = watch_set.pop_event()
            {
                event.map_or_else(report_error, |event| callback(event_loop, event));
            }
            Ok(())
        })
    }
}

fn start_watching(path: &Path) -> io::Result<(Source, WatchSet)> {
    let monitor =
        PathMonitor::new().map_err(|error| add_context("watch", path.display(), error))?;
    let (source, mut watch_set) = (Source(Some(monitor)), WatchSet::default());
    watch_set.add_path(source.monitor(), path)?;
    Ok((source, watch_set))
}

/// Closes its monitor on the pool: closing an inotify fd can wait for an RCU grace period.
struct Source(Option<PathMonitor>);

impl Source {
    fn monitor(&self) -> &PathMonitor {
        self.0.as_ref().expect("the monitor is present until the drop")
    }
}

impl AsFd for Source {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor().as_fd()
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        /// A monitor counts against the per-user limit until it is closed, and creating one is much
        /// faster than closing one. Beyond this backlog, the drop closes the monitor itself.
        const MAX_PENDING_CLOSES: usize = 32;
        static PENDING_CLOSES: AtomicUsize = AtomicUsize::new(0);

        let pending_count = PENDING_CLOSES.fetch_add(1, Relaxed);
        let guard = DropGuard::new((), |()| _ = PENDING_CLOSES.fetch_sub(1, Relaxed));
        if pending_count < MAX_PENDING_CLOSES {
            super::drop_on_pool((self.0.take(), guard));
        }
    }
}
