//! A group on the CPU or on a GPU's streams. On the CPU every `stream` argument is ignored.

use std::sync::Arc;
use std::time::Duration;

use crate::group::{ByPeer, Collective, DeviceCollectives, HostCollectives, Member, Mesh, RmsNorm, Span};
use crate::stream::{Capture, FailureHold};
use crate::{Channel, Error, Gpu, RawBuffer, RawStream, Result, StreamGroup, Wait};

pub struct Group {
    driver: Driver,
}

enum Driver {
    Cpu(crate::Group),
    Stream(Box<StreamGroup>),
}

/// By rank. This rank has none.
type Channels = Vec<Option<Channel>>;

impl Group {
    /// A group on the CPU that has `send` and `recv`.
    pub fn join(name: &str, rank: usize, size: usize, timeout: Duration) -> Result<Self> {
        Ok(Self { driver: Driver::Cpu(crate::Group::join(name, rank, size, timeout)?) })
    }

    /// For a caller that drives any channels itself, and says whether the group holds its stream. The
    /// group has no `send` and `recv`. All ranks must agree on `with_channels`.
    pub fn join_paced(
        member: Member,
        gpu: Option<Gpu>,
        with_channels: bool,
        timeout: Duration,
    ) -> Result<(Self, Channels)> {
        Self::paced_on(Mesh::connect(member, timeout)?, gpu, with_channels, timeout)
    }

    fn paced_on(mesh: Mesh, gpu: Option<Gpu>, with_channels: bool, timeout: Duration) -> Result<(Self, Channels)> {
        let mut host = HostCollectives::on(mesh, timeout)?;
        let make_channels = || (with_channels && gpu.is_none()).then(|| host.make_channels(timeout)).transpose();
        let channels = host.mesh.finish_set_up(timeout, make_channels)?;
        let none = ByPeer::none(host.mesh.member());
        let (driver, channels) = match gpu {
            Some(gpu) => paced_on_gpu(&mut host, gpu, with_channels, timeout)?,
            None => (Driver::Cpu(crate::Group::without_channels(host)), channels),
        };
        Ok((Self { driver }, channels.unwrap_or(none).0))
    }

    /// For a group from `join` or `for_streams`.
    pub fn shrink(&mut self, stalled: &[usize], timeout: Duration) -> Result<Self> {
        let driver = match &mut self.driver {
            Driver::Cpu(group) => Driver::Cpu(group.shrink_without(stalled, timeout)?),
            Driver::Stream(group) => Driver::Stream(group.shrink_without(stalled, timeout)?.into()),
        };
        Ok(Self { driver })
    }

    /// For a group from `join_paced`, after `Mesh::end_for_shrink`. Its channels must have been aborted since.
    pub fn shrink_paced(&mut self, stalled: &[usize], timeout: Duration) -> Result<(Self, Channels)> {
        let (completed, gpu) = match &mut self.driver {
            Driver::Cpu(group) => (group.collectives.completed, None),
            Driver::Stream(group) => (group.collectives.count_completed()?, Some(group.collectives.order.gpu)),
        };
        self.mesh().shrink(stalled, completed, timeout, |mesh| Self::paced_on(mesh, gpu, true, timeout))
    }

    /// A paced group on the CPU, with no channels, of the survivors of a mesh whose own group may have gone.
    pub fn of_survivors(mesh: &Mesh, stalled: &[usize], timeout: Duration) -> Result<Self> {
        mesh.end_for_shrink(stalled)?;
        Ok(mesh.shrink(stalled, 0, timeout, |mesh| Self::paced_on(mesh, None, false, timeout))?.0)
    }

    /// A paced group on a GPU, with no channels, over the connections of `mesh`. Every rank calls it, while other
    /// threads may run collectives on that mesh.
    pub fn join_beside(mesh: &Mesh, gpu: Gpu, timeout: Duration) -> Result<Self> {
        let mut host = HostCollectives::on(mesh.duplicate("-gpu", timeout)?, timeout)?;
        host.mesh.finish_set_up(timeout, || Ok(()))?;
        Ok(Self { driver: paced_on_gpu(&mut host, gpu, false, timeout)?.0 })
    }

    /// A group of the same ranks on a GPU, over the same connections. It is a collective.
    pub fn for_streams(&mut self, gpu: Gpu, timeout: Duration) -> Result<Self> {
        let driver = match &mut self.driver {
            Driver::Cpu(group) => Driver::Stream(group.for_streams(&gpu, timeout)?.into()),
            Driver::Stream(_) => return Err(Error::invalid("this group is on a GPU already")),
        };
        Ok(Self { driver })
    }

    #[inline]
    pub fn mesh(&self) -> &Mesh {
        match &self.driver {
            Driver::Cpu(group) => &group.collectives.mesh,
            Driver::Stream(group) => &group.collectives.mesh,
        }
    }

    #[inline]
    pub fn rank(&self) -> usize {
        self.mesh().member().rank
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.mesh().member().size
    }

    #[inline]
    pub fn is_on_gpu(&self) -> bool {
        matches!(self.driver, Driver::Stream(_))
    }

    /// For `what`, which only a group on the CPU has.
    pub fn on_cpu(&mut self, what: &str) -> Result<&mut crate::Group> {
        match &mut self.driver {
            Driver::Cpu(group) => Ok(group),
            Driver::Stream(_) => {
                Err(Error::invalid(format!("{what} needs a group on the CPU, and this one is on a GPU")))
            }
        }
    }

    pub fn hold_on_failure(&mut self) -> Result<()> {
        match &mut self.driver {
            Driver::Cpu(_) => Err(Error::invalid("only a group on a GPU has a stream to hold")),
            Driver::Stream(group) => group.hold_on_failure(),
        }
    }

    /// On the CPU it changes nothing, and says so.
    pub fn register(&mut self, pool: &crate::MemoryPool, timeout: Duration) -> Result<()> {
        let Driver::Stream(group) = &mut self.driver else {
            self.mesh().warn_of_staging("only a group on a GPU can work in the ranks' own buffers");
            return Ok(());
        };
        group.register(pool, timeout)
    }

    /// On a GPU, waits a while until every rank has come to the next collective if `is_before` it, and else until
    /// every rank has launched the last.
    pub fn keep_step(&mut self, is_before: bool) -> Result<()> {
        let Driver::Stream(group) = &mut self.driver else { return Ok(()) };
        group.collectives.step.keep(&group.collectives.mesh, is_before)
    }

    /// Of its collectives.
    pub fn hold(&self) -> Option<Arc<FailureHold>> {
        let Driver::Stream(group) = &self.driver else { return None };
        group.collectives.holding.as_ref().map(|holding| Arc::clone(holding))
    }

    /// On a GPU, how collectives wait, and why.
    pub fn wait_mode(&self) -> Option<(Wait, &'static str)> {
        if let Driver::Stream(group) = &self.driver { Some(group.wait_mode()) } else { None }
    }

    /// `timeout` bounds each wait for another rank, here and in `send` and `recv`.
    ///
    /// # Safety
    /// The spans must be memory of the group's kind. On a GPU they must stay valid until the work has run,
    /// graph replays included.
    #[inline]
    pub unsafe fn run(&mut self, collective: &Collective, stream: &RawStream, timeout: Duration) -> Result<()> {
        match &mut self.driver {
            // SAFETY: the caller's promise.
            Driver::Cpu(group) => unsafe { group.collectives.run(collective, timeout) },
            Driver::Stream(group) => {
                group.collectives.set_timeout(timeout);
                // SAFETY: the caller's promise.
                unsafe { group.collectives.enqueue(stream, Capture::Allowed, collective) }
            }
        }
    }

    /// # Safety
    /// As for `run`.
    #[inline]
    pub unsafe fn run_rms_norm(&mut self, norm: &RmsNorm, stream: &RawStream, timeout: Duration) -> Result<()> {
        match &mut self.driver {
            // SAFETY: the caller's promise.
            Driver::Cpu(group) => unsafe { group.collectives.run_rms_norm(norm, timeout) },
            Driver::Stream(group) => {
                group.collectives.set_timeout(timeout);
                // SAFETY: the caller's promise.
                unsafe { group.collectives.enqueue_rms_norm(stream, Capture::Allowed, norm) }
            }
        }
    }

    /// Ends a call that another library has carried between machines. It fails in `stream`'s order unless the two words
    /// at `verdict` are zero by then. The first says that a rank had failed, and the second that the ranks' calls
    /// differed.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn accept_verdict(&mut self, verdict: Span, stream: &RawStream) -> Result<()> {
        match &mut self.driver {
            _ if verdict.len != 16 || !verdict.address.is_multiple_of(8) => {
                Err(Error::invalid("a verdict is two words"))
            }
            // SAFETY: the caller's promise.
            Driver::Stream(group) => unsafe { group.collectives.enqueue_verdict(stream, verdict.address) },
            // SAFETY: the caller's promise.
            Driver::Cpu(_) => self.mesh().accept_verdict(unsafe { *(verdict.address as *const [u64; 2]) }),
        }
    }

    /// # Safety
    /// As for `run`. On the CPU the address must not be null, even of an empty span.
    pub unsafe fn send(&mut self, to: usize, bytes: Span, stream: &RawStream, timeout: Duration) -> Result<()> {
        match &mut self.driver {
            Driver::Cpu(group) => {
                // SAFETY: the caller's promise.
                group.send(to, unsafe { std::slice::from_raw_parts(bytes.address as *const u8, bytes.len) }, timeout)
            }
            Driver::Stream(group) => {
                group.set_timeout(timeout);
                // SAFETY: the caller's promise.
                group.send(stream, to, &unsafe { RawBuffer::new(bytes.address, bytes.len) })
            }
        }
    }

    /// # Safety
    /// As for `send`.
    pub unsafe fn recv(&mut self, from: usize, bytes: Span, stream: &RawStream, timeout: Duration) -> Result<()> {
        match &mut self.driver {
            Driver::Cpu(group) => {
                // SAFETY: the caller's promise.
                let bytes = unsafe { std::slice::from_raw_parts_mut(bytes.address as *mut u8, bytes.len) };
                group.recv(from, bytes, timeout)
            }
            Driver::Stream(group) => {
                group.set_timeout(timeout);
                // SAFETY: the caller's promise.
                group.recv(stream, from, &mut unsafe { RawBuffer::new(bytes.address, bytes.len) })
            }
        }
    }

    /// The first failure so far. It does not wait for the GPU.
    pub fn check(&self) -> Result<()> {
        match &self.driver {
            Driver::Cpu(group) => group.collectives.mesh.check(),
            Driver::Stream(group) => group.check(),
        }
    }

    /// Waits for the work that is queued on a GPU, and reports its first failure. The CPU queues none.
    pub fn synchronize(&mut self) -> Result<()> {
        if let Driver::Stream(group) = &mut self.driver { group.synchronize() } else { Ok(()) }
    }

    /// Leaves as a failure.
    pub fn abort(self) {
        self.mesh().give_up();
    }
}

fn paced_on_gpu(
    host: &mut HostCollectives,
    gpu: Gpu,
    with_channels: bool,
    timeout: Duration,
) -> Result<(Driver, Option<ByPeer<Channel>>)> {
    let collectives = DeviceCollectives::join(host, gpu, timeout)?;
    let make_channels = || with_channels.then(|| collectives.make_channels(timeout)).transpose();
    let channels = collectives.mesh.finish_set_up(timeout, make_channels)?;
    Ok((Driver::Stream(StreamGroup::without_channels(collectives).into()), channels))
}
