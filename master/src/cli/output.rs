//! Prints a command's results. Text from a server is escaped here, so that it cannot control the
//! terminal.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};

use anyhow::{Context, Result};
use comfy_table::{Table, presets};
use indicatif::HumanBytes;
use itertools::Itertools;
use serde::Serialize;
use serde_json::json;

/// The form in which a command prints its result. `--json` chooses it.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Output {
    Text,
    Json,
}

impl Output {
    /// Prints a reply as JSON, or as the text that `describe` makes of it. `describe` must pass the
    /// server's text through [`plain`], as the tables do.
    pub(super) fn show<T: Serialize>(
        self,
        reply: &T,
        describe: impl FnOnce(&T) -> String,
    ) -> Result<()> {
        match self {
            Self::Text => print_line(&describe(reply)),
            Self::Json => print_json(reply),
        }
    }

    /// Prints a result that is only a message.
    pub(super) fn say(self, message: &str) -> Result<()> {
        match self {
            Self::Text => print_line(&plain(message)),
            Self::Json => print_json(&json!({ "message": message })),
        }
    }
}

/// Writes to standard output. A closed pipe is no failure, since a reader such as `head` may have
/// seen enough.
pub(super) fn print(bytes: &[u8]) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the result"),
    }
}

pub(super) fn print_line(line: &str) -> Result<()> {
    print(format!("{line}\n").as_bytes())
}

pub(super) fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(&json_line(value))
}

pub(super) fn json_line(value: &impl Serialize) -> String {
    escaped(&serde_json::to_string(value).expect("it is plain data"), |c| {
        format!("\\u{:04x}", u32::from(c))
    })
}

/// Makes text safe to print on one line. It escapes control characters, and those that reorder text.
pub(super) fn plain(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

fn escaped(text: &str, spell: impl Fn(char) -> String) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        let reorders_text = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || reorders_text {
            escaped.push_str(&spell(c));
        } else {
            escaped.push(c);
        }
    }
    escaped
}

/// Formats rows as aligned columns under a header.
pub(super) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    columns([header.map(str::to_owned)].into_iter().chain(rows))
}

/// Formats labels and their values as two aligned columns.
pub(super) fn facts<'a>(facts: impl IntoIterator<Item = (&'a str, String)>) -> String {
    columns(facts.into_iter().map(|(label, value)| [label.to_owned(), value]))
}

fn columns<const N: usize>(rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(rows.map(|row| row.map(|cell| plain(&cell))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.lines().map(|line| line.trim_end().to_owned()).join("\n")
}

pub(super) fn size(bytes: u64) -> String {
    HumanBytes(bytes).to_string()
}

pub(super) fn yes_or_no(is_so: bool) -> String {
    if is_so { "yes" } else { "no" }.to_owned()
}

/// Formats a value, or a dash if it is not known.
pub(super) fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}
