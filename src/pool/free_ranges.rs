//! The free ranges of all of a pool's slabs. The best fit is found in logarithmic time, however many holes there are.
//!
//! The crates for this scan their holes, keep their notes in the memory itself, or stop at 4 GiB.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A slab's id, and an offset in it.
type Spot = (u64, usize);

#[derive(Default)]
pub(super) struct FreeRanges {
    lengths: BTreeMap<Spot, usize>,
    by_length: BTreeSet<(usize, Spot)>,
}

impl FreeRanges {
    pub fn has_room(&self, len: usize) -> bool {
        self.by_length.last().is_some_and(|&(longest, _)| longest >= len)
    }

    pub fn take(&mut self, len: usize) -> Option<(u64, Range<usize>)> {
        let &(found, (slab, start)) = self.by_length.range((len, (0, 0))..).next()?;
        self.remove((slab, start));
        if found > len {
            self.insert((slab, start + len), found - len);
        }
        Some((slab, start..start + len))
    }

    /// Gives the length of the free range that it has become part of.
    pub fn give(&mut self, slab: u64, Range { mut start, mut end }: Range<usize>) -> usize {
        end += self.remove((slab, end));
        let before = self.lengths.range((slab, 0)..(slab, start)).next_back();
        if let Some((&spot, _)) = before.filter(|&(&(_, at), len)| at + len == start) {
            start -= self.remove(spot);
        }
        self.insert((slab, start), end - start);
        end - start
    }

    /// Forgets a slab, if all of its bytes are free.
    pub fn take_whole(&mut self, slab: u64, bytes: usize) -> bool {
        self.lengths.get(&(slab, 0)) == Some(&bytes) && self.remove((slab, 0)) > 0
    }

    fn insert(&mut self, spot: Spot, len: usize) {
        self.lengths.insert(spot, len);
        self.by_length.insert((len, spot));
    }

    /// Zero if no free range starts there.
    fn remove(&mut self, spot: Spot) -> usize {
        self.lengths.remove(&spot).inspect(|&len| _ = self.by_length.remove(&(len, spot))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_join_up_again() {
        const BYTES: usize = 500;
        let (mut free, mut random, mut taken) = (FreeRanges::default(), fastrand::Rng::with_seed(1), Vec::new());
        let mut is_used = [[false; BYTES]; 3];
        (0..3).for_each(|slab| _ = free.give(slab, 0..BYTES));
        for _ in 0..if cfg!(miri) { 200 } else { 20_000 } {
            let len = random.usize(1..60);
            let fits = is_used.iter().any(|slab| slab.split(|&is_used| is_used).any(|hole| hole.len() >= len));
            assert_eq!(free.has_room(len), fits);
            if fits && random.u8(..5) < 3 {
                let (slab, range) = free.take(len).unwrap();
                assert!(range.len() == len && !is_used[slab as usize][range.clone()].contains(&true));
                is_used[slab as usize][range.clone()].fill(true);
                taken.push((slab, range));
            } else if !taken.is_empty() {
                let (slab, range) = taken.swap_remove(random.usize(..taken.len()));
                assert!(!free.take_whole(slab, BYTES));
                is_used[slab as usize][range.clone()].fill(false);
                free.give(slab, range);
            }
        }
        taken.into_iter().for_each(|(slab, range)| _ = free.give(slab, range));
        assert!((0..3).all(|slab| free.take_whole(slab, BYTES)) && !free.has_room(1));
    }
}
