//! A look at a live ring that writes nothing to it.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytemuck::Zeroable;
use serde_json::{Value, json};

use super::Outcome;
use crate::layout::*;
use crate::memory::{Offer, RingMemory};
use crate::os::{Fd, socket};
use crate::protocol::{Memory, Word, is_released, peers, poll_slot};
use crate::rendezvous::{Connector, HandshakeMessage, Name, Refusal, Role};
use crate::{Error, Handles};

pub(super) struct Sighting {
    pub name: String,
    pub creator: i32,
    /// Whether the creator answered. A stopped process does not.
    pub responsive: bool,
    /// `None` for a listener, and for a stopped process whose ring cannot be reached.
    pub memory: Option<RingMemory>,
    pub is_listener: bool,
}

/// `None` if nothing lives under the name. Reading a GPU ring's body costs a CUDA context.
pub(super) fn look(name: &str, with_gpu: bool) -> Outcome<Option<Sighting>> {
    let mut connector = Connector::new(name, Duration::ZERO)?;
    let socket = match connector.connect() {
        Err(Error::TimedOut { .. }) => return Ok(None),
        socket => socket?,
    };
    let creator = socket::peer(&socket)?.pid();
    let (offer, responsive, is_listener) = match connector.ask(&socket, HandshakeMessage::Look(Role::Observer)) {
        Ok(Some(HandshakeMessage::Offer(offer))) => (Some(offer), true, false),
        Ok(Some(_)) => return Err(connector.out_of_turn().into()),
        Ok(None) => return Ok(None),
        Err(Error::Refused { reason: Refusal::IS_LISTENER, .. }) => (None, true, true),
        Err(Error::TimedOut { .. }) => {
            let page = std::fs::read_to_string(connector.name.lock_path()).unwrap_or_default();
            (through_proc(creator, &page), false, page.is_empty())
        }
        Err(error) => return Err(error.into()),
    };
    let offer = offer.map(|offer| Offer { gpu_file: offer.gpu_file.filter(|_| with_gpu), ..offer });
    let memory = offer.map(|offer| RingMemory::observe(name, &offer)).transpose()?;
    Ok(Some(Sighting { name: name.into(), creator, responsive, memory, is_listener }))
}

/// A stopped creator cannot pass its descriptor, but the same user can open it.
fn through_proc(pid: i32, descriptor: &str) -> Option<Offer> {
    let path = format!("/proc/{pid}/fd/{}", descriptor.parse::<u32>().ok()?);
    std::fs::read_link(&path).ok().filter(|target| target.to_string_lossy().starts_with("/memfd:warpring"))?;
    let mut file = File::options().read(true).write(true).open(path).ok()?;
    let mut description = Description::zeroed();
    file.read_exact(bytemuck::bytes_of_mut(&mut description)).ok()?;
    let file = Fd::open(|| Ok::<_, ()>(OwnedFd::from(file))).ok()?;
    (description.version == u64::from(LAYOUT_VERSION)).then_some(Offer { description, file, gpu_file: None })
}

/// Every name in the directory, dead ones too.
pub(super) fn names() -> Outcome<Vec<String>> {
    let entries = std::fs::read_dir(Name::directory()?)?.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
    let mut names: Vec<_> =
        entries.filter(|name| Name::resolve(name).is_ok_and(|name| name.lock_path().exists())).collect();
    names.sort();
    Ok(names)
}

impl Sighting {
    pub fn summary(&self) -> Value {
        let kind = match &self.memory {
            _ if self.is_listener => "listener",
            Some(memory) if memory.info.is_broadcast() => "broadcast",
            _ => "ring",
        };
        let info = self.memory.as_ref().map(|memory| &memory.info);
        json!({
            "name": self.name, "kind": kind, "pid": self.creator, "responsive": self.responsive,
            "memory": info.map(|info| if info.gpu_uuid().is_some() { "gpu" } else { "host" }),
            "gpu": info.and_then(|info| info.gpu_uuid()).map(|uuid| crate::spec::uuid_text(&uuid)),
            "handles": info.and_then(|info| info.handles()).map(|handles| if handles == Handles::Vmm { "vmm" } else { "ipc" }),
            "slots": info.map(|info| info.slots()), "slot_bytes": info.map(|info| info.slot_bytes()),
        })
    }

    pub fn details(&self) -> Value {
        let mut details = self.summary();
        let peers: Vec<_> =
            self.memory.iter().flat_map(|memory| attached(memory).map(|end| describe_end(memory, end))).collect();
        let filled = self.memory.as_ref().and_then(|memory| {
            let counts: Option<Vec<_>> = peers_of_producer(memory).map(|end| unreleased(memory, end)).collect();
            Some(counts?.into_iter().max().unwrap_or(0))
        });
        details["filled_slots"] = json!(filled);
        details["peers"] = json!(peers);
        details
    }
}

fn peers_of_producer(memory: &RingMemory) -> impl Iterator<Item = End> {
    peers(memory, End::PRODUCER)
}

fn attached(memory: &RingMemory) -> impl Iterator<Item = End> {
    [End::PRODUCER].into_iter().chain(peers_of_producer(memory)).filter(|&end| memory.page(end).pid.load(Relaxed) != 0)
}

/// Slots that are published and that `end` has not released. `None` if the body is out of reach.
fn unreleased(memory: &RingMemory, end: End) -> Option<usize> {
    let is_filled = |&slot: &u64| {
        let released = memory.load(Word::Gating(end.seat(), slot), Relaxed);
        match memory.load(Word::Sequence(slot), Relaxed) {
            packet if packet & IS_PACKET != 0 => (packet >> 32 ^ released) & SHORT_STAMP_MASK != 0,
            stamp => stamp & STAMP_MASK > released,
        }
    };
    Some((0..memory.geometry().capacity).filter(is_filled).count()).filter(|_| !memory.is_faulty())
}

/// Whom `end` waits for, if it waits. Kernels never take back their note, so it is checked here.
fn awaited(memory: &RingMemory, end: End) -> Option<Vec<End>> {
    let page = memory.page(end);
    let is_parked = page.park.load(Relaxed) as u32 != 0;
    let position = page.waiting.load(Relaxed).checked_sub(1).filter(|_| !is_parked);
    if page.state.load(Relaxed) != 0 || (position.is_none() && !is_parked) {
        return None;
    }
    if !end.is_producer() {
        let has_come = position.is_some_and(|position| !matches!(poll_slot(memory, position), Ok(None)));
        return (!has_come).then(|| vec![End::PRODUCER]);
    }
    let late: Vec<_> = match position {
        Some(position) if position == UNKNOWN - 1 => return Some(Vec::new()),
        Some(position) => {
            peers_of_producer(memory).filter(|peer| !is_released(memory, peer.seat(), position)).collect()
        }
        None => {
            let most = peers_of_producer(memory).map(|peer| unreleased(memory, peer)).max()?;
            peers_of_producer(memory).filter(|&peer| unreleased(memory, peer) == most).collect()
        }
    };
    Some(late).filter(|late| !late.is_empty())
}

fn describe_end(memory: &RingMemory, end: End) -> Value {
    let page = memory.page(end);
    let driver = page.driver().map(|driver| format!("{driver:?}").to_lowercase());
    let wait =
        (page.driver() == Some(Driver::Stream)).then(|| if page.parks.load(Relaxed) != 0 { "park" } else { "spin" });
    let awaited = awaited(memory, end);
    let pids = awaited.iter().flatten().map(|&peer| memory.page(peer).pid.load(Relaxed)).filter(|&pid| pid != 0);
    let state = match page.state.load(Relaxed) {
        0 => "open",
        STATE_CLOSED => "closed",
        _ => "failed",
    };
    json!({
        "role": if end.is_producer() { "producer" } else { "consumer" },
        "seat": (!end.is_producer()).then(|| end.seat()), "pid": page.pid.load(Relaxed), "state": state,
        "driver": driver, "wait": wait, "mps": page.identity().is_some_and(|identity| identity.mps != 0),
        "filled_slots": (!end.is_producer()).then(|| unreleased(memory, end)), "held_slots": page.held.load(Relaxed),
        "waiting": awaited.is_some(), "waiting_for": pids.collect::<Vec<_>>(),
    })
}
