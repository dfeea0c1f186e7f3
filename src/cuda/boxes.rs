//! Many strided copies between GPU addresses in few launches. cuda/kernels/stream/boxes.cuh has the kernel.

use bytemuck::{Pod, Zeroable};
use smallvec::SmallVec;

use super::{Gpu, Grid, StreamHandle, argument};
use crate::{DType, Result};

const LISTED: usize = 160;
const THREADS: u32 = 256;
const ITEMS_OF_BLOCK: u32 = 4 * THREADS;
/// The floats that a thread casts at once, if they are aligned for it.
const WIDE: usize = 4;
/// The kernel counts a box's items in 32 bits.
const MOST_ITEMS: usize = 1 << 31;

/// The steps are in bytes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Axis {
    pub len: usize,
    pub to: isize,
    pub from: isize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Element {
    Byte,
    /// Between two types of floats.
    Cast {
        to: DType,
        from: DType,
    },
}

#[derive(Debug, Clone)]
pub(crate) struct BoxCopy {
    pub to: u64,
    pub from: u64,
    pub element: Element,
    /// The innermost comes first, and has the elements that are adjacent on both sides. None is empty.
    pub axes: SmallVec<[Axis; 3]>,
}

impl BoxCopy {
    /// Its slice at `index` along its outermost axis, or `len` of those.
    fn cut(&self, index: usize, len: usize) -> Self {
        let mut axes = self.axes.clone();
        let outer = axes.pop().expect("it has an axis");
        axes.extend((len > 1 || axes.is_empty()).then_some(Axis { len, ..outer }));
        let moved = |address: u64, step: isize| address.wrapping_add_signed(step as i64 * index as i64);
        Self { to: moved(self.to, outer.to), from: moved(self.from, outer.from), axes, ..*self }
    }

    /// Makes each run of adjacent elements one, as far as their alignment allows. Gives how many that is.
    fn widen(&mut self) -> usize {
        let (inner, outer) = (self.axes[0], &self.axes[1..]);
        let bits =
            |address: u64, step: fn(&Axis) -> isize| outer.iter().fold(address, |bits, it| bits | step(it) as u64);
        let sides = [(bits(self.to, |axis| axis.to), inner.to), (bits(self.from, |axis| axis.from), inner.from)];
        let fits = |width: &usize| {
            let is_aligned = |(bits, step): (u64, isize)| bits.is_multiple_of(*width as u64 * step as u64);
            inner.len.is_multiple_of(*width) && sides.into_iter().all(is_aligned)
        };
        let widths: &[usize] = match self.element {
            Element::Byte => &[16, 8, 4, 2],
            Element::Cast { from: DType::F64, .. } => &[],
            Element::Cast { .. } => &[WIDE],
        };
        let width = widths.iter().copied().find(fits).unwrap_or(1);
        self.axes[0] =
            Axis { len: inner.len / width, to: inner.to * width as isize, from: inner.from * width as isize };
        if self.axes.len() > 1 && self.axes[0].len == 1 {
            self.axes.remove(0);
        }
        width
    }

    /// Gives `list` boxes that the kernel can take.
    fn split(&self, width: usize, list: &mut impl FnMut(Entry) -> Result<()>) -> Result<()> {
        let (items, outer) =
            (self.axes.iter().map(|axis| axis.len).product::<usize>(), self.axes[self.axes.len() - 1].len);
        if self.axes.len() > 3 || items > MOST_ITEMS {
            let step = if self.axes.len() > 3 { 1 } else { (MOST_ITEMS / (items / outer)).max(1) };
            return (0..outer).step_by(step).try_for_each(|at| self.cut(at, step.min(outer - at)).split(width, list));
        }
        let axes: [_; 3] = std::array::from_fn(|at| *self.axes.get(at).unwrap_or(&Axis { len: 1, to: 0, from: 0 }));
        list(Entry {
            to: self.to,
            from: self.from,
            to_steps: axes.map(|axis| axis.to as i64),
            from_steps: axes.map(|axis| axis.from as i64),
            lengths: [axes[0].len as u32, axes[1].len as u32],
            items: items as u32,
            end_block: 0,
            width: width as u32,
            types: if let Element::Cast { to, from } = self.element { [to as u8, from as u8, 0, 0] } else { [0; 4] },
        })
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Entry {
    to: u64,
    from: u64,
    to_steps: [i64; 3],
    from_steps: [i64; 3],
    lengths: [u32; 2],
    items: u32,
    /// The first block after this entry's.
    end_block: u32,
    width: u32,
    types: [u8; 4],
}

/// # Safety
/// The GPU's context must be current, and every box valid on it until the work has run. Floats that are cast must be
/// aligned.
pub(crate) unsafe fn copy_boxes(gpu: Gpu, stream: StreamHandle, boxes: impl Iterator<Item = BoxCopy>) -> Result<()> {
    let (kernel, mut entries) = (gpu.kernels()?.copy_boxes, Vec::<Entry>::with_capacity(LISTED));
    let launch = |entries: &mut Vec<Entry>| {
        let Some(&Entry { end_block: blocks, .. }) = entries.last() else { return Ok(()) };
        // The search never stops at an unused entry.
        entries.resize(LISTED, Entry { end_block: u32::MAX, ..Entry::zeroed() });
        // SAFETY: the whole list is its parameter, and the caller vouches for the boxes.
        unsafe { kernel.launch(stream, Grid { blocks, teams: 1, threads: THREADS }, &[argument(&entries[0])]) }
            .map(|()| entries.clear())
    };
    for mut copy in boxes {
        let width = copy.widen();
        copy.split(width, &mut |entry| {
            let end_block = entries.last().map_or(0, |last| last.end_block) + entry.items.div_ceil(ITEMS_OF_BLOCK);
            entries.push(Entry { end_block, ..entry });
            if entries.len() == LISTED { launch(&mut entries) } else { Ok(()) }
        })?;
    }
    launch(&mut entries)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn entries_of(mut copy: BoxCopy) -> Vec<Entry> {
        let (width, mut entries) = (copy.widen(), vec![]);
        copy.split(width, &mut |entry| {
            entries.push(entry);
            Ok(())
        })
        .unwrap();
        entries
    }

    fn pairs(to: i64, from: i64, axes: &[Axis]) -> Vec<(i64, i64)> {
        let Some((outer, inner)) = axes.split_last() else { return vec![(to, from)] };
        (0..outer.len as i64)
            .flat_map(|at| pairs(to + at * outer.to as i64, from + at * outer.from as i64, inner))
            .collect()
    }

    proptest! {
        #[test]
        fn the_entries_move_just_the_box_s_bytes_in_aligned_items(
            (to, from, run, scale) in (0..4u64, 0..4u64, 1..4usize, 0..6u32),
            outer in prop::collection::vec((2..4usize, -9..9isize, 0..9isize), 0..5),
        ) {
            let outer = outer.into_iter().map(|(len, to, from)| Axis { len, to: to << scale, from: from << scale });
            let axes = [Axis { len: run << scale, to: 1, from: 1 }].into_iter().chain(outer).collect();
            let copy = BoxCopy { to: 4096 + (to << scale), from: from << scale, element: Element::Byte, axes };
            let mut moved = vec![];
            for entry in entries_of(copy.clone()) {
                let ([x, y], width) = (entry.lengths, i64::from(entry.width));
                let lengths = [x, y, entry.items / x / y];
                let axes = [0, 1, 2].map(|at| Axis { len: lengths[at] as usize, to: entry.to_steps[at] as isize, from: entry.from_steps[at] as isize });
                for (to, from) in pairs(entry.to as i64, entry.from as i64, &axes) {
                    prop_assert!(width >= 1 << scale.min(4) && to % width == 0 && from % width == 0);
                    moved.extend((0..width).map(|at| (to + at, from + at)));
                }
            }
            prop_assert_eq!(moved, pairs(copy.to as i64, copy.from as i64, &copy.axes));
        }
    }

    #[test]
    fn a_box_with_more_items_than_the_kernel_counts_is_split() {
        let axes = [Axis { len: 3 << 30 | 1, to: 1, from: 1 }, Axis { len: 2, to: 1 << 33, from: 1 << 34 }];
        let entries = entries_of(BoxCopy { to: 0, from: 0, element: Element::Byte, axes: axes.into_iter().collect() });
        let (first, rest) = (1 << 31, 1 << 30 | 1);
        let expected = [(0, first), (1 << 31, rest), (1 << 34, first), (9 << 31, rest)];
        assert_eq!(Vec::from_iter(entries.iter().map(|entry| (entry.from, entry.items))), expected);
    }
}
