//! The consumer on a GPU: it times each path on resident data and through the ring, and checks the results.

use std::ops::Range;
use std::sync::Arc;

use cudarc::driver::sys::CUevent_flags;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, result};
use half::f16;

use crate::common::{Device, Outcome};
use crate::ends::Receiver;
use crate::errand::Errand;
use crate::explicit::Explicit;
use crate::feed::{Feed, SLOTS};
use crate::frames::Painter;
use crate::implicit::Implicit;
use crate::path::Path;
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
    let (mut rx, painter) = (Receiver::new(device, rx)?, Painter::new(device)?);
    report::print_heading();
    for &batch in batches {
        let mut bench = Bench::new(device, batch, &painter, options)?;
        bench.tune()?;
        let implicit = bench.measure(Path::Implicit, &mut feed, &mut rx)?;
        let explicit = bench.measure(Path::Explicit, &mut feed, &mut rx)?;
        report::print_rows(batch, &bench.layer.implicit().name, &implicit, &explicit);
    }
    feed.finish()?;
    report::print_verdict();
    Ok(())
}

fn median(mut times: Vec<f64>) -> f64 {
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

struct Layer {
    candidates: Vec<Implicit>,
    chosen: usize,
    explicit: Explicit,
}

impl Layer {
    fn implicit(&self) -> &Implicit {
        &self.candidates[self.chosen]
    }

    /// # Safety
    ///
    /// As for [`Implicit::convolve`].
    unsafe fn convolve(&mut self, path: Path, input: u64, output: &mut CudaSlice<f16>, errand: Errand) -> Outcome {
        // SAFETY: the caller vouches for the buffers.
        unsafe {
            match path {
                Path::Implicit => self.implicit().convolve(input, output, errand),
                Path::Explicit => self.explicit.convolve(input, output, errand),
            }
        }
    }
}

/// Everything for one shape.
struct Bench {
    layer: Layer,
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
            unsafe { painter.paint(message, batch, buffer.device_ptr_mut(&stream).0, Errand::NONE) }?;
        }
        let reference = Reference::new(batch, &weights);
        let candidates = Implicit::candidates(device, batch, &weights, options.portable)?;
        Ok(Self {
            layer: Layer { candidates, chosen: 0, explicit: Explicit::new(device, batch, &weights)? },
            resident,
            passes: Passes { stream, batch, timed_messages: options.messages, outputs, reference },
        })
    }

    /// Gives each path its fastest setting. That also runs every kernel before the first wait on the ring, behind
    /// which a first launch would stall.
    fn tune(&mut self) -> Outcome {
        self.keep_fastest(Path::Implicit, 0..self.layer.candidates.len(), |layer, index| layer.chosen = index)?;
        let frames = self.passes.batch.frames;
        let counts = (0..=frames.next_power_of_two().ilog2()).map(|power| frames.min(1 << power));
        self.keep_fastest(Path::Explicit, counts, |layer, count| layer.explicit.frames_at_once = count)
    }

    fn keep_fastest(
        &mut self,
        path: Path,
        settings: impl Iterator<Item = usize>,
        apply: fn(&mut Layer, usize),
    ) -> Outcome {
        let mut best = (f64::INFINITY, 0);
        for setting in settings {
            apply(&mut self.layer, setting);
            let times = (0..3).map(|_| self.time_resident(path, 4 * SLOTS));
            let time = median(times.collect::<Outcome<_>>()?);
            if time < best.0 {
                best = (time, setting);
            }
        }
        apply(&mut self.layer, best.1);
        Ok(())
    }

    /// The two kinds of pass take turns, so that a drift in the GPU's clock falls on both.
    fn measure(&mut self, path: Path, feed: &mut Feed, rx: &mut Receiver) -> Outcome<Times> {
        let (length, mut resident, mut ring) = (self.passes.length(), Vec::new(), Vec::new());
        for round in 1..=ROUNDS {
            resident.push(self.time_resident(path, length)?);
            if round == ROUNDS {
                self.passes.check(path, SLOTS as u64)?;
            }
            let messages = feed.order(self.passes.batch, length)?;
            ring.push(self.time_ring(path, rx, &messages)?);
            if round == ROUNDS {
                self.passes.check(path, messages.end)?;
            }
        }
        Ok(Times { resident: median(resident), ring: median(ring) })
    }

    fn time_resident(&mut self, path: Path, messages: usize) -> Outcome<f64> {
        let stream = self.passes.stream.clone();
        self.passes.time(0..messages as u64, |message, output| {
            let input = self.resident[message as usize % SLOTS].device_ptr(&stream).0;
            // SAFETY: both buffers hold a batch, and are freed on the same stream.
            unsafe { self.layer.convolve(path, input, output, Errand::NONE) }
        })
    }

    fn time_ring(&mut self, path: Path, rx: &mut Receiver, messages: &Range<u64>) -> Outcome<f64> {
        let batch = self.passes.batch;
        let time = self.passes.time(messages.clone(), |message, output| {
            // SAFETY: the slot holds a batch, and is ours during this work.
            let convolve = |slot, errand| unsafe { self.layer.convolve(path, slot, output, errand) };
            rx.receive(batch, messages, message, convolve)
        })?;
        rx.check()?;
        Ok(time)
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
    fn check(&self, path: Path, end: u64) -> Outcome {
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
