//! Fails if an item that the last release's manual showed is gone or has changed.
//!
//! `listing.txt` holds those items. New items need no step. `--record` writes the listing anew from
//! today's manual: do that at a release, or for a break that CHANGELOG.md explains.

mod shown;

use std::collections::BTreeSet;
use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result<()> {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (root, file) = (here.join("../.."), here.join("listing.txt"));
    let documented = Command::new("cargo")
        .args(["doc", "--locked", "--workspace", "--all-features", "--no-deps", "--lib"])
        .env("RUSTDOC", here.join("rustdoc"))
        .env("RUSTDOCFLAGS", "-Z unstable-options --output-format json")
        .current_dir(&root)
        .status()?;
    if !documented.success() {
        return Err("cargo doc failed".into());
    }
    let now = library_items(&root)?;

    if env::args().any(|argument| argument == "--record") {
        let mut examples = String::new();
        for entry in fs::read_dir(root.join("raftstore/examples"))? {
            examples += &fs::read_to_string(entry?.path())?;
        }
        let manual = fs::read_to_string(root.join("docs/embedding/library.md"))?;
        let shown = shown::select(&now, &manual, &examples);
        fs::write(&file, shown.into_iter().map(|item| format!("{item}\n")).collect::<String>())?;
    }

    let listed: BTreeSet<_> = fs::read_to_string(&file)?.lines().map(str::to_owned).collect();
    listed.difference(&now).for_each(|item| println!("- {item}"));
    if listed.is_subset(&now) {
        return Ok(());
    }
    Err("these items of the manual are gone or have changed. If users gain by that, put the \
         upgrade step in CHANGELOG.md and run this with --record"
        .into())
}

/// The API of `raftstore`, with the types that it passes on from `consensus` under its own name.
fn library_items(root: &Path) -> Result<BTreeSet<String>> {
    let mut library = items(root, "raftstore")?;
    let passed_on = library.iter().filter_map(|item| item.strip_prefix("pub use raftstore::"));
    let passed_on: BTreeSet<_> = passed_on.map(str::to_owned).collect();
    let is_passed_on =
        |item: &String| shown::subject(item).first().is_some_and(|&name| passed_on.contains(name));
    library.extend(items(root, "consensus")?.into_iter().filter(is_passed_on));
    Ok(library)
}

fn items(root: &Path, library: &str) -> Result<BTreeSet<String>> {
    let json = root.join(format!("target/doc/{library}.json"));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let items = api.items().map(|item| shown::with_public_paths(&item.to_string()));
    // To gain a trait breaks nobody, and these others are unstable.
    let noise = [" !core::", "::Freeze ", "::UnsafeUnpin ", "::StructuralPartialEq "];
    Ok(items.filter(|item| !noise.iter().any(|it| item.contains(it))).collect())
}
