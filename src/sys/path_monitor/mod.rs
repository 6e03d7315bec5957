//! Change notifications for single files and directories, behind an fd that can be polled.

use std::ffi::OsString;

cfg_select! {
    any(target_os = "linux", target_os = "android") => {
        mod inotify;
        pub(crate) use inotify::{PathMonitor, WatchId};
    }
    _ => {
        mod portable;
        pub(crate) use portable::{PathMonitor, WatchId};
    }
}

/// The least that a watch must report.
#[derive(Clone, Copy)]
pub(crate) enum Scope {
    /// The creation and removal of a directory's entries.
    Entries,
    /// Every change to a file, or to a directory and its entries.
    All,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Change {
    Created,
    Modified,
    Removed,
}

pub(crate) enum Notification {
    /// `name` is an entry of the watched directory, or `None` for the watched object itself.
    Changed { watch: WatchId, name: Option<OsString>, change: Change },
    /// Notifications were discarded.
    Overflow,
}
