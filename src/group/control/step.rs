//! Waiting for the other ranks on the CPU, around a launch.
//!
//! The first launch of any kernel stalls behind every pending wait of its process. With a thread for each group,
//! two ranks can so keep each other from ever making the call that the other waits for. A wait that is launched
//! only once every rank has come, and has ended before its thread goes on, stalls nothing for long.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Mesh;
use crate::Result;
use crate::group::log::{Act, Ranks};
use crate::group::plan::{Call, Topic};
use crate::wait::{self, Closely};

/// It is only a precaution, so after this long the wait is left to the GPU.
const PATIENCE: Duration = Duration::from_secs(5);
/// A rank that replays a graph where another makes the call is never seen to come.
const MOST_MISSES: u32 = 3;

#[derive(Default)]
pub(crate) struct Step {
    misses: u32,
}

impl Step {
    /// This rank has launched that many `calls`.
    #[inline]
    pub fn note(mesh: &Mesh, calls: u64) {
        mesh.roster().own_page().progress.store(2 * calls, Relaxed);
    }

    /// Until every rank has come to the next call if `is_before` it, and else has launched the last.
    pub fn keep(&mut self, mesh: &Mesh, calls: u64, is_before: bool) -> Result<()> {
        if self.misses >= MOST_MISSES || mesh.check().is_err() {
            return Ok(());
        }
        let (roster, due) = (mesh.roster(), 2 * calls + u64::from(is_before));
        roster.own_page().progress.store(due, Relaxed);
        // The call itself reports a rank that has gone.
        let is_gone = |peer| roster.departure(peer).is_some();
        let has_come = |peer| roster.page(peer).progress.load(Relaxed) >= due;
        let absent = || Ranks::from_iter(mesh.member().peers().filter(|&peer| !has_come(peer)));
        let mut waiting = roster.log.wait(Act::meeting(Call::meeting(Topic::Step)), absent());
        let mut is_over = || {
            waiting.narrow_to(absent());
            absent().is_empty() || mesh.member().peers().any(is_gone)
        };
        let met = wait::until(&mut Closely, PATIENCE, |_| Ok::<_, crate::Error>(is_over().then_some(())))?;
        self.misses = if met.is_some() { 0 } else { self.misses + 1 };
        Ok(())
    }
}
