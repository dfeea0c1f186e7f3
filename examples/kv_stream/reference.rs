//! The formats' definitions, followed to the letter in f64. Only the constants are shared with the scorers.

use std::f64::consts::FRAC_PI_2;
use std::sync::LazyLock;

use half::{bf16, f16};
use rayon::prelude::*;

use crate::cache::Cache;
use crate::format::*;
use crate::job::Attention;

/// What the decoder should answer.
pub fn expected(cache: &Cache) -> Vec<f64> {
    let per_head = |head| match cache.job.attention {
        None => scores(cache, head, cache.job.shape.tokens),
        Some(attention) => attend(cache, head, attention),
    };
    (0..cache.job.shape.heads).into_par_iter().flat_map_iter(per_head).collect()
}

fn scores(cache: &Cache, head: usize, tokens: usize) -> Vec<f64> {
    let score = |token| {
        let key = decode_token(cache, cache.job.keys, &cache.keys, head, token);
        key.iter().zip(cache.job.query(head)).map(|(key, &query)| key * f64::from(query)).sum()
    };
    (0..tokens).into_par_iter().map(score).collect()
}

fn attend(cache: &Cache, head: usize, attention: Attention) -> Vec<f64> {
    let is_visible = |token: &usize| attention.causal_position.is_none_or(|position| *token <= position);
    let visible = (0..cache.job.shape.tokens).filter(is_visible).count();
    let scale = f64::from(attention.softmax_scale);
    let logits: Vec<f64> = scores(cache, head, visible).iter().map(|score| scale * score).collect();
    let max = logits.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let total: f64 = logits.iter().map(|logit| (logit - max).exp()).sum();
    let weighted = logits.par_iter().enumerate().map(|(token, logit)| {
        let weight = (logit - max).exp() / total;
        let row = decode_token(cache, attention.values, &cache.values, head, token);
        row.into_iter().map(|value| weight * value).collect()
    });
    weighted.reduce(|| vec![0.0; HEAD_DIM], |sums, row| sums.into_iter().zip(row).map(|(a, b)| a + b).collect())
}

fn decode_token(cache: &Cache, format: Format, rows: &[u8], head: usize, token: usize) -> Vec<f64> {
    let shape = cache.job.shape;
    let row = head / (shape.heads / shape.kv_heads) * shape.tokens + token;
    decode(format, &rows[row * format.row_bytes()..][..format.row_bytes()], &cache.job.codebook)
}

/// The vector whose dot product with the query is the row's score. For qjl that is the scaled signs.
pub fn decode(format: Format, row: &[u8], codebook: &[f32]) -> Vec<f64> {
    let mut blocks = row.chunks(format.block_bytes()).map(|block| decode_block(format, block, codebook));
    let mut values = blocks.next().unwrap_or_default();
    blocks.for_each(|block| values.extend(block));
    values
}

fn decode_block(format: Format, block: &[u8], codebook: &[f32]) -> Vec<f64> {
    let bit = |byte: usize, k: usize| usize::from(block[byte + k / 8] >> (k % 8) & 1);
    let bits = |byte, first: usize, count: usize| (0..count).map(|k| bit(byte, first + k) << k).sum::<usize>();
    let sign = |byte, k| if bit(byte, k) == 1 { 1.0 } else { -1.0 };
    let half = |byte: usize| f16::from_le_bytes([block[byte], block[byte + 1]]).to_f64();
    let scale = half(0);
    match format {
        Format::Turbo3 => (0..32).map(|j| scale * TURBO3_LEVELS[bits(2, 2 * j, 2) + 4 * bits(10, j, 1)]).collect(),
        Format::Turbo4 => (0..32).map(|j| scale * TURBO4_LEVELS[bits(2 + j % 16, 4 * (j / 16), 4)]).collect(),
        Format::Turbo3Tcq => (0..128).map(|i| scale * f64::from(codebook[bits(2, 3 * i, 9)])).collect(),
        Format::Qjl => {
            let norm = bf16::from_le_bytes([block[32], block[33]]).to_f64();
            (0..256).map(|j| norm * FRAC_PI_2.sqrt() / 256.0 * sign(0, j)).collect()
        }
        Format::Polar | Format::PolarResidual => {
            let residual = if format == Format::PolarResidual { sign(66, 0) * 0.5 / 128f64.sqrt() } else { 0.0 };
            let rotated = (0..128).map(|i| POLAR_LEVELS[bits(2, 4 * i, 4)] + residual * f64::from(RESIDUAL_SIGNS[i]));
            hadamard(rotated).iter().map(|value| value * scale / 128.0).collect()
        }
        Format::Tbq => {
            let rotated = (0..32).map(|j| scale * TBQ_LEVELS[bits(2, 3 * j, 3)]);
            hadamard(rotated)
                .iter()
                .zip(TBQ_SIGNS)
                .map(|(value, sign)| f64::from(sign) * value / 32f64.sqrt())
                .collect()
        }
        Format::Fp16 => (0..128).map(|i| half(2 * i)).collect(),
    }
}

/// As a product with the whole matrix, where the scorers use butterflies.
fn hadamard(input: impl ExactSizeIterator<Item = f64>) -> Vec<f64> {
    static MATRIX: LazyLock<Vec<Vec<f64>>> = LazyLock::new(|| {
        (0..HEAD_DIM).map(|j| (0..HEAD_DIM).map(|i| (-1f64).powi((i & j).count_ones() as i32)).collect()).collect()
    });
    let mut output = vec![0.0; input.len()];
    for (value, column) in input.zip(&*MATRIX) {
        output.iter_mut().zip(column).for_each(|(sum, sign)| *sum += sign * value);
    }
    output
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::{check, fixture};

    #[test]
    #[ignore = "needs the third-party fixtures in ../shared/kv/fixtures"]
    fn the_reference_matches_the_third_party_scores() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/kv/fixtures");
        let codebook = fixture::read_codebook(&folder.join("turbo3_tcq_codebook.json")).unwrap();
        for name in ["turbo3", "turbo4", "turbo3_tcq", "qjl", "polar", "polar_qjl"] {
            let fixture = fixture::read(&folder.join(format!("{name}.json")), Some(&codebook)).unwrap();
            let scores: Vec<f32> = expected(&fixture.cache).iter().map(|&score| score as f32).collect();
            check::compare(&fixture.cache.job, &scores, &fixture.expected, 2e-5).unwrap();
        }
    }

    #[test]
    fn a_tbq_block_of_one_code_decodes_to_one_spike() {
        // Code 5 in all 32 places, at scale 2.
        let block =
            [&f16::from_f32(2.0).to_le_bytes()[..], &[0b0110_1101, 0b1101_1011, 0b1011_0110].repeat(4)].concat();
        let values = decode_block(Format::Tbq, &block, &[]);
        assert!((values[0] - 2.0 * 0.7560053 * 32f64.sqrt()).abs() < 1e-12);
        assert!(values[1..].iter().all(|value| value.abs() < 1e-12));
    }
}
