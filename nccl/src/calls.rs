//! Collectives, sends and receives.

use std::ffi::c_int;

use warpring::bindings::Kind;
use warpring::bindings::nccl::*;

use crate::entry::{enter, from_real, real, status_of};
use crate::{grouping, table};

#[inline]
unsafe fn route(call: Call, config: *const CallConfig) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    let forward = || unsafe { call.forward(real(), config) };
    enter(forward, || {
        Tally::of_process().note_call();
        let Some(entry) = table::find(call.comm) else { return grouping::note_forwarded(None, true, forward()) };
        // SAFETY: as above.
        let plain = if config.is_null() { Some(None) } else { unsafe { CallConfig::if_plain(config) }.map(Some) };
        let offer = entry.group().and_then(|group| Some((group, plain?, group.offer(&call)?)));
        match offer {
            None => grouping::note_forwarded(Some(&entry), true, forward()),
            Some((_, config, offer)) if grouping::is_open() => grouping::defer(&entry, call, config, offer),
            // SAFETY: as above.
            Some((group, _, offer)) => unsafe { group.launch(&offer) }.map_or_else(status_of, |()| SUCCESS),
        }
    })
}

macro_rules! collectives {
    ($($kind:ident: $plain:ident, $configured:ident $(, $more:ident)*;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $plain(
            from: Address, to: Address, count: usize, dtype: c_int, $($more: c_int,)* comm: Comm, stream: Address,
        ) -> Status {
            // SAFETY: no configuration is the plain call.
            unsafe { route(Call { $($more,)* ..of(Kind::$kind, from, to, count, dtype, comm, stream) }, std::ptr::null()) }
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $configured(
            from: Address, to: Address, count: usize, dtype: c_int, $($more: c_int,)* comm: Comm, stream: Address,
            config: *const CallConfig,
        ) -> Status {
            // SAFETY: the program keeps NCCL's terms.
            unsafe { route(Call { $($more,)* ..of(Kind::$kind, from, to, count, dtype, comm, stream) }, config) }
        }
    )*};
}

fn of(kind: Kind, from: Address, to: Address, count: usize, dtype: c_int, comm: Comm, stream: Address) -> Call {
    Call { kind, from, to, count, dtype, op: 0, root: 0, comm, stream }
}

collectives! {
    AllReduce: ncclAllReduce, ncclAllReduceConfig, op;
    AllGather: ncclAllGather, ncclAllGatherConfig;
    ReduceScatter: ncclReduceScatter, ncclReduceScatterConfig, op;
    Broadcast: ncclBroadcast, ncclBroadcastConfig, root;
    Reduce: ncclReduce, ncclReduceConfig, op, root;
    AllToAll: ncclAlltoAll, ncclAlltoAllConfig;
    Gather: ncclGather, ncclGatherConfig, root;
    Scatter: ncclScatter, ncclScatterConfig, root;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclBcast(
    both: Address,
    count: usize,
    dtype: c_int,
    root: c_int,
    comm: Comm,
    stream: Address,
) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    unsafe { route(Call { root, ..of(Kind::Broadcast, both, both, count, dtype, comm, stream) }, std::ptr::null()) }
}

/// A rank cannot know that its peers' sends make an all-to-all of its own, so NCCL gets them all.
fn point_to_point(comm: Comm, forward: impl Fn() -> Status) -> Status {
    enter(&forward, || {
        Tally::of_process().note_call();
        let entry = table::find(comm).inspect(|entry| _ = entry.served.wait());
        grouping::note_forwarded(entry.as_ref(), false, forward())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclSend(
    from: Address,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Comm,
    stream: Address,
) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    point_to_point(comm, || unsafe { real().ncclSend(from, count, dtype, peer, comm, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclRecv(
    to: Address,
    count: usize,
    dtype: c_int,
    peer: c_int,
    comm: Comm,
    stream: Address,
) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    point_to_point(comm, || unsafe { real().ncclRecv(to, count, dtype, peer, comm, stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommWindowRegister(
    comm: Comm,
    buffer: Address,
    bytes: usize,
    window: Address,
    flags: c_int,
) -> Status {
    // SAFETY: the program keeps NCCL's terms.
    let forward = || unsafe { real().ncclCommWindowRegister(comm, buffer, bytes, window, flags) };
    enter(forward, || {
        table::find(comm).inspect(|entry| _ = entry.group().map(Served::note_window));
        from_real(forward())
    })
}
