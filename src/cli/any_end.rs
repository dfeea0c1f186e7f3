//! An end with any driver behind the same blocking calls, so that one check runs on every pairing.

use std::time::Duration;

use super::Outcome;
use super::toolbox::Toolbox;
use crate::dynamic::{self, Driven};
use crate::{Consumer, Header, Producer, StreamOptions, Wait};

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

    fn on(self, tools: Option<&Toolbox>) -> Outcome<dynamic::Drive> {
        let gpu = || tools.map(|tools| tools.gpu).ok_or(NO_TOOLS);
        Ok(match self {
            Self::Cpu => dynamic::Drive::Cpu,
            Self::Spin => dynamic::Drive::Stream(gpu()?, StreamOptions::new().wait(Wait::Spin)),
            Self::Park => dynamic::Drive::Stream(gpu()?, StreamOptions::new().wait(Wait::Park)),
            Self::Kernel => dynamic::Drive::Kernel(gpu()?),
        })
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

pub struct Blocking<'a, End> {
    pub end: End,
    pub tools: Option<&'a Toolbox>,
    timeout: Duration,
}

pub type AnyProducer<'a> = Blocking<'a, dynamic::Producer>;

impl<'a> AnyProducer<'a> {
    pub fn new(end: Producer, drive: Drive, tools: Option<&'a Toolbox>, timeout: Duration) -> Outcome<Self> {
        let mut end = dynamic::Producer::new(end, drive.on(tools)?)?;
        end.set_timeout(timeout);
        Ok(Self { end, tools, timeout })
    }

    /// A `tag` of zero is none.
    pub fn send(&mut self, payload: &[u8], tag: u64) -> Outcome {
        let header = if tag == 0 { Header::bytes(payload.len()) } else { Header::bytes(payload.len()).with_tag(tag) };
        let upload = |tools: &Toolbox| -> Outcome<_> {
            let mut buffer = tools.alloc(payload.len())?;
            tools.stream.memcpy_htod(payload, &mut buffer)?;
            Ok(buffer)
        };
        match (&mut self.end, self.tools.ok_or(NO_TOOLS)) {
            (Driven::Cpu(end), _) if tag == 0 => end.send(payload, self.timeout)?,
            (Driven::Cpu(end), _) => end.send_with(&header, &[payload], self.timeout)?,
            (Driven::Stream(end), tools) => {
                let tools = tools?;
                end.send_with(&tools.stream, &header, &[&upload(tools)?.slice(..payload.len())])?;
                end.synchronize()?;
            }
            (Driven::Kernel(end), tools) => {
                let tools = tools?;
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
        self.end.close(timeout)
    }
}

pub type AnyConsumer<'a> = Blocking<'a, dynamic::Consumer>;

impl<'a> AnyConsumer<'a> {
    pub fn new(end: Consumer, drive: Drive, tools: Option<&'a Toolbox>, timeout: Duration) -> Outcome<Self> {
        let mut end = dynamic::Consumer::new(end, drive.on(tools)?)?;
        end.set_timeout(timeout);
        Ok(Self { end, tools, timeout })
    }

    /// Receives a message of exactly `bytes`.
    pub fn recv(&mut self, bytes: usize) -> Outcome<Vec<u8>> {
        let mut payload = vec![0; bytes];
        match (&mut self.end, self.tools.ok_or(NO_TOOLS)) {
            (Driven::Cpu(end), _) => _ = end.recv_into(&mut payload, self.timeout)?,
            (Driven::Stream(end), tools) => {
                let tools = tools?;
                let mut buffer = tools.alloc(bytes)?;
                end.recv_into(&tools.stream, &mut buffer.slice_mut(..bytes))?;
                end.synchronize()?;
                tools.stream.memcpy_dtoh(&buffer.slice(..bytes), &mut payload)?;
            }
            (Driven::Kernel(end), tools) => {
                let tools = tools?;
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
