//! The values that flags take.

use std::time::Duration;

use clap::ValueEnum;

use crate::{Gpu, Handles};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Memory {
    /// A GPU if there is one, else host memory
    Auto,
    Host,
    Gpu,
}

impl Memory {
    /// How many GPUs to choose from, or why none is used.
    pub fn gpus(self) -> crate::Result<Result<usize, String>> {
        if self == Self::Host {
            return Ok(Err("as asked".into()));
        }
        match gpu_count() {
            Err(error) if self == Self::Auto => Ok(Err(error.to_string())),
            count => count.map(Ok),
        }
    }
}

/// At least one, or why there is none.
pub(super) fn gpu_count() -> crate::Result<usize> {
    Gpu::count().and_then(|count| if count > 0 { Ok(count) } else { Err(crate::Error::no_gpu("the driver sees none")) })
}

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum HandleKind {
    Vmm,
    Ipc,
}

impl From<HandleKind> for Handles {
    fn from(kind: HandleKind) -> Self {
        match kind {
            HandleKind::Vmm => Self::Vmm,
            HandleKind::Ipc => Self::Ipc,
        }
    }
}

/// `4096`, `4k`, `4KiB`, `1.5 MB`: every unit is a power of 1024.
pub(super) fn size(text: &str) -> Result<usize, String> {
    let wrong = || format!("`{text}` is not a size; write it like 4096, 4k or 4KiB");
    let lower = text.trim().to_ascii_lowercase().replace('_', "");
    let (number, unit) = lower.split_at(lower.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(lower.len()));
    let shift = match unit {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => return Err(wrong()),
    };
    let bytes = number.trim().parse::<f64>().map_err(|_| wrong())? * f64::from(1 << shift);
    if !(0.0..=crate::limits::MESSAGE_BYTES.most as f64).contains(&bytes) || bytes.fract() != 0.0 {
        return Err(format!("`{text}` is not a whole number of bytes from 0 to 128 TiB"));
    }
    Ok(bytes as usize)
}

pub(super) fn show_size(bytes: usize) -> String {
    let unit = [(30, "GiB"), (20, "MiB"), (10, "KiB")]
        .into_iter()
        .find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    unit.map_or(format!("{bytes} B"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

pub(super) fn seconds(text: &str) -> Result<Duration, String> {
    match text.trim().parse::<f64>() {
        Ok(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(format!("`{text}` is not a number of seconds, such as 30 or 0.5")),
    }
}

pub(super) fn device_pair(text: &str) -> Result<[usize; 2], String> {
    let pair = text.split_once(',').and_then(|(a, b)| Some([a.trim().parse().ok()?, b.trim().parse().ok()?]));
    pair.ok_or_else(|| format!("`{text}` is not two GPU numbers, such as 0,1 or 0,0"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        for text in ["4096", "4k", "4K", "4KiB", "4 kib", "4kB", " 4_096 B"] {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        assert_eq!((size("0"), size("1.5M"), size("2GiB")), (Ok(0), Ok(3 << 19), Ok(2 << 30)));
        for text in ["", "k", "-1", "1.5", "4,096", "4 kilos", "nan", "inf", "1e3", "999999999999G"] {
            assert!(size(text).is_err_and(|error| error.contains(text)), "{text}");
        }
    }
}
