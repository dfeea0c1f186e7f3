use crate::memory::{MappingGuard, Part};
use crate::{Error, Gpu, Lease, Result, StreamOptions};

/// What is to drive an end.
#[derive(Clone, Copy)]
pub enum Drive {
    Cpu,
    Stream(Gpu, StreamOptions),
    Kernel(Gpu),
}

/// One of an end's three types.
pub enum Driven<Cpu, Stream, Kernel> {
    Cpu(Cpu),
    Stream(Box<Stream>),
    Kernel(Box<Kernel>),
}

impl<Cpu, Stream, Kernel> Driven<Cpu, Stream, Kernel> {
    #[inline]
    pub fn cpu(&mut self) -> Result<&mut Cpu> {
        match self {
            Self::Cpu(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    #[inline]
    pub fn stream(&mut self) -> Result<&mut Stream> {
        match self {
            Self::Stream(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    pub fn kernel(&mut self) -> Result<&mut Kernel> {
        match self {
            Self::Kernel(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    /// For a call that needs another driver.
    #[cold]
    pub fn refusal(&self) -> Error {
        Error::invalid(match self {
            Self::Cpu(_) => "this call does not suit an end that the CPU drives",
            Self::Stream(_) => "this call does not suit an end that was handed to streams",
            Self::Kernel(_) => "this call does not suit an end that was handed to kernels",
        })
    }
}

/// A slot to use in place.
pub struct Slot {
    pub part: Part,
    /// Keeps the ring mapped, even after the slot has gone to the peer.
    pub guard: MappingGuard,
    /// Of a slot that the CPU has borrowed.
    pub lease: Option<Lease>,
}

/// What both ends do alike.
macro_rules! dynamic_end {
    ($name:ident) => {
        impl $name {
            pub fn new(end: crate::$name, drive: Drive) -> Result<Self> {
                Ok(match drive {
                    Drive::Cpu => Self::Cpu(end),
                    Drive::Stream(gpu, options) => Self::Stream(end.for_streams_with(&gpu, options)?.into()),
                    Drive::Kernel(gpu) => Self::Kernel(end.for_kernels(&gpu)?.into()),
                })
            }

            #[inline]
            fn core(&self) -> &crate::ends::EndCore {
                match self {
                    Self::Cpu(end) => end.core(),
                    Self::Stream(end) => end.device().core(),
                    Self::Kernel(end) => end.device().core(),
                }
            }

            #[inline]
            pub fn info(&self) -> &crate::RingInfo {
                &self.core().memory().info
            }

            /// How long one wait on a GPU may last. A wait on the CPU takes its own timeout.
            #[inline]
            pub fn set_timeout(&mut self, timeout: Duration) {
                match self {
                    Self::Cpu(_) => {}
                    Self::Stream(end) => end.set_timeout(timeout),
                    Self::Kernel(end) => end.set_timeout(timeout),
                }
            }

            /// Call `prepare_for_kernels` first, since a failure here ends the ring.
            pub fn for_kernels(self, gpu: crate::Gpu) -> Result<Self> {
                match self {
                    Self::Cpu(end) => Self::new(end, Drive::Kernel(gpu)),
                    Self::Stream(end) => Ok(Self::Kernel(end.into_kernel_end().into())),
                    Self::Kernel(_) => Ok(self),
                }
            }

            pub fn readiness(&self) -> Result<crate::Readiness> {
                self.core().readiness()
            }

            pub fn wait_mode(&self) -> Option<(crate::Wait, &'static str)> {
                if let Self::Stream(end) = self { Some(end.wait_mode()) } else { None }
            }

            /// Waits for the work that the library has queued, and reports the first failure on the GPU.
            pub fn synchronize(&mut self) -> Result<()> {
                match self {
                    Self::Cpu(_) => Ok(()),
                    Self::Stream(end) => end.synchronize(),
                    Self::Kernel(end) => end.check(),
                }
            }
        }
    };
}
pub(super) use dynamic_end;
