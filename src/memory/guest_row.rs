//! Where the gating rows of a channel between two GPUs lie.
//!
//! A store crosses a link once, and a load twice. Each ring of a channel lies with its consumer, whose polls are so
//! local. The producer polls the gating row, so the two rings swap those: each row is a *guest* behind the other's body.

use super::RingMemory;
use crate::layout::Geometry;
use crate::{Gpu, Handles};

/// What follows the body of every GPU ring. A ring whose row is longer keeps it.
pub(super) const GUEST_ROW_BYTES: usize = 64 << 10;

/// Whether the rings are on two GPUs with a link. One side asks, since the other may see fewer GPUs.
pub(crate) fn gain_by_swapping_rows(rings: [&RingMemory; 2]) -> bool {
    let [Some(one), Some(other)] = rings.map(|ring| ring.info.gpu_uuid()) else { return false };
    one != other && rings.into_iter().all(can_swap) && Gpu::may_be_linked(&one, &other)
}

/// Both sides call it, each before it uses either ring.
pub(crate) fn swap_rows([one, other]: [&RingMemory; 2]) {
    for (guest, host) in [(one, other), (other, one)] {
        // A peer's word is not enough for a row to fit.
        if let (Some(body), Some(region), true) = (&guest.device, host.gpu_region(), can_swap(guest)) {
            body.guest_row.get_or_init(|| (region.clone(), host.info.geometry.body_bytes()));
        }
    }
}

/// Legacy IPC memory may die with its exporter, and the guest's consumer must be able to go on.
fn can_swap(ring: &RingMemory) -> bool {
    let Geometry { capacity, broadcast, .. } = ring.info.geometry;
    ring.info.handles() == Some(Handles::Vmm)
        && !broadcast
        && ring.start == 0
        && capacity as usize * 8 <= GUEST_ROW_BYTES
}
