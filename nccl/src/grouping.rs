//! The calls between `ncclGroupStart` and `ncclGroupEnd`. Those that we may serve wait for the end, and NCCL gets the rest
//! as they come.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use warpring::bindings::nccl::*;

use crate::creation::{self, Birth};
use crate::entry::{enter, from_real, is_failure, real, status_of};
use crate::table::Entry;

struct Deferred {
    call: Call,
    config: Option<CallConfig>,
    offer: Launch,
}

/// One communicator's part of a group. It has several ranks if this thread drives them.
struct Part {
    id: u64,
    ranks: Vec<(Arc<Entry>, Vec<Deferred>)>,
    /// NCCL has some of its calls, and a collective among them.
    has_forwarded: bool,
    has_forwarded_collective: bool,
}

#[derive(Default)]
pub struct Open {
    /// In the order of their first calls, in which NCCL would launch them.
    parts: Vec<Part>,
    has_failed: bool,
    pub births: Vec<Birth>,
    /// They go after NCCL has ended them.
    pub retired: Vec<Arc<Entry>>,
}

// Neither has a destructor, since NCCL is also called as a process exits.
thread_local! {
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static OPEN: ManuallyDrop<RefCell<Option<Open>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

#[inline]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

pub fn with_open<T>(change: impl FnOnce(&mut Open) -> T) -> T {
    OPEN.with(|open| change(open.borrow_mut().get_or_insert_default()))
}

impl Open {
    fn part(&mut self, entry: Option<&Arc<Entry>>) -> &mut Part {
        let id = entry.map_or(0, |entry| entry.lineage.id);
        let at = self.parts.iter().position(|part| part.id == id).unwrap_or_else(|| {
            self.parts.push(Part { id, ranks: vec![], has_forwarded: false, has_forwarded_collective: false });
            self.parts.len() - 1
        });
        &mut self.parts[at]
    }
}

/// Gives `status` back.
#[inline]
pub fn note_forwarded(entry: Option<&Arc<Entry>>, is_collective: bool, status: Status) -> Status {
    if is_open() {
        with_open(|open| {
            open.has_failed |= is_failure(status);
            let part = open.part(entry);
            part.has_forwarded = true;
            part.has_forwarded_collective |= is_collective;
        });
    }
    from_real(status)
}

pub fn defer(entry: &Arc<Entry>, call: Call, config: Option<CallConfig>, offer: Launch) -> Status {
    with_open(|open| {
        let (ranks, deferred) = (&mut open.part(Some(entry)).ranks, Deferred { call, config, offer });
        match ranks.iter_mut().find(|(own, _)| Arc::ptr_eq(own, entry)) {
            Some((_, calls)) => calls.push(deferred),
            None => ranks.push((entry.clone(), vec![deferred])),
        }
    });
    SUCCESS
}

/// By rank.
type Launches<'a> = Vec<(&'a Served, Vec<Launch>)>;

impl Part {
    /// `None` if NCCL is to have its deferred calls too.
    fn launches(&self) -> Option<Launches<'_>> {
        let ranks = self.ranks.iter().map(|(entry, calls)| {
            let (group, offers) = (entry.group()?, calls.iter().map(|deferred| &deferred.offer));
            Some((group, group.coalesce(offers, self.has_forwarded_collective)?))
        });
        ranks.collect()
    }

    /// NCCL's group is still open, and its end reports an error.
    fn forward(&self) {
        for Deferred { call, config, .. } in self.ranks.iter().flat_map(|(_, calls)| calls) {
            // SAFETY: the program keeps NCCL's terms until the group has ended.
            unsafe { call.forward(real(), config.as_ref().map_or(std::ptr::null(), std::ptr::from_ref)) };
        }
    }
}

/// The ranks take turns, since one whose queue is full waits for the others.
fn launch(ranks: &Launches) -> warpring::Result<()> {
    let turns = 0..ranks.iter().map(|(_, launches)| launches.len()).max().unwrap_or(0);
    let mut all = turns.flat_map(|turn| ranks.iter().filter_map(move |(group, all)| Some((group, all.get(turn)?))));
    // SAFETY: the program keeps NCCL's terms.
    all.try_for_each(|(group, launch)| unsafe { group.launch(launch) })
}

/// `finish` ends NCCL's group.
fn end(may_serve: bool, finish: impl Fn() -> Status) -> Status {
    enter(&finish, || {
        let depth = DEPTH.replace(DEPTH.get().saturating_sub(1));
        let Some(open) = (depth == 1).then(|| OPEN.with(|open| open.take())).flatten() else {
            return from_real(finish());
        };
        // A peer may make one communicator's calls and then another's, so the order of the parts counts. Within a part
        // ours come first, as NCCL's collectives come before its sends.
        let (mut before, mut after, mut is_behind_nccl) = (vec![], vec![], false);
        for part in &open.parts {
            match part.launches().filter(|_| may_serve && !open.has_failed) {
                Some(launches) if is_behind_nccl && !part.has_forwarded => after.push(launches),
                Some(launches) => before.push(launches),
                None => {
                    part.forward();
                    is_behind_nccl = true;
                }
            }
            is_behind_nccl |= part.has_forwarded;
        }
        let (launched, status) = (before.iter().try_for_each(launch), from_real(finish()));
        let launched = launched.and_then(|()| after.iter().filter(|_| !is_failure(status)).try_for_each(launch));
        let status = creation::complete(open.births, status);
        launched.map_or_else(status_of, |()| status)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> Status {
    // SAFETY: it takes no arguments.
    let forward = || unsafe { real().ncclGroupStart() };
    enter(forward, || {
        let status = forward();
        DEPTH.set(DEPTH.get() + usize::from(status == SUCCESS));
        status
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> Status {
    // SAFETY: it takes no arguments.
    end(true, || unsafe { real().ncclGroupEnd() })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclGroupSimulateEnd(report: Address) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    end(false, || unsafe { real().ncclGroupSimulateEnd(report) })
}
