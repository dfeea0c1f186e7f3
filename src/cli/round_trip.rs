//! Timed round trips between resident ends: CPU threads, or kernels that stay on the GPU.
//! The pinging side checks every echo.

use std::time::Instant;

use hdrhistogram::Histogram;

use super::Outcome;
use super::pair::TIMEOUT;
use super::pattern::{fill, is_filled};
use super::toolbox::Toolbox;
use crate::{Channel, Header};

/// Nanoseconds for each round trip.
pub(super) struct Times(Histogram<u64>);

impl Times {
    fn new() -> Self {
        Self(Histogram::new(4).expect("4 significant figures are allowed"))
    }

    fn add(&mut self, nanoseconds: u64) {
        _ = self.0.record(nanoseconds);
    }

    pub fn quantile_us(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }

    pub fn mean_us(&self) -> f64 {
        self.0.mean().round() / 1e3
    }
}

#[derive(Clone, Copy)]
pub(super) struct Rounds {
    pub bytes: usize,
    pub count: u64,
}

impl Rounds {
    /// Untimed rounds come first, in which the peer starts and the clocks rise.
    fn warm_up(self) -> u64 {
        self.count / 20 + 2
    }

    fn total(self) -> u64 {
        self.count + self.warm_up()
    }

    fn buffer(self) -> Outcome<Vec<u8>> {
        let buffer = bytemuck::allocation::try_zeroed_vec(self.bytes);
        Ok(buffer.map_err(|()| format!("there is no memory for {}", Header::bytes(self.bytes)))?)
    }

    pub fn ping_from_cpu(self, channel: Channel) -> Outcome<Times> {
        let (mut tx, mut rx) = channel.split();
        let (mut sent, mut echo, mut times) = (self.buffer()?, self.buffer()?, Times::new());
        for round in 0..self.total() {
            fill(&mut sent, round, 0);
            let started = Instant::now();
            tx.send(&sent, TIMEOUT)?;
            rx.recv_into(&mut echo, TIMEOUT)?;
            let took = started.elapsed();
            if !is_filled(&echo, round) {
                return Err(format!("round {round} came back with the wrong contents").into());
            }
            if round >= self.warm_up() {
                times.add(took.as_nanos() as u64);
            }
        }
        Ok(times)
    }

    pub fn echo_from_cpu(self, channel: Channel) -> Outcome {
        let ((mut tx, mut rx), mut payload) = (channel.split(), self.buffer()?);
        for _ in 0..self.total() {
            rx.recv_into(&mut payload, TIMEOUT)?;
            tx.send(&payload, TIMEOUT)?;
        }
        Ok(tx.close(TIMEOUT)?)
    }

    pub fn ping_from_kernel(self, channel: Channel, tools: &Toolbox) -> Outcome<Times> {
        let (sent, echo) = (tools.alloc(self.bytes)?, tools.alloc(self.bytes)?);
        // Launches of a bounded length keep the samples' memory bounded too.
        let took =
            tools.stream.alloc_zeros::<u64>(self.count.min(1 << 22) as usize + self.warm_up().min(1 << 16) as usize)?;
        let (tx, rx) = channel.split();
        let (tx, rx) = (tx.for_kernels(&tools.gpu)?, rx.for_kernels(&tools.gpu)?);
        let (mut times, mut done) = (Times::new(), 0);
        while done < self.total() {
            let rounds = (self.total() - done).min(took.len() as u64);
            let words = [
                rounds,
                tools.address(&took),
                tools.wrong_address(),
                tools.address(&sent),
                tools.address(&echo),
                self.bytes as u64,
            ];
            let (name, words) = if self.bytes == 8 { ("ping_word", &words[..3]) } else { ("ping_bytes", &words[..]) };
            // SAFETY: those are its parameters, and the buffers live until the stream is idle.
            unsafe { tools.launch(name, self.grid(), &[tx.config(), rx.config()], words) }?;
            tools.verdict()?;
            tx.check().and(rx.check())?;
            let samples = tools.stream.clone_dtoh(&took)?;
            (samples[..rounds as usize].iter().skip(self.warm_up().saturating_sub(done) as usize))
                .for_each(|&took| times.add(took));
            done += rounds;
        }
        Ok(times)
    }

    pub fn echo_from_kernel(self, channel: Channel, tools: &Toolbox) -> Outcome {
        let payload = tools.alloc(self.bytes)?;
        let (tx, rx) = channel.split();
        let (tx, rx) = (tx.for_kernels(&tools.gpu)?, rx.for_kernels(&tools.gpu)?);
        let words = [self.total(), tools.address(&payload), self.bytes as u64];
        let (name, words) = if self.bytes == 8 { ("echo_word", &words[..1]) } else { ("echo_bytes", &words[..]) };
        // SAFETY: those are its parameters, and the buffer lives until the stream is idle.
        unsafe { tools.launch(name, self.grid(), &[tx.config(), rx.config()], words) }?;
        tools.stream.synchronize()?;
        rx.check()?;
        Ok(tx.close(TIMEOUT)?)
    }

    fn grid(self) -> (u32, u32) {
        (1, if self.bytes == 8 { 1 } else { self.bytes.div_ceil(16).next_multiple_of(32).clamp(32, 512) as u32 })
    }
}
