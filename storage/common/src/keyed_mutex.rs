//! A mutex for each key, which exists only while somebody holds it or waits for it.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex, Weak};

use crate::lock;

/// A mutex for each key. `M` is the kind of mutex.
pub struct KeyedMutex<K, M = tokio::sync::Mutex<()>>(Mutex<HashMap<K, Weak<M>>>);

impl<K, M> Default for KeyedMutex<K, M> {
    fn default() -> Self {
        KeyedMutex(Mutex::default())
    }
}

impl<K: Eq + Hash, M: Default> KeyedMutex<K, M> {
    /// The mutex of `key`.
    pub fn of(&self, key: K) -> Arc<M> {
        let mut mutexes = lock(&self.0);
        mutexes.retain(|_, mutex| mutex.strong_count() > 0);
        let slot = mutexes.entry(key).or_default();
        let mutex = slot.upgrade().unwrap_or_default();
        *slot = Arc::downgrade(&mutex);
        mutex
    }
}
