//! The run with no fixture: awkward shapes against the reference, then speed beside fp16.

use fastrand::Rng;
use warpring::RingSpec;

use crate::cache::Cache;
use crate::common::{Device, Outcome};
use crate::format::{Format, HEAD_DIM};
use crate::job::{Attention, Shape};
use crate::prefill::{self, Prefill, Resident};
use crate::{check, generate, reference};

/// Grouped heads, and four messages of which none is a whole number of warps or of 16-byte units.
const AWKWARD: Shape = Shape { heads: 6, kv_heads: 2, tokens: 1000, tokens_per_message: 301, repeats: 1 };
const TIMED_HEADS: usize = 8;
const TIMED_ROUNDS: usize = 5;
const SLOTS: usize = 16;

pub fn run(device: Option<&Device>, tokens: Option<usize>, codebook: Option<Vec<f32>>) -> Outcome {
    // On a GPU, a message must be megabytes before its bytes outweigh its launches.
    let (slot_bytes, default_tokens, repeats) =
        if device.is_some() { (32 << 20, 1 << 16, 64) } else { (256 << 10, 1 << 12, 4) };
    let tokens = tokens.unwrap_or(default_tokens);
    let timed = Shape { heads: TIMED_HEADS, kv_heads: TIMED_HEADS, tokens, tokens_per_message: tokens, repeats };
    let mut rng = Rng::with_seed(7);
    let codebook = codebook.unwrap_or_else(|| generate::codebook(&mut rng));
    prefill::with_decoder(device, RingSpec::new().slots(SLOTS).slot_bytes(slot_bytes), |prefill| {
        let mut run = Run { prefill, rng, codebook, slot_bytes };
        run.check_all()?;
        run.time_all(timed)
    })
}

fn plain_attention(values: Format) -> Attention {
    Attention { values, softmax_scale: (HEAD_DIM as f32).sqrt().recip(), causal_position: None }
}

struct Run<'a> {
    prefill: &'a mut Prefill,
    rng: Rng,
    codebook: Vec<f32>,
    slot_bytes: usize,
}

/// A cache that is ready to send, and the right answer.
struct Trial {
    resident: Resident,
    expected: Vec<f64>,
    tolerance: f64,
}

impl Run<'_> {
    fn check_all(&mut self) -> Outcome {
        let Shape { heads, kv_heads, tokens, tokens_per_message, .. } = AWKWARD;
        println!("\n{tokens} tokens, {tokens_per_message} to a message, {heads} query heads on {kv_heads} KV heads");
        println!("{:<66}{:>13}", "", "largest error");
        for keys in Format::QUANTISED_KEYS {
            self.check(keys, None, "")?;
        }
        for plain in Format::QUANTISED_VALUES.map(plain_attention) {
            let causal = |position| Attention { causal_position: Some(position), ..plain };
            for (attention, note) in [
                (plain, "not causal"),
                (causal(0), "causal, one token visible"),
                (causal(tokens_per_message - 1), "causal, to a message's end"),
                (causal(tokens_per_message + 150), "causal, into a message"),
                (Attention { softmax_scale: 4.0, ..plain }, "logits that overflow exp"),
            ] {
                self.check(Format::Qjl, Some(attention), note)?;
            }
        }
        Ok(())
    }

    fn check(&mut self, keys: Format, attention: Option<Attention>, note: &str) -> Outcome {
        let cache = generate::cache(&mut self.rng, keys, attention, AWKWARD, &self.codebook);
        let trial = self.prepare(&cache)?;
        let (error, _) = self.attempt(&trial)?;
        println!("{:<36}{note:<30}{error:>13.1e}", cache.job);
        Ok(())
    }

    fn time_all(&mut self, shape: Shape) -> Outcome {
        let Shape { kv_heads, tokens, repeats, .. } = shape;
        let kibibytes = self.slot_bytes >> 10;
        println!(
            "\n{tokens} tokens of {kv_heads} heads, sent {repeats} times through {SLOTS} slots of {kibibytes} KiB"
        );
        println!("{:<36}{:>6}{:>9}{:>12}{:>9}{:>7}", "", "bytes", "as fp16", "M tokens/s", "as fp16", "ratio");
        for keys in Format::QUANTISED_KEYS {
            self.time(keys, None, shape)?;
        }
        for values in [Format::Tbq, Format::PolarResidual] {
            self.time(Format::Qjl, Some(plain_attention(values)), shape)?;
        }
        println!("\nevery result matches the reference");
        Ok(())
    }

    fn time(&mut self, keys: Format, attention: Option<Attention>, shape: Shape) -> Outcome {
        let mut quantised = generate::cache(&mut self.rng, keys, attention, shape, &self.codebook);
        let mut fp16 = generate::fp16_twin(&mut quantised);
        quantised.job.fill_slots(self.slot_bytes);
        fp16.job.fill_slots(self.slot_bytes);
        let trials = [self.prepare(&quantised)?, self.prepare(&fp16)?];
        // They take turns, so that a drift in the machine's speed falls on both.
        let mut seconds = [[0.0; TIMED_ROUNDS]; 2];
        for round in 0..TIMED_ROUNDS {
            for (trial, seconds) in trials.iter().zip(&mut seconds) {
                (_, seconds[round]) = self.attempt(trial)?;
            }
        }
        let [rate, fp16_rate] = seconds.map(|mut seconds| {
            seconds.sort_by(f64::total_cmp);
            (shape.tokens * shape.repeats) as f64 / seconds[TIMED_ROUNDS / 2] / 1e6
        });
        let (job, bytes, fp16_bytes) = (&quantised.job, quantised.job.row_bytes(), fp16.job.row_bytes());
        println!("{job:<36}{bytes:>6}{fp16_bytes:>9}{rate:>12.2}{fp16_rate:>9.2}{:>7.2}", rate / fp16_rate);
        Ok(())
    }

    fn prepare(&self, cache: &Cache) -> Outcome<Trial> {
        let expected = reference::expected(cache);
        Ok(Trial { resident: self.prefill.load(cache)?, tolerance: check::tolerance_for(&expected), expected })
    }

    /// The largest error, and the seconds taken.
    fn attempt(&mut self, trial: &Trial) -> Outcome<(f64, f64)> {
        let answer = self.prefill.stream(&trial.resident)?;
        let error = check::compare(&trial.resident.job, &answer.output, &trial.expected, trial.tolerance)?;
        Ok((error, answer.elapsed.as_secs_f64()))
    }
}
