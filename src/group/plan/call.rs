//! What two ranks must agree on, in one word.

use std::fmt;

use super::{Op, RmsNorm, Step};
use crate::DType;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Kind {
    Barrier,
    Broadcast,
    AllReduce,
    Reduce,
    ReduceScatter,
    AllGather,
    Gather,
    Scatter,
    AllToAll,
    UnevenReduceScatter,
    // These move as an all-to-all does, and differ only in what a rank says that it called.
    AllGatherList,
    GatherList,
    ScatterList,
}

impl Kind {
    #[allow(missing_docs)]
    pub const ALL: [(Self, &str); 13] = [
        (Self::Barrier, "barrier"),
        (Self::Broadcast, "broadcast"),
        (Self::AllReduce, "all_reduce"),
        (Self::Reduce, "reduce"),
        (Self::ReduceScatter, "reduce_scatter"),
        (Self::AllGather, "all_gather"),
        (Self::Gather, "gather"),
        (Self::Scatter, "scatter"),
        (Self::AllToAll, "all_to_all"),
        (Self::UnevenReduceScatter, "reduce_scatter_parts"),
        (Self::AllGatherList, "all_gather into a list"),
        (Self::GatherList, "gather into a list"),
        (Self::ScatterList, "scatter from a list"),
    ];

    pub(crate) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }

    #[allow(missing_docs)]
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter | Self::UnevenReduceScatter)
    }

    pub(crate) fn has_root(self) -> bool {
        matches!(
            self,
            Self::Broadcast | Self::Reduce | Self::Gather | Self::Scatter | Self::GatherList | Self::ScatterList
        )
    }

    /// A run of such calls is one launch.
    pub(crate) fn coalesces(self) -> bool {
        Call::LISTED.contains(&self)
    }

    pub(crate) fn is_all_to_all(self) -> bool {
        matches!(self, Self::AllToAll | Self::AllGatherList | Self::GatherList | Self::ScatterList)
    }
}

/// Why the ranks' CPUs meet, apart from the collectives.
#[derive(Clone, Copy)]
pub(crate) enum Topic {
    Join,
    Register,
    Split,
    /// They keep in step around a launch.
    Step,
}

impl Topic {
    const NAMES: [&str; 4] = ["join", "register", "split", "the launch of its next collective"];
}

/// From the top: 4 bits of kind, 4 of operation, 5 of dtype, 3 of root, and 48 of length in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Call(pub u64);

impl Call {
    /// The kind of an [`RmsNorm`], which is no `Kind` because it is no `Collective`.
    const RMS_NORM: usize = Kind::ALL.len();
    const MEETING: usize = Self::RMS_NORM + 1;

    const COALESCED: usize = Self::MEETING + 1;
    /// The kinds that can be coalesced.
    pub const LISTED: [Kind; 3] = [Kind::AllReduce, Kind::AllGather, Kind::ReduceScatter];

    /// The root's field has the kind, and the length's has 10 bits of `count` above a hash of the `lengths`.
    pub fn listed(kind: Kind, op: Op, dtype: DType, count: usize, lengths: u64) -> Self {
        let place = Self::LISTED.iter().position(|&listed| listed == kind).expect("no other is coalesced") as u64;
        let head = Self::new(kind, op, dtype, 0, 0).0 | (Self::COALESCED as u64) << 60;
        Self(head | place << 48 | (count as u64) << 38 | lengths >> 26)
    }

    /// It shares the kind of coalesced calls, whose root's field goes on with the steps. The length's has the `width`
    /// above 24 bits of `hash`, which an engine changes by the routing.
    pub fn experts(step: Step, dtype: DType, width: usize, hash: u64) -> Self {
        let place = (Self::LISTED.len() + step as usize) as u64;
        Self((Self::COALESCED as u64) << 60 | (dtype as u64) << 51 | place << 48 | (width as u64) << 24 | hash >> 40)
    }

    pub fn meeting(topic: Topic) -> Self {
        Self((Self::MEETING as u64) << 60 | topic as u64)
    }

    pub fn new(kind: Kind, op: Op, dtype: DType, root: usize, len: usize) -> Self {
        let op = if kind.reduces() { op.code() } else { 0 };
        let root = if kind.has_root() { root } else { 0 };
        Self((kind as u64) << 60 | u64::from(op) << 56 | (dtype as u64) << 51 | (root as u64) << 48 | len as u64)
    }

    /// The length's 48 bits hold `rows` above `width`, which fit since their product is at most 2^46. The fields of the
    /// operation and the root say how many bits `width` takes.
    pub fn rms_norm(dtype: DType, rows: usize, width: usize) -> Self {
        let bits = u64::from(usize::BITS - width.leading_zeros());
        let head = (Self::RMS_NORM as u64) << 60 | (bits / 8) << 56 | (dtype as u64) << 51 | (bits % 8) << 48;
        Self(head | (rows as u64) << bits | width as u64)
    }

    pub fn is_meeting(self) -> bool {
        self.field(60, 4) == Self::MEETING
    }

    pub fn kind(self) -> Option<Kind> {
        Kind::ALL.get(self.field(60, 4)).map(|&(kind, _)| kind)
    }

    /// Of a kind that has no root: the same length goes in the other direction too.
    pub fn each_way(self) -> Self {
        Self(self.0 | 1 << 48)
    }

    /// The same call of another length.
    #[inline]
    pub fn with_len(self, len: usize) -> Self {
        Self(self.0 >> 48 << 48 | len as u64 & ((1 << 48) - 1))
    }

    fn field(self, shift: u32, bits: u32) -> usize {
        (self.0 >> shift & ((1 << bits) - 1)) as usize
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let (Self::MEETING, Some(topic)) = (self.field(60, 4), Topic::NAMES.get(self.field(0, 48))) {
            return f.write_str(topic);
        }
        let dtype = DType::from_code(self.field(51, 5) as u8);
        let width_bits = (self.field(56, 4) * 8 + self.field(48, 3)) as u32;
        if let (Self::RMS_NORM, Some(dtype), ..48) = (self.field(60, 4), dtype, width_bits) {
            let (rows, width) = (self.field(width_bits, 48 - width_bits), self.field(0, width_bits));
            let plural = if rows == 1 { "" } else { "s" };
            return write!(f, "{} of {rows} row{plural} of {width} {dtype}", RmsNorm::NAME);
        }
        let step = self.field(48, 3).checked_sub(Self::LISTED.len()).and_then(|step| Step::NAMES.get(step));
        if let (Self::COALESCED, Some(step), Some(dtype)) = (self.field(60, 4), step, dtype) {
            return match (self.field(24, 24), self.field(0, 24)) {
                (0, hash) => write!(f, "{step}, whose sizes hash to {hash:x}"),
                (width, hash) => {
                    write!(f, "{step} of rows of {width} {dtype}, whose routing and sizes hash to {hash:x}")
                }
            };
        }
        let listed = Self::LISTED.get(self.field(48, 3)).filter(|_| self.field(60, 4) == Self::COALESCED);
        let kind = Kind::ALL.get(listed.map_or(self.field(60, 4), |&kind| kind as usize));
        let op = Op::NAMES.get(self.field(56, 4));
        let (Some(&(kind, name)), Some(op), Some(dtype)) = (kind, op, dtype) else {
            return f.write_str("something unknown");
        };
        if listed.is_some() {
            write!(f, "{} coalesced ", self.field(38, 10))?;
        }
        f.write_str(name)?;
        if kind.reduces() {
            write!(f, " ({op})")?;
        }
        match self.field(0, 48) {
            _ if kind == Kind::Barrier => {}
            _ if listed.is_some() => write!(f, " of {dtype}, whose lengths hash to {:x}", self.field(0, 38))?,
            0 => f.write_str(" of nothing")?,
            len => write!(f, " of {} {dtype}", len / dtype.size())?,
        }
        match self.field(48, 3) {
            root if kind.has_root() => write!(f, " with root {root}"),
            1 if listed.is_none() => f.write_str(" each way"),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_norm_s_word_keeps_every_shape_that_is_within_the_limit() {
        let most = crate::limits::MESSAGE_BYTES.most as usize / 2;
        for (rows, width) in [(0, 1), (0, most), (most, 1), (2, most / 2), (most / 3, 3), (5, 255), (5, 256)] {
            let expected = format!("all_reduce_rms_norm of {rows} rows of {width} f16");
            assert_eq!(Call::rms_norm(DType::F16, rows, width).to_string(), expected);
        }
    }
}
