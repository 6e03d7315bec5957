//! A hash map that releases memory as it empties.

use std::borrow::Borrow;
use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher, Hash};
use std::ops::{Deref, DerefMut};

/// A hasher without random keys, which can be created in a constant.
pub(crate) type FixedState = BuildHasherDefault<DefaultHasher>;

const MIN_CAPACITY: usize = 16;

/// For keys that the crate or the program chooses, not a peer. A `BTreeMap` shrinks too, but each
/// instantiation of it adds about 1% to the crate's build time.
pub(crate) struct ShrinkingMap<K, V>(HashMap<K, V, FixedState>);

impl<K, V> ShrinkingMap<K, V> {
    pub(crate) const fn new() -> Self {
        Self(HashMap::with_hasher(FixedState::new()))
    }
}

impl<K: Eq + Hash, V> ShrinkingMap<K, V> {
    pub(crate) fn remove<Q: Eq + Hash + ?Sized>(&mut self, key: &Q) -> Option<V>
    where
        K: Borrow<Q>,
    {
        let value = self.0.remove(key)?;
        if self.0.capacity() > MIN_CAPACITY.max(self.0.len() * 4) {
            self.0.shrink_to(self.0.len() * 2);
        }
        Some(value)
    }
}

impl<K, V> Default for ShrinkingMap<K, V> {
    fn default() -> Self {
        Self::new()
    }
}

impl<K, V> Deref for ShrinkingMap<K, V> {
    type Target = HashMap<K, V, FixedState>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<K, V> DerefMut for ShrinkingMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacity_follows_the_length() {
        let mut map = ShrinkingMap::new();
        map.extend((0..10_000).map(|key| (key, key)));
        assert!((1..10_000).all(|key| map.remove(&key) == Some(key)));
        assert!(map.capacity() <= MIN_CAPACITY && map[&0] == 0);
    }
}
