//! One array or run of bytes, with what a receiver needs to make another like it.

use std::fmt;

use crate::{DType, Header, limits};

/// What a value was in Python. A message from Rust, C or a kernel is `Plain`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    Plain,
    Container = Header::CONTAINER,
    NumPy,
    Torch,
    CuPy,
    Jax,
    ByteArray,
    MemoryView,
    Array,
    NumPyScalar,
}

impl Kind {
    const ALL: [(Self, &str); 10] = [
        (Self::Plain, "plain"),
        (Self::Container, "container"),
        (Self::NumPy, "numpy"),
        (Self::Torch, "torch"),
        (Self::CuPy, "cupy"),
        (Self::Jax, "jax"),
        (Self::ByteArray, "bytearray"),
        (Self::MemoryView, "memoryview"),
        (Self::Array, "array"),
        (Self::NumPyScalar, "numpy scalar"),
    ];

    /// A kind that this build does not know is plain.
    pub(super) fn from_code(code: u8) -> Self {
        Self::ALL.get(usize::from(code)).map_or(Self::Plain, |&(kind, _)| kind)
    }

    pub fn of(header: &Header) -> Self {
        Self::from_code(header.kind())
    }

    pub fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.iter().find(|(_, known)| *known == name).map(|&(kind, _)| kind)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum ElementType {
    Bytes,
    Known(DType),
    /// One that no header can give, such as a NumPy record.
    Named(String),
}

impl ElementType {
    /// From PyTorch's and NumPy's name, or `None` for plain bytes.
    pub fn named(name: Option<&str>) -> Self {
        let known = |name| DType::ALL.into_iter().find(|&dtype| long_name(dtype) == name);
        name.map_or(Self::Bytes, |name| known(name).map_or_else(|| Self::Named(name.into()), Self::Known))
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Bytes => None,
            Self::Known(dtype) => Some(long_name(*dtype)),
            Self::Named(name) => Some(name),
        }
    }

    /// Every type that a header can give.
    pub fn all_known() -> impl Iterator<Item = DType> {
        DType::ALL.into_iter()
    }
}

fn long_name(dtype: DType) -> &'static str {
    use DType::*;
    match dtype {
        F64 => "float64",
        F32 => "float32",
        F16 => "float16",
        BF16 => "bfloat16",
        F8E4M3 => "float8_e4m3fn",
        F8E5M2 => "float8_e5m2",
        I8 => "int8",
        I16 => "int16",
        I32 => "int32",
        I64 => "int64",
        U8 => "uint8",
        U16 => "uint16",
        U32 => "uint32",
        U64 => "uint64",
        Bool => "bool",
        C64 => "complex64",
        C128 => "complex128",
    }
}

/// A value may have thousands of leaves, so a usual shape takes no allocation.
pub type Shape = smallvec::SmallVec<[usize; 4]>;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Leaf {
    pub kind: Kind,
    pub element: ElementType,
    /// Plain bytes have one dimension, their length.
    pub shape: Shape,
    pub len: usize,
}

impl Leaf {
    pub fn bytes(kind: Kind, len: usize) -> Self {
        Self { kind, element: ElementType::Bytes, shape: Shape::from_slice(&[len]), len }
    }

    /// A length past every limit stands for one that overflows.
    pub fn array(kind: Kind, dtype: DType, shape: impl IntoIterator<Item = usize>) -> Self {
        let shape = Shape::from_iter(shape);
        let len = shape.iter().fold(dtype.size(), |len, &dim| dim.saturating_mul(len));
        Self { kind, element: ElementType::Known(dtype), shape, len }
    }

    pub fn of(header: &Header) -> Self {
        let kind = Kind::of(header);
        match (header.dtype(), header.shape()) {
            (Some(dtype), Some(shape)) => Self::array(kind, dtype, shape.iter().copied()),
            (Some(dtype), None) => Self::array(kind, dtype, [header.len() / dtype.size()]),
            (None, _) => Self::bytes(kind, header.len()),
        }
    }

    /// The header of a message that is just this leaf, if a header can describe it.
    #[inline]
    pub fn header(&self, tag: Option<u64>) -> Option<Header> {
        let header = match self.element {
            ElementType::Bytes => Header::bytes(self.len),
            ElementType::Known(dtype) if self.shape.len() as u64 <= limits::DIMS.most => {
                Header::tensor(dtype, &self.shape).ok()?
            }
            _ => return None,
        };
        Some(tag.map_or(header, |tag| header.with_tag(tag)).with_kind(self.kind as u8))
    }

    /// Whether a message's leaf can fill this one. Plain bytes on either side fit anything of their length.
    pub fn is_filled_by(&self, sent: &Self) -> bool {
        let is_typed = self.element != ElementType::Bytes && sent.element != ElementType::Bytes;
        self.len == sent.len && (!is_typed || (self.element == sent.element && self.shape == sent.shape))
    }
}

impl fmt::Display for Leaf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.element.name() {
            None => write!(f, "{} bytes", self.len),
            Some(name) => write!(f, "{name}{:?}", self.shape),
        }
    }
}
