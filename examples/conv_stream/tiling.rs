//! How wgmma.cu divides a batch among its blocks.

use cudarc::driver::LaunchConfig;
use half::f16;

use crate::shape::{Batch, Shape, TAPS};

// As in wgmma.cu.
const THREADS: u32 = 256;
const TILE_SIDE: usize = 16;
const CHUNK_CHANNELS: usize = 16;
const TILE_CHANNEL_CHOICES: [usize; 2] = [160, 64];

/// A fourth would leave no shared memory for the producer's block.
const STAGES: usize = 3;
const SM_SHARED_BYTES: usize = 228 << 10;
const LARGEST_CLUSTER: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub struct Tiling {
    /// Output channels in a tile.
    pub channels: usize,
    /// Blocks in a cluster. They share a tile's input channels, where there are too few tiles for the SMs.
    pub split: usize,
    tiles: usize,
    workers: usize,
}

impl Tiling {
    /// For each width that divides the channels, the splits that fill the SMs once and as often as they have room.
    pub fn all(batch: Batch, sms: usize) -> Vec<Self> {
        let mut all = Vec::new();
        for channels in TILE_CHANNEL_CHOICES.into_iter().filter(|&width| batch.shape.channels.is_multiple_of(width)) {
            let tiles = batch.values() / (TILE_SIDE.pow(2) * channels);
            let room = sms * (SM_SHARED_BYTES / shared_bytes(channels));
            // Blocks that wait for an SM would hold up the producer's grid, so all must fit at once, with the
            // errand's. Of those, take the fewest that finish as soon.
            let workers = tiles.div_ceil(tiles.div_ceil(room - 1));
            let largest = LARGEST_CLUSTER.min(batch.shape.channels / CHUNK_CHANNELS);
            let splits = [sms, room].map(|blocks| (blocks / (tiles + 1)).clamp(1, largest));
            all.extend(splits.map(|split| Self { channels, split, tiles, workers }));
        }
        all.dedup();
        all
    }

    /// The last does the errand.
    pub fn clusters(self) -> usize {
        self.workers + 1
    }

    pub fn launch(self) -> LaunchConfig {
        let (blocks, shared_mem_bytes) = ((self.clusters() * self.split) as u32, shared_bytes(self.channels) as u32);
        LaunchConfig { grid_dim: (blocks, 1, 1), block_dim: (THREADS, 1, 1), shared_mem_bytes }
    }

    pub fn defines(self) -> Vec<String> {
        let Self { channels, split, tiles, workers } = self;
        let values = [("TILES", tiles), ("WORKERS", workers), ("TILE_CHANNELS", channels), ("SPLIT", split)];
        values.into_iter().chain([("STAGES", STAGES)]).map(|(name, value)| format!("-D{name}={value}")).collect()
    }

    /// Lays the weights out as the stages hold them: `[tile][chunk][tap][half of the chunk][column][8 channels]`.
    pub fn pack(self, shape: Shape, weights: &[f16]) -> Vec<f16> {
        // Of each 32 columns a thread holds four pairs, 8 apart. This order makes them 8 adjacent channels.
        let channel_in = |column: usize| column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
        let mut packed = Vec::with_capacity(weights.len());
        for tile in weights.chunks(self.channels * shape.depth()) {
            for chunk in (0..shape.channels).step_by(CHUNK_CHANNELS) {
                for term in (0..TAPS).flat_map(|tap| [0, 8].map(|half| tap * shape.channels + chunk + half)) {
                    for column in 0..self.channels {
                        packed.extend_from_slice(&tile[channel_in(column) * shape.depth() + term..][..8]);
                    }
                }
            }
        }
        packed
    }
}

/// Each stage has a chunk's weights, a patch of pixels and a barrier.
fn shared_bytes(tile_channels: usize) -> usize {
    STAGES * ((TAPS * tile_channels + (TILE_SIDE + 2).pow(2)) * CHUNK_CHANNELS * 2 + size_of::<u64>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_grid_fits_at_once_and_a_split_gives_each_worker_one_tile() {
        for shape in crate::GPU_SHAPES {
            for (frames, sms) in (1..=40).flat_map(|frames| [(frames, 114), (frames, 132)]) {
                let tilings = Tiling::all(Batch { shape, frames }, sms);
                assert!(!tilings.is_empty());
                for tiling in tilings {
                    let blocks_each = if tiling.channels == 64 { 2 } else { 1 };
                    assert!(tiling.launch().grid_dim.0 as usize <= blocks_each * sms);
                    assert!(tiling.split == 1 || tiling.workers == tiling.tiles);
                }
            }
        }
    }
}
