//! A server's `memory_limit`.
//!
//! Only buffers that outlive a read or a flush are charged, so a connection that keeps up with its
//! peer touches no shared state.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::driver::ConnectionDriver;
use super::state::State;
use super::{CloseCause, Connection, ConnectionId};
use crate::util::{ShrinkingMap, lock};
use crate::{EventLoop, Remote};

/// A connection is ranked for eviction if it holds more than this fraction of the limit.
const MIN_RANKED_FRACTION: usize = 1 << 14;

pub(super) struct MemoryBudget {
    limit: usize,
    used_bytes: AtomicUsize,
    holders: Mutex<Holders>,
    /// The large buffers from `send_bytes`, by end address, which a partial write does not change.
    external: Mutex<ShrinkingMap<usize, ExternalCharge>>,
}

#[derive(Default)]
struct ExternalCharge {
    reference_count: usize,
    /// The longest remainder that has been queued.
    charged_bytes: usize,
}

#[derive(Default)]
struct Holders {
    /// The large holders, in order of size, with their loops.
    by_size: BTreeMap<(usize, ConnectionId), Remote>,
    /// The sizes of the holders that have been selected for eviction and have not closed yet.
    evicted: Vec<(ConnectionId, usize)>,
}

/// A connection's entries in the budget.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct MemoryUsage {
    /// Excludes shared buffers, which are charged once for all connections.
    charged_bytes: usize,
    /// The size in `Holders`, which includes shared buffers, or zero.
    ranked_bytes: usize,
}

impl MemoryUsage {
    pub(super) const NONE: Self = Self { charged_bytes: 0, ranked_bytes: 0 };
}

enum Eviction {
    /// Usage is within the limit, or will be after the pending evictions.
    Unnecessary,
    Largest(ConnectionId, Remote),
    /// No connection is large enough to be ranked.
    Unranked,
}

impl MemoryBudget {
    pub(super) fn new(limit: usize) -> Self {
        let (holders, external) = Default::default();
        Self { limit, used_bytes: AtomicUsize::new(0), holders, external }
    }

    #[inline]
    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    /// Replaces a charge of `old_bytes` with one of `new_bytes`.
    pub(super) fn update_charge(&self, old_bytes: usize, new_bytes: usize) {
        self.used_bytes.fetch_add(new_bytes.wrapping_sub(old_bytes), Relaxed);
    }

    /// Adds a reference to the `len` bytes before `end_address`. Each byte is charged once.
    pub(super) fn charge_external(&self, end_address: usize, len: usize) {
        let mut external = lock(&self.external);
        let charge = external.entry(end_address).or_default();
        charge.reference_count += 1;
        if len > charge.charged_bytes {
            self.update_charge(std::mem::replace(&mut charge.charged_bytes, len), len);
        }
    }

    /// Undoes one `charge_external`. The last reference releases the charge.
    pub(super) fn release_external(&self, end_address: usize) {
        let mut external = lock(&self.external);
        let Some(charge) = external.get_mut(&end_address) else { return };
        charge.reference_count -= 1;
        if charge.reference_count == 0 {
            self.update_charge(charge.charged_bytes, 0);
            external.remove(&end_address);
        }
    }

    fn update_rank(&self, id: ConnectionId, remote: &Remote, old_bytes: usize, new_bytes: usize) {
        let holders = &mut *lock(&self.holders);
        holders.by_size.remove(&(old_bytes, id));
        match (new_bytes, holders.evicted.iter().position(|&(evicted, _)| evicted == id)) {
            (0, Some(index)) => _ = holders.evicted.swap_remove(index),
            (1.., None) => _ = holders.by_size.insert((new_bytes, id), remote.clone()),
            _ => {}
        }
    }

    fn select_eviction(&self) -> Eviction {
        let holders = &mut *lock(&self.holders);
        let evicted_bytes = holders.evicted.iter().map(|&(_, size)| size).sum();
        if self.used_bytes().saturating_sub(evicted_bytes) <= self.limit {
            return Eviction::Unnecessary;
        }
        let Some(((size, id), remote)) = holders.by_size.pop_last() else {
            return Eviction::Unranked;
        };
        holders.evicted.push((id, size));
        Eviction::Largest(id, remote)
    }
}

impl Connection {
    /// Updates the budget with the connection's buffers, and frees the cold state if it is unused.
    pub(super) fn update_memory_usage(&self, state: &mut State) {
        if let (Some(budget), false) = (self.set().memory_budget(), state.is_closed()) {
            let (mut owned_bytes, shared_bytes) =
                state.output.as_ref().map_or((0, 0), |output| output.memory_usage());
            let mut old = MemoryUsage::NONE;
            if let Some(cold) = &state.cold {
                old = cold.memory;
                owned_bytes += cold.input.as_ref().map_or(0, |input| input.allocated_bytes())
                    + cold.stream.as_ref().map_or(0, |stream| stream.buffer_bytes())
                    + cold.tls.as_ref().map_or(0, |tls| tls.buffered_bytes());
            }
            let held_bytes = owned_bytes + shared_bytes;
            let ranked_bytes =
                if held_bytes > budget.limit / MIN_RANKED_FRACTION { held_bytes } else { 0 };
            let new = MemoryUsage {
                charged_bytes: ignore_small_change(old.charged_bytes, owned_bytes),
                ranked_bytes: ignore_small_change(old.ranked_bytes, ranked_bytes),
            };
            if new != old {
                self.set_memory_usage(state, budget, new);
            }
        }
        state.release_cold_state();
    }

    /// Removes a closed connection from the budget.
    pub(super) fn release_memory(&self) {
        let state = &mut *self.state();
        if let (Some(budget), true) = (self.set().memory_budget(), state.cold.is_some()) {
            self.set_memory_usage(state, budget, MemoryUsage::NONE);
        }
    }

    fn set_memory_usage(&self, state: &mut State, budget: &MemoryBudget, new: MemoryUsage) {
        let old = std::mem::replace(&mut state.cold().memory, new);
        // A charge is counted only while its holder is ranked, or another thread could evict a
        // smaller holder.
        if new.charged_bytes < old.charged_bytes {
            budget.update_charge(old.charged_bytes, new.charged_bytes);
        }
        if old.ranked_bytes != new.ranked_bytes {
            budget.update_rank(self.id(), self.set().remote(), old.ranked_bytes, new.ranked_bytes);
            self.driver().set_addressable(self, new.ranked_bytes > 0 || state.mailbox().is_some());
        }
        if new.charged_bytes > old.charged_bytes {
            budget.update_charge(old.charged_bytes, new.charged_bytes);
        }
    }

    /// Closes the largest holders while the server exceeds its limit.
    #[inline]
    pub(super) fn enforce_memory_limit(&self) {
        if let Some(budget) = self.set().memory_budget()
            && budget.used_bytes() > budget.limit
        {
            self.evict_holders(budget);
        }
    }

    #[cold]
    fn evict_holders(&self, budget: &MemoryBudget) {
        let limit = budget.limit;
        self.driver().drop_released_segments();
        loop {
            match budget.select_eviction() {
                Eviction::Unnecessary => return,
                Eviction::Largest(id, remote) => {
                    // A holder that has emptied its buffers meanwhile is no longer addressable.
                    let evict = move |event_loop: &EventLoop| {
                        ConnectionDriver::find(event_loop, id)
                            .inspect(|conn| conn.terminate(CloseCause::MemoryLimit(limit)));
                    };
                    // A loop that has stopped has closed its connections.
                    let _ = remote.run_in_loop(evict);
                }
                Eviction::Unranked => {
                    if self
                        .state()
                        .cold
                        .as_ref()
                        .is_some_and(|cold| cold.memory != MemoryUsage::NONE)
                    {
                        self.terminate(CloseCause::MemoryLimit(limit));
                    }
                    return;
                }
            }
        }
    }
}

/// Keeps `old` if `new` is within a sixteenth of it, so that most sends update no shared state.
fn ignore_small_change(old: usize, new: usize) -> usize {
    if old.abs_diff(new) <= old / 16 { old } else { new }
}
