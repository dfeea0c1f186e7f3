//! The work behind a collective's hold runs on spoiled values once it is freed. This program knows that, but the
//! ranks of its other groups do not, so none of that work may reach them.
//!
//! Every group is told, which marks the calls that it has queued. Their kernels fail instead of sending if they
//! find that a collective has failed on their GPU meanwhile: see `follows_failure` in cuda/kernels/group.cu.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::Hold;

static SPOILS: AtomicU64 = AtomicU64::new(0);

/// For sends that the CPU makes. It changes before any work on spoiled values can run.
pub(crate) fn spoils() -> u64 {
    SPOILS.load(SeqCst)
}

impl Hold {
    /// Frees those whose failure the program is being told.
    pub fn free_told(told: &[Arc<Self>]) {
        let has_failed = |hold: &Self| hold.with_site(|site| Some(site.has_failed())) == Some(true);
        let is_news = |hold: &&Arc<Self>| hold.is_of_group && (!hold.was_told() || hold.is_stalled());
        if told.iter().any(|hold| is_news(&hold)) {
            SPOILS.fetch_add(told.iter().filter(is_news).any(|hold| has_failed(hold)).into(), SeqCst);
            Self::all().iter().filter(|other| other.is_of_group && !has_failed(other)).for_each(|other| other.free());
        }
        told.iter().for_each(|hold| hold.free());
    }
}
