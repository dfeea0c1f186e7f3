//! The library's kernels as `scripts/kernels` has built them. Compiling PTX takes seconds, so there is machine code for
//! each major architecture, and PTX only for the others.

use std::io::Read;

use super::Gpu;
use crate::error::During;
use crate::{Error, Result};

/// The first major architecture whose build lets a kernel start before the last has ended.
const OVERLAPS_FROM: i32 = 9;

/// All of it is compressed.
pub(crate) struct Image {
    /// By major architecture.
    cubins: [(i32, &'static [u8]); 5],
    /// For sm_70. It ends in a NUL.
    ptx: &'static [u8],
}

macro_rules! image {
    ($module:literal) => {
        image!($module, 7 8 9 10 12)
    };
    ($module:literal, $($major:literal)*) => {
        Image {
            cubins: [$(($major, include_bytes!(concat!("../../cuda/packed/sm_", $major, "0/", $module, ".cubin.lzma")))),*],
            ptx: include_bytes!(concat!("../../cuda/packed/", $module, ".ptx.lzma")),
        }
    };
}

pub(super) static STREAM: Image = image!("stream");
pub(super) static GROUP: Image = image!("group");
#[cfg(feature = "cli")]
pub(crate) static TOOLS: Image = image!("tools");

impl Image {
    /// Gives `load` the best code that the driver takes, and says whether that code's launches may overlap.
    pub fn load<T, E>(&self, gpu: Gpu, load: impl Fn(Vec<u8>) -> Result<T, E>) -> Result<(T, bool), E>
    where
        E: From<Error> + std::fmt::Display,
    {
        let major = gpu.major_architecture()?;
        let trouble = match self.cubin(major)?.map(&load) {
            Some(Ok(loaded)) => return Ok((loaded, major >= OVERLAPS_FROM)),
            Some(Err(refusal)) => format!("the driver refuses its machine code ({refusal})"),
            None => "this release has no machine code for it".into(),
        };
        tracing::warn!("compiling kernels for {gpu:?}, which takes seconds the first time: {trouble}");
        load(unpack(self.ptx)?).map(|loaded| (loaded, false))
    }

    fn cubin(&self, major: i32) -> Result<Option<Vec<u8>>> {
        self.cubins.iter().find(|(built_for, _)| *built_for == major).map(|(_, packed)| unpack(packed)).transpose()
    }
}

fn unpack(packed: &[u8]) -> Result<Vec<u8>> {
    let (mut code, reader) = (Vec::new(), lzma_rust2::LzmaReader::new_mem_limit(packed, u32::MAX, None));
    reader.and_then(|mut reader| reader.read_to_end(&mut code)).during("unpack the library's kernels").map(|_| code)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_major_architecture_gets_its_own_machine_code_and_an_unknown_one_none() {
        for (image, major) in
            [&STREAM, &GROUP].into_iter().flat_map(|image| [7, 8, 9, 10, 12].map(|major| (image, major)))
        {
            let cubin = image.cubin(major).unwrap().unwrap();
            // The second byte of the ELF flags has the architecture in newer files, and the first in older ones.
            assert!(cubin.starts_with(b"\x7fELF") && cubin[48..50].contains(&(10 * major as u8)), "sm_{major}0");
        }
        assert!(unpack(GROUP.ptx).unwrap().ends_with(b"\n\0"));
        assert!(STREAM.cubin(13).unwrap().is_none());
    }
}
