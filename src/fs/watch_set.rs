//! Translates notifications about inodes into events about paths.
//!
//! A kernel watch follows an inode, which a save by rename replaces. So each directory entry that
//! resolving a path traverses is watched too, and a change to one resolves the path again.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::mem;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::io::Errno;

use crate::sys::path_monitor::{Change, Notification, PathMonitor, Scope, WatchId};
use crate::util::{ShrinkingMap, add_context};

/// The limit of Linux for one path resolution.
const MAX_SYMLINKS: usize = 40;

/// A change to a watched path.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The watched path as it was given, joined with the entry's name for a change in a directory.
    pub path: PathBuf,
    /// What happened to `path`.
    pub kind: EventKind,
}

/// The kind of an [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// The path was created, or something was renamed to it. An entry of a watched directory may
    /// have existed before.
    Created,
    /// The contents or metadata changed, or the watched path now refers to a different file or
    /// directory, as after a save by rename.
    Modified,
    /// The path was deleted or renamed. A watched path stays watched, and can be created again.
    Removed,
    /// The queue overflowed and events were lost, so read the path again. The watch continues.
    Overflow,
}

/// A watch, with the name of the entry that a path traverses, or `None` for the path's target.
type Route = (WatchId, Option<OsString>);

#[derive(Default)]
pub(super) struct WatchSet {
    /// By the path that the user gave.
    paths: ShrinkingMap<Rc<Path>, WatchedPath>,
    /// The inverse of each path's `routes`.
    subscribers: BTreeMap<Route, HashSet<Rc<Path>>>,
    events: VecDeque<io::Result<Event>>,
}

struct WatchedPath {
    absolute_path: PathBuf,
    routes: HashSet<Route>,
}

impl WatchedPath {
    fn exists(&self) -> bool {
        self.routes.iter().any(|(_, name)| name.is_none())
    }
}

/// What a batch of notifications requires for a watched path. A later variant supersedes an earlier.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Update {
    ReportModified,
    Resolve,
    ReportOverflow,
}

impl WatchSet {
    pub(super) fn add_path(&mut self, monitor: &PathMonitor, path: &Path) -> io::Result<()> {
        if self.paths.contains_key(path) {
            return Ok(());
        }
        let result = std::path::absolute(path).and_then(|absolute_path| {
            let path = Rc::from(path);
            let watched = WatchedPath { absolute_path, routes: HashSet::new() };
            self.paths.insert(Rc::clone(&path), watched);
            self.resolve_path(monitor, &path)
        });
        result.map_err(|error| {
            self.remove_path(monitor, path);
            add_context("watch", path.display(), error)
        })
    }

    pub(super) fn remove_path(&mut self, monitor: &PathMonitor, path: &Path) -> bool {
        let Some(watched) = self.paths.remove(path) else { return false };
        watched.routes.iter().for_each(|route| self.unsubscribe_path(monitor, route, path));
        true
    }

    pub(super) fn paths(&self) -> impl Iterator<Item = &Path> {
        self.paths.keys().map(|path| &**path)
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub(super) fn pop_event(&mut self) -> Option<io::Result<Event>> {
        self.events.pop_front()
    }

    /// Queues an event for each changed directory entry, and at most one for each watched path.
    pub(super) fn process_batch(&mut self, monitor: &PathMonitor, batch: Vec<Notification>) {
        let mut updates = BTreeMap::<Rc<Path>, Update>::new();
        let mut request_update = |path: &Rc<Path>, update: Update| {
            let strongest = updates.entry(Rc::clone(path)).or_insert(update);
            *strongest = update.max(*strongest);
        };
        for notification in batch {
            let Notification::Changed { watch, name, change } = notification else {
                self.paths.keys().for_each(|path| request_update(path, Update::ReportOverflow));
                continue;
            };
            let find_subscribers = |route| self.subscribers.get(&route).into_iter().flatten();
            for path in find_subscribers((watch.clone(), None)) {
                match (&name, change) {
                    (Some(name), _) => {
                        let kind = match change {
                            Change::Created => EventKind::Created,
                            Change::Modified => EventKind::Modified,
                            Change::Removed => EventKind::Removed,
                        };
                        self.events.push_back(Ok(Event { path: path.join(name), kind }));
                    }
                    (None, Change::Modified) => request_update(path, Update::ReportModified),
                    (None, _) => request_update(path, Update::Resolve),
                }
            }
            if name.is_some() {
                // New permissions can make a target reachable.
                find_subscribers((watch, name))
                    .filter(|path| change != Change::Modified || !self.paths[*path].exists())
                    .for_each(|path| request_update(path, Update::Resolve));
            }
        }
        for (path, update) in updates {
            self.apply_update(monitor, &path, update);
        }
    }

    fn apply_update(&mut self, monitor: &PathMonitor, path: &Rc<Path>, update: Update) {
        let existed = self.paths[path].exists();
        if update != Update::ReportModified
            && let Err(error) = self.resolve_path(monitor, path)
            && !is_unreachable(&error)
        {
            self.events.push_back(Err(add_context("watch", path.display(), error)));
            return;
        }
        let kind = match (existed, self.paths[path].exists()) {
            _ if update == Update::ReportOverflow => EventKind::Overflow,
            (false, false) => return,
            (false, true) => EventKind::Created,
            (true, true) => EventKind::Modified,
            (true, false) => EventKind::Removed,
        };
        self.events.push_back(Ok(Event { path: path.to_path_buf(), kind }));
    }

    /// Replaces the routes of `path`. After an error, those up to the failed component remain.
    fn resolve_path(&mut self, monitor: &PathMonitor, path: &Rc<Path>) -> io::Result<()> {
        let watched = self.paths.get_mut(path).expect("the path is watched");
        let old_routes = mem::take(&mut watched.routes);
        let mut watch_with =
            |scope| watch_components(monitor, &watched.absolute_path, scope, &mut watched.routes);
        let result = watch_with(Scope::Entries).or_else(|error| match error.kind() {
            // Only the wider scope reports a change to the permissions of an entry.
            ErrorKind::PermissionDenied => watch_with(Scope::All),
            _ => Err(error),
        });
        for route in &watched.routes {
            self.subscribers.entry(route.clone()).or_default().insert(Rc::clone(path));
        }
        for route in &old_routes - &watched.routes {
            self.unsubscribe_path(monitor, &route, path);
        }
        result
    }

    fn unsubscribe_path(&mut self, monitor: &PathMonitor, route: &Route, path: &Path) {
        if let Some(paths) = self.subscribers.get_mut(route)
            && paths.remove(path)
            && paths.is_empty()
        {
            self.subscribers.remove(route);
        }
        let next = self.subscribers.range((route.0.clone(), None)..).next();
        if next.is_none_or(|((watch, _), _)| *watch != route.0) {
            monitor.remove_watch(&route.0);
        }
    }
}

/// Resolves `path` as the kernel does. Each directory is watched before its entry is read, so no
/// change is missed.
fn watch_components(
    monitor: &PathMonitor,
    path: &Path,
    directory_scope: Scope,
    routes: &mut HashSet<Route>,
) -> io::Result<()> {
    let (mut resolved, mut remaining, mut symlink_count) = (PathBuf::new(), path.to_owned(), 0);
    loop {
        let mut components = remaining.components();
        let Some(component) = components.next() else { break };
        let mut rest = components.as_path().to_owned();
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = resolved.pop(),
            Component::RootDir | Component::Prefix(_) => resolved.push(component),
            Component::Normal(name) => {
                let entry = resolved.join(name);
                if PathMonitor::WATCHES_ANCESTORS
                    || rest.as_os_str().is_empty()
                    || !entry.symlink_metadata().is_ok_and(|metadata| metadata.is_dir())
                {
                    match monitor.add_watch(&resolved, directory_scope) {
                        Ok(watch) => _ = routes.insert((watch, Some(name.to_owned()))),
                        // A directory can be searchable without being readable.
                        Err(error) if error.kind() == ErrorKind::PermissionDenied => {}
                        Err(error) => return Err(error),
                    }
                }
                match entry.read_link() {
                    Ok(_) if symlink_count == MAX_SYMLINKS => return Err(Errno::LOOP.into()),
                    Ok(target) => (rest, symlink_count) = (target.join(rest), symlink_count + 1),
                    // `EINVAL`: the entry is not a symbolic link.
                    Err(error) if error.kind() == ErrorKind::InvalidInput => resolved = entry,
                    Err(error) => return Err(error),
                }
            }
        }
        remaining = rest;
    }
    routes.insert((monitor.add_watch(&resolved, Scope::All)?, None));
    Ok(())
}

/// Whether `error` means that the path has no target at present.
fn is_unreachable(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
        || Errno::from_io_error(error) == Some(Errno::LOOP)
}
