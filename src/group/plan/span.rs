use crate::{DType, Error, Result};

/// Bytes in host or GPU memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Span {
    pub address: u64,
    pub len: usize,
}

impl Span {
    /// As much of that range as it has.
    #[inline]
    pub(crate) fn cut(self, at: usize, most: usize) -> Self {
        let at = at.min(self.len);
        Self { address: self.address + at as u64, len: most.min(self.len - at) }
    }

    /// The length of each part, if that many ranks share it out.
    pub(crate) fn share(self, among: usize) -> usize {
        self.len.div_ceil(among).next_multiple_of(256)
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.len as u64).min(other.address + other.len as u64)
    }

    /// Whether each span that is written overlaps no other.
    pub fn are_apart(mut uses: Vec<(Self, bool)>) -> bool {
        uses.retain(|(span, _)| span.len > 0);
        uses.sort_unstable_by_key(|(span, _)| span.address);
        let (mut used_until, mut written_until) = (0, 0);
        uses.into_iter().all(|(span, is_written)| {
            let is_apart = span.address >= if is_written { used_until } else { written_until };
            used_until = used_until.max(span.address + span.len as u64);
            written_until = if is_written { used_until } else { written_until };
            is_apart
        })
    }

    /// One part for each rank's count of elements.
    pub fn split(self, counts: &[usize], size: usize, dtype: DType) -> Result<Vec<Self>> {
        if counts.len() != size {
            return Err(Error::invalid(format!("there are {} counts, and the group has {size} ranks", counts.len())));
        }
        let total = counts.iter().try_fold(0usize, |total, &count| total.checked_add(count));
        if total.and_then(|total| total.checked_mul(dtype.size())) != Some(self.len) {
            let held = self.len / dtype.size();
            return Err(Error::invalid(format!("the counts {counts:?} do not add up to the buffer's {held} elements")));
        }
        let mut at = 0;
        let part = |count: &usize| {
            let part = self.cut(at, count * dtype.size());
            at += part.len;
            part
        };
        Ok(counts.iter().map(part).collect())
    }
}
