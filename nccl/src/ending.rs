//! Errors, and the end of a communicator or a process.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use warpring::bindings::nccl::*;

use crate::creation::ASKING;
use crate::entry::{enter, from_real, is_failure, lock, real, status_of};
use crate::grouping;
use crate::table::{self, Entry};

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: Comm, state: *mut Status) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    let forward = || unsafe { real().ncclCommGetAsyncError(comm, state) };
    enter(forward, || {
        let Some(entry) = table::find(comm).filter(|_| !state.is_null()) else { return forward() };
        let is_busy = entry.served.get().is_none() || entry.unborn.load(Acquire) > 0;
        // SAFETY: as above.
        let found = match if is_busy { IN_PROGRESS } else { from_real(unsafe { real().state_of(comm) }) } {
            found if is_busy || is_failure(found) => found,
            found => entry.group().and_then(Served::failure).map_or(found, status_of),
        };
        // SAFETY: as above.
        unsafe { state.write(found) };
        SUCCESS
    })
}

/// Its calls fail, and NCCL gets the later ones.
pub fn stop_serving(entry: &Entry) {
    entry.is_withdrawn.store(true, Relaxed);
    entry.served.wait().as_ref().inspect(|group| group.abort());
}

/// `before` deals with our calls, and `finish` is NCCL's.
fn end(comm: Comm, before: impl FnOnce(&Entry) -> Status, finish: impl Fn() -> Status) -> Status {
    enter(&finish, || {
        let Some(entry) = table::find(comm) else { return from_real(finish()) };
        let own = before(&entry);
        table::remove(comm);
        let status = from_real(finish());
        // Our frees would wait for the kernels that NCCL has yet to end.
        if grouping::is_open() {
            grouping::with_open(|open| open.retired.push(entry));
        }
        if is_failure(status) || own == SUCCESS { status } else { own }
    })
}

fn call_off(entry: &Entry) {
    let _asking = lock(ASKING.get());
    entry.has_ended.store(true, Relaxed);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommAbort(comm: Comm) -> Status {
    let before = |entry: &Entry| {
        call_off(entry);
        stop_serving(entry);
        SUCCESS
    };
    // SAFETY: the program keeps NCCL's terms.
    end(comm, before, || unsafe { real().ncclCommAbort(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommDestroy(comm: Comm) -> Status {
    let before = |entry: &Entry| {
        let flushed = entry.group().map_or(Ok(()), Served::flush);
        call_off(entry);
        flushed.inspect_err(|_| stop_serving(entry)).map_or_else(status_of, |()| SUCCESS)
    };
    // SAFETY: the program keeps NCCL's terms.
    end(comm, before, || unsafe { real().ncclCommDestroy(comm) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommRevoke(comm: Comm, flags: c_int) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    let forward = || unsafe { real().ncclCommRevoke(comm, flags) };
    enter(forward, || {
        table::find(comm).inspect(|entry| stop_serving(entry));
        from_real(forward())
    })
}

/// It runs after the program's own handlers and destructors, which may still make calls.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = {
    extern "C" fn at_exit() {
        table::all().iter().filter_map(|entry| entry.served.get()?.as_ref()).for_each(Served::leave);
        Tally::report_own();
    }
    at_exit
};
