//! NCCL's documented interface, loaded at run time.
//!
//! cudarc's bindings panic on a missing library or symbol, and are built for one release.

use std::error::Error as _;
use std::ffi::{CStr, OsStr, c_char, c_int, c_uint};

use libloading::Library;

use super::say_once;
use crate::{Error, Result};

pub const LIBRARY: &str = "libnccl.so.2";

/// `ncclResult_t`.
pub type Status = c_int;
pub const SUCCESS: Status = 0;
pub const CUDA_ERROR: Status = 1;
pub const INTERNAL_ERROR: Status = 3;
pub const INVALID_USAGE: Status = 5;
pub const REMOTE_ERROR: Status = 6;
pub const IN_PROGRESS: Status = 7;

pub const F32: c_int = 7;
pub const BF16: c_int = 9;
pub const SUM: c_int = 0;
pub const NO_COLOR: c_int = -1;
pub const SHRINK_ABORT: c_int = 1;
/// Of a configuration's field.
const UNSET: c_int = c_int::MIN;

/// A pointer that is only passed on: a buffer, a stream or a window.
pub type Address = usize;
/// `ncclComm_t`.
pub type Comm = Address;

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The start of `ncclConfig_t`, which only ever grows.
#[repr(C)]
pub struct Config {
    size: usize,
    _magic_and_version: [c_uint; 2],
    _blocking_cluster_and_min_ctas: [c_int; 3],
    max_ctas: c_int,
    _network: Address,
}

impl Config {
    /// As release 2.17 has it.
    pub(crate) fn capped(max_blocks: u32) -> Self {
        Self {
            size: size_of::<Self>(),
            _magic_and_version: [0xcafe_beef, 21700],
            _blocking_cluster_and_min_ctas: [UNSET; 3],
            max_ctas: max_blocks as c_int,
            _network: 0,
        }
    }

    /// # Safety
    /// It must be null, or NCCL's of any release.
    pub unsafe fn max_blocks(config: *const Self) -> Option<u32> {
        // SAFETY: every release's starts with its size.
        let has_field = !config.is_null() && unsafe { (*config).size } >= size_of::<Self>();
        // SAFETY: it is that long.
        has_field.then(|| unsafe { (*config).max_ctas }).and_then(|most| most.try_into().ok()).filter(|&most| most > 0)
    }
}

/// `ncclCollConfig_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CallConfig {
    size: usize,
    _magic_and_version: [c_uint; 2],
    extensions: Address,
    ctas: [c_int; 4],
    algorithms: Address,
    _forces_algorithms: c_int,
    cta_policy: c_int,
    _profiler_tag: u64,
    launch_event: Address,
}

impl CallConfig {
    /// A copy, if it asks for nothing that only NCCL can do.
    ///
    /// # Safety
    /// It must be NCCL's of any release.
    pub unsafe fn if_plain(config: *const Self) -> Option<Self> {
        // SAFETY: every release's starts with its size.
        let size = Some(unsafe { (*config).size }).filter(|&size| size <= size_of::<Self>())?;
        // SAFETY: it has only numbers, and no more bytes are copied than either side has.
        let own = unsafe {
            let mut own: Self = std::mem::zeroed();
            config.cast::<u8>().copy_to_nonoverlapping((&raw mut own).cast(), size);
            own
        };
        let has_pointers = own.extensions | own.algorithms | own.launch_event != 0;
        (!has_pointers && own.ctas == [UNSET; 4] && own.cta_policy == UNSET).then_some(own)
    }
}

macro_rules! functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        /// A function that this release lacks gives `INVALID_USAGE`.
        #[allow(non_snake_case)]
        pub struct Nccl {
            error_string: unsafe extern "C" fn(Status) -> *const c_char,
            last_error: unsafe extern "C" fn(Comm) -> *const c_char,
            $($name: Option<unsafe extern "C" fn($($type),*) -> Status>,)*
        }

        #[allow(non_snake_case, clippy::too_many_arguments, clippy::missing_safety_doc, reason = "they are NCCL's")]
        impl Nccl {
            fn find_in(library: &'static Library) -> Option<Self> {
                // SAFETY: each has the type that NCCL documents, and the library stays loaded.
                unsafe {
                    Some(Self {
                        error_string: *library.get("ncclGetErrorString").ok()?,
                        last_error: *library.get("ncclGetLastError").ok()?,
                        $($name: library.get(stringify!($name)).ok().map(|found| *found),)*
                    })
                }
            }

            $(#[inline]
            pub unsafe fn $name(&self, $($parameter: $type),*) -> Status {
                // SAFETY: the caller keeps NCCL's terms.
                self.$name.map_or_else(|| lacks(stringify!($name)), |found| unsafe { found($($parameter),*) })
            })*
        }
    };
}

functions! {
    ncclGetVersion(version: *mut c_int);
    ncclGetUniqueId(id: *mut UniqueId);
    ncclCommInitRank(made: *mut Comm, size: c_int, id: UniqueId, rank: c_int);
    ncclCommInitRankConfig(made: *mut Comm, size: c_int, id: UniqueId, rank: c_int, config: *const Config);
    ncclCommInitRankScalable(made: *mut Comm, size: c_int, rank: c_int, count: c_int, ids: *const UniqueId, config: *const Config);
    ncclCommInitAll(made: *mut Comm, size: c_int, gpus: *const c_int);
    ncclCommSplit(comm: Comm, color: c_int, key: c_int, made: *mut Comm, config: *const Config);
    ncclCommShrink(comm: Comm, excluded: *const c_int, count: c_int, made: *mut Comm, config: *const Config, flags: c_int);
    ncclCommCount(comm: Comm, size: *mut c_int);
    ncclCommUserRank(comm: Comm, rank: *mut c_int);
    ncclCommCuDevice(comm: Comm, gpu: *mut c_int);
    ncclCommGetAsyncError(comm: Comm, state: *mut Status);
    ncclCommWindowRegister(comm: Comm, buffer: Address, bytes: usize, window: Address, flags: c_int);
    ncclCommRevoke(comm: Comm, flags: c_int);
    ncclCommAbort(comm: Comm);
    ncclCommDestroy(comm: Comm);
    ncclGroupStart();
    ncclGroupEnd();
    ncclGroupSimulateEnd(report: Address);
    ncclSend(from: Address, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Address);
    ncclRecv(to: Address, count: usize, dtype: c_int, peer: c_int, comm: Comm, stream: Address);
    ncclAllReduce(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Address);
    ncclAllGather(from: Address, to: Address, count: usize, dtype: c_int, comm: Comm, stream: Address);
    ncclReduceScatter(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Address);
    ncclBroadcast(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address);
    ncclReduce(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Address);
    ncclAlltoAll(from: Address, to: Address, count: usize, dtype: c_int, comm: Comm, stream: Address);
    ncclGather(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address);
    ncclScatter(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address);
    ncclAllReduceConfig(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclAllGatherConfig(from: Address, to: Address, count: usize, dtype: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclReduceScatterConfig(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclBroadcastConfig(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclReduceConfig(from: Address, to: Address, count: usize, dtype: c_int, op: c_int, root: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclAlltoAllConfig(from: Address, to: Address, count: usize, dtype: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclGatherConfig(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address, config: *const CallConfig);
    ncclScatterConfig(from: Address, to: Address, count: usize, dtype: c_int, root: c_int, comm: Comm, stream: Address, config: *const CallConfig);
}

#[cold]
fn lacks(function: &str) -> Status {
    say_once(format_args!("the program has called {function}, and this release of NCCL has none"));
    INVALID_USAGE
}

impl Nccl {
    /// It is never unloaded, since its threads may run until the process ends.
    pub fn open(file: &OsStr) -> Result<Self> {
        // SAFETY: loading it runs only its own initialisers.
        let library = unsafe { Library::new(file) };
        let library = library.map_err(|error| Error::invalid(error.source().unwrap_or(&error).to_string()))?;
        Self::find_in(Box::leak(Box::new(library)))
            .ok_or_else(|| Error::invalid(format!("{} is not NCCL 2.13 or later", file.display())))
    }

    pub fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: `code` outlives the call.
        unsafe { self.ncclGetVersion(&mut code) };
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    }

    pub(crate) fn has_all_to_all(&self) -> bool {
        self.ncclAlltoAll.is_some()
    }

    /// A string that NCCL keeps.
    pub fn last_error(&self) -> *const c_char {
        // SAFETY: it ignores its communicator.
        unsafe { (self.last_error)(0) }
    }

    /// How the communicator's last call, which may not have blocked, has gone so far.
    ///
    /// # Safety
    /// It must be alive.
    pub unsafe fn state_of(&self, comm: Comm) -> Status {
        let mut state = SUCCESS;
        // SAFETY: the caller's promise, and `state` outlives the call.
        let status = unsafe { self.ncclCommGetAsyncError(comm, &mut state) };
        if status == SUCCESS { state } else { status }
    }

    pub(crate) fn outcome(&self, function: &str, status: Status) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: both give null or a static string.
        let texts = unsafe {
            [(self.error_string)(status), self.last_error()]
                .map(|text| text.as_ref().map(|text| CStr::from_ptr(text).to_string_lossy()).unwrap_or_default())
        };
        let words: Vec<_> = texts.iter().flat_map(|text| text.split_whitespace()).collect();
        Err(Error::invalid(format!("{function} failed: {}", words.join(" "))))
    }
}
