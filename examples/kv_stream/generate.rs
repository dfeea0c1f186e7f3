//! Random caches, and the same rows as fp16.

use fastrand::Rng;
use half::{bf16, f16};
use rayon::prelude::*;

use crate::cache::Cache;
use crate::format::{CODEBOOK_LEN, Format, HEAD_DIM, SKETCH_DIM};
use crate::job::{Attention, Job, Shape};
use crate::reference;

pub fn codebook(rng: &mut Rng) -> Vec<f32> {
    (0..CODEBOOK_LEN).map(|_| 0.1 * unit_variance(rng)).collect()
}

pub fn cache(rng: &mut Rng, keys: Format, attention: Option<Attention>, shape: Shape, codebook: &[f32]) -> Cache {
    // A sketch's entries are as large as the whole query is long.
    let spread = if keys == Format::Qjl { (HEAD_DIM as f32).sqrt() } else { 1.0 };
    let queries = (0..shape.heads * keys.query_len()).map(|_| spread * unit_variance(rng)).collect();
    let count = shape.kv_heads * shape.tokens;
    Cache {
        job: Job { keys, attention, shape, queries, codebook: codebook.to_vec() },
        keys: rows(rng, keys, count),
        values: attention.map_or(Vec::new(), |attention| rows(rng, attention.values, count)),
    }
}

fn unit_variance(rng: &mut Rng) -> f32 {
    (rng.f32() - 0.5) * 12f32.sqrt()
}

/// Any bits are valid codes. The scales bring decoded values to about 1.
fn rows(rng: &mut Rng, format: Format, count: usize) -> Vec<u8> {
    let mut rows = vec![0; count * format.row_bytes()];
    rng.fill(&mut rows);
    for block in rows.chunks_mut(format.block_bytes()) {
        let scale = (0.5 + rng.f32()) * if matches!(format, Format::Turbo4 | Format::Tbq) { 0.7 } else { 10.0 };
        match format {
            Format::Qjl => block[32..].copy_from_slice(&bf16::from_f32(scale).to_le_bytes()),
            _ => block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes()),
        }
    }
    rows
}

/// A cache of fp16 rows that gives the same results, but for rounding.
///
/// A qjl row stands for a key only under a known projection. So this changes `cache`'s sketches to
/// those of a simple one: the query, followed by the query reversed.
pub fn fp16_twin(cache: &mut Cache) -> Cache {
    let mut job = cache.job.clone();
    if job.keys == Format::Qjl {
        job.queries.clear();
        for sketch in cache.job.queries.chunks_mut(SKETCH_DIM) {
            let (query, reversed) = sketch.split_at_mut(HEAD_DIM);
            reversed.copy_from_slice(query);
            reversed.reverse();
            job.queries.extend_from_slice(query);
        }
    }
    let keys = as_fp16(job.keys, &cache.keys, &job.codebook);
    let values = job.attention.map_or(Vec::new(), |attention| as_fp16(attention.values, &cache.values, &[]));
    job.keys = Format::Fp16;
    job.attention = job.attention.map(|attention| Attention { values: Format::Fp16, ..attention });
    Cache { job, keys, values }
}

fn as_fp16(format: Format, rows: &[u8], codebook: &[f32]) -> Vec<u8> {
    let mut halves = vec![0; rows.len() / format.row_bytes() * Format::Fp16.row_bytes()];
    halves.par_chunks_mut(Format::Fp16.row_bytes()).zip(rows.par_chunks(format.row_bytes())).for_each(|(to, row)| {
        let values = reference::decode(format, row, codebook);
        for (index, half) in to.chunks_mut(2).enumerate() {
            let mirrored = if format == Format::Qjl { values[SKETCH_DIM - 1 - index] } else { 0.0 };
            half.copy_from_slice(&f16::from_f32((values[index] + mirrored) as f32).to_le_bytes());
        }
    });
    halves
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_twin_gives_the_same_results_but_for_rounding() {
        let mut rng = Rng::with_seed(1);
        let shape = Shape { heads: 4, kv_heads: 2, tokens: 20, tokens_per_message: 20, repeats: 1 };
        let attention = |values| Some(Attention { values, softmax_scale: 0.1, causal_position: Some(11) });
        let scores = Format::QUANTISED_KEYS.map(|keys| (keys, None));
        let fused = Format::QUANTISED_VALUES.map(|values| (Format::Qjl, attention(values)));
        let codebook = codebook(&mut rng);
        for (keys, attention) in scores.into_iter().chain(fused) {
            let mut cache = cache(&mut rng, keys, attention, shape, &codebook);
            let rounded = reference::expected(&fp16_twin(&mut cache));
            let exact = reference::expected(&cache);
            let largest = exact.iter().fold(0.0, |largest, value| value.abs().max(largest));
            assert!(exact.iter().zip(rounded).all(|(a, b)| (a - b).abs() < 2e-3 * largest), "{}", cache.job);
        }
    }
}
