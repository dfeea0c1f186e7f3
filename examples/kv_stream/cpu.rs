//! Scores rows on one CPU thread, where they lie in a host ring.

use std::array::from_fn;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use warpring::Consumer;

use crate::common::{Outcome, TIMEOUT};
use crate::decode::Scorer;
use crate::format::{BLOCK_DIM, CODEBOOK_LEN, Format, HEAD_DIM};
use crate::job::{Chunk, Job};
use crate::softmax::Partial;
use crate::tables::Tables;

pub struct CpuScorer<'a> {
    rows: &'a mut Consumer,
    job: &'a Job,
    tables: Tables,
    scores: Vec<f32>,
    /// One for each head.
    partials: Vec<Partial>,
}

impl<'a> CpuScorer<'a> {
    pub fn new(rows: &'a mut Consumer, job: &'a Job) -> Self {
        let (scores, partials) =
            (vec![f32::NAN; job.shape.heads * job.shape.tokens], vec![Partial::EMPTY; job.shape.heads]);
        Self { rows, job, tables: Tables::new(job), scores, partials }
    }
}

impl Scorer for CpuScorer<'_> {
    fn take(&mut self, chunk: &Chunk) -> Outcome {
        let (job, levels, slot) = (self.job, &self.tables.levels, self.rows.borrow(TIMEOUT)?);
        if (slot.len(), slot.header().tag()) != (chunk.bytes, chunk.header().tag()) {
            return Err(format!("expected {}, but got {}", chunk.header(), slot.header()).into());
        }
        for (head, partial) in self.partials.iter_mut().enumerate() {
            let kv_head = head / job.shape.heads_per_kv_head();
            let scores = &mut self.scores[head * job.shape.tokens + chunk.first_token..][..chunk.visible];
            let keys = slot[kv_head * chunk.key_stride..].chunks_exact(job.keys.row_bytes());
            let table = self.tables.of(head);
            scores.iter_mut().zip(keys).for_each(|(to, row)| *to = score(job.keys, row, table, levels));
            if let Some(attention) = job.attention {
                let values = &slot[chunk.values_at + kv_head * chunk.value_stride..];
                let latest = attend(attention.values, scores, attention.softmax_scale, values, levels);
                *partial = if chunk.first_token == 0 { latest } else { partial.merge(&latest) };
            }
        }
        Ok(())
    }

    fn synchronize(&mut self) -> Outcome {
        Ok(())
    }

    fn output(self) -> Outcome<Vec<f32>> {
        Ok(match self.job.attention {
            None => self.scores,
            Some(attention) => self.partials.iter().flat_map(|partial| partial.finish(attention.values)).collect(),
        })
    }
}

fn score(format: Format, row: &[u8], table: &[f32], codebook: &[f32]) -> f32 {
    match format {
        Format::Turbo3 => blockwise::<14, { 8 * BLOCK_DIM }>(row, table, |block, table| {
            sum_octets::<BLOCK_DIM>(|octet| {
                let (low_bits, top_bits) = (word::<2>(&block[2..], 2 * octet), usize::from(block[10 + octet]));
                from_fn(|j| table[8 * (8 * octet + j) + (low_bits >> (2 * j) & 3) + 4 * (top_bits >> j & 1)])
            })
        }),
        Format::Turbo4 => blockwise::<18, { 16 * BLOCK_DIM }>(row, table, |block, table| {
            sum::<16>(|j| table[16 * j + low(block[2 + j])] + table[16 * (16 + j) + high(block[2 + j])])
        }),
        Format::Turbo3Tcq => {
            let (table, codebook) = (&table[..HEAD_DIM], &codebook[..CODEBOOK_LEN]);
            let products = |octet| {
                let indices = word::<4>(&row[2..], 3 * octet);
                from_fn(|j| table[8 * octet + j] * codebook[indices >> (3 * j) & 511])
            };
            scale(row) * sum_octets::<HEAD_DIM>(products)
        }
        Format::Qjl => bf16::from_le_bytes([row[32], row[33]]).to_f32() * nibbles::<32>(row, table),
        Format::Polar | Format::PolarResidual => {
            scale(row) * (nibbles::<64>(&row[2..], table) + residual_sign(row) * table[16 * HEAD_DIM])
        }
        Format::Fp16 => {
            let (values, table) = (widen(row), &table[..HEAD_DIM]);
            sum::<HEAD_DIM>(|i| table[i] * values[i])
        }
        Format::Tbq => unreachable!("TBQ rows are values"),
    }
}

fn attend(format: Format, scores: &[f32], softmax_scale: f32, rows: &[u8], levels: &[f32]) -> Partial {
    let logits = scores.iter().map(|score| softmax_scale * score);
    let mut partial = Partial { max: logits.clone().fold(f32::MIN, f32::max), ..Partial::EMPTY };
    for (logit, row) in logits.zip(rows.chunks_exact(format.row_bytes())) {
        let weight = (logit - partial.max).exp();
        partial.total += weight;
        match format {
            Format::Tbq => {
                for (block, sums) in row.as_chunks::<14>().0.iter().zip(partial.values.as_chunks_mut::<BLOCK_DIM>().0) {
                    let weight = weight * scale(block);
                    for (octet, sums) in sums.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                        let (codes, levels) = (word::<3>(&block[2..], 3 * octet), &levels[..8]);
                        *sums = from_fn(|j| sums[j] + weight * levels[codes >> (3 * j) & 7]);
                    }
                }
            }
            Format::Polar | Format::PolarResidual => {
                let weight = weight * scale(row);
                partial.residual += weight * residual_sign(row);
                for (sums, &codes) in partial.values.as_chunks_mut::<2>().0.iter_mut().zip(&row[2..]) {
                    *sums = [sums[0] + weight * levels[low(codes)], sums[1] + weight * levels[high(codes)]];
                }
            }
            Format::Fp16 => partial.values.iter_mut().zip(widen(row)).for_each(|(sum, value)| *sum += weight * value),
            _ => unreachable!("{format} rows are keys"),
        }
    }
    partial
}

/// Adds up each block's `dot` with its part of the table, times its scale.
fn blockwise<const BYTES: usize, const ENTRIES: usize>(
    row: &[u8],
    table: &[f32],
    dot: impl Fn(&[u8; BYTES], &[f32; ENTRIES]) -> f32,
) -> f32 {
    row.as_chunks().0.iter().zip(table.as_chunks().0).map(|(block, table)| scale(block) * dot(block, table)).sum()
}

/// Adds up one of 16 entries for each nibble, low nibble first.
fn nibbles<const BYTES: usize>(codes: &[u8], table: &[f32]) -> f32 {
    let (codes, table) = (&codes[..BYTES], &table[..32 * BYTES]);
    sum::<BYTES>(|i| table[32 * i + low(codes[i])] + table[32 * i + 16 + high(codes[i])])
}

#[inline(always)]
fn sum<const TERMS: usize>(term: impl Fn(usize) -> f32) -> f32 {
    sum_octets::<TERMS>(|octet| from_fn(|j| term(8 * octet + j)))
}

/// Eight terms at a time: their codes are whole bytes, and their additions do not wait on one another.
#[inline(always)]
fn sum_octets<const TERMS: usize>(octet: impl Fn(usize) -> [f32; 8]) -> f32 {
    (0..TERMS / 8).map(octet).fold([0.0; 8], |sums, terms| from_fn(|j| sums[j] + terms[j])).iter().sum()
}

/// That many bytes as a little-endian number.
#[inline(always)]
fn word<const BYTES: usize>(bytes: &[u8], first: usize) -> usize {
    bytes[first..][..BYTES].iter().rev().fold(0, |word, &byte| word << 8 | usize::from(byte))
}

fn low(byte: u8) -> usize {
    usize::from(byte & 15)
}

fn high(byte: u8) -> usize {
    usize::from(byte >> 4)
}

fn scale(block: &[u8]) -> f32 {
    f16::from_le_bytes([block[0], block[1]]).to_f32()
}

fn residual_sign(polar_row: &[u8]) -> f32 {
    f32::from(polar_row[66] & 1) * 2.0 - 1.0
}

fn widen(row: &[u8]) -> [f32; HEAD_DIM] {
    let mut values = [0.0; HEAD_DIM];
    bytemuck::cast_slice::<u8, f16>(row).convert_to_f32_slice(&mut values);
    values
}
