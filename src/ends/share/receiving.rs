//! From a carrier to the message that it stands for.

use std::sync::Arc;

use super::{Extent, IN_CARRIER, NOWHERE, Preface};
use crate::cuda::Scratch;
use crate::ends::end_core::EndCore;
use crate::ends::message::Buffer;
use crate::memory::{Borrowed, MappingGuard, Part, Region};
use crate::os::fork::ParentOnly;
use crate::{Error, Gpu, Header, Result};

/// A share whose carrier is still in the ring, or a message that has been gathered. It keeps the payload mapped.
pub(crate) struct Share {
    /// Where the carrier starts, or else the next message.
    pub position: u64,
    pub carrier: Option<Header>,
    pub header: Header,
    /// In the message's order, with no holes.
    stretches: Vec<Stretch>,
    own: Own,
}

/// The bytes that are in no pool.
enum Own {
    Host(#[expect(dead_code, reason = "it is only kept")] Buffer),
    Gpu(ParentOnly<Scratch>),
}

struct Stretch {
    /// Its offset in the message.
    start: usize,
    part: Part,
    lender: Option<Lender>,
}

#[derive(Clone)]
struct Lender {
    region: Arc<Borrowed>,
    /// Where the region starts, as `part` has it.
    base: u64,
    /// What the CPU copies a device part through.
    gpu: Option<Gpu>,
}

impl Share {
    /// `peek` copies the carrier's payload. GPU memory is mapped for `gpu`, or for the CPU if there is none.
    pub(in crate::ends) fn open(
        core: &EndCore,
        (position, carrier): (u64, Header),
        gpu: Option<Gpu>,
        peek: impl FnOnce(&mut [u8]) -> Result<()>,
    ) -> Result<Arc<Self>> {
        let ring = &core.memory().info;
        let corrupt = |what| Error::corrupt(&ring.name, format_args!("a share with {what}"));
        if !(size_of::<Preface>()..=ring.capacity_bytes()).contains(&carrier.len()) {
            return Err(corrupt("an impossible length"));
        }
        let mut payload = Buffer::try_zeroed(carrier.len())?;
        peek(&mut payload)?;
        let (preface, rest) = payload.split_at(size_of::<Preface>());
        let preface: &Preface = bytemuck::from_bytes(preface);
        let listed = (preface.extents as usize).saturating_mul(size_of::<Extent>());
        let extents: &[Extent] = bytemuck::cast_slice(rest.get(..listed).ok_or_else(|| corrupt("too many extents"))?);
        let held = rest.get(listed.next_multiple_of(16)..).unwrap_or_default();
        let (mut stretches, mut start, mut last) = (Vec::with_capacity(extents.len()), 0usize, None);
        for &Extent { slab, offset, len } in extents {
            let lender = match last.take() {
                _ if matches!(slab, IN_CARRIER | NOWHERE) => None,
                Some((known, lender)) if known == slab => Some(lender),
                _ => Some(Lender::find(core, slab, gpu)?),
            };
            let (base, room) =
                lender.as_ref().map_or((held.as_ptr() as u64, held.len()), |it| (it.base, it.region.bytes));
            if slab != NOWHERE && offset.saturating_add(len) > room as u64 {
                return Err(corrupt("an extent outside its region"));
            }
            let (address, len) = (base.wrapping_add(offset), len as usize);
            let part = match &lender {
                Some(Lender { gpu: Some(_), .. }) => Part::Device { address, len },
                _ if slab == NOWHERE => Part::Gap(len),
                _ => Part::Host { address: address as usize, len },
            };
            last = lender.clone().map(|lender| (slab, lender));
            stretches.push(Stretch { start, part, lender });
            start = start.saturating_add(len);
        }
        let header = Header::from_label(&preface.label).map_err(corrupt)?;
        if start != header.len() {
            return Err(corrupt("extents that do not add up to its length"));
        }
        Ok(Arc::new(Self { position, carrier: Some(carrier), header, stretches, own: Own::Host(payload) }))
    }

    pub(in crate::ends) fn gathered_on_host(position: u64, header: Header, payload: Buffer) -> Arc<Self> {
        Self::gathered(position, header, Part::of(&payload), Own::Host(payload))
    }

    pub(in crate::ends) fn gathered_on_gpu(position: u64, header: Header, payload: Scratch) -> Arc<Self> {
        let part = Part::Device { address: payload.address, len: header.len() };
        Self::gathered(position, header, part, Own::Gpu(ParentOnly::new(payload)))
    }

    fn gathered(position: u64, header: Header, part: Part, own: Own) -> Arc<Self> {
        Arc::new(Self {
            position,
            carrier: None,
            header,
            stretches: vec![Stretch { start: 0, part, lender: None }],
            own,
        })
    }

    /// The stretches that a range of the message covers, each with its offset in that range.
    fn cut(&self, start: usize, len: usize) -> impl Iterator<Item = (usize, Part, Option<&Lender>)> {
        let first = self.stretches.partition_point(|stretch| stretch.start + stretch.part.len() <= start);
        self.stretches[first..].iter().take_while(move |stretch| stretch.start < start + len).map(move |stretch| {
            let (from, to) = (stretch.start.max(start), (stretch.start + stretch.part.len()).min(start + len));
            (from - start, stretch.part.cut(from - stretch.start, to - from), stretch.lender.as_ref())
        })
    }

    /// Where a range of the message lies, if it lies in one place.
    pub fn locate(&self, start: usize, len: usize) -> Option<Part> {
        self.cut(start, len)
            .next()
            .map(|(_, part, _)| part)
            .filter(|part| part.len() == len && part.address().is_some())
    }

    /// As `locate`, for a borrower that may write, and with what keeps it. `None` if only a copy is safe.
    pub fn shield(self: &Arc<Self>, start: usize, len: usize) -> Result<Option<(Part, MappingGuard)>> {
        let (Some(part), Some((.., lender))) = (self.locate(start, len), self.cut(start, len).next()) else {
            return Ok(None);
        };
        let Some(Lender { region, base, gpu }) = lender else { return Ok(Some((part, self.clone()))) };
        let shielded = region.shield(part, (part.address().unwrap_or(*base) - base) as usize, *gpu)?;
        Ok(shielded.map(|(part, guard)| (part, guard.unwrap_or_else(|| self.clone()))))
    }

    /// Copies a range of the message now.
    pub fn read(&self, start: usize, to: &mut [u8]) -> Result<()> {
        let own_gpu = if let Own::Gpu(own) = &self.own { Some(own.gpu) } else { None };
        for (at, part, lender) in self.cut(start, to.len()) {
            let to = &mut to[at..at + part.len()];
            match (part, lender.map_or(own_gpu, |lender| lender.gpu)) {
                // SAFETY: `open` checked the stretch against its region, which that GPU has mapped.
                (Part::Device { address, .. }, Some(gpu)) => unsafe { gpu.read(address, to) }?,
                // SAFETY: as above, or it is in the carrier's payload. The sender leaves it alone during the loan.
                (Part::Host { address, len }, _) => unsafe { to.as_mut_ptr().copy_from(address as *const u8, len) },
                _ => {}
            }
        }
        Ok(())
    }

    /// As `cut`, with a pool on the host mapped for `gpu` too. A host part that remains is small.
    pub fn as_seen_by(
        &self,
        name: &str,
        gpu: Gpu,
        start: usize,
        len: usize,
    ) -> impl Iterator<Item = Result<(usize, Part)>> {
        self.cut(start, len).map(move |(at, part, lender)| match (part, lender) {
            (Part::Host { address, len }, Some(lender)) => {
                let address = lender.region.address_on(name, gpu)? + (address as u64 - lender.base);
                Ok((at, Part::Device { address, len }))
            }
            _ => Ok((at, part)),
        })
    }
}

impl Lender {
    fn find(core: &EndCore, slab: u64, gpu: Option<Gpu>) -> Result<Self> {
        let (imports, name) = (&core.memory().imports, &core.memory().info.name);
        let region = imports.get(slab).or_else(|| {
            core.attachment.read_socket();
            imports.get(slab)
        });
        let region = region.ok_or_else(|| imports.why_missing(name))?;
        let (base, gpu) = match (region.region(name)?, gpu) {
            (Region::Host(mapping), _) => (mapping.start() as u64, None),
            (Region::Gpu(_), Some(gpu)) => (region.address_on(name, gpu)?, Some(gpu)),
            (Region::Gpu(on_gpu), None) => on_gpu.cpu_view(name).map(|view| (view.address, Some(view.gpu)))?,
        };
        Ok(Self { region, base, gpu })
    }
}
