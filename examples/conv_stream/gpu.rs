//! The consumer on a GPU: it times the three paths in turn and checks what each timed pass gave.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result};
use half::f16;
use warpring::StreamConsumer;

use crate::common::{Device, Outcome};
use crate::explicit::Explicit;
use crate::feed::{Feed, SLOTS};
use crate::frames::Painter;
use crate::implicit::Implicit;
use crate::reference::Reference;
use crate::report::{self, Times};
use crate::shape::Batch;
use crate::{Options, filter};

const ROUNDS: usize = 5;

/// The error says why the program must use the CPU instead.
pub fn find() -> Outcome<Device> {
    let device = Device::find()?;
    if device.capability()? < 75 {
        return Err("the kernels need sm_75 or later".into());
    }
    // SAFETY: loading the library runs only its own initialisers.
    if !unsafe { cudarc::cublas::sys::is_culib_present() } {
        return Err("libcublas.so was not found; it comes with the CUDA toolkit".into());
    }
    // SAFETY: the process has one stream, so there is nothing for cudarc's events to order.
    unsafe { device.stream.context().disable_event_tracking() };
    Ok(device)
}

pub fn compare(device: &Device, batches: &[Batch], options: &Options) -> Outcome {
    let (mut feed, rx) = Feed::start(batches, Some(device.gpu.ordinal()), options.stale)?;
    let (mut rx, painter) = (rx.for_streams(&device.gpu)?, Painter::new(device)?);
    report::print_heading();
    for &batch in batches {
        let mut bench = Bench::new(device, batch, &painter, options)?;
        bench.warm_up()?;
        let rounds = (1..=ROUNDS).map(|round| bench.round(&mut feed, &mut rx, round == ROUNDS));
        let rounds = rounds.collect::<Outcome<Vec<_>>>()?;
        let median = |time: fn(&Times) -> f64| {
            let mut times: Vec<_> = rounds.iter().map(time).collect();
            times.sort_by(f64::total_cmp);
            times[ROUNDS / 2]
        };
        let [resident, implicit, explicit] = [median(|t| t.resident), median(|t| t.implicit), median(|t| t.explicit)];
        report::print_row(batch, &bench.implicit.name, Times { resident, implicit, explicit });
    }
    feed.finish()?;
    report::print_verdict();
    Ok(())
}

/// Everything for one shape.
struct Bench {
    implicit: Implicit,
    explicit: Explicit,
    /// Messages 0 to `SLOTS`. Taken in turn, they are as far out of the cache as the ring's slots.
    resident: Vec<CudaSlice<f16>>,
    passes: Passes,
}

impl Bench {
    fn new(device: &Device, batch: Batch, painter: &Painter, options: &Options) -> Outcome<Self> {
        let (stream, weights) = (device.stream.clone(), filter::weights(batch.shape));
        let buffers = || (0..SLOTS).map(|_| stream.alloc_zeros(batch.values())).collect::<Result<Vec<_>, _>>();
        let (mut resident, outputs) = (buffers()?, buffers()?);
        for (buffer, message) in resident.iter_mut().zip(0..) {
            // SAFETY: the buffer holds a batch, and is freed on the same stream.
            unsafe { painter.paint(message, batch, buffer.device_ptr_mut(&stream).0) }?;
        }
        let reference = Reference::new(batch, &weights);
        Ok(Self {
            implicit: Implicit::new(device, batch, &weights, options.portable)?,
            explicit: Explicit::new(device, batch, &weights)?,
            resident,
            passes: Passes { stream, batch, timed_messages: options.messages, outputs, reference },
        })
    }

    /// Runs every kernel before the first wait on the ring, since a first launch would stall behind one. It also
    /// finds how many frames the explicit path should take at once.
    fn warm_up(&mut self) -> Outcome {
        self.time_resident()?;
        let (frames, input) = (self.passes.batch.frames, self.resident[0].device_ptr(&self.passes.stream).0);
        let mut best = (f64::INFINITY, frames);
        for at_once in (0..=frames.next_power_of_two().ilog2()).map(|power| frames.min(1 << power)) {
            self.explicit.frames_at_once = at_once;
            let time = self.passes.time(0..3 * SLOTS as u64, |_, output| {
                // SAFETY: the buffer holds a batch, and is freed on the same stream.
                unsafe { self.explicit.copy_from(input) }?;
                self.explicit.convolve_copy(output)
            })?;
            if time < best.0 {
                best = (time, at_once);
            }
        }
        self.explicit.frames_at_once = best.1;
        Ok(())
    }

    fn time_resident(&mut self) -> Outcome<f64> {
        let stream = self.passes.stream.clone();
        self.passes.time(0..self.passes.length() as u64, |message, output| {
            let input = self.resident[message as usize % SLOTS].device_ptr(&stream).0;
            // SAFETY: both buffers hold a batch, and are freed on the same stream.
            unsafe { self.implicit.convolve(input, output) }
        })
    }

    fn round(&mut self, feed: &mut Feed, rx: &mut StreamConsumer, is_checked: bool) -> Outcome<Times> {
        let (stream, batch) = (self.passes.stream.clone(), self.passes.batch);
        let header = batch.header()?;

        let resident = self.time_resident()?;
        if is_checked {
            self.passes.check("resident", SLOTS as u64)?;
        }

        let messages = feed.order(batch, self.passes.length())?;
        let implicit = self.passes.time(messages.clone(), |message, output| {
            let slot = rx.borrow(&stream, header.with_tag(message))?;
            // SAFETY: the slot holds a batch until its release, which follows on the same stream.
            unsafe { self.implicit.convolve(slot.address(), output) }?;
            Ok(slot.release()?)
        })?;
        rx.synchronize()?;
        if is_checked {
            self.passes.check("implicit", messages.end)?;
        }

        let messages = feed.order(batch, self.passes.length())?;
        let explicit = self.passes.time(messages.clone(), |message, output| {
            let slot = rx.borrow(&stream, header.with_tag(message))?;
            // SAFETY: as above.
            unsafe { self.explicit.copy_from(slot.address()) }?;
            slot.release()?;
            self.explicit.convolve_copy(output)
        })?;
        rx.synchronize()?;
        if is_checked {
            self.passes.check("explicit", messages.end)?;
        }
        Ok(Times { resident, implicit, explicit })
    }
}

/// Times passes over messages, and keeps the results of the last few.
struct Passes {
    stream: Arc<CudaStream>,
    batch: Batch,
    timed_messages: usize,
    outputs: Vec<CudaSlice<f16>>,
    reference: Reference,
}

impl Passes {
    /// The first and last lap of the ring are not timed. So the producer works throughout the timed part, and gains
    /// nothing from a head start.
    fn length(&self) -> usize {
        self.timed_messages + 2 * SLOTS
    }

    /// Gives the seconds a frame.
    fn time(
        &mut self,
        messages: Range<u64>,
        mut enqueue: impl FnMut(u64, &mut CudaSlice<f16>) -> Outcome,
    ) -> Outcome<f64> {
        for output in &mut self.outputs {
            let (address, _written) = output.device_ptr_mut(&self.stream);
            // SAFETY: the buffer holds a batch. These bytes make NaNs, so that no earlier result can pass the check.
            unsafe { result::memset_d8_async(address, 0xff, self.batch.bytes(), self.stream.cu_stream()) }?;
        }
        let timed = messages.start + SLOTS as u64..messages.end - SLOTS as u64;
        let mut run = |part: Range<u64>| {
            for message in part {
                enqueue(message, &mut self.outputs[message as usize % SLOTS])?;
            }
            Outcome::Ok(self.stream.record_event(Some(CUevent_flags::CU_EVENT_DEFAULT))?)
        };
        let (started, ended) = (run(messages.start..timed.start)?, run(timed.clone())?);
        run(timed.end..messages.end)?.synchronize()?;
        Ok(f64::from(started.elapsed_ms(&ended)?) / 1e3 / (timed.count() * self.batch.frames) as f64)
    }

    /// Checks the messages just before number `end`.
    fn check(&self, path: &str, end: u64) -> Outcome {
        for message in end - SLOTS as u64..end {
            let output = self.stream.clone_dtoh(&self.outputs[message as usize % SLOTS])?;
            self.reference.check_samples(path, message, &output)?;
            if message + 1 == end {
                self.reference.check_last_frame(path, message, &output)?;
            }
        }
        Ok(())
    }
}
