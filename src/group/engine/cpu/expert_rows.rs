//! A dispatch's and a combine's pieces on the CPU. Each row has its place in them, whether or not it goes to that rank.

use smallvec::SmallVec;

use super::copy;
use super::link::PIECE_BYTES;
use super::routing::Table;
use crate::group::MOST_RANKS;
use crate::group::plan::{Experts, Op, Reduction, Side, Span, Step, TableLayout, UNIT};

/// What one row has in a piece.
#[derive(Clone, Copy)]
enum Stretch {
    /// Of the row itself, or of its scales.
    Bytes {
        is_scales: bool,
        start: usize,
        len: usize,
    },
    Weight {
        pick: usize,
    },
}

/// Each method needs the call's spans to be valid, and each buffer to hold a piece.
pub(super) struct Rows<'a> {
    pub table: Table<'a>,
    pub rank: usize,
    pub size: usize,
}

impl Rows<'_> {
    fn call(&self) -> &Experts {
        &self.table.switching.call
    }

    /// What every rank's rows take, as far as any has some.
    pub fn bytes(&self) -> usize {
        self.call().bytes_of(self.call().switch.most_rows.min(self.table.words[TableLayout::MOST_ROWS] as usize))
    }

    /// Gives `work` each stretch of a piece, with its row and its offset in the piece.
    fn each_stretch(&self, piece: usize, mut work: impl FnMut(usize, Stretch, u64)) {
        let (call, first) = (self.call(), piece * PIECE_BYTES);
        let ([scales, weights, all], end) =
            (call.unit_marks().map(|units| units * UNIT), self.bytes().min(first + PIECE_BYTES));
        let mut at = first;
        while at < end {
            let (row, start) = (at / all, at % all);
            let bytes =
                |is_scales, start, len: usize| Stretch::Bytes { is_scales, start, len: (len - start).min(end - at) };
            let (stretch, next) = match start {
                _ if start < scales => (bytes(false, start, call.row_bytes()), scales),
                _ if start < weights => (bytes(true, start - scales, call.scale_bytes), weights),
                _ => (Stretch::Weight { pick: (start - weights) / UNIT }, start + UNIT),
            };
            work(row, stretch, (at - first) as u64);
            at += next - start;
        }
    }

    /// Where a side has a stretch of its row with that index. A weight's row has `picks` of them.
    fn span(&self, side: &Side, row: usize, stretch: Stretch, picks: usize) -> Span {
        match stretch {
            Stretch::Bytes { is_scales: false, start, len } => {
                side.rows.cut(row * self.call().row_bytes() + start, len)
            }
            Stretch::Bytes { start, len, .. } => side.scales.cut(row * self.call().scale_bytes + start, len),
            Stretch::Weight { pick } => side.weights.cut(4 * (row * picks + pick % picks), 4),
        }
    }

    fn own(&self, row: usize, stretch: Stretch) -> Span {
        self.span(&self.call().own, row, stretch, self.call().switch.picks)
    }

    /// A place beyond the room is none.
    fn placed(&self, source: usize, row: usize, stretch: Stretch) -> impl Iterator<Item = Span> {
        let (call, places) = (self.call(), self.table.places(source, row));
        let picks = call.switch.picks / places.len();
        let places = if let Stretch::Weight { pick } = stretch { &places[pick % places.len()..][..1] } else { places };
        let places = places.iter().map(|&place| place as usize).filter(|&place| place < call.placed.count);
        places.map(move |place| self.span(&call.placed, place, stretch, picks))
    }

    /// Its index on this rank, if it is here.
    fn expert(&self, source: usize, row: usize, pick: usize) -> Option<usize> {
        let local = self.table.switching.layout.local;
        usize::from(self.table.ids(source, row)[pick]).checked_sub(self.rank * local).filter(|&expert| expert < local)
    }

    unsafe fn add_up(&self, terms: &[u64], to: Span) {
        // SAFETY: the caller's promise, and the plan has checked the type.
        unsafe { Reduction { dtype: self.call().dtype, op: Op::Sum }.apply(terms, None, to, &[]) }
    }

    /// Writes what goes to `rank`, which in a combine may be this one.
    pub unsafe fn fill(&self, piece: usize, rank: usize, buffer: u64) {
        // SAFETY: the caller's promise.
        self.each_stretch(piece, |row, stretch, at| unsafe {
            if self.call().step != Step::Combine {
                return if self.table.goes_to(rank, row) {
                    copy(self.own(row, stretch), buffer + at)
                };
            }
            let is_elsewhere = matches!(stretch, Stretch::Weight { pick } if self.expert(rank, row, pick).is_none());
            let terms = SmallVec::<[_; 8]>::from_iter(self.placed(rank, row, stretch).filter(|_| !is_elsewhere));
            match *terms {
                [] => {}
                [only] => copy(only, buffer + at),
                [first, ..] => {
                    let terms = SmallVec::<[_; 8]>::from_iter(terms.iter().map(|term| term.address));
                    self.add_up(&terms, Span { address: buffer + at, ..first });
                }
            }
        });
    }

    /// `buffers` are by rank. A dispatch reads this rank's own rows where they are.
    pub unsafe fn drain(&self, piece: usize, buffers: &[u64; MOST_RANKS]) {
        // SAFETY: the caller's promise.
        self.each_stretch(piece, |row, stretch, at| unsafe {
            let own = self.own(row, stretch);
            if self.call().step != Step::Combine {
                for source in (0..self.size).filter(|&source| self.table.comes_from(source, row)) {
                    let from =
                        if source == self.rank { own } else { Span { address: buffers[source] + at, len: usize::MAX } };
                    self.place(source, row, stretch, from);
                }
                return;
            }
            let has_term = |&rank: &usize| match stretch {
                Stretch::Weight { pick } => {
                    usize::from(self.table.ids(self.rank, row)[pick]) / self.table.switching.layout.local == rank
                }
                Stretch::Bytes { .. } => self.table.goes_to(rank, row),
            };
            match *SmallVec::<[_; 8]>::from_iter((0..self.size).filter(has_term).map(|rank| buffers[rank] + at)) {
                [] => {}
                [only] => copy(Span { address: only, ..own }, own.address),
                ref terms => self.add_up(terms, own),
            }
        });
    }

    unsafe fn place(&self, source: usize, row: usize, stretch: Stretch, from: Span) {
        let Side { weights, picks, .. } = self.call().placed;
        for to in self.placed(source, row, stretch) {
            // SAFETY: the caller's promise. There is a pick for each weight, if there are any.
            unsafe {
                copy(from.cut(0, to.len), to.address);
                let Stretch::Weight { pick } = stretch else { continue };
                let expert = self.expert(source, row, pick);
                if expert.is_none() {
                    set(to, 0);
                }
                if picks.len > 0 {
                    *((picks.address + 2 * (to.address - weights.address)) as *mut i64) =
                        expert.map_or(-1, |it| it as i64);
                }
            }
        }
    }

    /// What a dispatch leaves between the experts' rows, and after the last.
    pub unsafe fn clear(&self) {
        let (call, layout, words) = (self.call(), &self.table.switching.layout, self.table.words);
        let (placed, picks) = (call.placed, call.switch.picks / layout.places_of_row);
        let clear = |first: usize, end: usize, has_rows: bool| {
            let rows = [(placed.rows, call.row_bytes(), 0), (placed.scales, call.scale_bytes, 0)];
            let others = [(placed.weights, 4 * picks, 0), (placed.picks, 8 * picks, 0xff)];
            for (span, bytes, value) in rows.into_iter().filter(|_| has_rows).chain(others) {
                // SAFETY: the caller's promise.
                unsafe { set(span.cut(first * bytes, end.saturating_sub(first) * bytes), value) };
            }
        };
        let ends = &words[layout.ends()];
        for (expert, &count) in words[layout.counts()].iter().enumerate() {
            let start = expert.checked_sub(1).map_or(0, |before| ends[before]);
            clear(start as usize + count as usize, ends[expert] as usize, true);
        }
        clear(words[TableLayout::TOTAL] as usize, placed.count, call.clears);
    }
}

/// # Safety
/// It must be writable.
unsafe fn set(span: Span, value: u8) {
    if span.len > 0 {
        // SAFETY: the caller's promise.
        unsafe { (span.address as *mut u8).write_bytes(value, span.len) }
    }
}
