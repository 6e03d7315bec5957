//! Signal handlers, which notify their watchers through socket pairs.
//!
//! The first watcher of a signal installs a handler, and the last one restores the previous action.
//! Our handler calls the handler that it replaced. Another library may in turn replace ours and call
//! it, and a later watcher must then install a handler on top of that one. To keep such a chain free
//! of cycles there are several handler functions, called layers: each is permanently associated with
//! one previous action.

#![expect(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::thread::ThreadId;
use std::{iter, mem, ptr, thread};

pub(crate) use libc::{
    SIGALRM, SIGCHLD, SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGPIPE, SIGQUIT, SIGSTOP, SIGTERM,
    SIGTSTP, SIGUSR1, SIGUSR2, SIGWINCH,
};

use super::process_local::ProcessLocal;
use crate::util::lock;

type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);

const LAYER_COUNT: usize = 16;
static LAYER_HANDLERS: [Handler; LAYER_COUNT] = [
    handle_signal::<0>,
    handle_signal::<1>,
    handle_signal::<2>,
    handle_signal::<3>,
    handle_signal::<4>,
    handle_signal::<5>,
    handle_signal::<6>,
    handle_signal::<7>,
    handle_signal::<8>,
    handle_signal::<9>,
    handle_signal::<10>,
    handle_signal::<11>,
    handle_signal::<12>,
    handle_signal::<13>,
    handle_signal::<14>,
    handle_signal::<15>,
];

/// Indexed by signal number; FreeBSD has the most. A forked child inherits this with the handlers.
static DISPOSITIONS: [OnceLock<Box<Disposition>>; 129] = [const { OnceLock::new() }; _];
static REGISTRY: ProcessLocal<Registry> = ProcessLocal::new();

/// The layers of one signal.
#[derive(Default)]
struct Disposition {
    previous_actions: [OnceLock<libc::sigaction>; LAYER_COUNT],
    delivery_count: AtomicU32,
}

impl Disposition {
    /// Makes one of our layers the current action, unless one is already.
    fn install(&self, signal: c_int) -> io::Result<()> {
        let current = swap_action(signal, None)?;
        if find_layer(&current).is_some() {
            return Ok(());
        }
        let layer = self
            .previous_actions
            .iter()
            .position(|previous| is_same_action(previous.get_or_init(|| current), &current))
            .ok_or_else(|| {
                io::Error::other(format!("it has had more than {LAYER_COUNT} different handlers"))
            })?;
        let mut action = current;
        action.sa_sigaction = LAYER_HANDLERS[layer] as usize;
        // A previous handler keeps its mask and stack, and a one-shot one must not remove ours.
        action.sa_flags &= libc::SA_ONSTACK | libc::SA_NOCLDWAIT;
        action.sa_flags |= libc::SA_SIGINFO | libc::SA_RESTART;
        swap_action(signal, Some(&action)).map(drop)
    }

    /// Restores the previous action, unless other code has replaced our layer. Returns whether it
    /// did. Async-signal-safe.
    fn uninstall(&self, signal: c_int) -> bool {
        let layer = swap_action(signal, None).ok().and_then(|current| find_layer(&current));
        let previous = layer.and_then(|layer| self.previous_actions[layer].get());
        previous.is_some_and(|previous| swap_action(signal, Some(previous)).is_ok())
    }
}

/// The watchers of this process.
struct Registry {
    /// A signal can reach a forked child before its `pthread_atfork` handler has run.
    process_id: u32,
    /// An append-only list, which a handler can traverse without a lock. Entries are reused.
    head: OnceLock<Box<Entry>>,
    /// Held while entries or dispositions change. Lists the signals that watchers have unblocked.
    unblocked: Mutex<Vec<UnblockedSignal>>,
}

#[derive(Default)]
struct Entry {
    /// 0 if the entry is vacant.
    signal: AtomicI32,
    writer_fd: AtomicI32,
    /// The number of handlers that may be using `writer_fd`.
    handler_count: AtomicU32,
    next: OnceLock<Box<Entry>>,
}

/// One watcher's record that its thread had `signal` blocked before that thread's first watcher.
#[derive(PartialEq)]
struct UnblockedSignal {
    signal: c_int,
    thread_id: ThreadId,
}

impl Registry {
    /// Async-signal-safe.
    fn get_current() -> Option<&'static Self> {
        REGISTRY.get().filter(|registry| registry.process_id == std::process::id())
    }

    fn find_entries(&self, signal: c_int) -> impl Iterator<Item = &Entry> {
        iter::successors(self.head.get(), |entry| entry.next.get())
            .map(|entry| &**entry)
            .filter(move |entry| entry.signal.load(SeqCst) == signal)
    }

    /// The caller must hold the lock.
    fn get_vacant_entry(&self) -> &Entry {
        let mut entry = self.head.get_or_init(Box::default);
        while entry.signal.load(SeqCst) != 0 {
            entry = entry.next.get_or_init(Box::default);
        }
        entry
    }

    /// Writes a byte to each watcher of `signal`. Async-signal-safe.
    fn notify_watchers(&self, signal: c_int) {
        for entry in self.find_entries(signal) {
            entry.handler_count.fetch_add(1, SeqCst);
            if entry.signal.load(SeqCst) == signal {
                // SAFETY: a watcher clears `signal`, and then waits for `handler_count` to be zero,
                // before it closes the fd.
                let writer = unsafe { BorrowedFd::borrow_raw(entry.writer_fd.load(SeqCst)) };
                // If the socket is full, the watcher has a notification pending already.
                let _ = rustix::io::write(writer, &[0]);
            }
            entry.handler_count.fetch_sub(1, SeqCst);
        }
    }
}

extern "C" fn handle_signal<const LAYER: usize>(
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    let Some(disposition) = DISPOSITIONS.get(signal as usize).and_then(OnceLock::get) else {
        return;
    };
    let Some(previous) = disposition.previous_actions[LAYER].get() else {
        return;
    };
    let saved_errno = errno::errno();
    let delivery_count = disposition.delivery_count.load(SeqCst);
    // SAFETY: `previous` came from `sigaction`, and the arguments came from the kernel.
    unsafe { call_handler(previous, signal, info, context) };
    match Registry::get_current().filter(|registry| registry.find_entries(signal).next().is_some())
    {
        // A lower layer has notified the watchers already if the count has changed.
        Some(registry) if disposition.delivery_count.load(SeqCst) == delivery_count => {
            disposition.delivery_count.fetch_add(1, SeqCst);
            registry.notify_watchers(signal);
        }
        Some(_) => {}
        // This is a forked child, or another library has restored this layer after the last watcher
        // was dropped. The kernel applies the default action once this handler has returned.
        None => {
            let is_current = swap_action(signal, None).is_ok_and(|a| find_layer(&a) == Some(LAYER));
            if is_current && previous.sa_sigaction == libc::SIG_DFL && disposition.uninstall(signal)
            {
                // SAFETY: `raise` has no preconditions, and is async-signal-safe.
                unsafe { libc::raise(signal) };
            }
        }
    }
    errno::set_errno(saved_errno);
}

/// Calls the handler function of `action`, if it has one.
///
/// # Safety
///
/// `action` must have been installed for `signal`, and the other arguments must be a handler's.
unsafe fn call_handler(
    action: &libc::sigaction,
    signal: c_int,
    info: *mut libc::siginfo_t,
    context: *mut c_void,
) {
    if [libc::SIG_DFL, libc::SIG_IGN].contains(&action.sa_sigaction) {
        return;
    }
    let function = ptr::with_exposed_provenance::<()>(action.sa_sigaction);
    // SAFETY: any other value is a function, whose signature `SA_SIGINFO` determines.
    unsafe {
        if action.sa_flags & libc::SA_SIGINFO == 0 {
            mem::transmute::<*const (), extern "C" fn(c_int)>(function)(signal);
        } else {
            mem::transmute::<*const (), Handler>(function)(signal, info, context);
        }
    }
}

/// A non-blocking socket that receives a byte for each delivery of a signal. It must be dropped on
/// the thread that created it, whose signal mask it may have changed.
pub(crate) struct SignalWatcher {
    signal: c_int,
    disposition: &'static Disposition,
    registry: &'static Registry,
    entry: &'static Entry,
    thread_id: ThreadId,
    reader: UnixStream,
    _writer: UnixStream,
}

impl SignalWatcher {
    pub(crate) fn new(signal: c_int) -> io::Result<Self> {
        let reject = |reason| io::Error::new(ErrorKind::InvalidInput, reason);
        match signal {
            SIGKILL | SIGSTOP => return Err(reject("it cannot be caught")),
            libc::SIGBUS | libc::SIGFPE | libc::SIGILL | libc::SIGSEGV => {
                return Err(reject("a thread cannot continue after a fault"));
            }
            _ => {}
        }
        let disposition = (signal > 0).then(|| DISPOSITIONS.get(signal as usize)).flatten();
        let disposition = disposition.ok_or_else(|| reject("no signal has this number"))?;
        let disposition = disposition.get_or_init(Box::default);
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let registry = REGISTRY.get_or_init(|| Registry {
            process_id: std::process::id(),
            head: OnceLock::new(),
            unblocked: Mutex::default(),
        });
        let thread_id = thread::current().id();

        // Declared before the guard, because its destructor takes the lock.
        let watcher;
        let mut unblocked = lock(&registry.unblocked);
        let entry = registry.get_vacant_entry();
        entry.writer_fd.store(writer.as_raw_fd(), SeqCst);
        entry.signal.store(signal, SeqCst);
        watcher = Self { signal, disposition, registry, entry, thread_id, reader, _writer: writer };
        disposition.install(signal)?;
        // A mask is inherited across exec, so every thread may have the signal blocked.
        let record = UnblockedSignal { signal, thread_id };
        if change_mask(libc::SIG_UNBLOCK, signal) || unblocked.contains(&record) {
            unblocked.push(record);
        }
        Ok(watcher)
    }
}

impl AsFd for SignalWatcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.reader.as_fd()
    }
}

impl Drop for SignalWatcher {
    fn drop(&mut self) {
        let signal = self.signal;
        let Some(registry) = Registry::get_current() else {
            // A forked child that has never had a watcher of its own.
            self.disposition.uninstall(signal);
            return;
        };
        let is_inherited = !ptr::eq(registry, self.registry);
        let mut unblocked = lock(&registry.unblocked);
        let record = UnblockedSignal { signal, thread_id: self.thread_id };
        if !is_inherited && let Some(index) = unblocked.iter().position(|other| *other == record) {
            unblocked.swap_remove(index);
            if !unblocked.contains(&record) {
                change_mask(libc::SIG_BLOCK, signal);
            }
        }
        if registry.find_entries(signal).all(|entry| ptr::eq(entry, self.entry)) {
            self.disposition.uninstall(signal);
        }
        self.entry.signal.store(0, SeqCst);
        while !is_inherited && self.entry.handler_count.load(SeqCst) > 0 {
            thread::yield_now();
        }
    }
}

/// Installs our handler again for a signal that has a watcher, in case other code has replaced it.
pub(crate) fn reinstall_handler(signal: c_int) -> io::Result<()> {
    let disposition = DISPOSITIONS.get(signal as usize).and_then(OnceLock::get);
    let (Some(registry), Some(disposition)) = (Registry::get_current(), disposition) else {
        return Ok(());
    };
    let _lock = lock(&registry.unblocked);
    disposition.install(signal)
}

/// Returns the action for `signal`, and replaces it if `new_action` is given. Async-signal-safe.
fn swap_action(signal: c_int, new_action: Option<&libc::sigaction>) -> io::Result<libc::sigaction> {
    // SAFETY: all zeroes are a valid `sigaction`. A new action is either one of our layers, or one
    // that was installed before.
    let (status, old_action) = unsafe {
        let mut old_action = mem::zeroed();
        let new_action = new_action.map_or(ptr::null(), ptr::from_ref);
        (libc::sigaction(signal, new_action, &raw mut old_action), old_action)
    };
    if status == 0 { Ok(old_action) } else { Err(io::Error::last_os_error()) }
}

fn find_layer(action: &libc::sigaction) -> Option<usize> {
    LAYER_HANDLERS.iter().position(|&handler| handler as usize == action.sa_sigaction)
}

fn is_same_action(a: &libc::sigaction, b: &libc::sigaction) -> bool {
    (a.sa_sigaction, a.sa_flags) == (b.sa_sigaction, b.sa_flags)
        && (1..=64).all(|signal| is_member(&a.sa_mask, signal) == is_member(&b.sa_mask, signal))
}

fn is_member(set: &libc::sigset_t, signal: c_int) -> bool {
    // SAFETY: the set is initialized. A number that is out of range is not a member.
    unsafe { libc::sigismember(set, signal) == 1 }
}

/// Blocks or unblocks `signal` on the calling thread, and returns whether it was blocked before.
fn change_mask(operation: c_int, signal: c_int) -> bool {
    // SAFETY: all zeroes are a valid `sigset_t`, and both pointers are to locals.
    let old_mask = unsafe {
        let (mut set, mut old_mask) = mem::zeroed();
        libc::sigemptyset(&raw mut set);
        libc::sigaddset(&raw mut set, signal);
        libc::pthread_sigmask(operation, &raw const set, &raw mut old_mask);
        old_mask
    };
    is_member(&old_mask, signal)
}

/// Returns the name of a signal that every supported platform defines.
pub(crate) fn get_name(signal: c_int) -> Option<&'static str> {
    macro_rules! match_names {
        ($($name:ident)*) => {
            match signal {
                $(libc::$name => Some(stringify!($name)),)*
                _ => None,
            }
        };
    }
    match_names! {
        SIGABRT SIGALRM SIGBUS SIGCHLD SIGCONT SIGFPE SIGHUP SIGILL SIGINT SIGIO SIGKILL SIGPIPE
        SIGPROF SIGQUIT SIGSEGV SIGSTOP SIGSYS SIGTERM SIGTRAP SIGTSTP SIGTTIN SIGTTOU SIGURG
        SIGUSR1 SIGUSR2 SIGVTALRM SIGWINCH SIGXCPU SIGXFSZ
    }
}
