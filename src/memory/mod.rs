//! Regions, and a ring that is made of them: a host page, and a body in host or GPU memory.
//!
//! Every offset comes from a checked `Geometry` and is masked by it, so no access leaves the mapping
//! whatever a peer stores there.

mod access;
mod device_body;
mod events;
mod gpu_region;
mod guest_row;
mod import_cache;
#[allow(missing_docs, reason = "only the bindings export it")]
mod part;
mod previews;
mod proof;
mod region;
mod setup;
mod shield;
mod view;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use device_body::DeviceBody;
pub(crate) use gpu_region::*;
pub(crate) use guest_row::{gain_by_swapping_rows, swap_rows};
pub(crate) use import_cache::{Borrowed, ImportCache};
pub use part::Part;
pub(crate) use previews::Glimpse;
pub(crate) use region::{Region, RegionOffer};
pub(crate) use setup::Offer;
pub use setup::gpu_of;
pub(crate) use shield::shield;
pub(crate) use view::GpuView;

use crate::RingInfo;
use crate::error::Id;
use crate::layout::{End, EndPage, PageHead};
use crate::os::{Fd, Mapping};

/// Keeps a ring's slots or a pool's buffer mapped, and nothing else.
pub type MappingGuard = Arc<dyn std::any::Any + Send + Sync>;

pub(crate) struct RingMemory {
    pub info: RingInfo,
    pub id: Id,
    pub start: u64,
    /// Unlike `id`, it is the same in every process.
    pub number: u32,
    /// The host page, and then a host ring's body or a GPU ring's previews.
    pub mapping: Arc<Mapping>,
    /// The start of `mapping`, one indirection closer.
    base: *mut u8,
    pub device: Option<DeviceBody>,
    /// Of a peer's broadcast in host memory, whose slots a borrower must not write.
    pub broadcast_file: Option<Fd>,
    /// The other end and what errors call it, if it is a rank of a group.
    pub peer_name: OnceLock<(End, String)>,
    /// Wakes the listener that waits on this ring's consumer.
    pub wake_fd: OnceLock<Fd>,
    /// For each end that an event loop waits for, what wakes that.
    events: Mutex<Vec<(End, Arc<Fd>)>>,
    /// A process of another user holds an end, or has held one.
    pub has_foreign_peer: AtomicBool,
    /// Rings on one connection have one between them.
    pub imports: Arc<ImportCache>,
}

// SAFETY: `base` points into `mapping`, whose contents the protocol guards.
unsafe impl Send for RingMemory {}
// SAFETY: as above.
unsafe impl Sync for RingMemory {}

impl RingMemory {
    #[inline]
    pub fn head(&self) -> &PageHead {
        // SAFETY: the mapping starts with the page, which holds only atomics.
        unsafe { &*self.base.cast() }
    }

    /// Also valid for an end that this ring does not have: the page has room for all 65.
    #[inline]
    pub fn page(&self, end: End) -> &EndPage {
        // SAFETY: `Geometry` asserts that 65 ends fit the page, and they hold only atomics.
        unsafe { &*self.base.add(Self::page_offset(end)).cast() }
    }

    #[inline]
    pub fn page_offset(end: End) -> usize {
        size_of::<PageHead>() + end.0.min(64) as usize * size_of::<EndPage>()
    }

    /// Comes before the peer on `socket` is given its end.
    pub fn note_peer(&self, socket: &Fd) {
        self.has_foreign_peer.fetch_or(!crate::os::socket::is_same_user(socket), std::sync::atomic::Ordering::SeqCst);
    }

    pub fn gpu_region(&self) -> Option<&Arc<GpuRegion>> {
        self.device.as_ref()?.region.as_ref()
    }

    /// The slot's bytes, if the CPU can reach them.
    #[inline]
    pub fn host_slot(&self, position: u64) -> Option<*mut u8> {
        self.device.is_none().then(|| self.host_address(self.info.geometry.slot_offset(position)))
    }

    #[inline]
    pub fn host_address(&self, offset: usize) -> *mut u8 {
        self.base.wrapping_add(crate::layout::Geometry::PAGE_BYTES + offset)
    }
}
