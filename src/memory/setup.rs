//! Making a ring's memory, and mapping a peer's.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::Zeroable;

use super::guest_row::GUEST_ROW_BYTES;
use super::previews::preview_count;
use super::region::handles_of;
use super::{DeviceBody, GpuRegion, Region, RegionOffer, RingMemory};
use crate::error::{During, Id};
use crate::layout::{Description, End, Geometry, LAYOUT_VERSION, Origin, Preview, STAMP_MASK, write_words};
use crate::os::{Fd, fork};
use crate::protocol::{Memory, Reader, Word};
use crate::{Error, Gpu, Result, RingInfo, RingSpec};

/// All that another process needs to map a ring.
pub(crate) struct Offer {
    pub description: Description,
    pub file: Fd,
    /// A VMM handle, or the lease on a legacy one.
    pub gpu_file: Option<Fd>,
}

/// Checks what a peer says of its ring.
fn describe(name: &str, description: &Description) -> Result<RingInfo> {
    let geometry = Geometry::new(description.capacity, description.slot_bytes, description.broadcast != 0)
        .map_err(|error| Error::corrupt(name, error))?;
    if description.start > STAMP_MASK / 2 {
        return Err(Error::corrupt(name, "an impossible first position"));
    }
    let gpu = handles_of(name, &description.body)?.map(|handles| (description.body.gpu, handles));
    Ok(RingInfo { name: name.into(), geometry, gpu })
}

fn host_bytes(geometry: &Geometry, on_gpu: bool) -> usize {
    Geometry::PAGE_BYTES + if on_gpu { preview_count(geometry) * size_of::<Preview>() } else { geometry.body_bytes() }
}

fn gpu_bytes(geometry: &Geometry) -> usize {
    geometry.body_bytes() + GUEST_ROW_BYTES
}

impl RingMemory {
    pub fn create(name: &str, spec: &RingSpec) -> Result<(Self, Offer)> {
        Self::create_on(name, spec, None)
    }

    /// The spec's GPU makes a ring that lies on the GPU with the ordinal `place`, as in `GpuRegion::create_on`.
    pub fn create_on(name: &str, spec: &RingSpec, place: Option<usize>) -> Result<(Self, Offer)> {
        let geometry = spec.geometry()?;
        let mut description = Description {
            version: LAYOUT_VERSION.into(),
            capacity: geometry.capacity,
            slot_bytes: geometry.slot_bytes as u64,
            broadcast: geometry.broadcast.into(),
            number: fork::random() as u32,
            start: spec.start,
            ..Description::zeroed()
        };
        let (body, body_offer) = match (spec.gpu, spec.handles) {
            (Some(ordinal), handles) => {
                Some(GpuRegion::create_on(Gpu::new(ordinal)?, place.unwrap_or(ordinal), handles, gpu_bytes(&geometry))?)
            }
            (None, Some(_)) => return Err(Error::invalid("`handles` is for GPU rings, and this spec names no GPU")),
            (None, None) => None,
        }
        .unzip();
        description.body = body_offer.as_ref().map_or(Origin::zeroed(), |offer| offer.origin);
        let (host, host_offer) = Region::on_host(host_bytes(&geometry, body.is_some()))?;
        let offer = Offer { description, file: host_offer.file, gpu_file: body_offer.map(|offer| offer.file) };
        let device = body.map(|body| DeviceBody::new(name, body));
        let memory = Self::assemble(describe(name, &description)?, &description, host, device);
        write_words(&memory.head().description, &description);
        if spec.start != 0 {
            // As if the lap before had been sent and received.
            let last_lap = spec.start.saturating_sub(geometry.capacity)..spec.start;
            last_lap.for_each(|position| memory.store(Word::Sequence(position), position + 1, Relaxed));
            Reader::starting_at(&memory, End::CONSUMER, spec.start);
        }
        Ok((memory, offer))
    }

    pub fn import(name: &str, offer: &Offer) -> Result<Self> {
        let info = describe(name, &offer.description)?;
        let device = import_body(&info, offer)?;
        Self::import_host(info, offer, device)
    }

    /// As `import`, but a body that cannot be reached leaves the host page readable.
    #[cfg(feature = "cli")]
    pub fn observe(name: &str, offer: &Offer) -> Result<Self> {
        let info = describe(name, &offer.description)?;
        let device = import_body(&info, offer).unwrap_or_else(|why| Some(DeviceBody::unreachable(why)));
        Self::import_host(info, offer, device)
    }

    fn import_host(info: RingInfo, offer: &Offer, device: Option<DeviceBody>) -> Result<Self> {
        let bytes = host_bytes(&info.geometry, device.is_some());
        let host = Region::import(&info.name, &Origin::zeroed(), &offer.file, bytes)?;
        let file = (info.is_broadcast() && device.is_none()).then(|| offer.file.duplicate());
        let broadcast_file = file.transpose().during("duplicate a descriptor")?;
        Ok(Self { broadcast_file, ..Self::assemble(info, &offer.description, host, device) })
    }

    fn assemble(info: RingInfo, description: &Description, host: Region, device: Option<DeviceBody>) -> Self {
        let mapping = host.mapping().expect("the page is made and imported as host memory").clone();
        Self {
            info,
            id: Id::new(),
            start: description.start,
            number: description.number,
            base: mapping.start(),
            mapping,
            device,
            broadcast_file: None,
            wake_fd: OnceLock::new(),
            events: Default::default(),
            has_foreign_peer: false.into(),
            imports: Default::default(),
            peer_name: Default::default(),
        }
    }
}

fn import_body(info: &RingInfo, offer: &Offer) -> Result<Option<DeviceBody>> {
    if info.gpu.is_none() {
        return Ok(None);
    }
    let file = offer.gpu_file.as_ref().ok_or_else(|| Error::corrupt(&info.name, "a GPU ring with no handle"))?;
    let region = GpuRegion::offered(RegionOffer::copy_of(&offer.description.body, file)?, gpu_bytes(&info.geometry));
    // With no choice of GPU to wait for, an opener that cannot reach the ring learns so before it claims an end.
    if Gpu::count()? == 1 {
        region.cpu_view(&info.name)?;
    }
    Ok(Some(DeviceBody::new(&info.name, region)))
}

/// The GPU that holds a ring, as this process numbers it. If that one is hidden, it is the nearest that is not.
pub fn gpu_of(info: &RingInfo) -> Result<Option<Gpu>> {
    info.gpu_uuid().as_ref().map(Gpu::same_or_nearest).transpose()
}
