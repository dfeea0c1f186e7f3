//! Which box of which message goes where. Pure arithmetic.

use std::collections::HashMap;

use smallvec::SmallVec;

use super::layout::{Layout, Offered, Wanted, dense_strides};
use crate::DType;
use crate::cuda::{Axis, BoxCopy, Element};
use crate::message::{ElementType, Leaf, Placement, Run, Shape};

/// Its addresses are offsets from the leaf's and the target's.
pub(super) struct Piece {
    pub message: usize,
    pub leaf: usize,
    pub target: usize,
    pub copy: BoxCopy,
}

/// The message to blame, and why.
type Flaw = (usize, String);

/// Along one dimension: a range of the whole, and the index in some part at which that starts.
#[derive(Clone, Copy)]
struct Side {
    start: usize,
    end: usize,
    local: usize,
}

impl Side {
    fn within(self, start: usize, end: usize) -> Self {
        Self { start, end, local: self.local + (start - self.start) }
    }
}

type Region = SmallVec<[Side; 4]>;

/// The boxes that a part's runs make.
fn regions(dims: usize, runs: &[Run]) -> SmallVec<[Region; 1]> {
    let mut all = SmallVec::from_buf([Region::new()]);
    for dim in 0..dims {
        let side = |next: &mut usize, run: &Run| {
            Some(Side { start: run.start, end: run.start + run.len, local: std::mem::replace(next, *next + run.len) })
        };
        let sides = || runs.iter().filter(|run| run.dim == dim && run.len > 0).scan(0, side);
        all = all.iter().flat_map(|outer| sides().map(|side| outer.iter().copied().chain([side]).collect())).collect();
    }
    all
}

/// Gives the part of `gap` that `source` has, and adds the rest to `left`.
fn split(mut gap: Region, source: &Region, left: &mut Vec<Region>) -> Option<Region> {
    if gap.iter().zip(source).any(|(own, other)| own.start >= other.end || other.start >= own.end) {
        left.push(gap);
        return None;
    }
    for (dim, other) in source.iter().enumerate() {
        let own = gap[dim];
        for (start, end) in
            [(own.start, other.start), (other.end, own.end)].into_iter().filter(|(start, end)| start < end)
        {
            gap[dim] = own.within(start, end);
            left.push(gap.clone());
        }
        gap[dim] = own.within(own.start.max(other.start), own.end.min(other.end));
    }
    Some(gap)
}

fn item_bytes(leaf: &Leaf) -> usize {
    leaf.len / leaf.shape.iter().product::<usize>().max(1)
}

fn element_of(wanted: &Leaf, sent: &Leaf, casts: bool) -> Result<Element, String> {
    use DType::*;
    let is_float = |dtype| matches!(dtype, F64 | F32 | F16 | BF16 | F8E4M3 | F8E5M2);
    let hint = match (&wanted.element, &sent.element) {
        (to, from) if to == from && (wanted.len.min(sent.len) == 0 || item_bytes(wanted) == item_bytes(sent)) => {
            return Ok(Element::Byte);
        }
        (&ElementType::Known(to), &ElementType::Known(from)) if is_float(to) && is_float(from) => match casts {
            true => return Ok(Element::Cast { to, from }),
            false => ", and `cast` is off",
        },
        _ => "",
    };
    let [wanted, sent] = [wanted, sent].map(|leaf| leaf.element.name().unwrap_or("bytes"));
    Err(format!("expected {wanted}, but the message has {sent}{hint}"))
}

/// Of `found`, which is in the target's terms and lies in `source`.
fn copy_of(
    found: &Region,
    source: &Region,
    (to, from): (&[isize], &[isize]),
    element: Element,
    item: usize,
) -> BoxCopy {
    let adjacent = match element {
        Element::Byte => Axis { len: item, to: 1, from: 1 },
        Element::Cast { to, from } => Axis { len: 1, to: to.size() as isize, from: from.size() as isize },
    };
    let mut copy = BoxCopy { to: 0, from: 0, element, axes: [adjacent].into_iter().collect() };
    for (dim, (own, other)) in found.iter().zip(source).enumerate().rev() {
        let axis = Axis { len: own.end - own.start, to: to[dim], from: from[dim] };
        copy.to = copy.to.wrapping_add_signed(own.local as i64 * axis.to as i64);
        copy.from += other.within(own.start, own.end).local as u64 * axis.from as u64;
        let inner = copy.axes.last_mut().expect("it starts with one");
        if (axis.to, axis.from) == (inner.to * inner.len as isize, inner.from * inner.len as isize) {
            inner.len *= axis.len;
        } else if axis.len > 1 {
            copy.axes.push(axis);
        }
    }
    copy
}

fn runs_of(placement: &Placement) -> Result<(&Shape, &[Run]), String> {
    match placement {
        Placement::Runs { whole, runs } => Ok((whole, runs)),
        Placement::Other(text) => Err(format!("{text}, which is no box of the whole")),
    }
}

/// Where several senders have an element, the first one's is taken.
fn fill(
    target: usize,
    wanted: &Wanted,
    sources: &[(usize, &Offered)],
    casts: bool,
    pieces: &mut Vec<Piece>,
) -> Result<(), Flaw> {
    let (whole, runs) = runs_of(&wanted.placement).map_err(|why| (0, format!("the target is {why}")))?;
    let mut gaps = if wanted.leaf.len == 0 { vec![] } else { regions(whole.len(), runs).into_vec() };
    let strides = wanted.strides();
    for &(message, Offered { index, leaf, placement, .. }) in sources {
        let (theirs, runs) = runs_of(placement).map_err(|why| (message, format!("the message has {why}")))?;
        if theirs != whole {
            return Err((
                message,
                format!("expected a whole of {whole:?}, but the message has {placement} with {theirs:?} in all"),
            ));
        }
        let element = element_of(&wanted.leaf, leaf, casts).map_err(|why| (message, why))?;
        let from = dense_strides(leaf);
        for source in regions(whole.len(), runs).iter().filter(|_| leaf.len > 0) {
            for gap in std::mem::take(&mut gaps) {
                let copy = split(gap, source, &mut gaps)
                    .map(|found| copy_of(&found, source, (&strides, &from), element, item_bytes(leaf)));
                pieces.extend(copy.map(|copy| Piece { message, leaf: *index, target, copy }));
            }
        }
    }
    let Some(gap) = gaps.first() else { return Ok(()) };
    let sides = Vec::from_iter(gap.iter().map(|side| format!("{}:{}", side.start, side.end))).join(", ");
    let why = if sources.is_empty() { ", since none has that key" } else { "" };
    Err((0, format!("no message has [{sides}] of {whole:?}{why}")))
}

pub(super) fn plan(Layout { messages, wanted, leeway }: &Layout) -> Result<Vec<Piece>, Flaw> {
    let mut sources = HashMap::<_, SmallVec<[_; 4]>>::with_capacity(wanted.len());
    for (message, contents) in messages.iter().enumerate() {
        contents.offered.iter().for_each(|array| sources.entry(&array.path).or_default().push((message, array)));
    }
    // A tensor that has several keys needs only one of them sent. As in `load_state_dict`, the last wins.
    fn memory_of(array: &Wanted) -> impl std::hash::Hash + Eq {
        (array.address, array.gpu, &array.leaf.shape, &array.strides)
    }
    let sent = wanted.iter().enumerate().filter(|(_, array)| sources.contains_key(&array.path));
    let winners: HashMap<_, _> = sent.map(|(target, array)| (memory_of(array), target)).collect();
    let mut pieces = Vec::with_capacity(wanted.len());
    for (target, array) in wanted.iter().enumerate() {
        let (own, winner) = (sources.get(&array.path), winners.get(&memory_of(array)).filter(|_| array.leaf.len > 0));
        if winner.is_some_and(|&winner| winner != target) || leeway.is_partial && own.is_none() {
            continue;
        }
        fill(target, array, own.map_or(&[], |own| own), leeway.casts, &mut pieces)
            .map_err(|(message, why)| (message, format!("at target{}: {why}", array.path)))?;
    }
    Ok(pieces)
}
