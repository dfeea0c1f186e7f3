//! Hooks for this repository's tests and fuzz target. They may change in any release.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytemuck::Zeroable;

use crate::ends::{EndCore, Handover, config_for};
use crate::layout::{Driver, End, EndState, Geometry, Identity};
use crate::memory::{FORCE_PEER_PATH, RingMemory};
use crate::os::{Mapping, socket};
use crate::rendezvous::{HandshakeMessage, HangUp};
use crate::{Consumer, Header, MemoryPool, PoolBuffer, Producer, RingConfig, RingSpec};

pub use crate::cli::any_end::{AnyConsumer, AnyProducer, Drive};
pub use crate::cli::pattern::{filled, is_filled};
pub use crate::cli::toolbox::Toolbox;
pub use crate::dynamic::Driven;

/// A ring whose first position is `start`.
pub fn starting_at(mut spec: RingSpec, start: u64) -> RingSpec {
    spec.start = start;
    spec
}

/// How many of the library's kernels this thread has launched.
pub fn launches() -> u64 {
    crate::cuda::tally::LAUNCHES.get()
}

/// How many copies from GPU memory the library has made on this thread.
pub fn gpu_reads() -> u64 {
    crate::cuda::tally::READS.get()
}

/// Makes device ends take the two-GPU path, with its proof, on one card.
pub fn force_peer_path(is_forced: bool) {
    FORCE_PEER_PATH.store(is_forced, Relaxed);
}

/// As `warpring bench --way`.
pub fn force_ways(group: &mut crate::StreamGroup, names: &str) -> bool {
    group.0.force_ways(names)
}

/// An end of a host ring for the CUDA header compiled as C++: its config holds host addresses.
pub struct HostCodeEnd {
    pub config: RingConfig,
    _state: Box<[u128]>,
    _core: EndCore,
}

impl HostCodeEnd {
    pub fn producer(end: Producer) -> Self {
        Self::new(end.hand_over().expect("a healthy end"))
    }

    pub fn consumer(end: Consumer) -> Self {
        Self::new(end.hand_over().expect("a healthy end"))
    }

    fn new(Handover { core, cursor, messages }: Handover) -> Self {
        let mut state =
            bytemuck::pod_collect_to_vec(&[EndState { cursor, messages, ..EndState::zeroed() }]).into_boxed_slice();
        let memory = core.memory();
        assert!(memory.device.is_none(), "host code reaches only host rings");
        core.declare(Driver::Kernel, &Identity::zeroed());
        core.page().quiet.store(1, Relaxed);
        let (page, body) = (memory.mapping.start() as u64, memory.host_address(0) as u64);
        let config = config_for(memory, core.end(), page, body, state.as_mut_ptr() as u64);
        Self { config, _state: state, _core: core }
    }
}

/// Both ends of a nameless host ring, and a way to write its memory as a broken peer might.
pub struct Tamperable {
    pub producer: Producer,
    pub consumer: Consumer,
    memory: Arc<RingMemory>,
}

impl Tamperable {
    pub fn new(spec: RingSpec) -> Self {
        let memory = Arc::new(RingMemory::create("tampered", &spec).expect("a small ring").0);
        let (one, other) = socket::pair().expect("a socket pair");
        let attach = |end, socket| HangUp::attach(memory.clone(), end, socket).expect("a monitor");
        Self {
            producer: Producer::new(attach(End::PRODUCER, one)),
            consumer: Consumer::new(attach(End::CONSUMER, other)),
            memory,
        }
    }

    /// Word 0 of a slot's cell is the stamp; then come 3 packet words, `first`, length, form, tag and shape.
    pub fn store_in_cell(&self, slot: u64, word: usize, value: u64) {
        self.store(Geometry::PAGE_BYTES + self.memory.info.geometry.cell_offset(slot) + word % 32 * 8, value);
    }

    pub fn store_in_slot(&self, slot: u64, word: usize, value: u64) {
        self.store(Geometry::PAGE_BYTES + self.memory.info.geometry.slot_offset(slot) + word % 32 * 8, value);
    }

    fn store(&self, offset: usize, value: u64) {
        let offset = offset % self.memory.mapping.len() / 8 * 8;
        // SAFETY: an aligned word inside the mapping.
        unsafe { AtomicU64::from_ptr(self.memory.mapping.start().add(offset).cast()) }.store(value, Relaxed);
    }
}

/// Takes `input` as a handshake message, and maps whatever ring it offers. It must never panic.
pub fn fuzz_handshake(input: &[u8]) {
    let file = || Mapping::create_file(Geometry::PAGE_BYTES + (16 << 10)).expect("a small file");
    let files = (0..input.last().map_or(0, |byte| byte % 5)).map(|_| file()).collect();
    if let Ok(HandshakeMessage::Offer(offer) | HandshakeMessage::Connect(offer) | HandshakeMessage::Accept(offer, ..)) =
        HandshakeMessage::decode(input, files, "fuzz")
        && offer.description.body.place == crate::layout::IN_HOST
        && let Ok(memory) = RingMemory::import("fuzz", &offer)
    {
        assert!(Geometry::PAGE_BYTES + memory.info.geometry.body_bytes() <= memory.mapping.len());
    }
}

/// Takes `input` as calls on both ends of a ring, mixed with stores anywhere in it. It must never panic.
pub fn fuzz_ring(input: &[u8]) {
    const NOW: Duration = Duration::ZERO;
    let mut ring = Tamperable::new(RingSpec::new().slots(4).slot_bytes(32));
    for &[action, place, ref value @ ..] in input.as_chunks::<10>().0 {
        let (small, any) = (u64::from(place), u64::from_le_bytes(*value));
        // A claimed length costs address space, which is not what this looks for.
        let is_modest = ring.consumer.peek(NOW).is_ok_and(|header| header.len() < 1 << 20);
        match action % 10 {
            0 => ring.store_in_cell(small, usize::from(place / 4 % 12), any),
            1 => ring.store_in_cell(small, usize::from(place / 4 % 12), any % 300),
            2 => ring.store(Geometry::PAGE_BYTES + 1024 + usize::from(place % 4) * 8, any),
            3 => ring.store(RingMemory::page_offset(End(u32::from(action >> 7))) + usize::from(place % 48) * 8, any),
            4 | 5 => _ = ring.producer.send(&vec![place; usize::from(place % 150)], NOW),
            6 if is_modest => _ = ring.consumer.recv_newest(NOW).map(|(message, _)| message.header().to_string()),
            7 => _ = ring.consumer.try_borrow().map(|lease| assert!(lease.to_vec().len() <= 32)),
            8 => _ = ring.consumer.recv_into(&mut vec![0; usize::from(place % 150)], Duration::from_nanos(1)),
            9 if is_modest && place % 2 == 0 => _ = ring.consumer.recv_value(NOW),
            _ => _ = ring.producer.flush(NOW).map_err(|error| error.to_string()),
        }
    }
}

/// Takes `input` as shares and receives, mixed with stores into the carriers. It must never panic.
pub fn fuzz_shares(input: &[u8]) {
    const NOW: Duration = Duration::ZERO;
    static BUFFER: OnceLock<PoolBuffer> = OnceLock::new();
    let pooled = BUFFER
        .get_or_init(|| MemoryPool::on_host().alloc(4096).expect("a small pool"))
        .as_slice()
        .expect("on the host");
    let mut ring = Tamperable::new(RingSpec::new().slots(4).slot_bytes(256));
    for &[action, place, ref value @ ..] in input.as_chunks::<10>().0 {
        let (slot, word, any) = (u64::from(place), usize::from(place / 4), u64::from_le_bytes(*value));
        let parts = [&pooled[word..][..any as usize % 2000], &value[..word % 8]];
        let is_modest = ring.consumer.peek(NOW).is_ok_and(|header| header.len() < 1 << 20);
        match action % 6 {
            0 => ring.store_in_slot(slot, word, any),
            1 => ring.store_in_slot(slot, word, any % 5000),
            2 | 3 => {
                _ = ring.producer.share(&Header::bytes(parts.concat().len()), &parts, NOW).map(|loan| loan.wait(NOW))
            }
            4 if is_modest => _ = ring.consumer.recv(NOW),
            5 if is_modest => _ = ring.consumer.try_borrow().map(|lease| lease.to_vec()),
            _ => {}
        }
    }
}
