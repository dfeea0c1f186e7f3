//! A group as a place at which a stream is held.

use std::sync::{Arc, Mutex};

use super::fault::{Fault, FaultKind};
use super::roster::Roster;
use crate::cuda::reclaim::Activity;
use crate::layout::{HoldWords, Status};
use crate::os::lock;
use crate::stream::HoldSite;
use crate::{Error, Gpu};

pub(super) struct GroupSite {
    pub roster: Arc<Roster>,
    /// Its GPU, its queued work, and the address of the `failed` word that its kernels read first.
    pub activity: Option<(Gpu, Arc<Mutex<Activity>>, u64)>,
}

impl HoldSite for GroupSite {
    fn words(&self) -> &HoldWords {
        &self.roster.own_page().hold
    }

    fn cause(&self) -> Option<Error> {
        self.roster.check().err().or_else(|| Some(self.roster.first_cause()?.to_error(&self.roster.member)))
    }

    fn is_busy(&self) -> bool {
        self.activity.as_ref().is_some_and(|(_, activity, _)| !lock(activity).is_idle())
    }

    fn give_up(&self) {
        let rank = self.roster.member.rank;
        self.roster.fail(self.roster.first_cause().unwrap_or(Fault::new(FaultKind::GaveUp, rank, rank)));
    }

    fn cut_off(&self) {
        let Some((gpu, _, failed)) = &self.activity else { return };
        // SAFETY: the site goes before the group's memory, whose free waits for the GPU.
        let written = unsafe { gpu.write(*failed, &(Status::Aborted as u64).to_ne_bytes()) };
        // A context that refuses this runs no kernel either.
        _ = written.and_then(|()| gpu.enter_aside()).and_then(|_entered| gpu.utility().synchronize());
    }
}

#[cfg(debug_assertions)]
impl super::Mesh {
    /// For tests with no GPU, which play the kernel's part on the words at the address that it gives.
    pub fn rehearse_holding(&self, release: crate::stream::Release) -> crate::Result<(crate::stream::Holding, usize)> {
        let site = GroupSite { roster: self.roster().clone(), activity: None };
        let words = std::ptr::from_ref(site.words()).addr();
        Ok((crate::stream::Holding::start(site, None, release, true)?, words))
    }
}
