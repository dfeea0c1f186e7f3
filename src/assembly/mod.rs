//! Filling arrays from the shards that several producers have sent, however each side has cut the wholes.
//!
//! It first holds every consumer's next message where it lies, then proves that those cover the target, and only then copies
//! and takes them. So whatever goes wrong, the target has one whole version.

mod host;
#[allow(missing_docs, reason = "only the bindings export it")]
mod layout;
mod plan;
mod public;
#[allow(missing_docs, reason = "only the bindings export it")]
mod supplier;

use std::collections::HashMap;
use std::time::Duration;

pub use layout::{Leeway, Path, Wanted};
pub use public::Assembly;
pub use supplier::Supplier;

use crate::cuda::{BoxCopy, Element, copy_boxes};
use crate::error::{Id, Title};
use crate::memory::Part;
use crate::{Error, Result};
use layout::Layout;
use plan::Piece;
use supplier::Held;

/// It keeps its plan while both sides' layouts stay the same.
#[derive(Default)]
pub struct Assembler(Option<(Layout, Vec<Piece>)>);

impl Assembler {
    /// Gives the messages' tag.
    ///
    /// # Safety
    /// The wanted arrays must be writable: on the host during the call, and on a GPU until the stream has passed it.
    pub unsafe fn run(
        &mut self,
        suppliers: &mut [Supplier],
        wanted: Vec<Wanted>,
        leeway: Leeway,
        timeout: Duration,
    ) -> Result<Option<u64>> {
        let gpu = suppliers.first().ok_or_else(|| Error::invalid("there is no consumer to assemble from"))?.gpu();
        if let Some(other) = suppliers.iter().find(|other| other.gpu() != gpu) {
            let (first, other) = (suppliers[0].name(), other.name());
            return Err(Error::invalid(format!("the consumers of `{first}` and `{other}` must be on one device")));
        }
        if wanted.is_empty() {
            return Err(Error::invalid("the target has no array to fill"));
        }
        wanted.iter().try_for_each(|array| array.check(gpu))?;
        let held = supplier::hold_all(suppliers, self.0.as_ref().map_or(&[], |(last, _)| &last.messages), timeout)?;
        let mismatch = |(at, detail): (usize, String)| Error::Disagreement {
            group: suppliers[at].name().into(),
            detail,
            id: Id::NONE,
            title: Title::RING,
        };
        let tag = held[0].share.header.tag();
        if let Some((at, other)) =
            held.iter().map(|held| held.share.header.tag()).enumerate().find(|(_, it)| *it != tag)
        {
            let [other, tag] = [other, tag].map(|tag| tag.map_or("no tag".into(), |tag| format!("tag {tag}")));
            return Err(mismatch((
                at,
                format!("its message has {other}, and that of `{}` has {tag}", suppliers[0].name()),
            )));
        }
        let layout = Layout { messages: held.iter().map(|held| held.contents.clone()).collect(), wanted, leeway };
        let (layout, pieces) = match self.0.take().filter(|(known, _)| *known == layout) {
            Some((_, pieces)) => self.0.insert((layout, pieces)),
            None => self.0.insert(plan::plan(&layout).map(|pieces| (layout, pieces)).map_err(mismatch)?),
        };
        // SAFETY: the caller's promise.
        unsafe { copy(&mut suppliers[0], &held, layout, pieces) }?;
        // All are taken, even after one has failed.
        let taken = suppliers.iter_mut().zip(&held).map(|(supplier, held)| supplier.take(&held.share));
        taken.fold(Ok(()), Result::and).map(|()| tag)
    }
}

/// Nothing is written before every source is in reach.
unsafe fn copy(first: &mut Supplier, held: &[Held], layout: &Layout, pieces: &[Piece]) -> Result<()> {
    let (mut on_host, mut on_gpu) = (vec![], Vec::with_capacity(pieces.len()));
    let (mut downloads, mut uploads, mut uploaded) = (HashMap::new(), Vec::new(), HashMap::new());
    for piece in pieces {
        let (wanted, Held { share, contents, name }) = (&layout.wanted[piece.target], &held[piece.message]);
        let ((start, len), leaf) = (contents.places[piece.leaf], (piece.message, piece.leaf));
        let placed = |from: u64| BoxCopy {
            to: wanted.address.wrapping_add(piece.copy.to),
            from: from + piece.copy.from,
            ..piece.copy.clone()
        };
        let read = |to: &mut Vec<u8>| {
            let at = to.len().next_multiple_of(16);
            to.resize(at + len, 0);
            share.read(start, &mut to[at..]).map(|()| at as u64)
        };
        let Some(gpu) = first.gpu().filter(|_| wanted.gpu.is_some()) else {
            if let Some(Part::Host { address, .. }) = share.locate(start, len) {
                on_host.push(placed(address as u64));
                continue;
            }
            let copy = downloads.entry(leaf).or_insert_with(Vec::new);
            copy.is_empty().then(|| read(copy)).transpose()?;
            on_host.push(placed(copy.as_ptr() as u64));
            continue;
        };
        let alignment = if let Element::Cast { from, .. } = piece.copy.element { from.size() as u64 } else { 1 };
        match share.as_seen_by(name, gpu, start, len).next().transpose()? {
            Some((_, Part::Device { address, len: found })) if found == len && address.is_multiple_of(alignment) => {
                on_gpu.push((placed(address), false));
            }
            _ => {
                let at = uploaded.get(&leaf).map_or_else(|| read(&mut uploads), |&at| Ok(at))?;
                on_gpu.push((placed(*uploaded.entry(leaf).or_insert(at)), true));
            }
        }
    }
    if let Supplier::Stream(end, stream) = first {
        let gpu = end.gpu();
        end.enqueue_with(*stream, &uploads, |stream, staged| {
            let settle = |(copy, is_uploaded): (BoxCopy, bool)| BoxCopy {
                from: copy.from + if is_uploaded { staged } else { 0 },
                ..copy
            };
            // SAFETY: the caller vouches for the targets, and a lent region is unmapped only behind queued work.
            unsafe { copy_boxes(gpu, stream, on_gpu.into_iter().map(settle)) }
        })?;
    }
    // SAFETY: the caller vouches for the targets, and the plan keeps within the leaves.
    on_host.iter().for_each(|copy| unsafe { host::copy(copy) });
    Ok(())
}
