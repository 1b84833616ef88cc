//! Runs the manual's samples, each page against a fresh `master dev`.
//!
//! A sample is a line that starts with `curl` or a client command, in an `sh` block. Its expected output
//! is its trailing `# comment` and the comment lines right after it; with neither, it must print nothing.
//! Runs of white space count as one space, and `…` stands for any text.

use std::fs;
use std::path::Path;

use itertools::Itertools;

use crate::harness::{Dev, Ports, shell};

const PAGES: [&str; 8] = [
    "README.md",
    "docs/operating/backup.md",
    "docs/using-keys/commands.md",
    "docs/operating/http-api.md",
    "docs/using-keys/keys.md",
    "docs/operating/security.md",
    "docs/operating/splitting.md",
    "docs/using-keys/watch.md",
];

#[derive(Debug, PartialEq)]
pub(crate) struct Sample {
    command: String,
    pub(crate) expected: String,
}

fn is_sample(line: &str) -> bool {
    match line.split(' ').next_tuple() {
        Some(("master", command)) => !matches!(command, "dev" | "serve"),
        Some((program, _)) => program == "curl",
        None => false,
    }
}

/// Reads a page, given its path from the top of the repository.
pub(crate) fn read_page(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

/// The commands that the page on operations shows first under a heading, without the word `master`.
pub(crate) fn procedure<const N: usize>(heading: &str) -> [String; N] {
    let page = read_page("docs/operating/operations.md");
    let (_, section) = page.split_once(&format!("# {heading}\n")).unwrap();
    let lines = section.split("```\n").nth(1).unwrap().lines();
    let words = |line: &str| line.strip_prefix("master ").unwrap().to_owned();
    Vec::from_iter(lines.map(words)).try_into().unwrap()
}

/// Replaces the addresses of the manual's three nodes with those that a test has reserved.
pub(crate) fn localise(text: &str, ports: &Ports) -> String {
    (1..=3).fold(text.to_owned(), |text, id| {
        text.replace(&format!("127.0.0.1:{}", 17009 + id), &ports.address(id))
    })
}

/// The text of each `sh` block on a page.
pub(crate) fn shell_blocks(page: &str) -> Vec<&str> {
    page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect()
}

pub(crate) fn samples_in_block(block: &str) -> Vec<Sample> {
    let block = block.replace("\\\n", " ");
    let mut lines = block.lines().map(str::trim).peekable();
    let mut samples = Vec::new();
    while let Some(line) = lines.find(|line| is_sample(line)) {
        let (command, trailing) = line.split_once(" # ").unwrap_or((line, ""));
        let following =
            lines.peeking_take_while(|line| line.starts_with('#')).map(|line| &line[1..]);
        let expected =
            [trailing].into_iter().chain(following).flat_map(str::split_whitespace).join(" ");
        samples.push(Sample { command: command.trim().to_owned(), expected });
    }
    samples
}

fn samples(page: &str) -> Vec<Sample> {
    shell_blocks(page).into_iter().flat_map(samples_in_block).collect()
}

pub(crate) fn matches(expected: &str, output: &str) -> bool {
    let Some((start, rest)) = expected.split_once('…') else {
        return expected == output;
    };
    let Some(output) = output.strip_prefix(start.trim_end()) else {
        return false;
    };
    (0..=output.len())
        .filter_map(|skipped| output.get(skipped..))
        .any(|output| matches(rest.trim_start(), output))
}

#[test]
fn samples_are_found_and_a_wrong_output_does_not_match() {
    let page =
        "curl outside\n```sh\nmaster dev\ncurl a \\\nb  # one\n#   two\ncurl c\n```\ncurl outside";
    let expected = [("curl a  b", "one two"), ("curl c", "")];
    assert_eq!(
        samples(page),
        expected.map(|(command, expected)| Sample {
            command: command.into(),
            expected: expected.into()
        })
    );
    assert!(matches("a…c…", "abcd"));
    assert!(!matches("a…c", "abcd") && !matches("b…", "abcd") && !matches("", "abcd"));
}

#[test]
fn every_sample_prints_what_the_manual_says() {
    for page in PAGES {
        let samples = samples(&read_page(page));
        assert!(!samples.is_empty(), "{page} has no samples");
        let dev = Dev::start();
        for Sample { command, expected } in samples {
            let local = localise(&command, &dev.ports);
            let is_aimed = local != command || command.starts_with("master ");
            assert!(is_aimed, "{page}: {command} is not aimed at the dev cluster");
            let output = shell("sh", &local)
                .env("MASTER_ADDR", dev.ports.address(1))
                .env("no_proxy", "*")
                .current_dir(dev.folder.path())
                .output()
                .unwrap();
            assert!(
                output.status.success(),
                "{page}: {command}\n{}",
                String::from_utf8_lossy(&output.stderr)
            );
            let printed = String::from_utf8_lossy(&output.stdout).split_whitespace().join(" ");
            assert!(
                matches(&localise(&expected, &dev.ports), &printed),
                "{page}: {command}\nexpected: {expected}\n printed: {printed}"
            );
        }
    }
}
