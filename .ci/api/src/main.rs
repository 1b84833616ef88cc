//! Compares the public API of the libraries with `listing.txt`. With `--add` it records what is new.
//!
//! Nothing ever leaves the listing, since a program that uses it must keep compiling.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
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

    let library = items(&root, "raftstore")?;
    let mut now: BTreeSet<_> = items(&root, "wal")?.into_iter().collect();
    // Of the consensus crate, only the types that the library passes on are anyone's to use.
    let passed_on = library.iter().filter_map(|item| item.strip_prefix("pub use raftstore::"));
    let passed_on: Vec<_> = passed_on.collect();
    let is_passed_on = |item: &String| {
        let subject = item.rsplit(" for ").next().unwrap_or(item);
        let name = subject.split("consensus::").nth(1).unwrap_or_default();
        let name = name.split(|c: char| !c.is_alphanumeric()).next();
        name.is_some_and(|name| passed_on.contains(&name))
    };
    now.extend(items(&root, "consensus")?.into_iter().filter(is_passed_on));
    now.extend(library);

    let listed: BTreeSet<_> = fs::read_to_string(&file)?.lines().map(str::to_owned).collect();
    listed.difference(&now).for_each(|item| println!("- {item}"));
    now.difference(&listed).for_each(|item| println!("+ {item}"));
    if !listed.is_subset(&now) {
        Err("released items are gone or have changed, which breaks their users".into())
    } else if env::args().any(|argument| argument == "--add") {
        Ok(fs::write(file, now.into_iter().map(|item| item + "\n").collect::<String>())?)
    } else if now != listed {
        Err("there are new public items: if users need them for good, run this with --add".into())
    } else {
        Ok(())
    }
}

fn items(root: &Path, library: &str) -> Result<Vec<String>, Box<dyn Error>> {
    let json = root.join(format!("target/doc/{library}.json"));
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let items = api.items().map(ToString::to_string);
    // To gain a trait breaks nobody, and these others are unstable.
    let noise = [" !core::", "::Freeze ", "::UnsafeUnpin ", "::StructuralPartialEq "];
    let is_noise = |item: &String| noise.iter().any(|it| item.contains(it));
    Ok(items.filter(|item| !is_noise(item)).collect())
}
