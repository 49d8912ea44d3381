//! A module of the crate uses only those that come before it in [`LAYERS`].

use std::path::Path;

/// From the lowest to the highest. `docs/architecture.md` says what each is for.
const LAYERS: [&str; 25] = [
    "cache",
    "time",
    "units",
    "net",
    "udp",
    "websocket",
    "ledger",
    "spreadsheet",
    "identity",
    "wire",
    "flow",
    "session",
    "client",
    "r2r",
    "hub",
    "store",
    "registry",
    "recording",
    "engine",
    "server",
    "doctor",
    "admin",
    "config",
    "foxglove",
    "cli",
];

/// The first name of each path that starts at the crate's root, outside comments.
fn names_from_root(source: &str) -> Vec<String> {
    let lines = source.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join(" ");
    let first_word = |path: &str| -> String {
        path.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect()
    };
    let paths = code.split("crate::").skip(1).flat_map(|rest| match rest.strip_prefix('{') {
        Some(group) => group.split(';').next().unwrap().split(',').map(first_word).collect(),
        None => vec![first_word(rest)],
    });
    paths.filter(|name| !name.is_empty()).collect()
}

/// The names that `lib.rs` exports are in the client's layer, or below.
fn upward_imports(layer: usize, source: &str) -> Vec<String> {
    let place = |name: &str| LAYERS.iter().position(|known| *known == name);
    let is_export = |name: &str| name.starts_with(char::is_uppercase);
    let is_above =
        |name: &String| place(if is_export(name) { "client" } else { name }) > Some(layer);
    names_from_root(source).into_iter().filter(is_above).collect()
}

fn check(path: &Path, layer: usize) {
    if path.is_dir() {
        path.read_dir().unwrap().for_each(|entry| check(&entry.unwrap().path(), layer));
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        let upward = upward_imports(layer, &std::fs::read_to_string(path).unwrap());
        assert!(upward.is_empty(), "{} uses {upward:?}, which is above it", path.display());
    }
}

#[test]
fn no_module_uses_a_higher_one() {
    for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join("src").read_dir().unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap();
        if !["lib", "main"].contains(&name) {
            let layer = LAYERS.iter().position(|known| *known == name);
            check(&path, layer.unwrap_or_else(|| panic!("{name} has no place among the layers")));
        }
    }
}

#[test]
fn an_upward_import_is_seen_however_it_is_written() {
    let flow = LAYERS.iter().position(|name| *name == "flow").unwrap();
    let source =
        "use crate::{time, hub::Shard};\nuse crate::Client;\nfn f() { crate::cli::main() }";
    assert_eq!(upward_imports(flow, source), ["hub", "Client", "cli"]);
}
