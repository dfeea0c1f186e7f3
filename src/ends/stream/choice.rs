//! Whether a stream end spins or parks, and when its peer may stop ringing the doorbell.

use std::sync::atomic::Ordering::Relaxed;

use super::Wait;
use crate::cuda::topology::{Sharing, WATCHDOG, sharing, warn_of_taking_turns};
use crate::ends::end_core::EndCore;
use crate::layout::End;
use crate::protocol::peers;
use crate::{Error, Gpu, Result};

pub(super) struct Choice {
    sharing: Sharing,
    /// It will not change. Until the peer has been used, it may.
    is_settled: bool,
    has_parked: bool,
    /// A graph may park at any later time, so the peer must go on ringing.
    graph_parks: bool,
}

impl Choice {
    pub fn new(core: &EndCore, forced: Option<Wait>) -> Result<Self> {
        // The peer stopped ringing when this end was first used on the CPU.
        let was_used = core.page().quiet.load(Relaxed) != 0;
        let sharing = match forced {
            Some(Wait::Park) if was_used => {
                return Err(Error::invalid("an end that has been used on the CPU cannot park"));
            }
            Some(wait) => Sharing { time_sliced: wait == Wait::Park, reason: "it was forced" },
            None => Sharing { time_sliced: false, reason: "the end was used on the CPU first" },
        };
        Ok(Self { sharing, is_settled: forced.is_some() || was_used, has_parked: false, graph_parks: false })
    }

    #[inline]
    pub fn is_settled(&self) -> bool {
        self.is_settled
    }

    pub fn may_park(&self) -> bool {
        self.sharing.time_sliced || !self.is_settled || self.graph_parks
    }

    /// The choice as things stand, and whether it is final.
    pub fn survey(&self, core: &EndCore, gpu: Gpu) -> (Sharing, bool) {
        if self.is_settled || core.attachment.is_inherited() {
            return (self.sharing, true);
        }
        if gpu.has_watchdog() {
            return (Sharing { time_sliced: true, reason: WATCHDOG }, true);
        }
        let (memory, own) = (core.memory(), gpu.identity());
        // On a broadcast ring, consumers can keep the GPU from one another too.
        let others = peers(memory, End::PRODUCER).chain([End::PRODUCER]).filter(|&other| other != core.end());
        let (mut worst, mut all_known) = (None::<Sharing>, true);
        for identity in others.map(|other| memory.page(other).identity()) {
            all_known &= identity.is_some();
            worst = worst.filter(|worst| worst.time_sliced).or(Some(sharing(&own, identity.as_ref())));
        }
        let worst = worst.unwrap_or_else(|| sharing(&own, None));
        (worst, (all_known && !memory.info.is_broadcast()) || (own.mps != 0 && !worst.time_sliced))
    }

    /// Looks again. Returns true if the end will never park again but has parks queued, which still
    /// need ringing: the caller must then set its `quiet` word in stream order.
    #[cold]
    pub fn update(&mut self, core: &EndCore, gpu: Gpu) -> bool {
        let before = self.sharing;
        (self.sharing, self.is_settled) = self.survey(core, gpu);
        core.page().parks.store(self.sharing.time_sliced.into(), Relaxed);
        if self.sharing != before {
            tracing::debug!(
                ring = core.memory().info.name(),
                parks = self.sharing.time_sliced,
                "because {}",
                self.sharing.reason
            );
        }
        if self.sharing.takes_turns() {
            warn_of_taking_turns(core.memory().info.name());
        }
        if !self.may_park() && !self.has_parked {
            core.page().quiet.store(1, Relaxed);
        }
        !self.may_park() && self.has_parked
    }

    /// Whether the call that is about to be queued parks.
    #[inline]
    pub fn parks_next(&mut self, is_capturing: bool) -> bool {
        self.has_parked |= self.sharing.time_sliced;
        self.graph_parks |= self.sharing.time_sliced && is_capturing;
        self.sharing.time_sliced
    }
}
