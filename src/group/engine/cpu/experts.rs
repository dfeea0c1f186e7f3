//! The rounds of a routing, a dispatch and a combine.

use std::time::Duration;

use super::expert_rows::Rows;
use super::link::PIECE_BYTES;
use super::routing::{self, Table};
use super::{CpuEngine, peers_in};
use crate::group::MOST_RANKS;
use crate::group::control::{Fault, FaultKind};
use crate::group::plan::{Call, Exchange, Span, Step, Switching, TableLayout};

impl CpuEngine {
    /// # Safety
    /// As for `run`.
    pub(super) unsafe fn switch(
        &mut self,
        switching: &Switching,
        exchange: &Exchange,
        timeout: Duration,
    ) -> Result<(), Fault> {
        let (&Exchange { rank, size, .. }, call) = (exchange, &switching.call);
        if !switching.moves_rows() {
            self.routings = self.routings.wrapping_add(1);
            // SAFETY: the caller's promise.
            return unsafe {
                routing::read_picks(switching, rank);
                self.exchange(exchange, timeout)
                    .and_then(|()| routing::place_rows(switching, (rank, size), self.routings))
            };
        }
        // SAFETY: the caller's promise, and the plan keeps the table apart from what is written.
        let rows = Rows { table: unsafe { Table::of(switching) }, rank, size };
        let (salt, total) = (u64::from(rows.table.words[TableLayout::SALT]), rows.table.words[TableLayout::TOTAL]);
        if total as usize > call.placed.count {
            let found = Call(u64::from(total) << 32 | call.placed.count as u64);
            return Err(Fault { found, ..Fault::new(FaultKind::NoRoom, rank, rank) });
        }
        let (parts, salted) = ([Span { address: 0, len: rows.bytes() }; _], Call(self.call.0 ^ salt));
        let exchange = &Exchange { sends: parts, receives: parts, calls: [salted; _], ..*exchange };
        self.own_piece.resize(PIECE_BYTES / 8, 0);
        let mut buffers = [self.own_piece.as_mut_ptr() as u64; MOST_RANKS];
        for piece in 0..exchange.pieces(PIECE_BYTES) {
            // SAFETY: the caller's promise, and each buffer holds a piece.
            self.send_with(exchange, piece, |peer, buffer| unsafe { rows.fill(piece, peer, buffer) })?;
            match call.step {
                // SAFETY: as above.
                Step::Combine => unsafe { rows.fill(piece, rank, buffers[rank]) },
                // SAFETY: as above.
                _ if piece == 0 => unsafe { rows.clear() },
                _ => {}
            }
            for peer in peers_in(exchange, piece) {
                let found = Call(self.await_stamp(exchange, piece, peer, timeout)?.0 ^ salt);
                if found != self.call {
                    return Err(Fault { found, ..Fault::new(FaultKind::Mismatch, peer, rank) });
                }
                buffers[peer] = self.links[peer].finish_round();
            }
            // SAFETY: as above.
            unsafe { rows.drain(piece, &buffers) };
        }
        Ok(())
    }
}
