//! Files that later runs find again, and that may be deleted at any time.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use super::costs::Costs;
use crate::os::fork;
use crate::rendezvous::Name;

/// The first that can be written counts.
pub(crate) fn folders() -> Vec<PathBuf> {
    let chosen = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|folder| folder.is_absolute());
    let usual = chosen.or_else(|| Some(env::home_dir()?.join(".cache"))).map(|folder| folder.join("warpring"));
    usual.into_iter().chain(Name::directory().ok()).filter_map(|folder| std::path::absolute(folder).ok()).collect()
}

/// Makes the file, whole or not at all, unless it is there and `is_sound`. Of several processes the first wins.
pub(crate) fn keep(path: &Path, contents: &[u8], is_sound: impl Fn(&[u8]) -> bool) -> io::Result<()> {
    let is_there = || fs::read(path).is_ok_and(|found| is_sound(&found));
    if is_there() {
        return Ok(());
    }
    let draft = path.with_extension(format!("{:x}", fork::random()));
    path.parent().map(fs::create_dir_all).transpose()?;
    let kept = fs::write(&draft, contents).and_then(|()| match fs::hard_link(&draft, path) {
        Err(_) if !is_there() => fs::rename(&draft, path),
        _ => Ok(()),
    });
    _ = fs::remove_file(draft);
    kept
}

/// Where one machine's costs are kept.
pub(super) struct Cache(Vec<PathBuf>);

fn parse(bytes: &[u8]) -> Option<Costs> {
    Costs::parse(str::from_utf8(bytes).ok()?)
}

impl Cache {
    pub fn of(machine: u64) -> Self {
        Self(folders().iter().map(|folder| folder.join(format!("costs-{machine:016x}.txt"))).collect())
    }

    pub fn load(&self) -> Option<Costs> {
        self.0.iter().find_map(|path| parse(&fs::read(path).ok()?))
    }

    /// Gives those that later runs will find, which another communicator may have stored meanwhile.
    pub fn store(&self, costs: Costs) -> Costs {
        _ = self.0.iter().any(|path| keep(path, costs.to_string().as_bytes(), |found| parse(found).is_some()).is_ok());
        self.load().unwrap_or(costs)
    }
}

#[cfg(test)]
mod tests {
    use super::super::costs::tests::costs;
    use super::*;

    #[test]
    fn the_first_costs_stand_unless_they_are_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let (file, mut later) = (folder.path().join("new/costs.txt"), costs());
        let cache = Cache(vec!["/proc/none/costs.txt".into(), file.clone()]);
        later.0[0][0].ours = 1.0;
        assert!(cache.load().is_none() && cache.store(costs()) == costs() && cache.store(later) == costs());
        fs::write(&file, b"\xff").unwrap();
        assert!(cache.load().is_none() && cache.store(later) == later && cache.load() == Some(later));
        assert_eq!(fs::read_dir(file.parent().unwrap()).unwrap().count(), 1);
    }
}
