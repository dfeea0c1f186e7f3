//! A job together with its rows, as the prefill process holds it.

use crate::job::{Chunk, Job};

pub struct Cache {
    pub job: Job,
    /// Token `t` of KV head `g` is row `g * tokens + t`.
    pub keys: Vec<u8>,
    /// Ordered as the keys are, and empty without attention.
    pub values: Vec<u8>,
}

impl Cache {
    pub fn write_message(&self, chunk: &Chunk, message: &mut Vec<u8>) {
        message.clear();
        message.reserve(chunk.bytes);
        for (rows, row_bytes, stride) in [
            (&self.keys, self.job.keys.row_bytes(), chunk.key_stride),
            (&self.values, self.job.value_bytes(), chunk.value_stride),
        ] {
            for kv_head in 0..self.job.shape.kv_heads {
                let (first_row, end) = (kv_head * self.job.shape.tokens + chunk.first_token, message.len() + stride);
                message.extend_from_slice(&rows[first_row * row_bytes..][..chunk.tokens * row_bytes]);
                message.resize(end, 0);
            }
        }
    }
}
