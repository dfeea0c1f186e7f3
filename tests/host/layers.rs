//! The source is in layers, and each may use only itself and those below it.

use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// From the bottom. docs/development.md says what each holds.
const LAYERS: &[&[&str]] = &[
    &["dtype", "error", "header", "layout", "limits", "spec"],
    &["wait"],
    &["protocol"],
    &["os"],
    &["readiness"],
    &["cuda"],
    &["memory"],
    &["pool"],
    &["rendezvous"],
    &["stream"],
    &["ends"],
    &["message"],
    &["queue"],
    &["group"],
    &["dynamic"],
    &["cli"],
    &["bindings", "internals"],
];

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| layer.contains(&module))
}

fn files_under(path: &Path) -> Vec<PathBuf> {
    let Ok(entries) = read_dir(path) else { return vec![path.into()] };
    entries.flat_map(|entry| files_under(&entry.unwrap().path())).collect()
}

/// The first name of each path in `text`, which follows a `::` and may be a list in braces.
fn first_names(text: &str) -> Vec<&str> {
    fn name(text: &str) -> &str {
        text.trim_start().split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
    }
    let Some(list) = text.strip_prefix('{') else { return vec![name(text)] };
    let (mut names, mut depth) = (vec![name(list)], 0);
    for (at, c) in list.char_indices() {
        match c {
            '}' if depth == 0 => break,
            '}' => depth -= 1,
            '{' => depth += 1,
            ',' if depth == 0 => names.push(name(&list[at + 1..])),
            _ => {}
        }
    }
    names
}

/// What a file `depth` modules below the root takes from modules above its own layer.
fn upward_imports(root: &str, module: &str, depth: usize, source: &str) -> Vec<String> {
    let exports = root.split("pub use ").skip(1).filter_map(|export| export.split_once("::"));
    let homes: HashMap<_, _> =
        exports.flat_map(|(home, names)| first_names(names).into_iter().map(move |name| (name, home))).collect();
    let own = layer_of(module).unwrap_or_else(|| panic!("give `{module}` its place in LAYERS"));
    let code: String = source.lines().map(|line| line.split("//").next().unwrap()).collect();
    let paths = ["crate::".into(), "super::".repeat(depth)]
        .map(|prefix: String| code.split(&prefix).skip(1).collect::<Vec<_>>());
    let names = paths.concat().into_iter().flat_map(first_names);
    names.filter(|name| layer_of(homes.get(name).unwrap_or(name)) > Some(own)).map(String::from).collect()
}

#[test]
fn no_layer_imports_a_higher_one() {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let root = read_to_string(src.join("lib.rs")).unwrap();
    let mut checked = 0;
    for file in files_under(&src) {
        let path = file.strip_prefix(&src).unwrap().with_extension("");
        let modules: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).filter(|&name| name != "mod").collect();
        if !["lib", "main"].contains(&modules[0]) {
            let upward = upward_imports(&root, modules[0], modules.len(), &read_to_string(&file).unwrap());
            assert!(upward.is_empty(), "{file:?} imports {upward:?} from a higher layer");
            checked += 1;
        }
    }
    assert!(checked > 50);
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let found = |source| upward_imports("pub use ends::{Channel, Producer};\npub use error::Error;", "os", 2, source);
    assert_eq!(found("use crate::memory::Region;"), ["memory"]);
    assert_eq!(found("use crate::{\n    Error, layout::{End, cuda}, Producer,\n};"), ["Producer"]);
    assert_eq!(found("fn f(gpu: super::super::cuda::Gpu) {}"), ["cuda"]);
    assert!(found("use crate::wait; // not crate::Channel").is_empty());
}
