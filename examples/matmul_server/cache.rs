//! Weights under keys. The least recently used go when there are too many, or too many bytes.

use std::fmt;
use std::sync::Arc;

use lru::LruCache;

#[derive(Clone, Copy)]
pub struct Limits {
    pub bytes: usize,
    pub entries: usize,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Counts {
    pub hits: u64,
    pub misses: u64,
    pub evicted_for_bytes: u64,
    pub evicted_for_entries: u64,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { hits, misses, evicted_for_bytes: bytes, evicted_for_entries: entries } = self;
        let evictions = bytes + entries;
        write!(f, "{hits} hits, {misses} misses, {evictions} evictions ({bytes} for bytes, {entries} for entries)")
    }
}

type Shape = [usize; 2];

fn bytes_of([rows, columns]: Shape) -> usize {
    rows * columns * size_of::<f32>()
}

/// A weight is shared, so a request that holds one is not affected by its eviction.
pub struct Cache<Weight> {
    entries: LruCache<u32, (Shape, Arc<Weight>)>,
    bytes: usize,
    limits: Limits,
    pub counts: Counts,
}

impl<Weight> Cache<Weight> {
    pub fn new(limits: Limits) -> Self {
        Self { entries: LruCache::unbounded(), bytes: 0, limits, counts: Counts::default() }
    }

    pub fn get(&mut self, key: u32, shape: Shape) -> Option<Arc<Weight>> {
        if self.entries.peek(&key).is_none_or(|(kept, _)| *kept != shape) {
            self.counts.misses += 1;
            return None;
        }
        self.counts.hits += 1;
        self.entries.get(&key).map(|(_, weight)| weight.clone())
    }

    /// A weight over the budget is not kept and evicts nothing, but the key's old weight goes all the same.
    pub fn insert(&mut self, key: u32, shape: Shape, weight: Arc<Weight>) {
        if let Some((replaced, _)) = self.entries.pop(&key) {
            self.bytes -= bytes_of(replaced);
        }
        if bytes_of(shape) > self.limits.bytes {
            return;
        }
        self.entries.put(key, (shape, weight));
        self.bytes += bytes_of(shape);
        while self.bytes > self.limits.bytes {
            self.evict();
            self.counts.evicted_for_bytes += 1;
        }
        while self.entries.len() > self.limits.entries {
            self.evict();
            self.counts.evicted_for_entries += 1;
        }
    }

    fn evict(&mut self) {
        self.bytes -= self.entries.pop_lru().map_or(0, |(_, (shape, _))| bytes_of(shape));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn full_cache() -> Cache<&'static str> {
        let mut cache = Cache::new(Limits { bytes: 32, entries: 8 });
        cache.insert(1, [1, 4], "first".into());
        cache.insert(2, [1, 4], "second".into());
        cache
    }

    #[test]
    fn replacing_a_weight_gives_its_bytes_back() {
        let mut cache = full_cache();
        cache.insert(2, [4, 1], "third".into());
        assert_eq!(cache.get(1, [1, 4]).as_deref(), Some(&"first"));
        assert_eq!(cache.get(2, [4, 1]).as_deref(), Some(&"third"));
        assert_eq!(cache.counts, Counts { hits: 2, ..Counts::default() });
    }

    #[test]
    fn a_miss_on_shape_does_not_save_a_weight_from_eviction() {
        let mut cache = full_cache();
        assert!(cache.get(1, [2, 2]).is_none());
        cache.insert(3, [1, 1], "third".into());
        assert!(cache.get(1, [1, 4]).is_none() && cache.get(2, [1, 4]).is_some());
    }

    #[test]
    fn a_weight_over_the_budget_leaves_no_stale_one_under_its_key() {
        let mut cache = full_cache();
        cache.insert(1, [3, 3], "too large".into());
        assert!(cache.get(1, [3, 3]).is_none() && cache.get(1, [1, 4]).is_none());
        assert!(cache.get(2, [1, 4]).is_some());
    }
}
