//! An end with any driver behind the same blocking calls, so that one check runs on every pairing.

use std::time::Duration;

use super::Outcome;
use super::toolbox::Toolbox;
use crate::{
    Consumer, Header, KernelConsumer, KernelProducer, Producer, StreamConsumer, StreamOptions, StreamProducer, Wait,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Drive {
    Cpu,
    Spin,
    Park,
    Kernel,
}

impl Drive {
    pub const ALL: [Self; 4] = [Self::Cpu, Self::Spin, Self::Park, Self::Kernel];

    pub fn name(self) -> &'static str {
        ["cpu", "stream-spin", "stream-park", "kernel"][self as usize]
    }

    fn options(self, timeout: Duration) -> StreamOptions {
        StreamOptions::new().wait(if self == Self::Park { Wait::Park } else { Wait::Spin }).timeout(timeout)
    }
}

/// A thread, a warp or a block, so that a sweep of sizes uses all three.
fn group_for(bytes: usize) -> (u32, u32) {
    (
        1,
        if bytes <= 16 {
            [1, 32, 96][bytes % 3]
        } else if bytes < 200 {
            1
        } else if bytes < 5000 {
            32
        } else {
            256
        },
    )
}

const NO_TOOLS: &str = "only a CPU end works without a GPU";

pub enum AnyProducer<'a> {
    Cpu(Producer, Duration),
    Stream(Box<StreamProducer>, &'a Toolbox),
    Kernel(KernelProducer, &'a Toolbox),
}

impl<'a> AnyProducer<'a> {
    pub fn new(end: Producer, drive: Drive, tools: Option<&'a Toolbox>, timeout: Duration) -> Outcome<Self> {
        Ok(match (drive, tools.ok_or(NO_TOOLS)) {
            (Drive::Cpu, _) => Self::Cpu(end, timeout),
            (Drive::Kernel, tools) => {
                let mut end = end.for_kernels(&tools?.gpu)?;
                end.set_timeout(timeout);
                Self::Kernel(end, tools?)
            }
            (_, tools) => Self::Stream(end.for_streams_with(&tools?.gpu, drive.options(timeout))?.into(), tools?),
        })
    }

    /// A `tag` of zero is none.
    pub fn send(&mut self, payload: &[u8], tag: u64) -> Outcome {
        let header = if tag == 0 { Header::bytes(payload.len()) } else { Header::bytes(payload.len()).with_tag(tag) };
        let upload = |tools: &Toolbox| -> Outcome<_> {
            let mut buffer = tools.alloc(payload.len())?;
            tools.stream.memcpy_htod(payload, &mut buffer)?;
            Ok(buffer)
        };
        match self {
            Self::Cpu(end, timeout) if tag == 0 => end.send(payload, *timeout)?,
            Self::Cpu(end, timeout) => end.send_with(&header, &[payload], *timeout)?,
            Self::Stream(end, tools) => {
                end.send_with(&tools.stream, &header, &[&upload(tools)?.slice(..payload.len())])?;
                end.synchronize()?;
            }
            Self::Kernel(end, tools) => {
                let buffer = upload(tools)?;
                let words = [tools.address(&buffer), payload.len() as u64, tag];
                // SAFETY: those are its parameters, and the buffer lives until the stream is idle.
                unsafe { tools.launch("send_one", group_for(payload.len()), &[end.config()], &words) }?;
                tools.stream.synchronize()?;
                end.check()?;
            }
        }
        Ok(())
    }

    pub fn close(self, timeout: Duration) -> crate::Result<()> {
        match self {
            Self::Cpu(end, _) => end.close(timeout),
            Self::Stream(end, _) => end.close(timeout),
            Self::Kernel(end, _) => end.close(timeout),
        }
    }
}

pub enum AnyConsumer<'a> {
    Cpu(Consumer, Duration),
    Stream(Box<StreamConsumer>, &'a Toolbox),
    Kernel(KernelConsumer, &'a Toolbox),
}

impl<'a> AnyConsumer<'a> {
    pub fn new(end: Consumer, drive: Drive, tools: Option<&'a Toolbox>, timeout: Duration) -> Outcome<Self> {
        Ok(match (drive, tools.ok_or(NO_TOOLS)) {
            (Drive::Cpu, _) => Self::Cpu(end, timeout),
            (Drive::Kernel, tools) => {
                let mut end = end.for_kernels(&tools?.gpu)?;
                end.set_timeout(timeout);
                Self::Kernel(end, tools?)
            }
            (_, tools) => Self::Stream(end.for_streams_with(&tools?.gpu, drive.options(timeout))?.into(), tools?),
        })
    }

    /// Receives a message of exactly `bytes`.
    pub fn recv(&mut self, bytes: usize) -> Outcome<Vec<u8>> {
        let mut payload = vec![0; bytes];
        match self {
            Self::Cpu(end, timeout) => _ = end.recv_into(&mut payload, *timeout)?,
            Self::Stream(end, tools) => {
                let mut buffer = tools.alloc(bytes)?;
                end.recv_into(&tools.stream, &mut buffer.slice_mut(..bytes))?;
                end.synchronize()?;
                tools.stream.memcpy_dtoh(&buffer.slice(..bytes), &mut payload)?;
            }
            Self::Kernel(end, tools) => {
                let buffer = tools.alloc(bytes)?;
                // SAFETY: those are its parameters, and the buffer lives until the stream is idle.
                unsafe {
                    tools.launch("recv_one", group_for(bytes), &[end.config()], &[tools.address(&buffer), bytes as u64])
                }?;
                tools.stream.synchronize()?;
                end.check()?;
                tools.stream.memcpy_dtoh(&buffer.slice(..bytes), &mut payload)?;
            }
        }
        Ok(payload)
    }
}
