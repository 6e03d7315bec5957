//! The keys and their values. A timer frees an expired key. No timer fires during a pipeline, so
//! each access also checks the deadline.

use std::cell::{Ref, RefCell};
use std::collections::HashMap;
use std::mem;
use std::rc::Rc;
use std::time::{Duration, Instant};

use handbell::{EventLoop, TimerId, time};

#[derive(Default)]
pub struct Store(RefCell<HashMap<Box<[u8]>, Entry>>);

#[derive(Default)]
struct Entry {
    value: Vec<u8>,
    expiry: Option<Expiry>,
}

struct Expiry {
    /// `None` if it is too far away to represent.
    deadline: Option<Instant>,
    timer: TimerId,
}

impl Store {
    pub fn get(&self, key: &[u8]) -> Option<Ref<'_, [u8]>> {
        Ref::filter_map(self.0.borrow(), |entries| {
            Some(&entries.get(key).filter(|entry| entry.is_live())?.value[..])
        })
        .ok()
    }

    /// Replaces the key's value and its TTL.
    pub fn set(self: &Rc<Self>, key: &[u8], value: &[u8], ttl: Option<Duration>) {
        let expiry = ttl.map(|ttl| {
            let (store, key) = (Rc::clone(self), key.to_vec());
            let timer = EventLoop::with_current(|event_loop| {
                event_loop.run_after(ttl, move |_| _ = store.remove(&key))
            });
            Expiry { deadline: time::now().checked_add(ttl), timer }
        });
        self.with_entry(key, |entry| {
            entry.store(value);
            cancel(mem::replace(&mut entry.expiry, expiry));
        });
    }

    /// Replaces the key's value, and keeps its TTL.
    pub fn update(&self, key: &[u8], value: &[u8]) {
        self.with_entry(key, |entry| {
            if !entry.is_live() {
                cancel(entry.expiry.take());
            }
            entry.store(value);
        });
    }

    pub fn remove(&self, key: &[u8]) -> bool {
        let Some(entry) = self.0.borrow_mut().remove(key) else { return false };
        let was_live = entry.is_live();
        cancel(entry.expiry);
        was_live
    }

    /// Copies the key only if it is new.
    fn with_entry(&self, key: &[u8], f: impl FnOnce(&mut Entry)) {
        let mut entries = self.0.borrow_mut();
        match entries.get_mut(key) {
            Some(entry) => f(entry),
            None => f(entries.entry(key.into()).or_default()),
        }
    }
}

impl Entry {
    fn is_live(&self) -> bool {
        self.expiry
            .as_ref()
            .and_then(|expiry| expiry.deadline)
            .is_none_or(|deadline| time::now() < deadline)
    }

    /// Reuses the old value's allocation, unless it is more than twice the size.
    fn store(&mut self, value: &[u8]) {
        value.clone_into(&mut self.value);
        self.value.shrink_to(2 * value.len());
    }
}

fn cancel(expiry: Option<Expiry>) {
    if let Some(Expiry { timer, .. }) = expiry {
        EventLoop::with_current(|event_loop| event_loop.cancel(timer));
    }
}
