//! The source is in layers, and each may use only itself and those below it.

use std::collections::HashMap;
use std::fs::{read_dir, read_to_string};
use std::path::{Path, PathBuf};

/// From the bottom.
type Layers = &'static [&'static [&'static str]];

/// docs/development.md says what each holds.
const CRATE: Layers = &[
    &["dtype", "error", "fp8", "header", "layout", "limits", "spec"],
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
    &["assembly", "queue"],
    &["group"],
    &["dynamic", "nccl"],
    &["cli"],
    &["bindings", "internals"],
];

const GROUP: Layers =
    &[&["plan"], &["log"], &["control"], &["window"], &["engine", "p2p"], &["handle"], &["comm"], &["public"]];

const PYTHON: Layers = &[
    &["exceptions", "frameworks", "interrupts", "logging", "slot", "sync", "taken", "watch"],
    &["holds"],
    &["errors", "keep_alive"],
    &["arguments", "exit", "guarded"],
    &["readiness", "roster", "values"],
    &["collective", "kernel_end", "pool", "queue"],
    &["experts", "receiver", "rms_norm", "sender"],
    &["assembly", "channel", "group", "in_place"],
    &["side_stream", "tagged"],
];

fn layer_of(layers: Layers, module: &str) -> Option<usize> {
    layers.iter().position(|layer| layer.contains(&module))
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

/// What a file `depth` modules below the root takes from modules above its own layer. The root is
/// named by `prefix`.
fn upward_imports(
    (layers, prefix): (Layers, &str),
    root: &str,
    module: &str,
    depth: usize,
    source: &str,
) -> Vec<String> {
    let exports = root.split("pub use ").skip(1).filter_map(|export| export.split_once("::"));
    let homes: HashMap<_, _> =
        exports.flat_map(|(home, names)| first_names(names).into_iter().map(move |name| (name, home))).collect();
    let own = layer_of(layers, module).unwrap_or_else(|| panic!("give `{module}` its layer"));
    let code: String = source.lines().map(|line| line.split("//").next().unwrap()).collect();
    let paths =
        [prefix.into(), "super::".repeat(depth)].map(|prefix: String| code.split(&prefix).skip(1).collect::<Vec<_>>());
    let names = paths.concat().into_iter().flat_map(first_names);
    names.filter(|name| layer_of(layers, homes.get(name).unwrap_or(name)) > Some(own)).map(String::from).collect()
}

#[test]
fn no_layer_imports_a_higher_one() {
    for (root, layers, prefix) in [
        ("src/lib.rs", CRATE, "crate::"),
        ("src/group/mod.rs", GROUP, "crate::group::"),
        ("python/src/lib.rs", PYTHON, "crate::"),
    ] {
        let root = Path::new(env!("CARGO_MANIFEST_DIR")).join(root);
        let (folder, exports) = (root.parent().unwrap(), read_to_string(&root).unwrap());
        let files =
            Vec::from_iter(files_under(folder).into_iter().filter(|file| *file != root && !file.ends_with("main.rs")));
        assert!(files.len() > 30);
        for file in files {
            let path = file.strip_prefix(folder).unwrap().with_extension("");
            let modules: Vec<_> =
                path.iter().map(|name| name.to_str().unwrap()).filter(|&name| name != "mod").collect();
            let source = read_to_string(&file).unwrap();
            let upward = upward_imports((layers, prefix), &exports, modules[0], modules.len(), &source);
            assert!(upward.is_empty(), "{file:?} imports {upward:?} from a higher layer");
        }
    }
}

#[test]
fn an_upward_import_is_found_however_it_is_written() {
    let found = |source| {
        upward_imports((CRATE, "crate::"), "pub use ends::{Channel, Producer};\npub use error::Error;", "os", 2, source)
    };
    assert_eq!(found("use crate::memory::Region;"), ["memory"]);
    assert_eq!(found("use crate::{\n    Error, layout::{End, cuda}, Producer,\n};"), ["Producer"]);
    assert_eq!(found("fn f(gpu: super::super::cuda::Gpu) {}"), ["cuda"]);
    assert!(found("use crate::wait; // not crate::Channel").is_empty());
}
