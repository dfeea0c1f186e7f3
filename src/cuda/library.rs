//! Finding the driver's functions. cudarc gives only their types: it would open `libcuda.so`, which may be the toolkit's
//! stub, and it panics on a missing symbol.

use std::ffi::c_void;
use std::sync::OnceLock;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;

use cudarc::driver::sys::CUresult;
use libloading::Library;

pub(super) const DRIVER: &str = "libcuda.so.1";

/// Calls a driver function and gives its status. Needs `unsafe` around it.
macro_rules! status_of {
    (@type $argument:expr) => { _ };
    ($function:ident($($argument:expr),* $(,)?)) => {{
        static FOUND: $crate::cuda::Symbol = $crate::cuda::Symbol::new(stringify!($function));
        let declared: unsafe fn($($crate::cuda::status_of!(@type $argument)),*) -> _ = cudarc::driver::sys::$function;
        match FOUND.typed_as(declared) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND,
        }
    }};
}
pub(crate) use status_of;

/// It is never unloaded.
pub(super) fn driver() -> Option<&'static Library> {
    static OPENED: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: loading the driver's library runs only its own initialisers.
    OPENED.get_or_init(|| unsafe { Library::new(DRIVER) }.ok()).as_ref()
}

pub(super) fn address_in(library: &Library, name: &str) -> Option<*mut c_void> {
    // SAFETY: only its address is taken.
    unsafe { library.get::<*mut c_void>(name.as_bytes()) }.ok().map(|found| *found)
}

/// The folder of the `libcuda.so` that cudarc would open, if that is not the driver.
#[cfg(feature = "cli")]
pub(crate) fn folder_of_stub() -> Option<std::path::PathBuf> {
    let real = address_in(driver()?, "cuInit")?;
    let path = std::env::var_os("LD_LIBRARY_PATH")?;
    let folder = std::env::split_paths(&path).find(|folder| folder.join("libcuda.so").exists())?;
    // SAFETY: cudarc would load it too.
    let other = unsafe { Library::new(folder.join("libcuda.so")) }.ok()?;
    (address_in(&other, "cuInit") != Some(real)).then_some(folder)
}

pub(crate) struct Symbol {
    name: &'static str,
    address: AtomicPtr<c_void>,
}

impl Symbol {
    pub const fn new(name: &'static str) -> Self {
        Self { name, address: AtomicPtr::new(std::ptr::null_mut()) }
    }

    /// # Safety
    /// The driver's function must have the parameters of `_declared`.
    #[inline]
    pub unsafe fn typed_as<F: Signature>(&self, _declared: F) -> Option<F::InC> {
        // SAFETY: the caller's promise.
        unsafe { self.get() }
    }

    /// # Safety
    /// `F` must be a pointer to such a function as the driver's.
    #[inline]
    pub unsafe fn get<F>(&self) -> Option<F> {
        let address = Some(self.address.load(Relaxed)).filter(|address| !address.is_null()).or_else(|| self.find())?;
        // SAFETY: the caller's promise.
        Some(unsafe { std::mem::transmute_copy(&address) })
    }

    #[cold]
    fn find(&self) -> Option<*mut c_void> {
        address_in(driver()?, self.name).inspect(|&address| self.address.store(address, Relaxed))
    }
}

pub(crate) trait Signature {
    type InC;
}

/// For this many parameters, and for fewer.
macro_rules! signatures {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Signature for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type InC = unsafe extern "C" fn($($first, $($rest),*)?) -> CUresult;
        }
        $(signatures!($($rest)*);)?
    };
}
signatures!(A B C D E F G H I J K);
