//! The sizes of a mixture of experts, and where a routing's table has what. cuda/kernels/collective/table.cuh reads it.

use std::ops::Range;

use crate::{Error, Result};

const MOST_LOCAL_EXPERTS: usize = 1024;
const MOST_ALIGNMENT: usize = 1024;
/// The kernels count in 32 bits.
const MOST_PICKS_IN_ALL: usize = 1 << 30;
/// A GPU has a block for each tile, which is a run of all the ranks' rows. One keeps a bit for each row in shared memory.
const USUAL_TILES: usize = 128;
const TILE_ROWS: Range<usize> = 128..1 << 16;

/// The sizes that all ranks share when they send rows to experts, and the layout in which the rows arrive.
///
/// The experts are dealt out in order, so each rank has `experts / size` adjacent ones. Each row picks `picks` of them, and
/// no rank routes more than `most_rows` rows at once. The smaller that bound, the quicker a small call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Switch {
    pub(crate) experts: usize,
    pub(crate) picks: usize,
    pub(crate) most_rows: usize,
    /// `None` for the flat layout.
    pub(crate) alignment: Option<usize>,
}

impl Switch {
    /// A row arrives once on each rank that has any of its experts. Rows are in the order of their ranks and indices.
    pub fn flat(experts: usize, picks: usize, most_rows: usize) -> Self {
        Self { experts, picks, most_rows, alignment: None }
    }

    /// A row arrives once for each pick. Rows are in the order of their experts, and then as in the flat layout. Each
    /// expert's are filled up with zeros to a multiple of `alignment`.
    pub fn expert_major(experts: usize, picks: usize, most_rows: usize, alignment: usize) -> Self {
        Self { experts, picks, most_rows, alignment: Some(alignment) }
    }

    /// The `u32`s in a routing's table, for a group of that size.
    pub fn table_len(&self, size: usize) -> Result<usize> {
        self.layout(size).map(|layout| layout.len)
    }

    pub(crate) fn layout(&self, size: usize) -> Result<TableLayout> {
        let Self { experts, picks, most_rows, alignment } = *self;
        let flaw = if experts == 0 || !experts.is_multiple_of(size) {
            format!("{experts} experts cannot be dealt out evenly to {size} ranks")
        } else if experts / size > MOST_LOCAL_EXPERTS {
            format!("a rank can have {MOST_LOCAL_EXPERTS} experts, and each would have {}", experts / size)
        } else if picks == 0 {
            "a row must pick at least one expert".into()
        } else if most_rows.max(1).saturating_mul(picks).saturating_mul(size) > MOST_PICKS_IN_ALL {
            format!("{size} ranks of {most_rows} rows with {picks} picks are over {MOST_PICKS_IN_ALL} in all")
        } else if let Some(alignment) = alignment.filter(|alignment| !(1..=MOST_ALIGNMENT).contains(alignment)) {
            format!("the alignment must be from 1 to {MOST_ALIGNMENT} rows, not {alignment}")
        } else {
            let (local, ids_stride) = (experts / size, (most_rows * picks).next_multiple_of(8));
            let (records_at, places_of_row) = (TableLayout::HEAD + 2 * local, alignment.map_or(1, |_| picks));
            let record_len = 1 + size * places_of_row;
            let ids_at = (records_at + most_rows * record_len).next_multiple_of(4);
            let all_rows = (size * most_rows).max(1);
            let tile = all_rows.div_ceil(USUAL_TILES).clamp(TILE_ROWS.start, TILE_ROWS.end).min(all_rows);
            let (tallies_at, tiles) = (ids_at + size * ids_stride / 2, all_rows.div_ceil(tile));
            let len = tallies_at + tiles * (local + 1);
            return Ok(TableLayout {
                local,
                places_of_row,
                records_at,
                record_len,
                ids_at,
                ids_stride,
                tallies_at,
                tile,
                tiles,
                len,
            });
        };
        Err(Error::invalid(flaw))
    }
}

/// In `u32`s. After the head come each local expert's count and end. Each index of a row then has a record: a mask, and the
/// places here of every rank's row. Then come every rank's picks as `u16`s, and room for a GPU to tally each tile.
#[derive(Debug, Clone, Copy)]
pub(crate) struct TableLayout {
    /// Experts on each rank.
    pub local: usize,
    pub places_of_row: usize,
    pub records_at: usize,
    pub record_len: usize,
    pub ids_at: usize,
    /// In `u16`s, from one rank's to the next.
    pub ids_stride: usize,
    pub tallies_at: usize,
    /// In rows.
    pub tile: usize,
    pub tiles: usize,
    pub len: usize,
}

impl TableLayout {
    /// It tells this routing from the group's others, and is the same in every rank.
    pub const SALT: usize = 0;
    /// The rows that arrive, with those that fill up.
    pub const TOTAL: usize = 1;
    /// No rank has routed more.
    pub const MOST_ROWS: usize = 2;
    const HEAD: usize = 4;

    pub const NO_ID: u16 = 0xffff;
    pub const BAD_ID: u16 = 0xfffe;
    pub const NOWHERE: u32 = u32::MAX;

    pub fn counts(&self) -> Range<usize> {
        Self::HEAD..Self::HEAD + self.local
    }

    pub fn ends(&self) -> Range<usize> {
        self.counts().end..self.records_at
    }

    /// It has a bit for each rank that this one's row goes to, and from the ninth on one for each whose row comes.
    pub fn mask(&self, row: usize) -> usize {
        self.records_at + row * self.record_len
    }

    pub fn places(&self, source: usize, row: usize) -> Range<usize> {
        let first = self.mask(row) + 1 + source * self.places_of_row;
        first..first + self.places_of_row
    }
}
