//! A *share* is a message whose payload stays in the sender's pool. What goes through the ring is its *carrier*, which
//! says where each stretch of the payload lies. docs/protocol.md has the format.
//!
//! A consumer releases the carrier's slots only once it is done with the payload, and that ends the loan.

mod loan;
mod receiving;
mod sending;

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use bytemuck::{Pod, Zeroable};
pub use loan::Loan;
pub(crate) use receiving::Share;
pub(super) use sending::Carrier;
pub(crate) use sending::longest_carrier;

use super::end_core::EndCore;
use crate::layout::{End, Label};
use crate::protocol::peers;
use crate::{Error, Header, Result};

/// The kind in a carrier's header.
const CARRIER: u8 = 0xff;

/// How a carrier starts. The extents follow, and then the bytes that it holds itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preface {
    label: Label,
    extents: u64,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Extent {
    /// A slab's number, or one of the two below.
    slab: u64,
    offset: u64,
    len: u64,
}

const IN_CARRIER: u64 = 0;
const NOWHERE: u64 = u64::MAX;

#[inline]
pub(super) fn is_carrier(header: &Header) -> bool {
    header.kind() == CARRIER
}

/// A receive is *blind* if it is queued before the CPU has seen its message. It could not follow a carrier. So a producer
/// says that it shares before it does, and a consumer how far it is blind. Each then looks at the other's word.
impl EndCore {
    /// Says whether the producer does not share, so that receives which start before `position` may be blind.
    #[inline]
    pub(super) fn may_be_blind_until(&self, position: u64) -> bool {
        let (own, shares) = (&self.page().blind_until, &self.memory().page(End::PRODUCER).shares);
        if own.load(Relaxed) == u64::MAX {
            return true;
        }
        if shares.load(Relaxed) != 0 {
            return false;
        }
        let before = own.swap(position, Relaxed);
        // BLIND: either the producer sees this, or this sees that it shares.
        fence(SeqCst);
        let may = shares.load(Relaxed) == 0;
        if !may {
            own.store(before, Relaxed);
        }
        may
    }

    /// For a graph or a user's kernel, which may receive at any time.
    pub(crate) fn go_blind(&self) -> Result<()> {
        let why = "its producer shares values, which a graph or a kernel cannot receive";
        if self.may_be_blind_until(u64::MAX) {
            Ok(())
        } else {
            Err(Error::Refused { ring: self.memory().info.name.clone(), reason: why })
        }
    }

    /// Says whether no consumer will take the message at `position` blindly.
    pub(super) fn may_share_at(&self, position: u64) -> bool {
        self.page().shares.store(1, Relaxed);
        // BLIND: either a consumer sees that, or this sees how far it is blind.
        fence(SeqCst);
        peers(self.memory(), End::PRODUCER).all(|peer| self.memory().page(peer).blind_until.load(Relaxed) <= position)
    }
}
