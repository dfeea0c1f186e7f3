use std::fmt;

use bytemuck::Zeroable;

use crate::error::{Id, Title};
use crate::layout::Label;
use crate::{DType, Error, Result, RingInfo, limits};

const DIMS_SHIFT: u32 = 8;
const TAGGED: u64 = 1 << 16;
const KIND_SHIFT: u32 = 24;

/// What a message says about itself: a length, and perhaps a tag, an element type and a shape.
///
/// A receiver passes one to say what it expects. The lengths must be equal. Element types and shapes
/// must be equal if both sides give one. A tag that the receiver gives must be on the message.
///
/// ```
/// use warpring::{DType, Header};
///
/// let header = Header::tensor(DType::F16, &[8, 128])?.with_tag(7);
/// assert_eq!(header.len(), 2048);
/// assert_eq!(header.to_string(), "f16[8, 128] (2048 bytes) with tag 7");
/// # Ok::<(), warpring::Error>(())
/// ```
#[derive(Clone, Copy, Eq)]
pub struct Header(Label);

impl Header {
    /// The kind of a message whose first part is a manifest.
    pub(crate) const CONTAINER: u8 = 1;

    /// Plain bytes.
    #[inline]
    pub fn bytes(len: usize) -> Self {
        Self(Label { length: len as u64, ..Label::zeroed() })
    }

    /// `count` elements with no shape.
    pub fn elements(dtype: DType, count: usize) -> Result<Self> {
        let length = (count as u64).saturating_mul(dtype.size() as u64);
        limits::MESSAGE_BYTES.check(length)?;
        Ok(Self(Label { length, form: dtype as u64, ..Label::zeroed() }))
    }

    /// A dense, row-major tensor of up to 16 dimensions. An empty `shape` is one element.
    pub fn tensor(dtype: DType, shape: &[usize]) -> Result<Self> {
        limits::DIMS.check(shape.len() as u64)?;
        let Self(mut label) = Self::elements(dtype, shape.iter().fold(1, |count, &dim| dim.saturating_mul(count)))?;
        label.form |= (shape.len() as u64 + 1) << DIMS_SHIFT;
        label.shape[..shape.len()].copy_from_slice(bytemuck::cast_slice(shape));
        Ok(Self(label))
    }

    /// The same with a tag, which means whatever the two sides agree on.
    #[must_use]
    pub fn with_tag(mut self, tag: u64) -> Self {
        self.0.form |= TAGGED;
        self.0.tag = tag;
        self
    }

    /// The payload's length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.length as usize
    }

    /// Whether the payload has no bytes.
    pub fn is_empty(&self) -> bool {
        self.0.length == 0
    }

    /// The tag, if there is one.
    pub fn tag(&self) -> Option<u64> {
        (self.0.form & TAGGED != 0).then_some(self.0.tag)
    }

    /// The element type, if there is one.
    pub fn dtype(&self) -> Option<DType> {
        DType::from_code(self.0.form as u8)
    }

    /// The shape, if there is one.
    pub fn shape(&self) -> Option<&[usize]> {
        Some(bytemuck::cast_slice(&self.0.shape[..dims(self.0.form)?]))
    }

    #[inline]
    pub(crate) fn label(&self) -> &Label {
        &self.0
    }

    #[inline]
    pub(crate) fn kind(&self) -> u8 {
        (self.0.form >> KIND_SHIFT) as u8
    }

    #[inline]
    pub(crate) fn with_kind(mut self, kind: u8) -> Self {
        self.0.form = self.0.form & !(0xff << KIND_SHIFT) | u64::from(kind) << KIND_SHIFT;
        self
    }

    /// Checks a copy of what a peer stored, and drops the parts that its form does not use.
    #[inline]
    pub(crate) fn from_label(label: &Label) -> Result<Self, &'static str> {
        if label.length > limits::MESSAGE_BYTES.most {
            return Err("a message length past the limit");
        }
        if label.form == 0 { Ok(Self::bytes(label.length as usize)) } else { Self::from_typed_label(label) }
    }

    fn from_typed_label(label: &Label) -> Result<Self, &'static str> {
        let length = label.length as usize;
        let mut header = match (DType::from_code(label.form as u8), dims(label.form)) {
            (Some(dtype), Some(dims)) => {
                Self::tensor(dtype, bytemuck::cast_slice(label.shape.get(..dims).ok_or("too many dimensions")?))
            }
            (Some(dtype), None) => Self::elements(dtype, length / dtype.size()),
            (None, _) => Ok(Self::bytes(length)),
        }
        .map_err(|_| "a shape past the limit")?;
        if label.form & TAGGED != 0 {
            header = header.with_tag(label.tag);
        }
        header = header.with_kind((label.form >> KIND_SHIFT) as u8);
        if header.0.form != label.form {
            return Err("an unknown kind of header");
        }
        if header.len() == length { Ok(header) } else { Err("a length that does not fit its dtype and shape") }
    }

    /// `satisfies` in cuda/kernels/stream/recv.cuh is the same rule.
    #[inline]
    pub(crate) fn satisfies(&self, expected: &Self) -> bool {
        fn agree<T: PartialEq>(ours: Option<T>, theirs: Option<T>) -> bool {
            ours.zip(theirs).is_none_or(|(ours, theirs)| ours == theirs)
        }
        self.len() == expected.len()
            && (expected.0.form == 0
                || (expected.tag().is_none_or(|tag| self.tag() == Some(tag))
                    && agree(self.dtype(), expected.dtype())
                    && agree(self.shape(), expected.shape())))
    }

    #[inline]
    pub(crate) fn require(&self, expected: &Self, ring: &RingInfo) -> Result<()> {
        if self.satisfies(expected) {
            return Ok(());
        }
        Err(Error::Mismatch {
            ring: ring.name.clone(),
            expected: Box::new(*expected),
            found: Box::new(*self),
            id: Id::NONE,
            title: Title::RING,
        })
    }

    /// Refuses buffers that do not add up to this header's length.
    #[inline]
    pub(crate) fn check_parts(&self, lengths: impl Iterator<Item = usize>) -> Result<()> {
        let total = lengths.fold(0, usize::saturating_add);
        if total != self.len() {
            return Err(Error::invalid(format!("the header describes {self}, but the buffers hold {total} bytes")));
        }
        limits::MESSAGE_BYTES.check(total as u64)
    }
}

/// The number of dimensions that a label's form claims, which may be past the limit.
#[inline]
pub(crate) fn dims(form: u64) -> Option<usize> {
    usize::from((form >> DIMS_SHIFT) as u8).checked_sub(1)
}

/// A message from Python equals the same message from Rust.
impl PartialEq for Header {
    fn eq(&self, other: &Self) -> bool {
        self.with_kind(0).0 == other.with_kind(0).0
    }
}

impl From<usize> for Header {
    #[inline]
    fn from(len: usize) -> Self {
        Self::bytes(len)
    }
}

impl fmt::Display for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.dtype(), self.shape()) {
            (Some(dtype), Some(shape)) => write!(f, "{dtype}{shape:?} ({} bytes)", self.len())?,
            (Some(dtype), None) => write!(f, "{} x {dtype} ({} bytes)", self.len() / dtype.size(), self.len())?,
            (None, _) => write!(f, "{} bytes", self.len())?,
        }
        self.tag().map_or(Ok(()), |tag| write!(f, " with tag {tag}"))
    }
}

impl fmt::Debug for Header {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Header({self})")
    }
}
