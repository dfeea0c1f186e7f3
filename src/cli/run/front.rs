//! The *front*: a library with no code, which has NCCL's name and needs first ours and then the real one.
//!
//! Once it is preloaded, the loader gives it to whoever links or opens NCCL by name, and looks for each symbol in that order.
//! So what we do not export is NCCL's, however new it is. It has whole paths, and needs nothing of the environment.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::Outcome;
use crate::nccl::api::LIBRARY;
use crate::nccl::{NEXT, digest, folders, keep};

/// What cudarc opens.
pub(super) const UNVERSIONED: &str = "libnccl.so";
/// A file beside the front, with the real library's path.
const BEHIND: &str = "behind";
const ELF_HEADER: usize = 64;

/// It stays in the cache, for the processes that a command leaves running.
pub(super) fn make(own: &Path, real: &Path) -> Outcome<PathBuf> {
    let mut header = [0; ELF_HEADER];
    File::open(own)?.read_exact(&mut header)?;
    let name = format!("front-{:016x}", digest(format!("{:?}", (own, real, &header[..24])).as_bytes()));
    let mut outcome =
        Err("LD_PRELOAD cannot name a cache whose path has a space or a colon; set XDG_CACHE_HOME".into());
    for folder in
        folders().into_iter().filter(|folder| !folder.as_os_str().as_bytes().iter().any(|it| b": ".contains(it)))
    {
        let [front, unversioned, next, behind] =
            [LIBRARY, UNVERSIONED, NEXT, BEHIND].map(|file| folder.join(&name).join(file));
        let files = [
            (&behind, real.as_os_str().as_bytes().to_vec()),
            (&next, library(header, NEXT, &[real])),
            (&unversioned, library(header, UNVERSIONED, &[own, real])),
            (&front, library(header, LIBRARY, &[own, real, &unversioned, &next])),
        ];
        match files.iter().try_for_each(|(path, contents)| keep(path, contents, |found| found == contents)) {
            Ok(()) => return Ok(front),
            Err(error) => outcome = Err(format!("cannot write to {folder:?}: {error}").into()),
        }
    }
    outcome
}

/// The real library, if `file` is a front.
pub(super) fn behind(file: &Path) -> Option<PathBuf> {
    let path = fs::read(file.with_file_name(BEHIND)).ok().filter(|_| file.with_file_name(NEXT).exists())?;
    Some(std::ffi::OsStr::from_bytes(&path).into())
}

/// An ELF shared object that has only a name and needs. `header` is that of another library for this machine.
fn library(mut header: [u8; ELF_HEADER], name: &str, needs: &[&Path]) -> Vec<u8> {
    const SEGMENTS: u64 = 3;
    const SEGMENT: u64 = 56;
    const SYMBOL: u64 = 24;
    let [dt_needed, dt_hash, dt_strtab, dt_symtab, dt_strsz, dt_syment, dt_soname] = [1, 4, 5, 6, 10, 11, 14];
    let (mut strings, mut dynamic) = (vec![0], vec![]);
    for (tag, text) in needs.iter().map(|path| (dt_needed, *path)).chain([(dt_soname, Path::new(name))]) {
        dynamic.push([tag, strings.len() as u64]);
        strings.extend([text.as_os_str().as_bytes(), &[0]].concat());
    }
    // A hash table of one empty bucket, and the null symbol.
    let tables: [u32; 10] = [1, 1, 0, 0, 0, 0, 0, 0, 0, 0];
    let tables_at = ELF_HEADER as u64 + SEGMENTS * SEGMENT;
    let dynamic_at = tables_at + size_of_val(&tables) as u64;
    let dynamic_bytes = 16 * (dynamic.len() as u64 + 6);
    let (strings_at, len) = (dynamic_at + dynamic_bytes, strings.len() as u64);
    dynamic.extend([[dt_hash, tables_at], [dt_symtab, dynamic_at - SYMBOL], [dt_syment, SYMBOL]]);
    dynamic.extend([[dt_strtab, strings_at], [dt_strsz, len], [0, 0]]);
    // None is executable: not the stack either, which the loader would otherwise make so.
    let segment = |kind: u32, at, bytes, alignment| [u64::from(kind) | 6 << 32, at, at, at, bytes, bytes, alignment];
    let segments: [_; SEGMENTS as usize] = [
        segment(nix::libc::PT_LOAD, 0, strings_at + len, 1 << 16),
        segment(nix::libc::PT_DYNAMIC, dynamic_at, dynamic_bytes, 8),
        segment(nix::libc::PT_GNU_STACK, 0, 0, 16),
    ];
    // No entry point and no sections.
    header[24..48].copy_from_slice(bytemuck::bytes_of(&[0, ELF_HEADER as u64, 0]));
    header[54..].copy_from_slice(bytemuck::bytes_of(&[SEGMENT as u16, SEGMENTS as u16, 0, 0, 0]));
    [&header, bytemuck::bytes_of(&segments), bytemuck::bytes_of(&tables), bytemuck::cast_slice(&dynamic), &strings]
        .concat()
}
