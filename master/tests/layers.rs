//! The top-level folders of the library and of the master are layers: each imports only those below.
//!
//! The check reads the source as text, and relies on rustfmt's layout. The crate's root counts as the
//! top, so an item must be imported from its own folder and not through a re-export there.

use std::fs;
use std::path::Path;

#[test]
fn the_library_imports_only_downward() {
    let layers = "testkit typed server worker apply node transport snapshot identity format api";
    assert_layered("../raftstore/src", layers);
}

#[test]
fn the_master_imports_only_downward() {
    assert_layered("src", "cli http control service node state store base");
}

#[test]
fn each_form_of_upward_import_is_caught_and_nothing_else() {
    let source = std::env::temp_dir().join(format!("raftstore-layers-{}", std::process::id()));
    let sound = "use super::super::low::A; // crate::top\nconst B: &str = \"crate::top\";\n\
                 #[cfg(test)]\nmod tests {\n    fn f() {}\n    use crate::top;\n}\n";
    for (file, code) in [
        ("lib.rs", "mod top;\npub use crate::top::Root;\n#[cfg(test)]\nmod checks;\n"),
        ("checks/mod.rs", "use crate::top;"),
        ("top/mod.rs", "use crate::{low::{A, B}, middle};"),
        ("middle/sound.rs", sound),
        ("middle/late.rs", &format!("{sound}fn f() {{ g('\"', \"//\", crate::top::f()) }}")),
        ("low/grouped.rs", "use crate::{\n    low::{A, B},\n    middle,\n    top::C,\n};"),
        ("low/mod.rs", "use super::top::A;\n#[cfg(test)]\npub(crate) mod harness;\n"),
        ("low/harness.rs", "use crate::top;"),
        ("low/nested/chain.rs", "use super::super::A;\nuse super::super::super::middle::B;"),
        ("low/root.rs", "use crate::Root;"),
        ("stray.rs", ""),
    ] {
        fs::create_dir_all(source.join(file).parent().unwrap()).unwrap();
        fs::write(source.join(file), code).unwrap();
    }
    let found = violations(&source, &["top", "middle", "low"]);
    fs::remove_dir_all(source).unwrap();
    let expected = [
        "low/grouped.rs imports crate::middle",
        "low/grouped.rs imports crate::top",
        "low/mod.rs imports crate::top",
        "low/nested/chain.rs imports crate::middle",
        "low/root.rs imports crate::Root",
        "middle/late.rs imports crate::top",
        "stray.rs is in no layer",
    ];
    assert_eq!(found, expected);
}

fn assert_layered(source: &str, layers: &str) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(source);
    let found = violations(&source, &layers.split(' ').collect::<Vec<_>>());
    assert!(found.is_empty(), "the layers, from the top, are: {layers}\n{}", found.join("\n"));
}

/// Describes all that breaks the order of `layers`, which lists the folders of `source` from the top.
fn violations(source: &Path, layers: &[&str]) -> Vec<String> {
    let (mut found, mut folders) = (Vec::new(), vec![source.to_owned()]);
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            let file = path.strip_prefix(source).unwrap().to_str().unwrap();
            let module: Vec<_> =
                file.trim_end_matches(".rs").trim_end_matches("/mod").split('/').collect();
            match layers.iter().position(|layer| *layer == module[0]) {
                _ if file == "lib.rs" || file == "main.rs" || is_test_only(&path) => {}
                None => found.push(format!("{file} is in no layer")),
                Some(_) if path.is_dir() => folders.push(path.clone()),
                Some(level) if file.ends_with(".rs") => {
                    let code = product_code(&fs::read_to_string(&path).unwrap());
                    let names = names_at_root(&code, module.len()).into_iter();
                    let upward = names.filter(|name| !layers[level..].contains(name));
                    found.extend(upward.map(|name| format!("{file} imports crate::{name}")));
                }
                Some(_) => {}
            }
        }
    }
    found.sort();
    found
}

/// Whether the parent module declares this file or folder under `#[cfg(test)]`.
fn is_test_only(path: &Path) -> bool {
    let folder = path.parent().unwrap();
    let declaration = format!("mod {};", path.file_stem().unwrap().display());
    let parents = ["mod.rs", "lib.rs", "main.rs"].map(|name| folder.join(name));
    parents.into_iter().chain([folder.with_extension("rs")]).any(|parent| {
        let code = fs::read_to_string(parent).unwrap_or_default();
        let mut items = code.split("#[cfg(test)]\n").skip(1).filter_map(|it| it.lines().next());
        items.any(|item| item.ends_with(&declaration))
    })
}

/// The code without its comments, its strings and its items under `#[cfg(test)]`.
fn product_code(code: &str) -> String {
    let (mut kept, mut in_string, mut test_indent) = (String::new(), false, None);
    for line in code.lines() {
        let mut bare = String::new();
        let line = line.replace(r"\\", "").replace("\\\"", "").replace("'\"'", "");
        for (position, part) in line.split('"').enumerate() {
            in_string ^= position > 0;
            if !in_string {
                bare.extend(part.split("//").next());
                if part.contains("//") {
                    break;
                }
            }
        }
        // An item ends on the first line that closes something at the item's own indentation.
        let indent = line.len() - line.trim_start().len();
        if bare.trim() == "#[cfg(test)]" {
            test_indent = test_indent.or(Some(indent));
        } else if test_indent.is_none() {
            kept += &(bare + "\n");
        } else if test_indent == Some(indent) && bare.trim_end().ends_with([';', '}', ',']) {
            test_indent = None;
        }
    }
    assert!(!in_string && test_indent.is_none(), "a string or a test item has no end in:\n{code}");
    kept
}

/// The names that `code`, in a module `depth` levels down, looks up in the crate's root.
fn names_at_root(code: &str, depth: usize) -> Vec<&str> {
    let mut names = Vec::new();
    for root in ["crate::", &"super::".repeat(depth)] {
        for path in code.split(root).skip(1) {
            names.extend(first_name(path));
            let mut nesting = 0;
            for (at, character) in path.char_indices() {
                nesting += i32::from(character == '{') - i32::from(character == '}');
                match (nesting, character) {
                    (0, _) => break,
                    (1, '{' | ',') => names.extend(first_name(&path[at + 1..])),
                    _ => {}
                }
            }
        }
    }
    names
}

fn first_name(path: &str) -> Option<&str> {
    let mut names = path.trim_start().split(|it: char| !it.is_alphanumeric() && !"_*".contains(it));
    names.next().filter(|name| !name.is_empty())
}
