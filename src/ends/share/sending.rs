//! From a message's parts to its carrier.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{CARRIER, Extent, IN_CARRIER, Loan, NOWHERE, Preface};
use crate::cuda::Stretch;
use crate::ends::end_core::EndCore;
use crate::memory::Part;
use crate::pool::Block;
use crate::rendezvous::lend;
use crate::{DType, Error, Gpu, Header, MemoryPool, Result, RingInfo};

/// A carrier holds this much itself, if the ring is large. It is what the driver uploads without waiting.
const MOST_HELD: usize = 32 << 10;
/// Copying less than this is not worth a warning.
const LEAST_WORTH_A_WARNING: usize = 1 << 20;

fn most_held(ring: &RingInfo) -> usize {
    MOST_HELD.min(ring.capacity_bytes() / 8)
}

/// For a message of that many parts, unless it is refused.
pub(crate) fn longest_carrier(parts: usize, ring: &RingInfo) -> usize {
    (size_of::<Preface>() + parts * (size_of::<Extent>() + 16) + 16 + most_held(ring)).min(ring.capacity_bytes())
}

pub(in crate::ends) struct Carrier {
    pub header: Header,
    pub payload: Vec<u8>,
    /// They must run before the carrier is sent.
    pub gpu_copies: Vec<Stretch>,
    blocks: Vec<Arc<Block>>,
    /// Those that hold copies of parts.
    spilled: Vec<Arc<Block>>,
}

impl Carrier {
    /// For the message at `position`. `None` if that must be sent as a copy.
    ///
    /// # Safety
    /// Host parts must be readable during the call. Device parts need a `gpu`.
    pub unsafe fn new(
        core: &EndCore,
        position: u64,
        header: &Header,
        parts: &[Part],
        gpu: Option<Gpu>,
    ) -> Result<Option<Self>> {
        header.check_parts(parts.iter().map(Part::len))?;
        let ring = &core.memory().info;
        let manifest = parts.first().filter(|_| header.kind() == Header::CONTAINER);
        if !core.may_share_at(position) {
            ring.check_fits_manifest(manifest.map_or(0, Part::len))?;
            warn(core, format_args!("a consumer has queued its receive without seeing the message, so it gets a copy"));
            return Ok(None);
        }
        let (payload, gpu_copies, blocks, spilled) = Default::default();
        let mut carrier = Self { header: *header, payload, gpu_copies, blocks, spilled };
        let (mut extents, mut held, mut copied) = (Vec::with_capacity(parts.len()), Vec::new(), 0);
        for (index, &part) in parts.iter().enumerate().filter(|(_, part)| part.len() > 0) {
            let (len, most_held) = (part.len(), most_held(ring));
            let pooled = part.address().and_then(|address| Some((Block::find(address, len)?, address)));
            let (slab, offset) = match (pooled, part) {
                (Some((block, address)), _) => carrier.lend(core, block, address)?,
                (None, Part::Gap(_)) => (NOWHERE, 0),
                (None, Part::Host { address, .. }) if held.len() + len <= most_held => {
                    let at = held.len().next_multiple_of(16);
                    held.resize(at, 0);
                    // SAFETY: the caller's promise.
                    held.extend_from_slice(unsafe { std::slice::from_raw_parts(address as *const u8, len) });
                    (IN_CARRIER, at as u64)
                }
                (None, _) => {
                    copied += if index == 0 && manifest.is_some() { 0 } else { len };
                    // SAFETY: the caller's promise.
                    unsafe { carrier.spill(core, part, gpu) }?
                }
            };
            extents.push(Extent { slab, offset, len: len as u64 });
        }
        if copied >= LEAST_WORTH_A_WARNING {
            warn(
                core,
                format_args!("{copied} bytes of a shared value are in no pool, or are not dense, so they are copied"),
            );
        }
        let preface = Preface { label: *header.label(), extents: extents.len() as u64 };
        carrier.payload = [bytemuck::bytes_of(&preface), bytemuck::cast_slice(&extents)].concat();
        carrier.payload.resize(carrier.payload.len().next_multiple_of(16), 0);
        carrier.payload.append(&mut held);
        let (needed, room) = (carrier.payload.len(), ring.capacity_bytes());
        if needed > room {
            return Err(Error::invalid(format!(
                "saying where this value lies takes {needed} bytes, and the ring holds {room}"
            )));
        }
        carrier.header = Header::elements(DType::U8, needed)?.with_kind(CARRIER);
        Ok(Some(carrier))
    }

    pub fn part(&self) -> Part {
        Part::of(&self.payload)
    }

    /// Once it has been sent, and `end` is the position after it. `owner` is kept until the loan ends.
    pub fn into_loan(carrier: Option<Self>, core: &EndCore, end: u64, owner: Box<dyn Send>) -> Loan {
        let (blocks, spilled) = carrier.map(|carrier| (carrier.blocks, carrier.spilled)).unwrap_or_default();
        Loan::open(core, end - 1, spilled, Box::new((blocks, owner)))
    }

    fn lend(&mut self, core: &EndCore, block: Arc<Block>, address: u64) -> Result<(u64, u64)> {
        let place = (block.slab().id, address - block.slab().address);
        if self.blocks.last().is_none_or(|last| !Arc::ptr_eq(last, &block)) {
            lend(&core.attachment, block.slab())?;
            self.blocks.push(block);
        }
        Ok(place)
    }

    /// # Safety
    /// As for `new`.
    unsafe fn spill(&mut self, core: &EndCore, part: Part, gpu: Option<Gpu>) -> Result<(u64, u64)> {
        let gpu = gpu.filter(|_| matches!(part, Part::Device { .. }));
        let new_pool = || gpu.map_or_else(MemoryPool::on_host, |gpu| MemoryPool::on_gpu(&gpu));
        let block = core.attachment.lender.spill_pools[usize::from(gpu.is_some())]
            .get_or_init(new_pool)
            .alloc_block(part.len())?;
        let (to, from, len) = (block.address, part.address().unwrap_or(0), part.len());
        match gpu {
            Some(_) => self.gpu_copies.push(Stretch { to, from, len }),
            // SAFETY: the caller's promise, and the block is new and that long.
            None => unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) },
        }
        self.spilled.push(block.clone());
        self.lend(core, block, to)
    }
}

/// Once for each end.
fn warn(core: &EndCore, why: std::fmt::Arguments) {
    if !core.attachment.has_warned_of_copies.swap(true, Relaxed) {
        tracing::warn!("ring `{}`: {why}", core.memory().info.name);
    }
}
