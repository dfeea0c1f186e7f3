//! What client and server say to each other, whatever carries it.
//!
//! Every message is a [`Frame`] and a row-major f32 matrix that fits one slot. So a message whose
//! header can be seen has arrived whole, and nothing ever has to wait for the rest of one.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use warpring::{DType, Header, RingSpec};

use crate::common::Outcome;

pub const MESSAGE_FLOATS: usize = 1 << 18;
const MOST_WEIGHT_FLOATS: usize = 1 << 28;

pub fn ring_spec() -> RingSpec {
    RingSpec::new().slots(16).slot_bytes(4 * MESSAGE_FLOATS)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// Activations, for the weight under the frame's key.
    Multiply = 1,
    /// Activations, then a weight in pieces, to be kept under the key.
    Store,
    /// Activations, then a weight in pieces, for this request only.
    Plain,
    Piece,
    Product,
    NeedWeight,
    /// This refusal and the next end the connection.
    BadDimensions,
    Malformed,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Frame {
    pub kind: u32,
    pub key: u32,
    pub weight_columns: u64,
    pub rows: u64,
    pub columns: u64,
}

impl Frame {
    pub fn matrix(kind: Kind, rows: usize, columns: usize) -> Self {
        Self { kind: kind as u32, rows: rows as u64, columns: columns as u64, ..Self::default() }
    }

    pub fn empty(kind: Kind) -> Self {
        Self::matrix(kind, 0, 0)
    }

    pub fn request(kind: Kind, key: u32, Dims { m, k, n }: Dims) -> Self {
        Self { key, weight_columns: n as u64, ..Self::matrix(kind, m, k) }
    }

    pub fn kind(&self) -> Option<Kind> {
        use Kind::*;
        let kinds = [Multiply, Store, Plain, Piece, Product, NeedWeight, BadDimensions, Malformed];
        kinds.into_iter().find(|&kind| kind as u32 == self.kind)
    }

    pub fn dims(&self) -> Dims {
        Dims { m: self.rows as usize, k: self.columns as usize, n: self.weight_columns as usize }
    }

    /// The length of the matrix, unless it is too long for a message.
    pub fn floats(&self) -> Option<usize> {
        self.rows.checked_mul(self.columns).map(|floats| floats as usize).filter(|&floats| floats <= MESSAGE_FLOATS)
    }

    /// Where the matrix lies in a buffer, if it begins at `start`.
    pub fn range_from(&self, start: usize) -> Range<usize> {
        start..start + self.floats().unwrap_or(0)
    }

    /// The CPU sees only the header of a message that a stream will receive, so all of the frame goes there.
    pub fn to_header(self) -> Outcome<Header> {
        if self.weight_columns >> 24 != 0 || self.floats().is_none() {
            return Err(format!("{self:?} does not fit a message").into());
        }
        let tag = u64::from(self.kind) << 56 | self.weight_columns << 32 | u64::from(self.key);
        Ok(Header::tensor(DType::F32, &[self.rows as usize, self.columns as usize])?.with_tag(tag))
    }

    /// Anything but a tagged f32 matrix gives a frame of no kind.
    pub fn from_header(header: &Header) -> Self {
        let (Some(DType::F32), Some(&[rows, columns]), Some(tag)) = (header.dtype(), header.shape(), header.tag())
        else {
            return Self::default();
        };
        let (kind, weight_columns, key) = ((tag >> 56) as u32, tag >> 32 & 0xff_ffff, tag as u32);
        Self { kind, key, weight_columns, rows: rows as u64, columns: columns as u64 }
    }
}

/// Activations are `m × k`, the weight is `k × n`, and the product is `m × n`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dims {
    pub m: usize,
    pub k: usize,
    pub n: usize,
}

impl Dims {
    pub fn are_valid(self) -> bool {
        let fits = |rows: usize, columns, most| rows.checked_mul(columns).is_some_and(|all| (1..=most).contains(&all));
        let Self { m, k, n } = self;
        fits(m, k, MESSAGE_FLOATS) && fits(m, n, MESSAGE_FLOATS) && fits(k, n, MOST_WEIGHT_FLOATS)
    }

    /// The messages that carry the weight, each with its start.
    pub fn weight_pieces(self) -> impl Iterator<Item = (Frame, usize)> {
        let floats = self.k * self.n;
        let piece = move |start: usize| (Frame::matrix(Kind::Piece, 1, MESSAGE_FLOATS.min(floats - start)), start);
        (0..floats).step_by(MESSAGE_FLOATS).map(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_widest_request_survives_a_header() {
        let frame = Frame::request(Kind::Store, u32::MAX, Dims { m: 1, k: 3, n: MESSAGE_FLOATS });
        assert_eq!(Frame::from_header(&frame.to_header().unwrap()), frame);
        assert!(Frame { weight_columns: 1 << 24, ..frame }.to_header().is_err());
    }

    #[test]
    fn dimensions_that_wrap_round_to_a_small_size_are_invalid() {
        let wraps = (1 << 63) + 1;
        assert!(!Dims { m: wraps, k: 2, n: 2 }.are_valid());
        assert_eq!(Frame::matrix(Kind::Multiply, wraps, 2).floats(), None);
    }

    #[test]
    fn each_limit_is_inclusive() {
        assert!(Dims { m: 16, k: 1 << 14, n: 1 << 14 }.are_valid());
        assert!(!Dims { m: 17, k: 1 << 14, n: 1 }.are_valid());
        assert!(!Dims { m: 17, k: 1, n: 1 << 14 }.are_valid());
        assert!(!Dims { m: 1, k: 1 << 14, n: (1 << 14) + 1 }.are_valid());
    }
}
