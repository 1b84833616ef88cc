//! Picks out the items that the manual and the examples show, by their names.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use regex_lite::Regex;

/// A path into one of our crates: its modules, and then a type with its members, or a function.
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(?:raftstore|consensus)::((?:[a-z_]+::)*)(\w+(?:(?:<T>)?::\w+)*)")
        .expect("the pattern is valid")
});

/// Writes our paths as users do, so that a type may move between private modules and crates.
pub(crate) fn with_public_paths(item: &str) -> String {
    let public = PATH.replace_all(item, |path: &regex_lite::Captures| {
        let module = if path[1].starts_with("testkit::") { "testkit::" } else { "" };
        format!("raftstore::{module}{}", &path[2])
    });
    public.into_owned()
}

/// The names that lead to the item, such as `["Config", "new"]`. For an `impl` it is the type's.
pub(crate) fn subject(item: &str) -> Vec<&str> {
    let named = if item.starts_with("impl") { item.rsplit(" for ").next() } else { None };
    let path = PATH.captures(named.unwrap_or(item)).and_then(|path| path.get(2));
    path.iter()
        .flat_map(|path| path.as_str().split("::"))
        .map(|name| name.trim_end_matches("<T>"))
        .collect()
}

/// A type is shown if the code of the manual or an example names it, or if an item that is shown
/// takes or returns it. So are the traits that it implements, and those members that are named.
pub(crate) fn select<'a>(
    items: &'a BTreeSet<String>,
    manual: &str,
    examples: &str,
) -> BTreeSet<&'a str> {
    // Code lies between backticks, and three of them open and close a block just as one does.
    let code = manual.split('`').skip(1).step_by(2);
    let code = code.chain(examples.lines().filter(|line| !line.trim_start().starts_with("//")));
    let words: BTreeSet<_> =
        code.flat_map(|code| code.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();

    let (mut types, mut shown) = (words.clone(), BTreeSet::new());
    loop {
        let is_shown = |item: &&str| {
            subject(item).split_first().is_some_and(|(first, members)| {
                types.contains(first) && members.iter().all(|member| words.contains(member))
            })
        };
        let found: BTreeSet<_> = items.iter().map(String::as_str).filter(is_shown).collect();
        if found == shown {
            return shown;
        }
        let paths = found.iter().flat_map(|item| PATH.find_iter(item));
        types.extend(paths.filter_map(|path| subject(path.as_str()).first().copied()));
        shown = found;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_manuals_code_reaches_is_selected() {
        let shown = [
            "impl core::clone::Clone for raftstore::Status",
            "pub fn raftstore::Server::status(&self) -> raftstore::Status",
            "pub raftstore::Status::node: raftstore::NodeId",
            "pub struct raftstore::NodeId(pub u64)",
        ];
        let others = [
            "pub fn raftstore::Hidden::status(&self)",
            "pub fn raftstore::Server::stop(&self)",
            "pub raftstore::Status::load: u64",
        ];
        let items = shown.iter().chain(&others).map(ToString::to_string).collect();
        let selected = select(&items, "Ask `Server::status`, and stop.", "// load\nstatus.node");
        assert_eq!(selected, shown.into());
        assert_eq!(
            with_public_paths("fn() -> consensus::ids::NodeId"),
            "fn() -> raftstore::NodeId"
        );
    }
}
