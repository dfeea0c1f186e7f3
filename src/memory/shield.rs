//! Not every framework has read-only arrays. So a borrower gets host memory that others read too in a form that it may
//! write, and that nobody else sees.

use std::sync::Arc;

use super::{MappingGuard, Part};
use crate::Result;
use crate::os::{Fd, private_view};

/// Copying less takes less time than mapping it.
const MAPPED_FROM: usize = 128 << 10;

/// `bytes` lie at `offset` in `file`, unless they are few.
pub(crate) fn shield(bytes: &[u8], file: &Fd, offset: usize) -> Result<(Part, MappingGuard)> {
    let len = bytes.len();
    if len >= MAPPED_FROM {
        let view = private_view(file, offset, len)?;
        return Ok((Part::Host { address: view.as_mut_ptr() as usize, len }, Arc::new(view)));
    }
    let mut copy = vec![0u128; len.div_ceil(16)];
    let part = &mut bytemuck::cast_slice_mut(&mut copy)[..len];
    part.copy_from_slice(bytes);
    Ok((Part::of_mut(part), Arc::new(copy)))
}
