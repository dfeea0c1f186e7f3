use std::ffi::CStr;
use std::fmt;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute};

use super::{Kernels, StreamHandle, call, driver, status_of, tally, topology};
use crate::layout::Identity;
use crate::os::fork::{self, PerProcess};
use crate::os::lock;
use crate::{Error, Result};

/// One GPU, used through its primary context: the one that the CUDA runtime, PyTorch and cudarc use.
/// The context stays for the life of the process, and every call restores the caller's current one.
#[derive(Clone, Copy)]
pub struct Gpu(&'static Device);

struct Device {
    ordinal: usize,
    handle: sys::CUdevice,
    uuid: [u8; 16],
    name: String,
    context: sys::CUcontext,
    utility: StreamHandle,
    mps: bool,
    has_watchdog: bool,
    /// The driver has refused to export VMM memory, though it claims to.
    refuses_export: AtomicBool,
    kernels: OnceLock<Result<Kernels>>,
}

// SAFETY: a context may be made current on any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Gpu {
    /// How many GPUs this process can see. A missing or old driver is an error that says so.
    pub fn count() -> Result<usize> {
        driver::start()?;
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        unsafe { call!(cuDeviceGetCount(&mut count)) }?;
        Ok(count as usize)
    }

    /// The GPU with this CUDA ordinal.
    pub fn new(ordinal: usize) -> Result<Self> {
        static OPENED: PerProcess<Mutex<Vec<Gpu>>> = PerProcess::new();
        let mut opened = lock(OPENED.get());
        if let Some(gpu) = opened.iter().find(|gpu| gpu.ordinal() == ordinal) {
            return Ok(*gpu);
        }
        let gpu = Self(Box::leak(Box::new(Device::open(ordinal)?)));
        opened.push(gpu);
        Ok(gpu)
    }

    /// Its CUDA ordinal in this process.
    pub fn ordinal(&self) -> usize {
        self.0.ordinal
    }

    /// Its product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its UUID, which is the same in every process.
    pub fn uuid(&self) -> [u8; 16] {
        self.0.uuid
    }

    /// Whether this process reaches it through an MPS server.
    pub fn is_under_mps(&self) -> bool {
        self.0.mps
    }

    /// It makes no context.
    pub(crate) fn uuid_at(ordinal: usize) -> Result<[u8; 16]> {
        uuid_of(handle_of(ordinal)?)
    }

    /// `None` if this process cannot see that GPU. It makes no context.
    pub(crate) fn ordinal_of(uuid: &[u8; 16]) -> Result<Option<usize>> {
        let visible = (0..Self::count()?).map(Self::uuid_at).collect::<Result<Vec<_>>>()?;
        Ok(visible.iter().position(|visible| visible == uuid))
    }

    /// The GPU through which this process best reaches memory on `owner`. It opens a context only if none will do.
    pub(crate) fn nearest(owner: &[u8; 16]) -> Result<Self> {
        let (owner, open) = (Self::ordinal_of(owner)?, (0..Self::count()?).filter(|&ordinal| has_context(ordinal)));
        Self::new(topology::nearest(owner, &open.collect::<Vec<_>>(), can_access))
    }

    /// That GPU itself, unless it is hidden.
    pub(crate) fn same_or_nearest(uuid: &[u8; 16]) -> Result<Self> {
        Self::ordinal_of(uuid)?.map_or_else(|| Self::nearest(uuid), Self::new)
    }

    /// Those on which this process has a context.
    pub(crate) fn in_use() -> Result<Vec<Self>> {
        (0..Self::count()?).filter(|&ordinal| has_context(ordinal)).map(Self::new).collect()
    }

    /// Only of two visible GPUs can the driver say that they are not.
    pub(crate) fn may_be_linked(one: &[u8; 16], other: &[u8; 16]) -> bool {
        match [one, other].map(Self::ordinal_of) {
            [Ok(Some(one)), Ok(Some(other))] => can_access(one, other) && can_access(other, one),
            found => found.iter().all(Result::is_ok),
        }
    }

    pub(crate) fn identity(&self) -> Identity {
        Identity { process: fork::process_token(), mps: self.0.mps.into(), gpu: self.0.uuid }
    }

    pub(crate) fn attribute(&self, attribute: Attribute) -> Result<i32> {
        attribute_of(self.0.handle, attribute)
    }

    pub(crate) fn multiprocessors(&self) -> Result<u32> {
        Ok(self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32)
    }

    pub(crate) fn major_architecture(&self) -> Result<i32> {
        self.attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    }

    /// It drives a display, so the driver ends a kernel that runs for seconds, and the context with it.
    pub(crate) fn has_watchdog(&self) -> bool {
        self.0.has_watchdog
    }

    pub(super) fn note_refused_export(&self) {
        self.0.refuses_export.store(true, Relaxed);
    }

    pub(crate) fn has_vmm(&self) -> bool {
        !self.0.refuses_export.load(Relaxed)
            && [
                Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED,
                Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED,
            ]
            .into_iter()
            .all(|attribute| self.attribute(attribute).is_ok_and(|supported| supported != 0))
    }

    #[cfg(feature = "cli")]
    pub(crate) fn can_access(&self, other: &Self) -> bool {
        self.can_access_ordinal(other.ordinal())
    }

    pub(crate) fn can_access_ordinal(&self, other: usize) -> bool {
        can_access(self.ordinal(), other)
    }

    /// Whether its link to that GPU is known to be NVLink, which alone has native atomics.
    pub(crate) fn has_nvlink_to(&self, other: &[u8; 16]) -> bool {
        let (Ok(Some(Ok(other))), mut has) = (Self::ordinal_of(other).map(|found| found.map(handle_of)), 0) else {
            return false;
        };
        let atomics = sys::CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        // SAFETY: `has` outlives the call.
        unsafe { call!(cuDeviceGetP2PAttribute(&mut has, atomics, self.0.handle, other)) }.is_ok() && has != 0
    }

    pub(super) fn location(&self) -> sys::CUmemLocation {
        location_of(self.0.handle)
    }

    pub(super) fn location_at(&self, ordinal: usize) -> Result<sys::CUmemLocation> {
        if ordinal == self.ordinal() { Ok(self.location()) } else { handle_of(ordinal).map(location_of) }
    }

    pub(crate) fn context(&self) -> sys::CUcontext {
        self.0.context
    }

    /// The library's own stream, for set-up and for CPU ends. Nothing on it ever waits for a peer.
    pub(crate) fn utility(&self) -> StreamHandle {
        self.0.utility
    }

    pub(crate) fn kernels(&self) -> Result<&'static Kernels> {
        let load = || self.enter_aside().and_then(|_entered| Kernels::load(*self));
        self.0.kernels.get_or_init(load).as_ref().map_err(Error::clone)
    }

    /// The count of calls that have failed on it, from which a new sender starts.
    pub(crate) fn failures(&self) -> Result<u64> {
        let mut count = 0u64;
        // SAFETY: the module has that word, and is never unloaded.
        unsafe { self.read(self.kernels()?.failures, bytemuck::bytes_of_mut(&mut count)) }.map(|()| count)
    }

    /// Whether `cuMemUnmap` could stall behind a wait. There is none before the kernels have been loaded.
    pub(super) fn unmapping_stalls(&self) -> bool {
        matches!(self.0.kernels.get(), Some(Ok(kernels)) if kernels.unmapping_waits)
    }

    /// Makes its context current until the guard drops.
    #[inline]
    pub(crate) fn enter(&self) -> Result<Entered> {
        Entered::new(self.0.context)
    }

    /// The same for work that is no part of any graph the caller may be capturing.
    pub(crate) fn enter_aside(&self) -> Result<Entered> {
        self.enter()?.outside_capture()
    }

    /// Waits for all of this process's work on it.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: it takes no arguments.
        self.enter_aside().and_then(|_entered| unsafe { call!(cuCtxSynchronize()) })
    }

    /// Copies from device memory now, through the utility stream.
    ///
    /// # Safety
    /// `from` must be valid on this GPU for `to.len()` bytes.
    pub(crate) unsafe fn read(&self, from: u64, to: &mut [u8]) -> Result<()> {
        tally::count(&tally::READS);
        let _entered = self.enter_aside()?;
        // SAFETY: the caller vouches for `from`, and `to` is borrowed until the copy is done.
        unsafe { call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from, to.len(), self.utility().0)) }?;
        self.utility().synchronize()
    }

    /// Copies to device memory in the utility stream's order.
    ///
    /// # Safety
    /// `to` must be valid on this GPU for `from.len()` bytes. If `from` is pinned, it must live until
    /// the utility stream has been synchronised.
    pub(crate) unsafe fn write(&self, to: u64, from: &[u8]) -> Result<()> {
        let _entered = self.enter_aside()?;
        // SAFETY: the caller vouches for both; the driver stages pageable memory before it returns.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to, from.as_ptr().cast(), from.len(), self.utility().0)) }
    }
}

impl Device {
    fn open(ordinal: usize) -> Result<Self> {
        let count = Gpu::count()?;
        if ordinal >= count {
            return Err(Error::no_gpu(format!("there is no GPU {ordinal}; this process sees {count}")));
        }
        let handle = handle_of(ordinal)?;
        let (mut name, mut context, mut utility) = ([0u8; 256], null_mut(), null_mut());
        // SAFETY: the driver writes at most 255 bytes, so the name stays terminated.
        unsafe { call!(cuDeviceGetName(name.as_mut_ptr().cast(), 255, handle)) }?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        if attribute_of(handle, Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? < 7 {
            return Err(Error::no_gpu(format!("GPU {ordinal} ({name}) is older than sm_70")));
        }
        // SAFETY: `context` outlives the call.
        unsafe { call!(cuDevicePrimaryCtxRetain(&mut context, handle)) }?;
        let _entered = Entered::new(context)?.outside_capture()?;
        // SAFETY: `utility` outlives the call.
        unsafe { call!(cuStreamCreate(&mut utility, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32)) }?;
        let mps = attribute_of(handle, Attribute::CU_DEVICE_ATTRIBUTE_MPS_ENABLED)? != 0;
        let (uuid, utility) = (uuid_of(handle)?, StreamHandle(utility));
        Ok(Self {
            ordinal,
            handle,
            uuid,
            name,
            context,
            utility,
            mps,
            has_watchdog: attribute_of(handle, Attribute::CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT)? != 0,
            refuses_export: false.into(),
            kernels: OnceLock::new(),
        })
    }
}

fn handle_of(ordinal: usize) -> Result<sys::CUdevice> {
    let mut handle = 0;
    // SAFETY: `handle` outlives the call.
    unsafe { call!(cuDeviceGet(&mut handle, ordinal as i32)) }?;
    Ok(handle)
}

/// Its fields' names differ between cudarc's CUDA versions.
fn location_of(device: sys::CUdevice) -> sys::CUmemLocation {
    // SAFETY: in every version it is a 32-bit kind, where 1 is a device, and then the device.
    unsafe { std::mem::transmute([1, device]) }
}

fn can_access(from: usize, to: usize) -> bool {
    let (Ok(from), Ok(to), mut can) = (handle_of(from), handle_of(to), 0) else { return false };
    // SAFETY: `can` outlives the call.
    unsafe { call!(cuDeviceCanAccessPeer(&mut can, from, to)) }.is_ok() && can != 0
}

/// Whoever opened it, PyTorch included.
fn has_context(ordinal: usize) -> bool {
    let (Ok(handle), mut flags, mut is_active) = (handle_of(ordinal), 0, 0) else { return false };
    // SAFETY: both pointers outlive the call.
    unsafe { call!(cuDevicePrimaryCtxGetState(handle, &mut flags, &mut is_active)) }.is_ok() && is_active != 0
}

fn uuid_of(handle: sys::CUdevice) -> Result<[u8; 16]> {
    let mut uuid = sys::CUuuid { bytes: [0; 16] };
    // SAFETY: `uuid` outlives the call.
    unsafe { call!(cuDeviceGetUuid_v2(&mut uuid, handle)) }?;
    Ok(bytemuck::cast(uuid.bytes))
}

fn attribute_of(handle: sys::CUdevice, attribute: Attribute) -> Result<i32> {
    let mut value = 0;
    // SAFETY: `value` outlives the call.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, handle)) }?;
    Ok(value)
}

/// Restores this thread's context and capture mode.
pub(crate) struct Entered {
    pushed: Option<sys::CUcontext>,
    capture_mode: Option<sys::CUstreamCaptureMode>,
}

impl Entered {
    #[inline]
    fn new(context: sys::CUcontext) -> Result<Self> {
        let mut current = null_mut();
        // SAFETY: `current` outlives the call.
        unsafe { call!(cuCtxGetCurrent(&mut current)) }?;
        if current != context {
            // SAFETY: the context is retained for the life of the process.
            unsafe { call!(cuCtxPushCurrent_v2(context)) }?;
        }
        Ok(Self { pushed: (current != context).then_some(context), capture_mode: None })
    }

    fn outside_capture(mut self) -> Result<Self> {
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: `mode` outlives the call.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        self.capture_mode = Some(mode);
        Ok(self)
    }
}

impl Drop for Entered {
    #[inline]
    fn drop(&mut self) {
        if let Some(mode) = &mut self.capture_mode {
            // SAFETY: `mode` outlives the call.
            unsafe { status_of!(cuThreadExchangeStreamCaptureMode(mode)) };
        }
        if let Some(context) = &mut self.pushed {
            // SAFETY: this guard pushed it, and cannot leave its thread.
            unsafe { status_of!(cuCtxPopCurrent_v2(context)) };
        }
    }
}

impl PartialEq for Gpu {
    fn eq(&self, other: &Self) -> bool {
        self.0.uuid == other.0.uuid
    }
}

impl Eq for Gpu {}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {} ({})", self.0.ordinal, self.0.name)
    }
}
