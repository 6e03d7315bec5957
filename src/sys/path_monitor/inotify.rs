//! The inotify backend, which needs no thread.

use std::ffi::OsStr;
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;

use super::{Change, Notification, Scope};
use crate::util::add_context;

/// A watch descriptor. All paths to one inode share it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct WatchId(i32);

pub(crate) struct PathMonitor(OwnedFd);

impl PathMonitor {
    /// Whether it is cheap to watch every ancestor of a path.
    pub(crate) const WATCHES_ANCESTORS: bool = true;

    pub(crate) fn new() -> io::Result<Self> {
        inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).map(Self).map_err(|errno| {
            let subject = "an inotify instance (see fs.inotify.max_user_instances)";
            add_context("create", subject, errno.into())
        })
    }

    /// Adds a watch, or widens the scope of an existing one.
    pub(crate) fn add_watch(&self, path: &Path, scope: Scope) -> io::Result<WatchId> {
        let common = WatchFlags::CREATE | WatchFlags::DELETE | WatchFlags::MOVE;
        let flags = match scope {
            Scope::Entries => WatchFlags::ONLYDIR,
            Scope::All => WatchFlags::MODIFY | WatchFlags::ATTRIB | WatchFlags::MOVE_SELF,
        };
        let flags = common | flags | WatchFlags::MASK_ADD | WatchFlags::EXCL_UNLINK;
        inotify::add_watch(&self.0, path, flags).map(WatchId).map_err(|errno| match errno {
            Errno::NOSPC => {
                io::Error::new(ErrorKind::QuotaExceeded, "fs.inotify.max_user_watches is reached")
            }
            _ => errno.into(),
        })
    }

    pub(crate) fn remove_watch(&self, watch: &WatchId) {
        // `EINVAL`: the kernel removes the watch of a deleted inode by itself.
        let _ = inotify::remove_watch(&self.0, watch.0);
    }

    /// Reads one bounded batch. `WouldBlock` if there is none.
    pub(crate) fn read_notifications(&self) -> io::Result<Vec<Notification>> {
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut reader = inotify::Reader::new(&self.0, &mut buffer);
        let mut notifications = vec![convert_event(&reader.next()?)];
        while !reader.is_buffer_empty() {
            notifications.push(convert_event(&reader.next()?));
        }
        Ok(notifications)
    }
}

fn convert_event(event: &inotify::Event<'_>) -> Notification {
    let change = match event.events() {
        flags if flags.contains(ReadFlags::QUEUE_OVERFLOW) => return Notification::Overflow,
        flags if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) => Change::Created,
        flags if flags.intersects(ReadFlags::MODIFY | ReadFlags::ATTRIB) => Change::Modified,
        // `DELETE`, `MOVED_FROM`, `MOVE_SELF`, `UNMOUNT` or `IGNORED`.
        _ => Change::Removed,
    };
    let name = event.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
    Notification::Changed { watch: WatchId(event.wd()), name, change }
}

impl AsFd for PathMonitor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
