//! How an item lies in a queue's file.
//!
//! Each *large* part of its message has a segment to itself. The *body* lists those, and then holds the message's other
//! bytes. A node and a description come first, and a short body follows them in their segment.

use bytemuck::{Pod, Zeroable};

use super::list::Node;
use crate::layout::Label;

/// A part or a body from this size has its own segment.
pub(super) const LARGE_BYTES: usize = 64 << 10;

pub(super) const DESCRIPTION_AT: usize = size_of::<Node<u64>>();
pub(super) const BODY_AT: usize = DESCRIPTION_AT + size_of::<Description>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Description {
    pub label: Label,
    pub large_parts: usize,
    pub body_segment: usize,
    pub body_offset: usize,
    pub is_lent: u32,
    pub has_payloads: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct LargePart {
    /// Where it starts and ends in the message.
    pub start: usize,
    pub end: usize,
    pub segment: usize,
    /// The bytes of this and the earlier large parts, which the body lacks.
    pub skipped: usize,
}
