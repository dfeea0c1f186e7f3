//! A C handle keeps its address while Rust's ends change type, so it holds one of them at a time.

use std::mem;

use crate::status::{Failure, Result, invalid};

pub(crate) enum End<Cpu, Stream, Kernel> {
    Cpu(Cpu),
    Stream(Stream),
    Kernel(Kernel),
    /// Closed, aborted, or lost in a failed hand-over.
    Over,
}

impl<Cpu, Stream, Kernel> End<Cpu, Stream, Kernel> {
    #[inline]
    pub(crate) fn cpu(&mut self) -> Result<&mut Cpu> {
        match self {
            Self::Cpu(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    #[inline]
    pub(crate) fn stream(&mut self) -> Result<&mut Stream> {
        match self {
            Self::Stream(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    pub(crate) fn kernel(&mut self) -> Result<&mut Kernel> {
        match self {
            Self::Kernel(end) => Ok(end),
            other => Err(other.refusal()),
        }
    }

    pub(crate) fn take(&mut self) -> Self {
        mem::replace(self, Self::Over)
    }

    /// Replaces a CPU end with what `convert` makes of it.
    pub(crate) fn hand_over(&mut self, convert: impl FnOnce(Cpu) -> warpring::Result<Self>) -> Result {
        match self.take() {
            Self::Cpu(end) => *self = convert(end)?,
            other => return Err(self.put_back(other)),
        }
        Ok(())
    }

    /// Undoes a `take` that found an end which the call does not suit.
    pub(crate) fn put_back(&mut self, end: Self) -> Failure {
        *self = end;
        self.refusal()
    }

    #[cold]
    pub(crate) fn refusal(&self) -> Failure {
        invalid(match self {
            Self::Cpu(_) => "this call does not suit an end that the CPU drives",
            Self::Stream(_) => "this call does not suit an end that was handed to streams",
            Self::Kernel(_) => "this call does not suit an end that was handed to kernels",
            Self::Over => "this end is over, and can only be freed",
        })
    }
}
