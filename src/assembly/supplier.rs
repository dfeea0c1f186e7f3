//! Holding the next message of several consumers, with none of them taken.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::layout::Contents;
use crate::ends::Share;
use crate::error::{Id, Title};
use crate::{Consumer, Error, Gpu, RawStream, Result, StreamConsumer};

/// While one producer is awaited the others are looked at this often, since that one may be waiting for a peer that has
/// died.
const LOOK_AROUND_EVERY: Duration = Duration::from_millis(20);

pub enum Supplier<'a> {
    Cpu(&'a mut Consumer),
    Stream(&'a mut StreamConsumer, &'a RawStream),
}

/// A message that no longer depends on its producer.
pub(super) struct Held {
    pub share: Arc<Share>,
    pub contents: Arc<Contents>,
    pub name: String,
}

impl Supplier<'_> {
    pub(super) fn name(&self) -> &str {
        match self {
            Self::Cpu(end) => end.info().name(),
            Self::Stream(end, _) => end.info().name(),
        }
    }

    pub(super) fn gpu(&self) -> Option<Gpu> {
        if let Self::Stream(end, _) = self { Some(end.gpu()) } else { None }
    }

    /// It also gathers a message that is larger than the ring, whose sender may have the awaited one to send next.
    fn look_at(&mut self) -> Result<bool> {
        match self {
            Self::Cpu(end) => end.is_ready(),
            Self::Stream(end, _) => end.is_ready(),
        }
    }

    fn hold(&mut self, last: Option<&Arc<Contents>>, timeout: Duration) -> Result<Held> {
        let (name, header) = (
            self.name().to_owned(),
            match self {
                Self::Cpu(end) => end.peek(timeout),
                Self::Stream(end, stream) => end.peek(*stream, timeout),
            }?,
        );
        if header.dtype().is_none() {
            let detail = format!("expected arrays, but the message is {header}");
            return Err(Error::Disagreement { group: name, detail, id: Id::NONE, title: Title::RING });
        }
        let share = match self {
            Self::Cpu(end) => end.hold_whole(header, timeout),
            Self::Stream(end, _) => end.hold_whole(header, timeout),
        }?;
        if let Some(last) = last.filter(|last| last.are_those_of(&share)) {
            return Ok(Held { share, contents: last.clone(), name });
        }
        let incoming = match self {
            Self::Cpu(end) => end.describe(header, timeout),
            Self::Stream(end, stream) => end.describe(*stream, header, timeout),
        }?;
        Ok(Held { contents: Contents::new(&share, &incoming, &name)?.into(), share, name })
    }

    pub(super) fn take(&mut self, share: &Share) -> Result<()> {
        match self {
            Self::Cpu(end) => end.hold_seen_share().release(),
            Self::Stream(end, stream) => end.drop_share(*stream, share),
        }
    }
}

/// Each is read as soon as it is there, while later ones are still being sent.
pub(super) fn hold_all(suppliers: &mut [Supplier], last: &[Arc<Contents>], timeout: Duration) -> Result<Vec<Held>> {
    let (started, count) = (Instant::now(), suppliers.len());
    let hold = |at: usize| loop {
        let left = timeout.saturating_sub(started.elapsed());
        match suppliers[at].hold(last.get(at), left.min(LOOK_AROUND_EVERY)) {
            Err(Error::TimedOut { ring, detail, id, title, .. }) => {
                // A failure of the end's own may be a timeout too, and comes again here.
                suppliers[at..].iter_mut().try_for_each(|supplier| supplier.look_at().map(drop))?;
                if left <= LOOK_AROUND_EVERY {
                    return Err(Error::TimedOut { ring, timeout, detail, id, title });
                }
            }
            held => return held,
        }
    };
    (0..count).map(hold).collect()
}
