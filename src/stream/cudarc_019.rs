//! Stream calls on cudarc 0.19's types. cudarc's own events keep a buffer alive in stream order.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceRepr, DeviceSlice, SyncOnDrop,
};

use super::buffers::sealed::{self, Phase};
use super::{AsStream, Source, Target};
use crate::{DType, RingConfig};

// SAFETY: it is `repr(C)` plain data with the layout of `warpring::RingConfig`.
unsafe impl DeviceRepr for RingConfig {}

mod element {
    pub trait Sealed {
        const DTYPE: Option<crate::DType>;
    }
}

/// What a cudarc buffer may hold: a float, `half::f16`, `half::bf16`, or an integer. A `u8` buffer is
/// plain bytes, so bool and fp8 data goes in one, with a [`Header`](crate::Header) that names the type.
pub trait Element: element::Sealed {}

macro_rules! elements {
    ($($type:ty => $dtype:expr),*) => {$(
        impl Element for $type {}
        impl element::Sealed for $type {
            const DTYPE: Option<DType> = $dtype;
        }
    )*};
}

elements!(
    u8 => None, u16 => Some(DType::U16), u32 => Some(DType::U32), u64 => Some(DType::U64),
    i8 => Some(DType::I8), i16 => Some(DType::I16), i32 => Some(DType::I32), i64 => Some(DType::I64),
    half::f16 => Some(DType::F16), half::bf16 => Some(DType::BF16), f32 => Some(DType::F32), f64 => Some(DType::F64)
);

impl AsStream for Arc<CudaStream> {}

impl sealed::Stream for Arc<CudaStream> {
    fn handle(&self) -> *mut c_void {
        self.cu_stream().cast()
    }

    fn context(&self) -> Option<*mut c_void> {
        Some(CudaStream::context(self).cu_ctx().cast())
    }

    fn keep_alive(&self) -> Option<Arc<dyn Any + Send + Sync>> {
        Some(self.clone())
    }

    fn cudarc(&self) -> Option<&CudaStream> {
        Some(self)
    }
}

fn tracked(stream: &dyn sealed::Stream) -> &CudaStream {
    stream.cudarc().expect("`Order::check_buffers` refuses a cudarc buffer on a raw stream")
}

/// Dropping `record` records an event, which is wanted only after the launch.
fn address((address, record): (u64, SyncOnDrop), phase: Phase) -> u64 {
    if phase == Phase::Before {
        std::mem::forget(record);
    }
    address
}

macro_rules! sources {
    ($($type:ty),*) => {$(
        impl<T: Element> Source for $type {}
        impl<T: Element> sealed::Buffer for $type {
            fn bytes(&self) -> usize {
                self.num_bytes()
            }

            fn dtype(&self) -> Option<DType> {
                T::DTYPE
            }

            fn context(&self) -> Option<*mut c_void> {
                Some(self.stream().context().cu_ctx().cast())
            }

            fn read_on(&self, stream: &dyn sealed::Stream, phase: Phase) -> u64 {
                address(self.device_ptr(tracked(stream)), phase)
            }
        }
    )*};
}

macro_rules! targets {
    ($($type:ty),*) => {$(
        impl<T: Element> Target for $type {}
        impl<T: Element> sealed::BufferMut for $type {
            fn write_on(&mut self, stream: &dyn sealed::Stream, phase: Phase) -> u64 {
                address(self.device_ptr_mut(tracked(stream)), phase)
            }
        }
    )*};
}

sources!(CudaSlice<T>, CudaView<'_, T>, CudaViewMut<'_, T>);
targets!(CudaSlice<T>, CudaViewMut<'_, T>);
