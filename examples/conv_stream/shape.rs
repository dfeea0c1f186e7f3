//! The sizes of a frame and of a message.

use std::fmt;
use std::str::FromStr;

use warpring::{DType, Header};

use crate::common::Outcome;

pub const TAPS: usize = 9;
/// Keeps every index in the kernels within 32 bits.
const MOST_MESSAGE_BYTES: usize = 256 << 20;

/// A square NHWC frame. The convolution's result has the same shape.
#[derive(Clone, Copy)]
pub struct Shape {
    pub side: usize,
    pub channels: usize,
}

impl Shape {
    pub const fn new(side: usize, channels: usize) -> Self {
        Self { side, channels }
    }

    pub fn pixels(self) -> usize {
        self.side * self.side
    }

    pub fn values(self) -> usize {
        self.pixels() * self.channels
    }

    pub fn bytes(self) -> usize {
        2 * self.values()
    }

    /// The terms in one output's sum.
    pub fn depth(self) -> usize {
        TAPS * self.channels
    }

    pub fn flop(self) -> f64 {
        2.0 * self.values() as f64 * self.depth() as f64
    }

    /// The compiler options that give a kernel this shape.
    pub fn defines(self) -> Vec<String> {
        vec![format!("-DSIDE={}", self.side), format!("-DCHANNELS={}", self.channels)]
    }
}

impl FromStr for Shape {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('x').and_then(|(side, channels)| side.parse().ok().zip(channels.parse().ok()));
        let (side, channels) = numbers.ok_or("expected a side and a number of channels, such as 64x320")?;
        if !(16..=2048).contains(&side) || side % 16 != 0 {
            return Err("the side must be a multiple of 16, from 16 to 2048");
        }
        if !(32..=2048).contains(&channels) || channels % 32 != 0 {
            return Err("the channels must be a multiple of 32, from 32 to 2048");
        }
        Ok(Self { side, channels })
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}x{}", self.side, self.channels))
    }
}

/// The frames of one message.
#[derive(Clone, Copy)]
pub struct Batch {
    pub shape: Shape,
    pub frames: usize,
}

impl Batch {
    pub fn new(shape: Shape, frames: usize) -> Outcome<Self> {
        if frames * shape.bytes() > MOST_MESSAGE_BYTES {
            return Err(format!("a batch of {frames} at {shape} is over {} MiB", MOST_MESSAGE_BYTES >> 20).into());
        }
        Ok(Self { shape, frames })
    }

    pub fn values(self) -> usize {
        self.frames * self.shape.values()
    }

    pub fn bytes(self) -> usize {
        2 * self.values()
    }

    pub fn header(self) -> warpring::Result<Header> {
        Header::tensor(DType::F16, &[self.frames, self.shape.side, self.shape.side, self.shape.channels])
    }
}
