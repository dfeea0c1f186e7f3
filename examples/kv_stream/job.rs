//! What the decoder is asked to do, and where each row lies in the messages that follow.

use bytemuck::{Pod, Zeroable, bytes_of, cast_slice};
use warpring::{Channel, Header};

use crate::common::{Outcome, TIMEOUT};
use crate::format::Format;

/// Each head's rows start on this boundary, so that a kernel can load them 16 bytes at a time.
const SECTION_ALIGNMENT: usize = 16;

/// Everything but the rows, which reach the decoder only through the ring.
#[derive(Debug, Clone)]
pub struct Job {
    pub keys: Format,
    /// Without it the output is one score for each head and token; with it, one row for each head.
    pub attention: Option<Attention>,
    pub shape: Shape,
    /// One for each head.
    pub queries: Vec<f32>,
    /// Read only for turbo3_tcq.
    pub codebook: Vec<f32>,
}

#[derive(Debug, Clone, Copy)]
pub struct Attention {
    pub values: Format,
    pub softmax_scale: f32,
    /// If causal, the query's own position: the last token that it sees.
    pub causal_position: Option<usize>,
}

#[derive(Debug, Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Shape {
    /// A multiple of `kv_heads`.
    pub heads: usize,
    pub kv_heads: usize,
    pub tokens: usize,
    pub tokens_per_message: usize,
    /// How many times the whole cache is sent, so that a pass lasts long enough to time.
    pub repeats: usize,
}

impl Shape {
    pub fn heads_per_kv_head(&self) -> usize {
        self.heads / self.kv_heads
    }
}

/// One message: a run of tokens, as each KV head's keys and then each KV head's values.
#[derive(Debug, Clone, Copy, Default)]
pub struct Chunk {
    pub first_token: usize,
    pub tokens: usize,
    /// How many of them, from the first, the query sees.
    pub visible: usize,
    /// Bytes from one head's keys to the next head's.
    pub key_stride: usize,
    pub values_at: usize,
    pub value_stride: usize,
    pub bytes: usize,
}

impl Chunk {
    pub fn header(&self) -> Header {
        Header::bytes(self.bytes).with_tag(self.first_token as u64)
    }
}

/// A job's fixed-size part, as it is sent.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Preamble {
    shape: Shape,
    keys: usize,
    values: usize,
    causal_position: usize,
    softmax_scale: f64,
}

const ABSENT: usize = usize::MAX;

impl Job {
    pub fn value_bytes(&self) -> usize {
        self.attention.map_or(0, |attention| attention.values.row_bytes())
    }

    /// For one token of one KV head.
    pub fn row_bytes(&self) -> usize {
        self.keys.row_bytes() + self.value_bytes()
    }

    pub fn query(&self, head: usize) -> &[f32] {
        &self.queries[head * self.keys.query_len()..][..self.keys.query_len()]
    }

    /// The messages that carry the cache once.
    pub fn chunks(&self) -> impl Iterator<Item = Chunk> + '_ {
        let Shape { kv_heads, tokens: all_tokens, tokens_per_message, .. } = self.shape;
        let seen = self.attention.and_then(|attention| attention.causal_position).map_or(all_tokens, |last| last + 1);
        (0..all_tokens).step_by(tokens_per_message).map(move |first_token| {
            let tokens = tokens_per_message.min(all_tokens - first_token);
            let key_stride = (tokens * self.keys.row_bytes()).next_multiple_of(SECTION_ALIGNMENT);
            let value_stride = (tokens * self.value_bytes()).next_multiple_of(SECTION_ALIGNMENT);
            let (values_at, bytes) = (kv_heads * key_stride, kv_heads * (key_stride + value_stride));
            let visible = seen.saturating_sub(first_token).min(tokens);
            Chunk { first_token, tokens, visible, key_stride, values_at, value_stride, bytes }
        })
    }

    /// Splits the cache evenly over as few slots as hold it.
    pub fn fill_slots(&mut self, slot_bytes: usize) {
        let most = (slot_bytes / self.shape.kv_heads - 2 * SECTION_ALIGNMENT) / self.row_bytes();
        self.shape.tokens_per_message = self.shape.tokens.div_ceil(self.shape.tokens.div_ceil(most));
    }

    pub fn send(&self, control: &mut Channel) -> warpring::Result<()> {
        let preamble = Preamble {
            shape: self.shape,
            keys: self.keys as usize,
            values: self.attention.map_or(ABSENT, |attention| attention.values as usize),
            causal_position: self.attention.and_then(|attention| attention.causal_position).unwrap_or(ABSENT),
            softmax_scale: self.attention.map_or(0.0, |attention| attention.softmax_scale.into()),
        };
        let parts = [bytes_of(&preamble), cast_slice(&self.queries), cast_slice(&self.codebook)];
        control.send(&parts.concat(), TIMEOUT)
    }

    pub fn from_message(message: &[u8]) -> Outcome<Self> {
        let (preamble, floats) = message.split_at_checked(size_of::<Preamble>()).ok_or("a job was cut short")?;
        let Preamble { shape, keys, values, causal_position, softmax_scale } = bytemuck::pod_read_unaligned(preamble);
        let keys = *Format::ALL.get(keys).ok_or("a job has an unknown format")?;
        let attention = Format::ALL.get(values).map(|&values| Attention {
            values,
            softmax_scale: softmax_scale as f32,
            causal_position: (causal_position != ABSENT).then_some(causal_position),
        });
        let mut queries = bytemuck::pod_collect_to_vec(floats);
        let codebook = queries.split_off(shape.heads * keys.query_len());
        Ok(Self { keys, attention, shape, queries, codebook })
    }
}

impl std::fmt::Display for Job {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.attention {
            None => f.pad(&format!("{} scores", self.keys)),
            Some(attention) => f.pad(&format!("attention, {} and {}", self.keys, attention.values)),
        }
    }
}
