//! The buffer and the pipes that a thread's relays share. An idle relay holds neither.

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::{Rc, Weak};

use crate::sys::fork::ProcessId;
use crate::sys::splice::SplicePipe;

const BUFFER_SIZE: usize = 64 << 10;

/// The maximum number of pipes per thread. Only a direction whose destination is full keeps one;
/// past the limit, directions copy. This bounds fds and the use of `pipe-user-pages-soft`.
const MAX_PIPES: usize = 16;

thread_local! {
    /// Weak, so that the pool is freed with the thread's last relay.
    static POOL: RefCell<Weak<Pool>> = const { RefCell::new(Weak::new()) };
}

pub(super) struct Pool {
    /// A forked child must not use the parent's pipes.
    process: ProcessId,
    spare_buffer: Cell<Option<Vec<u8>>>,
    spare_pipe: Cell<Option<SplicePipe>>,
    acquired_pipe_count: Cell<usize>,
}

impl Pool {
    pub(super) fn get_or_create() -> io::Result<Rc<Self>> {
        let existing = POOL.with_borrow(Weak::upgrade);
        if let Some(pool) = existing.filter(|pool| !pool.is_inherited()) {
            return Ok(pool);
        }
        let pool = Rc::new(Self {
            process: ProcessId::current()?,
            spare_buffer: Cell::new(None),
            spare_pipe: Cell::new(None),
            acquired_pipe_count: Cell::new(0),
        });
        POOL.set(Rc::downgrade(&pool));
        Ok(pool)
    }

    /// Whether the pool was created before a fork of which this process is the child.
    pub(super) fn is_inherited(&self) -> bool {
        !self.process.is_current()
    }

    pub(super) fn acquire_buffer(&self, min_len: usize) -> Vec<u8> {
        if min_len > BUFFER_SIZE {
            return vec![0; min_len];
        }
        self.spare_buffer.take().unwrap_or_else(|| vec![0; BUFFER_SIZE])
    }

    /// Keeps `buffer` if it has the standard size, and otherwise frees it.
    pub(super) fn release_buffer(&self, buffer: Vec<u8>) {
        if buffer.len() == BUFFER_SIZE {
            self.spare_buffer.set(Some(buffer));
        }
    }

    /// Returns an empty pipe, unless a limit has been reached or the platform has no `splice`.
    pub(super) fn acquire_pipe(&self) -> Option<SplicePipe> {
        if self.acquired_pipe_count.get() == MAX_PIPES {
            return None;
        }
        let pipe = self.spare_pipe.take().or_else(|| SplicePipe::open().ok())?;
        self.acquired_pipe_count.update(|count| count + 1);
        Some(pipe)
    }

    /// Keeps `pipe` if it is empty, and otherwise closes it.
    pub(super) fn release_pipe(&self, pipe: SplicePipe) {
        self.acquired_pipe_count.update(|count| count - 1);
        if pipe.len() == 0 {
            self.spare_pipe.set(Some(pipe));
        }
    }
}
