//! A forked child reads the arrays of a host pool where they lie. So those that it got are not reused while it lives.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::os::chores::Chore;
use crate::os::fork::{self, PerProcess};
use crate::os::{heirs, lock};

/// By the counts of forks when they were made and when they were freed.
type Kept = BTreeMap<(u64, u64), Vec<Box<dyn Send>>>;

static KEPT: PerProcess<(Mutex<Kept>, Chore)> = PerProcess::new();

/// Drops `value` once the children have gone that were forked since `fork::count` was `made_at`.
pub(super) fn keep_for_children(made_at: u64, value: impl Send + 'static) {
    let (kept, chore) = KEPT.get();
    if made_at != fork::count() {
        lock(kept).entry((made_at, fork::count())).or_default().push(Box::new(value));
        chore.request(|| release);
    }
}

/// Says whether any are left.
pub(super) fn release() -> bool {
    let mut kept = lock(&KEPT.get().0);
    if kept.is_empty() {
        return false;
    }
    let (living, mut unseen) = (heirs::living(), Vec::new());
    kept.retain(|&(made_at, freed_at), values| {
        let is_seen = living.iter().any(|number| (made_at + 1..=freed_at).contains(number));
        unseen.extend(values.drain(..if is_seen { 0 } else { values.len() }));
        is_seen
    });
    let has_more = !kept.is_empty();
    drop(kept);
    has_more
}
