//! Finding the NCCL that a command would load, and the library that stands in front of it.

use std::ffi::{CStr, OsStr, OsString, c_void};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use nix::libc;

use super::{ENGINES, Outcome, front};
use crate::nccl::api::LIBRARY;

const OWN_LIBRARY: &str = "libwarpring_nccl.so";
/// Where pip, PyTorch's own wheels and conda put it.
const ASK_PYTHON: &str = r"
import os, sys
folders = [os.path.join(entry, below) for below in ('nvidia/nccl', 'torch') for entry in sys.path] + [sys.prefix]
sys.stdout.buffer.write(b'\n'.join(os.fsencode(os.path.join(folder, 'lib')) for folder in folders))
";

/// Beside the command or the Python module, or else in the `lib` next to their folder.
pub(super) fn own_library() -> Outcome<PathBuf> {
    let homes = file_of(own_library as *const c_void).into_iter().chain(env::current_exe());
    let homes = homes.flat_map(|home| [fs::canonicalize(&home).unwrap_or_default(), home]);
    let mut files = homes.flat_map(|home| ["", "../lib"].map(|folder| home.with_file_name(folder).join(OWN_LIBRARY)));
    let hint = "pip installs it, and `cargo build --release` puts it beside the command";
    let found = files.find(|file| file.is_absolute() && file.is_file());
    Ok(fs::canonicalize(found.ok_or_else(|| format!("{OWN_LIBRARY} is missing; {hint}"))?)?)
}

pub(super) fn preloads() -> Vec<PathBuf> {
    let list = env::var_os("LD_PRELOAD").unwrap_or_default();
    let files = list.as_bytes().split(|byte| b": ".contains(byte)).filter(|file| !file.is_empty());
    files.map(|file| OsStr::from_bytes(file).into()).collect()
}

pub(super) fn is_nccl(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libnccl.so"))
}

/// That file, or NCCL in that folder or its `lib`. It sees through an outer `warpring run`.
pub(super) fn in_or_at(path: &Path) -> Option<PathBuf> {
    let file =
        [path.into(), path.join(LIBRARY), path.join("lib").join(LIBRARY)].into_iter().find(|file| file.is_file())?;
    front::behind(&file).or_else(|| std::path::absolute(file).ok())
}

pub(super) fn for_command(words: &[OsString]) -> Option<PathBuf> {
    let engines = ENGINES.iter().filter_map(env::var_os).map(PathBuf::from);
    let mut named = preloads().into_iter().filter(|file| is_nccl(file)).chain(engines);
    // A launcher such as `mpirun` has the program among its arguments, and a shell script most likely starts Python.
    let mut programs = words.iter().map(OsString::as_os_str).chain([OsStr::new("python3")]).filter_map(executable);
    let found = named.find_map(|file| by_loader(&file)).or_else(|| programs.find_map(|program| for_program(&program)));
    in_or_at(&found.or_else(by_usual_names)?)
}

fn for_program(program: &Path) -> Option<PathBuf> {
    let is_python = |file: &Path| file.file_name().is_some_and(|name| name.as_bytes().starts_with(b"python"));
    if is_python(program) {
        let folders = output_of(Command::new(program).args(["-c", ASK_PYTHON]))?;
        let found =
            folders.split(|&byte| byte == b'\n').find_map(|folder| in_or_at(OsStr::from_bytes(folder).as_ref()));
        return found.or_else(by_usual_names);
    }
    let mut start = vec![];
    BufReader::new(fs::File::open(program).ok()?).take(4096).read_until(b'\n', &mut start).ok()?;
    if let Some(line) = start.strip_prefix(b"#!") {
        let named = line.split(u8::is_ascii_whitespace).filter_map(|word| executable(OsStr::from_bytes(word)));
        // pip starts a script with a shell if Python's path is long or has spaces.
        let beside = executable(program.with_file_name("python3").as_os_str());
        return for_program(&named.chain(beside).find(|file| is_python(file))?);
    }
    let (listing, start) = (output_of(Command::new("ldd").arg(program)).unwrap_or_default(), format!("{LIBRARY} => "));
    let linked = listing.split(|&byte| byte == b'\n').find_map(|line| {
        let rest = line.trim_ascii_start().strip_prefix(start.as_bytes())?;
        in_or_at(OsStr::from_bytes(&rest[..rest.windows(4).rposition(|at| at == b" (0x")?]).as_ref())
    });
    let may_open_it = || fs::read(program).is_ok_and(|code| code.windows(12).any(|at| at == b"ncclCommInit"));
    linked.or_else(|| may_open_it().then(by_usual_names)?)
}

fn executable(word: &OsStr) -> Option<PathBuf> {
    let path = if word.as_bytes().contains(&b'/') { OsString::new() } else { env::var_os("PATH")? };
    let can_run = |file: &PathBuf| file.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    std::path::absolute(env::split_paths(&path).map(|folder| folder.join(word)).find(can_run)?).ok()
}

fn output_of(command: &mut Command) -> Option<Vec<u8>> {
    Some(command.stdin(Stdio::null()).output().ok()?.stdout)
}

fn by_usual_names() -> Option<PathBuf> {
    [LIBRARY, front::UNVERSIONED].into_iter().find_map(|name| by_loader(name.as_ref()))
}

fn by_loader(name: &Path) -> Option<PathBuf> {
    // SAFETY: loading it runs only its own initialisers.
    let library = unsafe { libloading::Library::new(name) }.ok()?;
    // SAFETY: only its address is taken. Ours has no such function, so this is the real one's.
    let found = file_of(*unsafe { library.get::<*const c_void>("ncclGetVersion") }.ok()?);
    std::mem::forget(library);
    found
}

/// The file that the code at `address` was loaded from.
fn file_of(address: *const c_void) -> Option<PathBuf> {
    // SAFETY: the record has only pointers, which the loader sets to strings of its own if it finds the address.
    unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        let is_found = libc::dladdr(address, &mut found) != 0 && !found.dli_fname.is_null();
        is_found.then(|| OsStr::from_bytes(CStr::from_ptr(found.dli_fname).to_bytes()).into())
    }
}
