//! The work behind a hold runs on spoiled values once it is freed. This program knows that, but the ranks of its
//! other groups do not, so none of that work may reach them.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use super::{Hold, HoldSite};
use crate::os::spawn;

/// A thread that is blocked in the driver can keep every other out of it.
const DRIVER_WITHIN: Duration = Duration::from_millis(200);

static SPOILS: AtomicU64 = AtomicU64::new(0);

/// Changes before any work on spoiled values can run.
pub(crate) fn spoils() -> u64 {
    SPOILS.load(SeqCst)
}

impl Hold {
    /// Frees those whose failure the program is being told. First it fails each other group that has calls queued.
    pub fn free_told(told: &[Arc<Self>]) {
        let suspects: Vec<_> = told.iter().filter(|hold| !hold.was_told() || hold.is_stalled()).cloned().collect();
        let is_other = |hold: &Arc<Self>| hold.is_of_group && !told.iter().any(|it| Arc::ptr_eq(it, hold));
        let mut others: Vec<_> = Self::all().into_iter().filter(is_other).collect();
        if busy_among(suspects).is_empty() {
            others.clear();
        } else {
            SPOILS.fetch_add(1, SeqCst);
            others = busy_among(others);
            for hold in &others {
                hold.with_site(|site| {
                    site.give_up();
                    Some(())
                });
            }
            _ = ask_driver(others.clone(), |site| {
                site.cut_off();
                true
            });
        }
        others.iter().chain(told).for_each(|hold| hold.free());
    }
}

fn busy_among(holds: Vec<Arc<Hold>>) -> Vec<Arc<Hold>> {
    ask_driver(holds.clone(), |site| site.is_busy()).unwrap_or(holds)
}

/// Those for which `question` holds, or `None` if the driver does not answer in time.
fn ask_driver(mut holds: Vec<Arc<Hold>>, question: fn(&dyn HoldSite) -> bool) -> Option<Vec<Arc<Hold>>> {
    if holds.is_empty() {
        return Some(holds);
    }
    let (answer, answered) = mpsc::channel();
    let ask = move || {
        holds.retain(|hold| hold.with_site(|site| Some(question(site))) == Some(true));
        _ = answer.send(holds);
    };
    spawn("warpring hold", ask).ok().and_then(|_| answered.recv_timeout(DRIVER_WITHIN).ok())
}
