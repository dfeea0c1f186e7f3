use std::fmt;
use std::ops::{Deref, DerefMut};

use crate::{Error, Header, Result};

/// A received message that owns its bytes, which are aligned to 16.
#[derive(Debug, Clone)]
pub struct Message {
    pub(super) header: Header,
    pub(super) payload: Buffer,
}

impl Message {
    /// Room for a payload that `header` describes.
    pub(crate) fn blank(header: Header) -> Result<Self> {
        Ok(Self { payload: Buffer::try_zeroed(header.len())?, header })
    }

    /// Its length, tag, element type and shape.
    pub fn header(&self) -> &Header {
        &self.header
    }
}

impl Deref for Message {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.payload
    }
}

impl DerefMut for Message {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.payload
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

/// Bytes that can be viewed as any element type.
#[derive(Clone)]
pub(super) struct Buffer {
    units: Vec<u128>,
    len: usize,
}

impl Buffer {
    pub fn zeroed(len: usize) -> Self {
        Self { units: vec![0; len.div_ceil(16)], len }
    }

    /// For a length that a peer chose.
    pub fn try_zeroed(len: usize) -> Result<Self> {
        let short =
            |()| Error::OutOfMemory { bytes: len as u64, kind: "host", reason: "the allocator refused them".into() };
        Ok(Self { units: bytemuck::allocation::try_zeroed_vec(len.div_ceil(16)).map_err(short)?, len })
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.units)[..self.len]
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut bytemuck::cast_slice_mut(&mut self.units)[..self.len]
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len)
    }
}
