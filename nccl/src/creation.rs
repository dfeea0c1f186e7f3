//! Making communicators. Each gets its group on a thread of its own, since one thread may be making several ranks, and a
//! call that does not block must return at once.

use std::ffi::c_int;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use warpring::bindings::nccl::*;
use warpring::bindings::{PerProcess, interruptible, poll_until, spawn};

use crate::entry::{enter, from_real, is_failure, lock, real, stay_inside};
use crate::table::{self, Entry, Row};
use crate::{ending, grouping};

/// Held while a set-up asks NCCL about a communicator that it does not own, and while one is marked as ended.
pub static ASKING: PerProcess<Mutex<()>> = PerProcess::new();

/// A communicator that NCCL has been asked for. Dropping it ends its set-up.
pub struct Birth {
    entry: Arc<Entry>,
    presence: Option<Presence>,
    parent: Option<Row>,
    /// Its parent does not block, and is busy until this is dropped.
    is_awaited: bool,
    /// NCCL may write the handle at any later time, so this is never freed.
    handle: &'static AtomicUsize,
    /// Where the program wants it, until it has been put there.
    wanted_at: Option<Address>,
}

impl Birth {
    fn new(lineage: Lineage, max_blocks: Option<u32>, parent: Option<Row>, made: *mut Comm) -> Self {
        Tally::of_process();
        let (presence, handle) = (Some(Presence::announce(&lineage)), Box::leak(Box::default()));
        Self {
            entry: Entry::new(lineage, max_blocks),
            presence,
            parent,
            is_awaited: false,
            handle,
            wanted_at: Some(made.expose_provenance()),
        }
    }

    /// Gives the program the handle, if there is one yet.
    fn deliver(&mut self) {
        let comm = self.handle.load(Acquire);
        if let Some(wanted_at) = self.wanted_at.take_if(|_| comm != 0) {
            table::insert(comm, &self.entry);
            // SAFETY: the program keeps that place until NCCL has filled it, and may be polling it.
            unsafe { AtomicUsize::from_ptr(std::ptr::with_exposed_provenance_mut(wanted_at)) }.store(comm, Release);
        }
    }

    fn is_called_off(&self) -> bool {
        let parent = self.parent.as_ref().filter(|_| self.wanted_at.is_some());
        self.entry.has_ended.load(Relaxed) || parent.is_some_and(|(_, parent)| parent.has_ended.load(Relaxed))
    }

    fn state(&self) -> Status {
        let _asking = lock(ASKING.get());
        // SAFETY: it is not called off, so neither has been freed.
        let state_of = |comm| unsafe { real().state_of(comm) };
        let of_parent = match &self.parent {
            _ if self.is_called_off() => return INVALID_USAGE,
            Some((parent, _)) if self.wanted_at.is_some() => state_of(*parent),
            _ => SUCCESS,
        };
        match (of_parent, self.handle.load(Acquire)) {
            (IN_PROGRESS, _) => IN_PROGRESS,
            (_, 0) => INTERNAL_ERROR,
            (_, comm) => state_of(comm),
        }
    }

    fn set_up(mut self) {
        stay_inside();
        let state = poll_until(Duration::MAX, || Ok(Some(self.state()).filter(|&state| state != IN_PROGRESS)));
        if let (Ok(Some(SUCCESS)), Some(presence)) = (state, self.presence.take()) {
            // SAFETY: it is ready, and the program waits for this set-up before it uses or ends it.
            let join = || unsafe { Served::beside(real(), self.handle.load(Acquire), presence, self.entry.max_blocks) };
            _ = self.entry.served.set(interruptible(&|| self.is_called_off(), join));
        }
    }
}

impl Drop for Birth {
    fn drop(&mut self) {
        _ = self.entry.served.set(None);
        if !self.is_called_off() {
            self.deliver();
        }
        self.parent.as_ref().inspect(|(_, parent)| _ = parent.unborn.fetch_sub(self.is_awaited.into(), Release));
    }
}

/// Comes after the call or the group that asked for them, which gave `status`.
pub fn complete(mut births: Vec<Birth>, status: Status) -> Status {
    if is_failure(status) {
        return status;
    }
    let blocks = births.iter().all(|birth| birth.state() != IN_PROGRESS);
    for birth in &mut births {
        if blocks {
            birth.deliver();
        } else if let Some((_, parent)) = &birth.parent {
            parent.unborn.fetch_add(1, Relaxed);
            birth.is_awaited = true;
        }
    }
    let threads = Vec::from_iter(births.into_iter().map(|birth| spawn("warpring nccl", || birth.set_up())));
    for thread in threads {
        match thread {
            Ok(thread) if blocks => _ = thread.join(),
            Ok(_) => {}
            Err(error) => say_once(format_args!("a communicator runs on NCCL alone: {error}")),
        }
    }
    status
}

fn begin(mut births: Vec<Birth>, status: Status) -> Status {
    // One that does not block can be aborted from now on.
    births.iter_mut().for_each(Birth::deliver);
    if is_failure(from_real(status)) || !grouping::is_open() {
        return complete(births, status);
    }
    grouping::with_open(|open| open.births.extend(births));
    status
}

/// `lineage` is given the parent's, and says `None` if this rank gets no communicator.
unsafe fn create(
    (made, config): (*mut Comm, *const Config),
    parent: Option<Comm>,
    lineage: impl FnOnce(Option<&Lineage>) -> Option<Lineage>,
    make: impl Fn(*mut Comm) -> Status,
) -> Status {
    enter(
        || make(made),
        || {
            let parent = parent.and_then(|comm| Some((comm, table::find(comm).inspect(|it| _ = it.served.wait())?)));
            let lineage = lineage(parent.as_ref().map(|(_, parent)| &parent.lineage)).filter(|_| !made.is_null());
            let Some(lineage) = lineage else { return from_real(make(made)) };
            let inherited = parent.as_ref().and_then(|(_, parent)| parent.max_blocks).filter(|_| config.is_null());
            // SAFETY: the program keeps NCCL's terms.
            let max_blocks = unsafe {
                made.write(0);
                Config::max_blocks(config).or(inherited)
            };
            let birth = Birth::new(lineage, max_blocks, parent, made);
            let status = make(birth.handle.as_ptr());
            begin(vec![birth], status)
        },
    )
}

/// Empty unless NCCL will accept it.
unsafe fn list<'a, T>(start: *const T, count: c_int) -> &'a [T] {
    // SAFETY: the program keeps NCCL's terms.
    if start.is_null() || count < 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, count as usize) } }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRank(made: *mut Comm, size: c_int, id: UniqueId, rank: c_int) -> Status {
    let lineage = |_: Option<&_>| Some(Lineage::of_ids(&id.0));
    // SAFETY: the program keeps NCCL's terms.
    unsafe { create((made, std::ptr::null()), None, lineage, |made| real().ncclCommInitRank(made, size, id, rank)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    made: *mut Comm,
    size: c_int,
    id: UniqueId,
    rank: c_int,
    config: *const Config,
) -> Status {
    let lineage = |_: Option<&_>| Some(Lineage::of_ids(&id.0));
    // SAFETY: the program keeps NCCL's terms.
    unsafe { create((made, config), None, lineage, |made| real().ncclCommInitRankConfig(made, size, id, rank, config)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankScalable(
    made: *mut Comm,
    size: c_int,
    rank: c_int,
    count: c_int,
    ids: *const UniqueId,
    config: *const Config,
) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    unsafe {
        let lineage = |_: Option<&_>| Some(Lineage::of_ids(&list(ids, count).first()?.0));
        create((made, config), None, lineage, |made| {
            real().ncclCommInitRankScalable(made, size, rank, count, ids, config)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    comm: Comm,
    color: c_int,
    key: c_int,
    made: *mut Comm,
    config: *const Config,
) -> Status {
    let lineage = |parent: Option<&Lineage>| Some(parent?.split(color)).filter(|_| color != NO_COLOR);
    // SAFETY: the program keeps NCCL's terms.
    unsafe { create((made, config), Some(comm), lineage, |made| real().ncclCommSplit(comm, color, key, made, config)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommShrink(
    comm: Comm,
    excluded: *const c_int,
    count: c_int,
    made: *mut Comm,
    config: *const Config,
    flags: c_int,
) -> Status {
    let lineage = |parent: Option<&Lineage>| {
        table::find(comm).filter(|_| flags & SHRINK_ABORT != 0).inspect(|entry| ending::stop_serving(entry));
        // SAFETY: the program keeps NCCL's terms.
        Some(parent?.shrunk(unsafe { list(excluded, count) }))
    };
    // SAFETY: as above.
    unsafe {
        create((made, config), Some(comm), lineage, |made| {
            real().ncclCommShrink(comm, excluded, count, made, config, flags)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitAll(made: *mut Comm, size: c_int, gpus: *const c_int) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    let forward = || unsafe { real().ncclCommInitAll(made, size, gpus) };
    enter(forward, || {
        let status = from_real(forward());
        // SAFETY: NCCL has filled it.
        let comms = if is_failure(status) { &[] } else { unsafe { list(made, size) } };
        let born = |(at, lineage)| {
            let birth = Birth::new(lineage, None, None, made.wrapping_add(at));
            birth.handle.store(comms[at], Relaxed);
            birth
        };
        begin(Lineage::of_all(comms.len()).into_iter().enumerate().map(born).collect(), status)
    })
}
