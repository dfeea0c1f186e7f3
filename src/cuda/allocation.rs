//! GPU memory that other processes can map.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex, Once, Weak};

use cudarc::driver::sys::{self, CUmemAccess_flags as Access, CUmemAllocationHandleType as HandleType};

use super::{Gpu, call, reclaim};
use crate::error::During;
use crate::os::fork::PerProcess;
use crate::os::{Fd, lock, socket};
use crate::{Error, Result};

pub(crate) type IpcHandle = [u8; 64];
type Export = (IpcHandle, Weak<Allocation>);

const READ_WRITE: Access = Access::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
const POSIX_FD: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A process cannot open its own legacy handle, so its second end shares the first one's allocation.
static EXPORTED: PerProcess<Mutex<Vec<Export>>> = PerProcess::new();

/// What this process has mapped, for tests that must not depend on the rest of the card's work.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct MappedBytes {
    pub shared: usize,
    pub private: usize,
}

static MAPPED: PerProcess<Mutex<MappedBytes>> = PerProcess::new();

#[allow(missing_docs)]
pub fn mapped_gpu_bytes() -> MappedBytes {
    *lock(MAPPED.get())
}

/// Comes only after the driver has mapped or unmapped them.
fn count(is_shared: bool, change: isize) {
    let MappedBytes { shared, private } = &mut *lock(MAPPED.get());
    let total = if is_shared { shared } else { private };
    *total = total.saturating_add_signed(change);
}

/// Its owner drops it only when no queued work can touch it.
pub(crate) struct Allocation {
    pub gpu: Gpu,
    pub address: u64,
    bytes: usize,
    kind: Kind,
}

enum Kind {
    Vmm {
        is_shared: bool,
        access: Access,
        exposed: Once,
        /// The same memory at another address, for each GPU that has asked to see it read-only.
        aliases: Mutex<Vec<Arc<Allocation>>>,
    },
    /// Hangs up once every importer has closed its handle.
    IpcExport {
        importers: Option<Fd>,
    },
    IpcImport {
        handle: IpcHandle,
        lease: Option<Fd>,
    },
}

fn vmm_properties(
    location: sys::CUmemLocation,
    bytes: usize,
    shared_by: HandleType,
) -> Result<(sys::CUmemAllocationProp, usize)> {
    // SAFETY: it is plain data, and zero is a value of each of its enums.
    let mut properties: sys::CUmemAllocationProp = unsafe { std::mem::zeroed() };
    properties.type_ = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.requestedHandleTypes = shared_by;
    properties.location = location;
    let (mut granule, minimum) = (1, sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM);
    // SAFETY: both pointers outlive the call.
    unsafe { call!(cuMemGetAllocationGranularity(&mut granule, &properties, minimum)) }?;
    Ok((properties, bytes.next_multiple_of(granule)))
}

/// Whether the driver will not share memory in the way that it was asked to. Asking again would not help.
pub(crate) fn is_refusal(error: &Error) -> bool {
    // 2 is a lack of memory, and the 700s end a context. A lack of descriptors has no code of its own.
    matches!(error, Error::Cuda { code, .. } if !matches!(code, 2 | 700..800)) && Fd::new_event().is_ok()
}

fn explain_shortage(gpu: Gpu, place: usize, bytes: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Cuda { code: 2, .. } => {
            let gpu = if place == gpu.ordinal() { format!("{gpu:?}") } else { format!("GPU {place}") };
            Error::OutOfMemory { bytes: bytes as u64, kind: "GPU", reason: format!("{gpu} has less than that free") }
        }
        error => error,
    }
}

impl Allocation {
    /// The GPU's context must be current. It gives the rounded length too.
    fn create_handle(
        gpu: Gpu,
        place: usize,
        bytes: usize,
        shared_by: HandleType,
    ) -> Result<(sys::CUmemGenericAllocationHandle, usize)> {
        reclaim::before_allocating();
        let ((properties, bytes), mut handle) = (vmm_properties(gpu.location_at(place)?, bytes, shared_by)?, 0);
        // SAFETY: both pointers outlive the call.
        unsafe { call!(cuMemCreate(&mut handle, bytes, &properties, 0)) }
            .map_err(explain_shortage(gpu, place, bytes))?;
        Ok((handle, bytes))
    }

    /// Unlike the driver's usual memory, it can be freed while the GPU is busy.
    pub(super) fn create_private(gpu: Gpu, bytes: usize) -> Result<Arc<Self>> {
        let _entered = gpu.enter_aside()?;
        Self::create_handle(gpu, gpu.ordinal(), bytes, HandleType::CU_MEM_HANDLE_TYPE_NONE)
            .and_then(|(handle, bytes)| Self::map(gpu, handle, bytes, READ_WRITE, false))
    }

    /// Memory of the GPU with the ordinal `place`, mapped for `gpu`. Returns the shareable handle too.
    pub fn create_vmm(gpu: Gpu, place: usize, bytes: usize) -> Result<(Arc<Self>, Fd)> {
        let _entered = gpu.enter_aside()?;
        let note_refusal = |error: &Error| _ = is_refusal(error).then(|| gpu.note_refused_export());
        let (handle, bytes) = Self::create_handle(gpu, place, bytes, POSIX_FD).inspect_err(note_refusal)?;
        let shareable = Fd::open(|| {
            let mut raw: i32 = -1;
            // SAFETY: for this handle type the driver stores one new descriptor.
            unsafe { call!(cuMemExportToShareableHandle((&raw mut raw).cast(), handle, POSIX_FD, 0)) }?;
            // SAFETY: nothing else owns it.
            let fd = unsafe { OwnedFd::from_raw_fd(raw) };
            nix::fcntl::fcntl(&fd, nix::fcntl::F_SETFD(nix::fcntl::FdFlag::FD_CLOEXEC)).during("set close-on-exec")?;
            Ok::<_, Error>(fd)
        });
        let shareable = shareable.inspect_err(note_refusal);
        Ok((Self::map(gpu, handle, bytes, READ_WRITE, true)?, shareable?))
    }

    pub fn import_vmm(gpu: Gpu, shareable: &Fd, bytes: usize) -> Result<Arc<Self>> {
        let _entered = gpu.enter_aside()?;
        let (_, bytes) = vmm_properties(gpu.location(), bytes, POSIX_FD)?;
        let mut handle = 0;
        // SAFETY: for this handle type the pointer argument is the descriptor's number.
        unsafe { call!(cuMemImportFromShareableHandle(&mut handle, shareable.raw() as usize as *mut _, POSIX_FD)) }?;
        Self::map(gpu, handle, bytes, READ_WRITE, true)
    }

    /// Where `gpu` sees the same memory, and faults if it writes. Legacy IPC has no such place.
    pub fn read_only_address(&self, gpu: Gpu) -> Result<Option<u64>> {
        let Kind::Vmm { aliases, .. } = &self.kind else { return Ok(None) };
        let mut aliases = lock(aliases);
        if let Some(alias) = aliases.iter().find(|alias| alias.gpu == gpu) {
            return Ok(Some(alias.address));
        }
        let (_entered, mut handle) = (gpu.enter_aside()?, 0);
        // SAFETY: the address is mapped, and `handle` outlives the call.
        unsafe { call!(cuMemRetainAllocationHandle(&mut handle, self.address as *mut _)) }?;
        aliases.push(Self::map(gpu, handle, self.bytes, Access::CU_MEM_ACCESS_FLAGS_PROT_READ, true)?);
        Ok(aliases.last().inspect(|alias| alias.expose()).map(|alias| alias.address))
    }

    /// Takes over `handle`: the mapping alone then keeps the memory alive.
    fn map(
        gpu: Gpu,
        handle: sys::CUmemGenericAllocationHandle,
        bytes: usize,
        access: Access,
        is_shared: bool,
    ) -> Result<Arc<Self>> {
        let mut address = 0;
        // SAFETY: `address` outlives the call.
        let mapped = unsafe { call!(cuMemAddressReserve(&mut address, bytes, 0, 0, 0)) }.and_then(|()| {
            let allocation = Self {
                gpu,
                address,
                bytes,
                kind: Kind::Vmm { is_shared, access, exposed: Once::new(), aliases: Mutex::default() },
            };
            // SAFETY: the range was just reserved. The driver refuses a handle that is too small.
            unsafe { call!(cuMemMap(address, bytes, 0, handle, 0)) }?;
            count(is_shared, bytes as isize);
            allocation.grant(gpu.location(), access)?;
            Ok(Arc::new(allocation))
        });
        // SAFETY: nothing uses the handle after this.
        _ = unsafe { call!(cuMemRelease(handle)) };
        mapped
    }

    /// For memory in which the program has arrays: a copy between two GPUs may run on either. Enabling peer access does
    /// that for the driver's usual memory, but not for this. It opens no context, and skips a GPU that has no link.
    #[inline]
    pub fn expose(&self) {
        let Kind::Vmm { access, exposed, .. } = &self.kind else { return };
        exposed.call_once(|| {
            let _entered = self.gpu.enter_aside();
            for other in (0..Gpu::count().unwrap_or(0)).filter(|&other| self.gpu.can_access_ordinal(other)) {
                if let Err(refusal) = self.gpu.location_at(other).and_then(|to| self.grant(to, *access)) {
                    tracing::debug!("GPU {other} cannot reach an array of {:?}: {refusal}", self.gpu);
                }
            }
        });
    }

    fn grant(&self, location: sys::CUmemLocation, flags: Access) -> Result<()> {
        let access = sys::CUmemAccessDesc { location, flags };
        // SAFETY: the range is this allocation's.
        unsafe { call!(cuMemSetAccess(self.address, self.bytes, &access, 1)) }
    }

    /// Returns the handle, and a lease for importers to hold while they have it open.
    pub fn create_ipc(gpu: Gpu, bytes: usize) -> Result<(Arc<Self>, IpcHandle, Fd)> {
        reclaim::before_allocating();
        let _entered = gpu.enter_aside()?;
        // The driver shares whole 2 MiB blocks, and a smaller ring would export its neighbours.
        let bytes = bytes.next_multiple_of(2 << 20);
        let (importers, lease) = socket::pair().during("create a socket pair")?;
        let (mut address, mut handle) = (0, sys::CUipcMemHandle { reserved: [0; 64] });
        // SAFETY: `address` outlives the call.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes)) }.map_err(explain_shortage(gpu, gpu.ordinal(), bytes))?;
        count(true, bytes as isize);
        let allocation = Arc::new(Self { gpu, address, bytes, kind: Kind::IpcExport { importers: Some(importers) } });
        // SAFETY: it is the start of an allocation of this context.
        unsafe { call!(cuIpcGetMemHandle(&mut handle, address)) }?;
        let handle = bytemuck::cast(handle.reserved);
        let mut exported = lock(EXPORTED.get());
        exported.retain(|(_, allocation)| allocation.strong_count() > 0);
        exported.push((handle, Arc::downgrade(&allocation)));
        Ok((allocation, handle, lease))
    }

    pub fn import_ipc(gpu: Gpu, handle: IpcHandle, lease: &Fd, bytes: usize) -> Result<Arc<Self>> {
        let own = lock(EXPORTED.get()).iter().find(|(own, _)| *own == handle).and_then(|(_, own)| own.upgrade());
        if let Some(allocation) = own {
            return Ok(allocation);
        }
        let _entered = gpu.enter_aside()?;
        let lease = Some(lease.duplicate().during("duplicate a descriptor")?);
        let raw = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
        let (mut address, mut size) = (0, 0);
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: `address` outlives the call, and the driver checks the handle.
        unsafe { call!(cuIpcOpenMemHandle_v2(&mut address, raw, flags)) }?;
        count(true, bytes as isize);
        let allocation = Self { gpu, address, bytes, kind: Kind::IpcImport { handle, lease } };
        // SAFETY: the base may be null, and `size` outlives the call.
        unsafe { call!(cuMemGetAddressRange_v2(std::ptr::null_mut(), &mut size, address)) }?;
        if size < bytes {
            return Err(Error::invalid(format!("the peer's GPU memory has {size} bytes, and its ring needs {bytes}")));
        }
        Ok(Arc::new(allocation))
    }

    /// The driver does not promise that legacy IPC memory outlives its exporter.
    pub fn dies_with_us(&self) -> bool {
        matches!(self.kind, Kind::IpcExport { .. })
    }

    /// The same memory, for kernels on another GPU that has peer access to this one.
    pub fn reach_from(self: &Arc<Self>, other: Gpu) -> Result<Arc<Self>> {
        let _entered = other.enter_aside()?;
        match &self.kind {
            Kind::Vmm { .. } => self.grant(other.location(), READ_WRITE)?,
            Kind::IpcImport { handle, lease: Some(lease) } => return Self::import_ipc(other, *handle, lease, 0),
            _ if other == self.gpu => {}
            // SAFETY: the context is retained for the life of the process.
            _ => match unsafe { call!(cuCtxEnablePeerAccess(self.gpu.context(), 0)) } {
                Err(Error::Cuda { code, .. })
                    if code == sys::CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED as u32 => {}
                enabled => enabled?,
            },
        }
        Ok(self.clone())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let (address, bytes) = (self.address, self.bytes);
        let gone = move |is_shared| move |()| count(is_shared, -(bytes as isize));
        match &mut self.kind {
            &mut Kind::Vmm { is_shared, .. } => {
                let unmap = move || {
                    // SAFETY: this value owned the range, and no queued work touches it.
                    _ = unsafe { call!(cuMemUnmap(address, bytes)) }.map(gone(is_shared));
                    // SAFETY: as above.
                    _ = unsafe { call!(cuMemAddressFree(address, bytes)) };
                };
                if self.gpu.unmapping_stalls() {
                    return reclaim::free_when_idle(self.gpu, bytes, None, unmap);
                }
                let _entered = self.gpu.enter_aside();
                unmap();
            }
            Kind::IpcExport { importers } => {
                reclaim::free_when_idle(self.gpu, bytes, importers.take(), move || {
                    // SAFETY: this value owned it, and every importer is gone by then.
                    _ = unsafe { call!(cuMemFree_v2(address)) }.map(gone(true))
                });
            }
            Kind::IpcImport { lease, .. } => {
                let lease = lease.take();
                reclaim::free_when_idle(self.gpu, bytes, None, move || {
                    // SAFETY: this value opened it.
                    _ = unsafe { call!(cuIpcCloseMemHandle(address)) }.map(gone(true));
                    drop(lease);
                });
            }
        }
    }
}
