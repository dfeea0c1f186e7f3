//! The ABI. `cuda/warpring/layout.cuh` asserts the same offsets. Shared memory holds no pointers,
//! and all zeros is an empty ring.

mod cell;
mod config;
mod geometry;
mod page;
mod preview;

pub(crate) use cell::*;
pub use config::RingConfig;
pub(crate) use config::{BROADCAST, EndState, HOLDS, IN_GRAPH, MARK_SHIFT, PEER_QUIET, PREVIEWS, Status};
pub(crate) use geometry::Geometry;
pub(crate) use page::*;
pub(crate) use preview::*;

/// Raise it with any change to this module, to the handshake, to a manifest or to a group's rounds.
pub(crate) const LAYOUT_VERSION: u32 = 11;
/// `warpring::LAYOUT_VERSION` in the CUDA header. Raise it too if a user's kernel could see the change.
pub(crate) const KERNEL_LAYOUT_VERSION: u32 = 1;

/// Which end of a ring: the producer, or the consumer in one seat.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct End(pub u32);

impl End {
    pub const PRODUCER: Self = Self(0);
    /// The only consumer of a ring that is not a broadcast.
    pub const CONSUMER: Self = Self::in_seat(0);

    pub const fn in_seat(seat: u32) -> Self {
        Self(seat + 1)
    }

    #[inline]
    pub fn is_producer(self) -> bool {
        self == Self::PRODUCER
    }

    #[inline]
    pub fn seat(self) -> u32 {
        self.0 - 1
    }

    /// The other side, for any end but a broadcast's producer.
    #[inline]
    pub fn peer(self) -> Self {
        if self.is_producer() { Self::CONSUMER } else { Self::PRODUCER }
    }

    /// The consumers whose bits are set in a word of seats.
    #[inline]
    pub fn all_in(mut seats: u64) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let seat = (seats != 0).then(|| seats.trailing_zeros())?;
            seats &= seats - 1;
            Some(Self::in_seat(seat))
        })
    }
}
