//! A C handle keeps its address while its end changes driver, or is over.

use warpring::bindings::Driven;

use crate::status::{Failure, Result, invalid};

/// `None` once closed, aborted, or lost in a failed hand-over.
pub(crate) struct EndCell<End>(pub Option<End>);

#[cold]
fn over() -> Failure {
    invalid("this end is over, and can only be freed")
}

impl<Cpu, Stream, Kernel> EndCell<Driven<Cpu, Stream, Kernel>> {
    #[inline]
    pub(crate) fn get(&mut self) -> Result<&mut Driven<Cpu, Stream, Kernel>> {
        self.0.as_mut().ok_or_else(over)
    }

    #[inline]
    pub(crate) fn cpu(&mut self) -> Result<&mut Cpu> {
        Ok(self.get()?.cpu()?)
    }

    #[inline]
    pub(crate) fn stream(&mut self) -> Result<&mut Stream> {
        Ok(self.get()?.stream()?)
    }

    pub(crate) fn kernel(&mut self) -> Result<&mut Kernel> {
        Ok(self.get()?.kernel()?)
    }

    pub(crate) fn take(&mut self) -> Result<Driven<Cpu, Stream, Kernel>> {
        self.0.take().ok_or_else(over)
    }

    /// Replaces a CPU end with what `convert` makes of it.
    pub(crate) fn hand_over(
        &mut self,
        convert: impl FnOnce(Cpu) -> warpring::Result<Driven<Cpu, Stream, Kernel>>,
    ) -> Result {
        self.cpu()?;
        if let Driven::Cpu(end) = self.take()? {
            self.0 = Some(convert(end)?);
        }
        Ok(())
    }
}
