//! A routing's table on the CPU. cuda/kernels/collective/routing.cuh fills it alike.

use std::slice::{from_raw_parts, from_raw_parts_mut};

use crate::group::control::{Fault, FaultKind};
use crate::group::plan::{Call, Switching, TableLayout};

/// A table, read as its layout says.
#[derive(Clone, Copy)]
pub(super) struct Table<'a> {
    pub words: &'a [u32],
    pub switching: &'a Switching,
}

impl<'a> Table<'a> {
    /// # Safety
    /// The call's table must be readable, and not be written meanwhile.
    pub unsafe fn of(switching: &'a Switching) -> Self {
        // SAFETY: the caller's promise, and the plan has checked its length and alignment.
        Self { words: unsafe { from_raw_parts(switching.call.table.address as _, switching.layout.len) }, switching }
    }

    pub fn ids(&self, source: usize, row: usize) -> &'a [u16] {
        let (layout, picks) = (&self.switching.layout, self.switching.call.switch.picks);
        &bytemuck::cast_slice(&self.words[layout.ids_at..])[source * layout.ids_stride + row * picks..][..picks]
    }

    pub fn places(&self, source: usize, row: usize) -> &'a [u32] {
        &self.words[self.switching.layout.places(source, row)]
    }

    /// Whether this rank's row goes to `rank`.
    pub fn goes_to(&self, rank: usize, row: usize) -> bool {
        self.words[self.switching.layout.mask(row)] >> rank & 1 == 1
    }

    /// Whether that row of `rank` comes here.
    pub fn comes_from(&self, rank: usize, row: usize) -> bool {
        self.goes_to(8 + rank, row)
    }
}

/// # Safety
/// The table must be writable, and have no other user meanwhile.
unsafe fn words_of<'a>(Switching { call, layout }: &Switching) -> &'a mut [u32] {
    // SAFETY: the caller's promise, and the plan has checked its length and alignment.
    unsafe { from_raw_parts_mut(call.table.address as _, layout.len) }
}

/// Writes this rank's ids, and where its rows go.
///
/// # Safety
/// As for `words_of`, and the picks must be readable.
pub(super) unsafe fn read_picks(switching: &Switching, rank: usize) {
    let Switching { call, layout } = switching;
    // SAFETY: the caller's promise.
    let (head, ids) = unsafe { words_of(switching) }.split_at_mut(layout.ids_at);
    let ids: &mut [u16] = &mut bytemuck::cast_slice_mut(ids)[rank * layout.ids_stride..][..layout.ids_stride];
    head.fill(0);
    ids.fill(TableLayout::NO_ID);
    for (at, id) in ids[..call.own.count * call.switch.picks].iter_mut().enumerate() {
        // SAFETY: the caller's promise, and the plan has checked their length and alignment.
        let given = unsafe {
            let start = call.own.picks.address;
            if call.has_wide_picks() {
                *(start as *const usize).add(at)
            } else {
                *(start as *const u32).add(at) as usize
            }
        };
        *id = if given < call.switch.experts { given as u16 } else { TableLayout::BAD_ID };
        if given < call.switch.experts {
            head[layout.mask(at / call.switch.picks)] |= 1 << (given / layout.local);
        }
    }
}

/// Fills in the rest, once the table has every rank's ids. `serial` counts the group's routings.
///
/// # Safety
/// As for `words_of`.
pub(super) unsafe fn place_rows(switching: &Switching, (rank, size): (usize, usize), serial: u32) -> Result<(), Fault> {
    let (Switching { call, layout }, switch) = (switching, switching.call.switch);
    // SAFETY: the caller's promise.
    let (head, ids) = unsafe { words_of(switching) }.split_at_mut(layout.ids_at);
    let ids: &[u16] = bytemuck::cast_slice(ids);
    let rows = || (0..size).flat_map(|source| (0..switch.most_rows).map(move |row| (source, row)));
    let ids_of = |(source, row)| &ids[source * layout.ids_stride + row * switch.picks..][..switch.picks];
    let local_of = |&id: &u16| usize::from(id).checked_sub(rank * layout.local).filter(|&it| it < layout.local);
    for (source, row) in rows().filter(|&row| ids_of(row)[0] != TableLayout::NO_ID) {
        if ids_of((source, row)).contains(&TableLayout::BAD_ID) {
            let found = Call((switch.experts as u64) << 32 | row as u64);
            return Err(Fault { found, ..Fault::new(FaultKind::NoSuchExpert, source, rank) });
        }
        head[TableLayout::MOST_ROWS] = head[TableLayout::MOST_ROWS].max(row as u32 + 1);
        for expert in ids_of((source, row)).iter().filter_map(local_of) {
            head[layout.counts().start + expert] += 1;
            head[layout.mask(row)] |= 0x100 << source;
        }
    }
    // The next place in each bucket. The flat layout has one.
    let (mut next, mut total) = (vec![0; layout.local], 0);
    for (expert, alignment) in (0..layout.local).filter_map(|expert| Some((expert, switch.alignment? as u32))) {
        (next[expert], total) = (total, total + head[layout.counts().start + expert].next_multiple_of(alignment));
        head[layout.ends().start + expert] = total;
    }
    let items = |(source, row)| {
        layout.places(source, row).zip(ids_of((source, row)).chunks(switch.picks / layout.places_of_row))
    };
    for (place, ids) in rows().flat_map(items) {
        let bucket = ids.iter().find_map(local_of).map(|expert| &mut next[switch.alignment.map_or(0, |_| expert)]);
        head[place] = bucket.map_or(TableLayout::NOWHERE, |next| std::mem::replace(next, *next + 1));
    }
    head[TableLayout::TOTAL] = call.switch.alignment.map_or(next[0], |_| total);
    head[TableLayout::SALT] = serial.wrapping_mul(2654435761) >> 8;
    Ok(())
}
