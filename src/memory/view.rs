//! A region as one GPU addresses it.

use std::sync::Arc;

use super::Region;
use crate::cuda::{Allocation, Pinned};
use crate::os::Mapping;
use crate::{Gpu, Result};

/// Its holder drops it only when no queued work can touch it.
pub(crate) struct GpuView {
    pub gpu: Gpu,
    pub address: u64,
    _mapping: Box<dyn Send + Sync>,
}

impl GpuView {
    /// `name` is for errors.
    pub fn new(name: &str, region: &Region, gpu: Gpu) -> Result<Self> {
        match region {
            Region::Host(mapping) => Self::of_host_memory(gpu, mapping.clone()),
            Region::Gpu(region) => region.view_from(name, gpu),
        }
    }

    pub fn of_host_memory(gpu: Gpu, mapping: Arc<Mapping>) -> Result<Self> {
        Pinned::new(gpu, mapping).map(|pinned| Self { gpu, address: pinned.address, _mapping: Box::new(pinned) })
    }

    pub(super) fn of_gpu_memory(gpu: Gpu, allocation: Arc<Allocation>) -> Self {
        Self { gpu, address: allocation.address, _mapping: Box::new(allocation) }
    }
}
