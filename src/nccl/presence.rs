//! Finding out whether all of a communicator's ranks are on this machine and under `warpring run`.
//!
//! It takes no call of NCCL's, which a rank that runs without us would never answer, and no timeout. Each rank claims a name
//! before it asks NCCL for the communicator. NCCL gives that only once all have asked, so all then count the same names.

use std::collections::HashMap;
use std::sync::Mutex;

use super::digest;
use crate::Result;
use crate::error::During;
use crate::group::mix;
use crate::os::{fork, lock};
use crate::rendezvous::{Claim, Name};

/// Names a communicator alike in all its ranks, and those that are made from it.
pub struct Lineage {
    pub id: u64,
    /// How many have been made in each way.
    children: Mutex<HashMap<u64, u64>>,
}

impl Lineage {
    fn new(id: u64) -> Self {
        Self { id, children: Mutex::default() }
    }

    /// Of one that is made from those unique ids.
    pub fn of_ids(ids: &[u8]) -> Self {
        // Machines may share a folder.
        Self::new(digest(&[ids, &std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default()].concat()))
    }

    /// For `count` ranks that one call makes.
    pub fn of_all(count: usize) -> Vec<Self> {
        std::iter::repeat_n(fork::random(), count).map(Self::new).collect()
    }

    /// Every rank calls it, with no colour too.
    pub fn split(&self, color: i32) -> Self {
        Self::new(mix(self.next_child(0) ^ color as u64))
    }

    /// Only the others call it.
    pub fn shrunk(&self, excluded: &[i32]) -> Self {
        let ranks = excluded.iter().fold(0, |sum: u64, &rank| sum.wrapping_add(mix(mix(rank as u64))));
        Self::new(self.next_child(mix(ranks) | 1))
    }

    fn next_child(&self, way: u64) -> u64 {
        let count = *lock(&self.children).entry(way).and_modify(|count| *count += 1).or_default();
        mix(mix(mix(self.id) ^ way) ^ count)
    }
}

/// One rank's claim.
pub struct Presence {
    pub(super) group: String,
    claim: Result<Claim>,
}

impl Presence {
    pub fn announce(lineage: &Lineage) -> Self {
        let group = format!("nccl-{:016x}", lineage.id);
        Self { claim: Name::resolve(&format!("{group}@{:x}", fork::random())).and_then(Claim::take), group }
    }

    /// The ranks that have announced themselves, and have not gone.
    pub(super) fn count(&self) -> Result<usize> {
        self.claim.as_ref().map_err(Clone::clone)?;
        let (folder, start) = (Name::directory()?, format!(".{}@", self.group));
        let files = std::fs::read_dir(&folder).during(format_args!("list {folder:?}"))?.flatten();
        Ok(files.filter(|file| file.file_name().as_encoded_bytes().starts_with(start.as_bytes())).count())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn ranks_name_a_child_alike_whatever_else_only_some_have_made() {
        let [one, other] = [(); 2].map(|()| Lineage::of_ids(b"id"));
        let mut all = vec![one.id, one.shrunk(&[1]).id, one.split(0).id, other.split(1).id];
        for make in [|of: &Lineage| of.split(0), |of: &Lineage| of.shrunk(&[3, 2]), |of: &Lineage| of.shrunk(&[2, 3])] {
            all.push(make(&one).id);
            assert_eq!(all.last(), Some(&make(&other).id));
        }
        assert_eq!(HashSet::<&u64>::from_iter(&all).len(), all.len());
    }
}
