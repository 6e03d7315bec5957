//! A slab that can release memory after a burst.
//!
//! A single `Slab` shrinks only down to its highest key, so one remaining entry could retain all of
//! it. A `PagedSlab` is divided into pages, and frees each page that is empty.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::key::{CAPACITY, Key, Versioned, VersionedKey};
use super::{Shrink, ShrinkingMap};

const PAGE_SIZE: usize = 512;

pub(crate) struct PagedSlab<T> {
    pages: Vec<Slab<T>>,
    /// The indices of the pages that are not full. New entries go to the last.
    available_pages: Vec<usize>,
    len: usize,
    /// The number of pages, other than the first, that are empty but still allocated.
    empty_page_count: usize,
    /// Stored separately because few entries have a name.
    names: ShrinkingMap<Key, String>,
}

impl<T> PagedSlab<T> {
    pub(crate) const fn new() -> Self {
        Self {
            pages: Vec::new(),
            available_pages: Vec::new(),
            len: 0,
            empty_page_count: 0,
            names: ShrinkingMap::new(),
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether enough pages are empty to amortize the cost of [`Shrink::shrink`].
    pub(crate) fn is_sparse(&self) -> bool {
        self.empty_page_count > 4.max(self.pages.len() / 8)
    }

    /// Releases the pages that a burst has left, at an amortized constant cost per removal.
    #[cfg(feature = "net")]
    pub(crate) fn shrink_if_sparse(&mut self) {
        if self.is_sparse() || self.len == 0 && self.has_excess_capacity() {
            self.shrink();
        }
    }

    /// The key that the next insertion will use. Panics if the slab is full.
    #[inline(always)]
    #[track_caller]
    pub(crate) fn vacant_key(&mut self) -> Key {
        let index = self.find_available_page();
        (index * PAGE_SIZE + self.pages[index].vacant_key()) as Key
    }

    #[inline(always)]
    #[track_caller]
    fn find_available_page(&mut self) -> usize {
        match self.available_pages.last() {
            Some(&index) => index,
            None => self.add_page(),
        }
    }

    #[cold]
    #[track_caller]
    fn add_page(&mut self) -> usize {
        let index = self.pages.len();
        assert!(
            index * PAGE_SIZE < CAPACITY,
            "a loop holds at most {CAPACITY} tasks, and as many timers and channels"
        );
        self.pages.push(Slab::new());
        self.available_pages.push(index);
        index
    }

    #[inline(always)]
    pub(crate) fn insert(&mut self, value: T) -> Key {
        let index = self.find_available_page();
        let page = &mut self.pages[index];
        if page.is_empty() && index > 0 {
            match page.capacity() {
                0 => page.reserve_exact(PAGE_SIZE),
                _ => self.empty_page_count -= 1,
            }
        }
        let offset = page.insert(value);
        if page.len() == PAGE_SIZE {
            self.available_pages.pop();
        }
        self.len += 1;
        (index * PAGE_SIZE + offset) as Key
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, key: Key) -> T {
        self.remove_name(key);
        let index = key as usize / PAGE_SIZE;
        let page = &mut self.pages[index];
        if page.len() == PAGE_SIZE {
            self.available_pages.push(index);
        } else if page.len() == 1 && index > 0 {
            self.empty_page_count += 1;
        }
        self.len -= 1;
        page.remove(key as usize % PAGE_SIZE)
    }

    #[inline]
    pub(crate) fn get(&self, key: Key) -> Option<&T> {
        self.pages.get(key as usize / PAGE_SIZE)?.get(key as usize % PAGE_SIZE)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, key: Key) -> Option<&mut T> {
        self.pages.get_mut(key as usize / PAGE_SIZE)?.get_mut(key as usize % PAGE_SIZE)
    }

    /// The entry for `id`, unless it has been removed or belongs to another slab.
    #[inline]
    pub(crate) fn find(&mut self, id: VersionedKey) -> Option<&mut T>
    where
        T: Versioned,
    {
        self.get_mut(id.key).filter(|entry| entry.generation() == id.generation)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (Key, &T)> {
        self.pages.iter().enumerate().flat_map(|(index, page)| {
            page.iter().map(move |(offset, value)| ((index * PAGE_SIZE + offset) as Key, value))
        })
    }

    pub(crate) fn name(&self, key: Key) -> Option<String> {
        self.names.get(&key).cloned()
    }

    #[inline(always)]
    pub(crate) fn remove_name(&mut self, key: Key) {
        if !self.names.is_empty() {
            self.names.remove(&key);
        }
    }

    /// Names an occupied entry.
    pub(crate) fn set_name(&mut self, key: Key, name: String) {
        self.names.insert(key, name);
    }
}

impl<T> Index<Key> for PagedSlab<T> {
    type Output = T;

    #[inline]
    fn index(&self, key: Key) -> &T {
        self.get(key).expect("the key is occupied")
    }
}

impl<T> IndexMut<Key> for PagedSlab<T> {
    #[inline]
    fn index_mut(&mut self, key: Key) -> &mut T {
        self.get_mut(key).expect("the key is occupied")
    }
}

impl<T> Shrink for PagedSlab<T> {
    fn has_excess_capacity(&self) -> bool {
        self.empty_page_count > 0
    }

    fn shrink(&mut self) {
        for page in self.pages.iter_mut().skip(1).filter(|page| page.is_empty()) {
            *page = Slab::new();
        }
        self.empty_page_count = 0;
        let page_count =
            self.pages.iter().rposition(|page| page.capacity() > 0).map_or(0, |last| last + 1);
        self.pages.truncate(page_count);
        self.pages.shrink_to_fit();
        // Filling the lowest pages first lets the others become empty.
        self.available_pages =
            (0..page_count).rev().filter(|&index| self.pages[index].len() < PAGE_SIZE).collect();
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use super::*;

    #[test]
    fn full_slab_rejects_an_insertion_and_stays_usable() {
        // Pages that are not listed as available count as full, which avoids filling them.
        let mut slab = PagedSlab::new();
        slab.pages.resize_with(CAPACITY / PAGE_SIZE - 1, Slab::new);
        slab.len = CAPACITY - PAGE_SIZE;
        let last_key = (0..PAGE_SIZE).map(|value| slab.insert(value)).max().unwrap();
        assert_eq!((last_key as usize, slab.len()), (CAPACITY - 1, CAPACITY));

        let payload = catch_unwind(AssertUnwindSafe(|| slab.insert(0))).unwrap_err();
        assert!(payload.downcast_ref::<String>().unwrap().contains("at most 67108864"));
        assert_eq!(slab.remove(last_key), PAGE_SIZE - 1);
        assert_eq!(slab.insert(0), last_key);
    }
}
