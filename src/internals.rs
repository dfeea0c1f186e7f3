//! Hooks for this repository's tests and fuzz target. They may change in any release.

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use crate::ends::{FORCE_PEER_PATH, Handover, Owner, config_for};
use crate::layout::{Driver, EndState, Identity};
use crate::{Consumer, Producer, RingConfig, RingSpec};

pub use crate::cli::any_end::{AnyConsumer, AnyProducer, Drive};
pub use crate::cli::pattern::{filled, is_filled};
pub use crate::cli::toolbox::Toolbox;

/// A ring whose first position is `start`.
pub fn starting_at(mut spec: RingSpec, start: u64) -> RingSpec {
    spec.start = start;
    spec
}

/// Makes device ends take the two-GPU path, with its proof, on one card.
pub fn force_peer_path() {
    FORCE_PEER_PATH.store(true, Relaxed);
}

/// An end of a host ring for the CUDA header compiled as C++: its config holds host addresses.
pub struct HostCodeEnd {
    pub config: RingConfig,
    _state: Box<[u128]>,
    _owner: Owner,
}

impl HostCodeEnd {
    pub fn producer(end: Producer) -> Self {
        Self::new(end.hand_over().expect("a healthy end"))
    }

    pub fn consumer(end: Consumer) -> Self {
        Self::new(end.hand_over().expect("a healthy end"))
    }

    fn new(Handover { owner, cursor, messages }: Handover) -> Self {
        let mut state =
            bytemuck::pod_collect_to_vec(&[EndState { cursor, messages, ..EndState::zeroed() }]).into_boxed_slice();
        let memory = owner.memory();
        assert!(memory.device.is_none(), "host code reaches only host rings");
        owner.declare(Driver::Kernel, &Identity::zeroed());
        owner.page().quiet.store(1, Relaxed);
        let (page, body) = (memory.mapping.start() as u64, memory.host_address(0) as u64);
        let config = config_for(memory, owner.end(), page, body, state.as_mut_ptr() as u64);
        Self { config, _state: state, _owner: owner }
    }

    /// The whole mapping, for tests that play a broken peer: the host page, then the body at 64 KiB.
    pub fn mapping(&self) -> (*mut u8, usize) {
        (self._owner.memory().mapping.start(), self._owner.memory().mapping.len())
    }
}
