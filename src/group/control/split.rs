//! Making smaller groups of a group's ranks, over the connections that they have.

use std::time::Duration;

use super::Mesh;
use crate::Result;
use crate::group::plan::Topic;

impl Mesh {
    /// The ranks that gave this `color`, in the order of their keys and then of their ranks. Every rank calls it.
    pub(crate) fn split(&self, color: Option<u32>, key: i64, timeout: Duration) -> Result<Option<Self>> {
        let own = [color.map_or(-1, i64::from), key];
        let (all, number) = (self.meet(Topic::Split, own, timeout)?, self.next_child());
        let Some(color) = color else { return Ok(None) };
        let mut ranks = Vec::from_iter((0..all.len()).filter(|&rank| all[rank][0] == own[0]));
        ranks.sort_by_key(|&rank| all[rank][1]);
        let member = self.member().in_part(color, ranks.clone());
        // Two colours have no pair of ranks in common, so they can share a number.
        let make = || self.subset(member, &ranks, number, timeout, |poll| self.poll_peer(ranks[0], timeout, poll));
        self.set_up(make).map(Some)
    }
}
