//! The backend on the `notify` crate (FSEvents or kqueue). Its thread fills a bounded queue and
//! signals a socket.

use std::cell::RefCell;
use std::io::{self, ErrorKind, Read, Write};
use std::mem;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use notify::event::{ModifyKind, RenameMode};
use notify::{EventKind, RecommendedWatcher, RecursiveMode, Watcher};

use super::{Change, Notification, Scope};
use crate::util::lock;

const MAX_QUEUE_LEN: usize = 16_384;

/// The canonical path of a watch.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WatchId(PathBuf);

pub(crate) struct PathMonitor {
    watcher: RefCell<RecommendedWatcher>,
    queue: Arc<Mutex<Vec<Notification>>>,
    reader: UnixStream,
    /// Keeps the socket from reaching EOF if the backend's thread ends.
    _writer: Arc<UnixStream>,
}

impl PathMonitor {
    /// FSEvents is always recursive, so a watch of `/` would process every change in the system.
    pub(crate) const WATCHES_ANCESTORS: bool = false;

    pub(crate) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let (queue, writer) = (Arc::new(Mutex::new(Vec::new())), Arc::new(writer));
        let (shared_queue, shared_writer) = (Arc::clone(&queue), Arc::clone(&writer));
        let watcher = notify::recommended_watcher(move |event| {
            let notifications = convert_event(event);
            let mut queue = lock(&shared_queue);
            if queue.is_empty() && !notifications.is_empty() {
                // `WouldBlock` means that the socket is readable already.
                let _ = (&*shared_writer).write(&[0]);
            }
            queue.extend(notifications);
            if queue.len() > MAX_QUEUE_LEN {
                queue.truncate(MAX_QUEUE_LEN);
                queue.push(Notification::Overflow);
            }
        });
        let watcher = RefCell::new(watcher.map_err(convert_error)?);
        Ok(Self { watcher, queue, reader, _writer: writer })
    }

    pub(crate) fn add_watch(&self, path: &Path, _: Scope) -> io::Result<WatchId> {
        let result = self.watcher.borrow_mut().watch(path, RecursiveMode::NonRecursive);
        result.map(|()| WatchId(path.to_owned())).map_err(convert_error)
    }

    pub(crate) fn remove_watch(&self, watch: &WatchId) {
        // `WatchNotFound`: the backend removes the watch of a deleted path by itself.
        let _ = self.watcher.borrow_mut().unwatch(&watch.0);
    }

    /// Reads one bounded batch. `WouldBlock` if there is none.
    pub(crate) fn read_notifications(&self) -> io::Result<Vec<Notification>> {
        (&self.reader).read_exact(&mut [0])?;
        Ok(mem::take(&mut lock(&self.queue)))
    }
}

/// An event names only a path, so it is reported both for that path and for its parent.
fn convert_event(event: notify::Result<notify::Event>) -> Vec<Notification> {
    let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
        return vec![Notification::Overflow];
    };
    let mut notifications = Vec::new();
    for path in event.paths {
        let change = match event.kind {
            EventKind::Access(_) | EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => break,
            EventKind::Create(_) => Change::Created,
            EventKind::Modify(ModifyKind::Name(_)) if path.is_symlink() || path.exists() => {
                Change::Created
            }
            EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(_)) => Change::Removed,
            _ => Change::Modified,
        };
        if let (Some(parent), Some(name)) = (path.parent(), path.file_name()) {
            let (watch, name) = (WatchId(parent.to_owned()), Some(name.to_owned()));
            notifications.push(Notification::Changed { watch, name, change });
        }
        notifications.push(Notification::Changed { watch: WatchId(path), name: None, change });
    }
    notifications
}

fn convert_error(error: notify::Error) -> io::Error {
    match error.kind {
        notify::ErrorKind::Io(error) => error,
        notify::ErrorKind::PathNotFound => ErrorKind::NotFound.into(),
        _ => io::Error::other(error),
    }
}

impl AsFd for PathMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}
