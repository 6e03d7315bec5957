//! Path watching. inotify queues an event before the call that caused it returns.

use std::cell::Cell;
use std::fs::{create_dir, remove_dir_all, remove_file, rename, write};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use futures::StreamExt;
use handbell::EventLoop;
use handbell::fs::EventKind::{self, Created, Modified, Overflow, Removed};
use handbell::fs::Watcher;
use handbell::sync::mpsc;

use crate::run_test;

/// A watcher with a marker file, whose event follows those of all earlier changes.
struct Fixture {
    watcher: Watcher,
    marker: PathBuf,
}

impl Fixture {
    fn new(directory: &Path, path: &Path) -> io::Result<Self> {
        // It sorts last, as the events of one batch are in path order.
        let (mut watcher, marker) = (Watcher::new(path)?, directory.join("~marker"));
        write(&marker, "")?;
        watcher.add(&marker)?;
        Ok(Self { watcher, marker })
    }

    /// Asserts the events since the last call, ignoring consecutive duplicates.
    async fn assert_events(&mut self, expected: &[(&Path, EventKind)]) -> io::Result<()> {
        io::Write::write_all(&mut std::fs::File::options().append(true).open(&self.marker)?, b"x")?;
        let mut events = Vec::new();
        while let event = self.watcher.next().await.unwrap()?
            && event.path != self.marker
        {
            events.push((event.path, event.kind));
        }
        events.dedup();
        assert_eq!(Vec::from_iter(events.iter().map(|(path, kind)| (&**path, *kind))), expected);
        Ok(())
    }
}

#[test]
fn watcher_survives_save_by_rename_and_deletion() {
    run_test(async |directory| {
        let (path, temporary) = (directory.join("config"), directory.join("config.tmp"));
        write(&path, "0")?;
        let mut fixture = Fixture::new(directory, &path)?;
        for _ in 0..3 {
            write(&temporary, "1")?;
            fixture.assert_events(&[]).await?;
            rename(&temporary, &path)?;
            fixture.assert_events(&[(&path, Modified)]).await?;
            write(&path, "2")?;
            fixture.assert_events(&[(&path, Modified)]).await?;

            rename(&path, &temporary)?;
            fixture.assert_events(&[(&path, Removed)]).await?;
            write(&temporary, "no longer watched")?;
            fixture.assert_events(&[]).await?;
            write(&path, "3")?;
            fixture.assert_events(&[(&path, Created)]).await?;

            remove_file(&path)?;
            write(&path, "4")?;
            fixture.assert_events(&[(&path, Modified)]).await?;
        }
        Ok(())
    });
}

#[test]
fn watcher_follows_a_retargeted_symbolic_link() {
    run_test(async |directory| {
        for version in ["v1", "v2"] {
            create_dir(directory.join(version))?;
            write(directory.join(version).join("config"), version)?;
        }
        let path = directory.join("config");
        symlink("v1", directory.join("data"))?;
        symlink("v2/../data/config", &path)?;
        let mut fixture = Fixture::new(directory, &path)?;

        symlink(directory.join("v2"), directory.join("data.tmp"))?;
        rename(directory.join("data.tmp"), directory.join("data"))?;
        fixture.assert_events(&[(&path, Modified)]).await?;
        write(directory.join("v1/config"), "old")?;
        fixture.assert_events(&[]).await?;
        write(directory.join("v2/config"), "new")?;
        fixture.assert_events(&[(&path, Modified)]).await?;

        remove_file(&path)?;
        symlink("config", &path)?;
        fixture.assert_events(&[(&path, Removed)]).await
    });
}

#[test]
fn directory_reports_its_entries_and_survives_the_removal_of_its_parent() {
    run_test(async |directory| {
        let path = directory.join("parent/child");
        let (first, second) = (path.join("first"), path.join("second"));
        std::fs::create_dir_all(&path)?;
        let mut fixture = Fixture::new(directory, &path)?;
        write(&first, "data")?;
        rename(&first, &second)?;
        let expected =
            [(&*first, Created), (&first, Modified), (&first, Removed), (&second, Created)];
        fixture.assert_events(&expected).await?;

        remove_dir_all(directory.join("parent"))?;
        fixture.assert_events(&[(&second, Removed), (&path, Removed)]).await?;
        std::fs::create_dir_all(&path)?;
        fixture.assert_events(&[(&path, Created)]).await?;
        create_dir(&first)?;
        fixture.assert_events(&[(&first, Created)]).await
    });
}

#[test]
fn removing_a_path_keeps_the_watches_that_it_shares() {
    run_test(async |directory| {
        let (path, link) = (directory.join("file"), directory.join("link"));
        write(&path, "")?;
        symlink("file", &link)?;
        let mut fixture = Fixture::new(directory, &path)?;
        fixture.watcher.add(&link)?;
        write(&path, "1")?;
        fixture.assert_events(&[(&path, Modified), (&link, Modified)]).await?;
        assert!(fixture.watcher.remove(&path) && !fixture.watcher.remove(&path));
        write(&path, "2")?;
        fixture.assert_events(&[(&link, Modified)]).await
    });
}

#[test]
fn overflow_is_reported_and_a_replacement_during_it_is_followed() {
    run_test(async |directory| {
        let limit = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")?;
        let path = directory.join("watched");
        create_dir(&path)?;
        let mut fixture = Fixture::new(directory, &path)?;
        // The kernel merges identical consecutive events, so two files alternate.
        let files =
            [std::fs::File::create(path.join("a"))?, std::fs::File::create(path.join("b"))?];
        for index in 0..limit.trim().parse::<usize>().unwrap() {
            io::Write::write_all(&mut &files[index % 2], b"x")?;
        }
        rename(&path, directory.join("old"))?;
        create_dir(&path)?;

        for expected_path in [&path, &fixture.marker] {
            let mut event = fixture.watcher.recv().await?;
            while event.kind != Overflow {
                event = fixture.watcher.recv().await?;
            }
            assert_eq!(event.path, *expected_path);
        }
        create_dir(path.join("new"))?;
        fixture.assert_events(&[(&path.join("new"), Created)]).await
    });
}

#[test]
fn callback_receives_events_until_it_ends_the_watch() {
    run_test(async |directory| {
        let ((sender, mut receiver), id) = (mpsc::unbounded_channel(), Rc::new(Cell::new(None)));
        let own_id = Rc::clone(&id);
        let result = EventLoop::with_current(|event_loop| {
            event_loop.watch_path(directory, move |event_loop, event| {
                if event.path.ends_with("b") {
                    event_loop.unwatch(own_id.get().unwrap());
                }
                sender.send(event.path).unwrap();
            })
        });
        id.set(Some(result?));
        ["a", "b", "c"].into_iter().try_for_each(|name| create_dir(directory.join(name)))?;
        assert_eq!(receiver.recv().await, Some(directory.join("a")));
        assert_eq!(receiver.recv().await, Some(directory.join("b")));
        assert_eq!(receiver.recv().await, None);
        Ok(())
    });
}

#[test]
fn missing_path_is_an_error_that_names_it() {
    run_test(async |directory| {
        let path = directory.join("missing");
        let error = Watcher::new(&path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
        Ok(())
    });
}

#[test]
fn unreadable_replacement_is_watched_once_it_becomes_readable() {
    use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};

    // Root ignores permissions. The filesystem uid is per thread, and only root can change it.
    // SAFETY: the call takes no pointer.
    let set_filesystem_uid = |uid| unsafe { libc::setfsuid(uid) as libc::uid_t };
    let _restore = std::mem::DropGuard::new(set_filesystem_uid(65_534), |uid| {
        set_filesystem_uid(uid);
    });
    crate::run_test_in("/dev/shm", async |directory| {
        let (path, temporary) = (directory.join("config"), directory.join("config.tmp"));
        write(&path, "")?;
        let mut fixture = Fixture::new(directory, &path)?;
        std::fs::File::options().write(true).create_new(true).mode(0o200).open(&temporary)?;
        rename(&temporary, &path)?;
        assert_eq!(fixture.watcher.recv().await.unwrap_err().kind(), ErrorKind::PermissionDenied);
        fixture.assert_events(&[]).await?;
        std::fs::set_permissions(&path, PermissionsExt::from_mode(0o600))?;
        fixture.assert_events(&[(&path, Created)]).await?;
        write(&path, "1")?;
        fixture.assert_events(&[(&path, Modified)]).await
    });
}

#[test]
fn dropped_watchers_do_not_exhaust_the_inotify_instances() {
    run_test(async |directory| (0..400).try_for_each(|_| Watcher::new(directory).map(drop)));
}
