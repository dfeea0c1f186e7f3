//! Known data: every 8 bytes depend on their place and on a seed. `cuda/kernels/tools.cu` has the same.

#[inline]
fn pattern(seed: u64, word: usize) -> [u8; 8] {
    (seed << 32).wrapping_add(word as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes()
}

/// `data` starts `offset` bytes into the pattern, a multiple of 8.
#[inline]
pub(super) fn fill(data: &mut [u8], seed: u64, offset: usize) {
    let (words, rest) = data.as_chunks_mut();
    for (index, word) in words.iter_mut().enumerate() {
        *word = pattern(seed, offset / 8 + index);
    }
    rest.copy_from_slice(&pattern(seed, offset / 8 + words.len())[..rest.len()]);
}

pub fn filled(bytes: usize, seed: u64) -> Vec<u8> {
    let mut data = vec![0; bytes];
    fill(&mut data, seed, 0);
    data
}

pub fn is_filled(data: &[u8], seed: u64) -> bool {
    let (words, rest) = data.as_chunks();
    words.iter().enumerate().all(|(index, word)| *word == pattern(seed, index))
        && pattern(seed, words.len()).starts_with(rest)
}
