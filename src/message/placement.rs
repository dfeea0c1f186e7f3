//! Which elements of a whole array a part of it has.

use std::fmt;

use smallvec::SmallVec;

use super::Shape;
use crate::{Error, Result};

/// Where an array lies in a larger one: its first element's indices there, and that one's shape.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Shard {
    offsets: Vec<usize>,
    whole_shape: Vec<usize>,
}

impl Shard {
    /// Both have a number for each of the array's dimensions.
    pub fn new(offsets: &[usize], whole_shape: &[usize]) -> Self {
        Self { offsets: offsets.into(), whole_shape: whole_shape.into() }
    }

    /// Its first element's indices in the whole.
    pub fn offsets(&self) -> &[usize] {
        &self.offsets
    }

    /// The shape of the array that it is part of.
    pub fn whole_shape(&self) -> &[usize] {
        &self.whole_shape
    }

    pub(crate) fn placement(&self, shape: &[usize]) -> Result<Placement> {
        let Self { offsets, whole_shape } = self;
        let runs = offsets.iter().zip(shape).enumerate().map(|(dim, (&start, &len))| Run { dim, start, len });
        let placement = Placement::Runs { whole: Shape::from_slice(whole_shape), runs: runs.collect() };
        if offsets.len() == shape.len() && shape.len() == whole_shape.len() && placement.fits(shape) {
            return Ok(placement);
        }
        Err(Error::invalid(format!(
            "a shard of shape {shape:?} at {offsets:?} does not lie in a whole of {whole_shape:?}"
        )))
    }
}

/// Adjacent indices along one dimension of the whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Run {
    pub dim: usize,
    pub start: usize,
    pub len: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Placement {
    /// Along each dimension the part has that dimension's runs, one after another.
    Runs { whole: Shape, runs: SmallVec<[Run; 2]> },
    /// Its elements are not the whole's, as with a sum that is yet to be made. Only an equal one can take them.
    Other(String),
}

/// One dimension of a mesh, which cuts a dimension of the array as `torch.chunk` does.
#[derive(Debug, Clone, Copy)]
pub struct Cut {
    pub dim: usize,
    /// Above 1, the dimension is first cut into that many pieces, and a part has some of each.
    pub pieces: usize,
    pub index: usize,
    pub count: usize,
}

/// Those of the indices in `runs` that `torch.chunk` would give to `index` of `count`.
fn chunk(runs: &[Run], index: usize, count: usize) -> Vec<Run> {
    let size = runs.iter().map(|run| run.len).sum::<usize>().div_ceil(count.max(1));
    let (mut skipped, mut left) = (size.saturating_mul(index), size);
    let cut = |run: &Run| {
        let skip = skipped.min(run.len);
        let len = left.min(run.len - skip);
        (skipped, left) = (skipped - skip, left - len);
        (len > 0).then_some(Run { start: run.start + skip, len, ..*run })
    };
    runs.iter().filter_map(cut).collect()
}

impl Placement {
    pub fn whole(shape: &[usize]) -> Self {
        let runs = shape.iter().enumerate().map(|(dim, &len)| Run { dim, start: 0, len });
        Self::Runs { whole: Shape::from_slice(shape), runs: runs.collect() }
    }

    /// For a rank outside the mesh.
    pub fn nowhere(whole: &[usize]) -> Self {
        Self::Runs { whole: Shape::from_slice(whole), runs: SmallVec::new() }
    }

    /// `None` unless those cuts leave a part of that shape.
    pub fn of_cuts(whole: &[usize], cuts: &[Cut], shape: &[usize]) -> Option<Self> {
        // FSDP cuts what tensor parallelism has cut, though its mesh dimension comes first, and says so by `pieces`.
        // That differs from PyTorch's own reading of such cuts only if they are uneven.
        let mut by_fsdp = cuts.to_vec();
        for at in (0..cuts.len()).rev().filter(|&at| cuts[at].pieces > 1) {
            let later = cuts[at + 1..].iter().filter(|cut| cut.dim == cuts[at].dim);
            if later.map(|cut| cut.count).product::<usize>() == cuts[at].pieces {
                by_fsdp[at].pieces = 1;
                by_fsdp[at..].rotate_left(1);
            }
        }
        [&by_fsdp, cuts].into_iter().map(|cuts| Self::after(whole, cuts)).find(|placement| placement.fits(shape))
    }

    fn after(whole: &[usize], cuts: &[Cut]) -> Self {
        let along = |(dim, &len): (usize, &usize)| {
            let cut = |runs: Vec<Run>, cut: &Cut| {
                let pieces = (0..cut.pieces).map(|piece| chunk(&runs, piece, cut.pieces));
                pieces.flat_map(|piece| chunk(&piece, cut.index, cut.count)).collect()
            };
            cuts.iter().filter(|cut| cut.dim == dim).fold(vec![Run { dim, start: 0, len }], cut)
        };
        Self::Runs { whole: Shape::from_slice(whole), runs: whole.iter().enumerate().flat_map(along).collect() }
    }

    /// Whether an array of that shape can have it. One with no elements needs only to have none by the runs too.
    pub fn fits(&self, shape: &[usize]) -> bool {
        let Self::Runs { whole, runs } = self else { return true };
        let is_inside =
            |run: &Run| run.start.checked_add(run.len).zip(whole.get(run.dim)).is_some_and(|(end, most)| end <= *most);
        let along =
            |dim| runs.iter().filter(|run| run.dim == dim).fold(0, |sum: usize, run| sum.saturating_add(run.len));
        let lengths = (0..whole.len()).map(along);
        runs.iter().all(is_inside)
            && if shape.contains(&0) {
                whole.is_empty() || { lengths }.any(|len| len == 0)
            } else {
                lengths.eq(shape.iter().copied())
            }
    }

    /// Whether two parts have the same elements.
    pub fn is_same(&self, other: &Self) -> bool {
        let (Self::Runs { whole, runs }, Self::Runs { whole: theirs, runs: others }) = (self, other) else {
            return self == other;
        };
        whole == theirs && runs.iter().filter(|run| run.len > 0).eq(others.iter().filter(|run| run.len > 0))
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (whole, runs) = match self {
            Self::Other(text) => return f.write_str(text),
            Self::Runs { whole, .. } if *self == Self::whole(whole) => return f.write_str("a whole tensor"),
            Self::Runs { whole, runs } => (whole, runs),
        };
        let along = |dim| {
            let own = runs.iter().filter(|run| run.dim == dim);
            let text = Vec::from_iter(own.map(|run| format!("{}:{}", run.start, run.start.saturating_add(run.len))))
                .join(" and ");
            if text.is_empty() { "0:0".into() } else { text }
        };
        write!(f, "[{}] of {whole:?}", Vec::from_iter((0..whole.len()).map(along)).join(", "))
    }
}
