//! Messages on several rings as one launch, so that none of them waits for another.

use std::array::from_fn;

use super::end::StreamEnd;
use super::{StreamConsumer, StreamProducer};
use crate::cuda::{Grid, argument};
use crate::stream::Capture;
use crate::{Error, Header, RawBuffer, RawStream, Result, RingConfig};

const MOST_ENDS: usize = 14;
const MOST_MESSAGES: usize = 512;

/// `MessageBatch` in cuda/kernels/stream/batch.cuh.
#[repr(C)]
struct Arguments {
    failures: u64,
    rows: [Row; MOST_ENDS],
    /// An address, and then a header's three words.
    messages: [[u64; 4]; MOST_MESSAGES],
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Row {
    ring: RingConfig,
    first: u32,
    end: u32,
}

const _: () = assert!(size_of::<Arguments>() == 17624);

pub(crate) enum BatchEnd<'a> {
    Sends(&'a mut StreamProducer),
    Receives(&'a mut StreamConsumer),
}

impl BatchEnd<'_> {
    fn end(&mut self) -> &mut StreamEnd {
        match self {
            Self::Sends(producer) => &mut producer.end,
            Self::Receives(consumer) => &mut consumer.end,
        }
    }
}

/// Captures each end's messages, which are addresses and headers with no shape. The ends share `blocks` blocks.
///
/// # Safety
/// `stream` must be capturing, and the ends on one GPU, on which each message is valid for every replay.
pub(crate) unsafe fn capture_batch(
    stream: &RawStream,
    blocks: u32,
    ends: &mut [(BatchEnd, Vec<(u64, Header)>)],
) -> Result<()> {
    // One message needs no other to move, so its end may park.
    if let [(end, messages)] = ends
        && let [(address, header)] = &messages[..]
    {
        // SAFETY: the caller's promise.
        let mut buffer = unsafe { RawBuffer::new(*address, header.len()) };
        return match end {
            BatchEnd::Sends(producer) => producer.send_with(stream, header, &[&buffer]),
            BatchEnd::Receives(consumer) => consumer.recv_with(stream, header, &mut [&mut buffer]),
        };
    }
    let count: usize = ends.iter().map(|(_, messages)| messages.len()).sum();
    if count > MOST_MESSAGES {
        return Err(Error::invalid(format!(
            "a captured batch may have {MOST_MESSAGES} messages, and this has {count}"
        )));
    }
    let (mut rows, mut words) = (Vec::new(), Vec::new());
    for (end, messages) in ends.iter_mut() {
        let first = words.len() as u32;
        words.extend(
            messages
                .iter()
                .map(|(address, header)| (*address, header.label()))
                .map(|(address, label)| [address, label.length, label.form, label.tag]),
        );
        end.end().enqueue(stream, Capture::Allowed, 0, |context| {
            rows.push(Row { ring: context.config, first, end: words.len() as u32 });
            Ok(())
        })?;
    }
    let Some(((first, _), others)) = ends.split_first_mut() else { return Ok(()) };
    first.end().enqueue(stream, Capture::Allowed, 0, |context| {
        let (kernels, count) = (context.launcher.kernels, rows.len() as u32);
        let arguments = Arguments {
            failures: kernels.failures,
            rows: from_fn(|at| *rows.get(at).unwrap_or(&rows[0])),
            messages: from_fn(|at| words.get(at).copied().unwrap_or_default()),
        };
        let blocks = context.fit_batch(blocks.max(count));
        let grid = Grid { blocks: (blocks / count).max(1), teams: 4, threads: 128 };
        // SAFETY: that is its parameter, and the caller vouches for the messages.
        unsafe { kernels.batch.launch_rows(context.stream, grid, count, &[argument(&arguments)]) }
    })?;
    // So that their next calls follow the launch too.
    others.iter_mut().try_for_each(|(end, _)| end.end().enqueue(stream, Capture::Allowed, 0, |_| Ok(())))
}
