//! A group as a place at which a stream is held.

use std::sync::Arc;

use super::{Mesh, Roster};
use crate::layout::HoldWords;
use crate::stream::{HoldSite, Holding, Owner, Release};
use crate::{Error, Gpu, Result};

impl HoldSite for Arc<Roster> {
    fn words(&self) -> &HoldWords {
        &self.own_page().hold
    }

    fn cause(&self) -> Option<Error> {
        self.check().err().or_else(|| Some(self.error_of(self.first_cause()?)))
    }

    fn has_spoiled(&self) -> bool {
        self.has_left(self.member.rank)
    }
}

impl Mesh {
    pub(crate) fn start_holding(&self, gpu: Option<(Gpu, u64)>, release: Release) -> Result<Holding> {
        Holding::start(self.roster().clone(), gpu, release, Owner::Group(self.member().id, self.member().first_id))
    }

    /// For tests with no GPU, which play the kernel's part on the words at the address that it gives.
    #[cfg(debug_assertions)]
    pub fn rehearse_holding(&self, release: Release) -> Result<(Holding, usize)> {
        Ok((self.start_holding(None, release)?, std::ptr::from_ref(self.roster().words()).addr()))
    }
}
