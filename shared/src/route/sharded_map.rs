//! This map is quick to read when it is large, and cheap to copy with a change.
//!
//! A persistent trie is cheaper still to copy, but a lookup in a large one follows many pointers, and so misses the cache.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use smallvec::SmallVec;

/// Most hosts, prefixes and headers' values fit inline, where comparing them takes no further access to memory.
pub(super) type Key = SmallVec<[u8; 24]>;

/// A copy shares its shards with the original until it changes them. There are about as many shards as each has
/// entries, so a changed copy costs the square root of the map's size.
#[derive(Clone)]
pub(super) struct ShardedMap<V> {
    shards: Vec<Arc<HashMap<Key, V>>>,
    len: usize,
}

impl<V> Default for ShardedMap<V> {
    fn default() -> Self {
        Self { shards: Vec::new(), len: 0 }
    }
}

impl<V> ShardedMap<V> {
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn get(&self, key: &[u8]) -> Option<&V> {
        self.shards.get(self.shard_of(key)?)?.get(key)
    }

    fn shard_of(&self, key: &[u8]) -> Option<usize> {
        (FixedState::default().hash_one(key) as usize).checked_rem(self.shards.len())
    }
}

impl<V: Clone> ShardedMap<V> {
    /// Takes an entry out, for [`Self::insert`] to put back once it has been changed.
    pub fn remove(&mut self, key: &[u8]) -> Option<V> {
        let index = self.shard_of(key)?;
        let value = Arc::make_mut(&mut self.shards[index]).remove(key)?;
        self.len -= 1;
        Some(value)
    }

    pub fn insert(&mut self, key: &[u8], value: V) {
        if self.len >= 4 * self.shards.len().pow(2) {
            self.double_shards();
        }
        let index = self.shard_of(key).unwrap_or_default();
        if Arc::make_mut(&mut self.shards[index]).insert(key.into(), value).is_none() {
            self.len += 1;
        }
    }

    fn double_shards(&mut self) {
        let shards = (0..(2 * self.shards.len()).max(1)).map(|_| Arc::default()).collect();
        let old = std::mem::replace(self, Self { shards, len: 0 });
        for (key, value) in old.shards.into_iter().flat_map(Arc::unwrap_or_clone) {
            self.insert(&key, value);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_behaves_as_a_plain_map_while_it_grows_and_a_copy_stays_as_it_was() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut map, mut plain) = (ShardedMap::default(), HashMap::default());
        let mut copies = Vec::new();
        for step in 0..3000 {
            let key = random.u16(..1000).to_be_bytes();
            if random.u8(..4) == 0 {
                assert_eq!(map.remove(&key), plain.remove(&key));
            } else {
                map.insert(&key, step);
                plain.insert(key, step);
            }
            if step % 100 == 0 {
                copies.push((map.clone(), plain.clone()));
            }
        }
        for (map, plain) in copies {
            let mut keys = (0..1000).map(u16::to_be_bytes);
            assert!(map.len == plain.len() && keys.all(|key| map.get(&key) == plain.get(&key)));
        }
    }
}
