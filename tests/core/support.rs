//! Fixtures and assertions shared by the `core` and `isolated` test binaries.

#![allow(dead_code, reason = "each binary uses a different subset")]

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Deref;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Once;
use std::task::{Poll, Waker};
use std::time::Duration;

use handbell::{Builder, EventLoop, Failure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;

use crate::common::{Watchdog, leak_value, start_watchdog};

pub const HOUR: Duration = Duration::from_secs(3600);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// An event loop guarded by a watchdog.
pub struct TestLoop(EventLoop, Watchdog);

impl TestLoop {
    pub fn new(builder: Builder) -> Self {
        Self(builder.build().unwrap(), start_watchdog())
    }

    /// Runs `count` non-blocking iterations.
    pub fn run_iterations(&self, count: usize) {
        for _ in 0..count {
            self.turn(Some(Duration::ZERO)).unwrap();
        }
    }

    /// Iterates until `is_done`. There is no poll timeout, so a lost wake-up hangs the test.
    pub fn run_until(&self, mut is_done: impl FnMut() -> bool) {
        while !is_done() {
            self.turn(None).unwrap();
        }
    }

    /// Runs for `duration` on the loop's clock, and returns the number of iterations.
    pub fn run_for(&self, duration: Duration) -> u64 {
        let before = self.stats().turns;
        self.run_after(duration, |event_loop| event_loop.quit());
        self.run().unwrap();
        self.stats().turns - before
    }

    /// Replaces the default failure handler with one that appends to the returned log.
    pub fn collect_failures(&self) -> Log<Failure> {
        let failures = Log::new();
        self.on_failure(move |_, failure| failures.push(failure));
        failures
    }

    #[track_caller]
    pub fn assert_clean(&self) {
        let stats = self.stats();
        let live = (stats.tasks, stats.timers, stats.channels, stats.queued);
        assert_eq!(live, (0, 0, 0, 0), "{}", self.dump());
    }
}

impl Deref for TestLoop {
    type Target = EventLoop;

    fn deref(&self) -> &EventLoop {
        &self.0
    }
}

pub fn create_real_loop() -> TestLoop {
    TestLoop::new(EventLoop::builder())
}

pub fn create_virtual_loop() -> TestLoop {
    TestLoop::new(EventLoop::builder().virtual_time(true))
}

/// A cell that any number of `move` closures can share. It is leaked to make it `Copy`.
pub fn leak_cell<T>(value: T) -> &'static Cell<T> {
    leak_value(Cell::new(value))
}

/// Increments `count` and returns the new value.
pub fn increment(count: &Cell<u32>) -> u32 {
    count.set(count.get() + 1);
    count.get()
}

/// A list of events, leaked like [`leak_cell`] so that it is `Copy`.
pub struct Log<T: 'static>(&'static RefCell<Vec<T>>);

impl<T> Log<T> {
    pub fn new() -> Self {
        Self(leak_value(RefCell::default()))
    }

    pub fn push(self, entry: T) {
        self.0.borrow_mut().push(entry);
    }

    pub fn len(self) -> usize {
        self.0.borrow().len()
    }

    pub fn take(self) -> Vec<T> {
        self.0.take()
    }

    #[track_caller]
    pub fn take_single(self) -> T {
        assert_eq!(self.len(), 1, "expected exactly one entry");
        self.take().remove(0)
    }
}

impl<T> Copy for Log<T> {}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        *self
    }
}

/// Runs a closure when it is dropped.
pub struct OnDrop<F: FnOnce()>(Option<F>);

pub fn run_on_drop<F: FnOnce()>(f: F) -> OnDrop<F> {
    OnDrop(Some(f))
}

impl<F: FnOnce()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        if let Some(f) = self.0.take() {
            f();
        }
    }
}

/// Never completes. The future owns `_value` even before its first poll.
pub async fn hold_forever<T>(_value: T) {
    std::future::pending().await
}

/// Returns the waker of the calling task.
pub async fn get_current_waker() -> Waker {
    poll_fn(|cx| Poll::Ready(cx.waker().clone())).await
}

pub fn create_socket_pair() -> (UnixStream, UnixStream) {
    UnixStream::pair().unwrap()
}

/// Returns a socket pair whose first socket has one byte to read.
pub fn create_readable_pair() -> (UnixStream, UnixStream) {
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(b"x").unwrap();
    (socket, peer)
}

pub fn create_tcp_pair() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    (socket, listener.accept().unwrap().0)
}

/// Closes `stream` with an RST instead of a FIN.
pub fn reset_connection(stream: TcpStream) {
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
}

/// Waits up to `timeout` for `fd` to be readable, independently of the loop.
pub fn is_readable_within(fd: impl AsFd, timeout: Duration) -> bool {
    let mut fds = [PollFd::new(&fd, PollFlags::IN)];
    let timeout = Timespec::try_from(timeout).unwrap();
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut fds, Some(&timeout))).unwrap() > 0
}

pub fn is_nonblocking(fd: impl AsFd) -> bool {
    rustix::fs::fcntl_getfl(fd).unwrap().contains(OFlags::NONBLOCK)
}

/// Writes to the non-blocking `writer` until it returns `WouldBlock`.
pub fn write_until_full(mut writer: impl Write) {
    let error = io::copy(&mut io::repeat(0), &mut writer).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::WouldBlock);
}

/// Returns an unlinked file that holds `contents`, at offset 0.
pub fn create_temp_file(contents: &[u8]) -> std::fs::File {
    let path = get_temp_path();
    std::fs::write(&path, contents).unwrap();
    let file = std::fs::File::options().read(true).write(true).open(&path).unwrap();
    std::fs::remove_file(path).unwrap();
    file
}

/// Returns a path that is unique to this process and thread.
pub fn get_temp_path() -> std::path::PathBuf {
    let name = format!("{}-{:?}", std::process::id(), std::thread::current().id());
    std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// Opens a pseudo-terminal, and returns its master and its slave.
pub fn open_pty() -> (std::fs::File, std::fs::File) {
    use rustix::pty::{self, OpenptFlags};
    let master = pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
    rustix::io::fcntl_setfd(&master, rustix::io::FdFlags::CLOEXEC).unwrap();
    pty::grantpt(&master).unwrap();
    pty::unlockpt(&master).unwrap();
    let name = pty::ptsname(&master, Vec::new()).unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let tty = rustix::fs::open(name, flags, rustix::fs::Mode::empty()).unwrap();
    (master.into(), tty.into())
}

/// Asserts that `f` panics, and returns the panic message.
#[track_caller]
pub fn catch_panic_message<R>(f: impl FnOnce() -> R) -> String {
    let payload = panic::catch_unwind(AssertUnwindSafe(f)).err().expect("expected a panic");
    match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(payload) => {
            payload.downcast_ref::<&str>().expect("payload is not a string").to_string()
        }
    }
}

/// Asserts that `f` panics with `expected` in the message, and with this call as its location.
#[track_caller]
pub fn assert_panics_here<R>(expected: &str, f: impl FnOnce() -> R) {
    thread_local!(static PANIC_LOCATION: Cell<(String, u32)> = Cell::default());
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let location = info.location().unwrap();
            let _ = PANIC_LOCATION
                .try_with(|cell| cell.set((location.file().to_owned(), location.line())));
            previous_hook(info);
        }));
    });
    let message = catch_panic_message(f);
    assert!(message.contains(expected), "{message:?} does not contain {expected:?}");
    let caller = Location::caller();
    assert_eq!(PANIC_LOCATION.take(), (caller.file().to_owned(), caller.line()));
}

/// Asserts that `location` is `line` of the caller's file.
#[track_caller]
pub fn assert_location(location: &Location<'_>, line: u32) {
    assert_eq!((location.file(), location.line()), (Location::caller().file(), line));
}
