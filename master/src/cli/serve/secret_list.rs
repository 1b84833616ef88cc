//! Parses `--secret-file` and `--token-file`, which have one entry a line.
//!
//! Every entry is accepted from peers or clients, so a line that anyone could guess must not pass
//! for an entry. No message quotes a line, since even a refused line may be a secret.

use anyhow::{Result, bail, ensure};
use tracing::warn;

use crate::base::text_file;

const MIN_BYTES: usize = 16;
/// How other formats start a comment. Such a line is refused, or it would become a guessable entry.
const FOREIGN_COMMENTS: [&str; 4] = ["// ", "/* ", "; ", "-- "];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Secret,
    Token,
}

/// Returns the entries in the file's order. It fails if there is none, or if any line is unfit.
pub(super) fn parse(kind: Kind, text: &str) -> Result<Vec<String>> {
    let name = match kind {
        Kind::Secret => "secret",
        Kind::Token => "token",
    };
    let mut entries = Vec::new();
    for (number, line) in text_file::entries(text) {
        let problem = if FOREIGN_COMMENTS.iter().any(|start| line.starts_with(start)) {
            "it looks like a comment, and only `#` starts one".to_owned()
        } else if line.starts_with("-----BEGIN") {
            format!("it starts a block of PEM, and each line is a {name} of its own")
        } else if line.contains(|c: char| c.is_control() && c != '\t') {
            "it has a control character, such as a colour code's".to_owned()
        } else if line.len() < MIN_BYTES {
            format!("a {name} is under {MIN_BYTES} bytes")
        } else if !line.contains(char::is_alphanumeric) {
            format!("a {name} has no letter or digit")
        } else if kind == Kind::Token && !line.bytes().all(|byte| byte.is_ascii_graphic()) {
            "a token has a space, or a character that is not ASCII".to_owned()
        } else {
            if line.contains(char::is_whitespace) {
                warn!(
                    "line {number} of --secret-file has a space, and all of it is taken as a secret: \
                     if it is a note, start it with `#`"
                );
            }
            entries.push(line.to_owned());
            continue;
        };
        bail!("line {number}: {problem}");
    }
    ensure!(!entries.is_empty(), "it holds no {name}, and lines that start with `#` are comments");
    Ok(entries)
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: &str = "0123456789#abcdef";

    #[test]
    fn comments_and_blank_lines_are_no_secrets_or_tokens() {
        let text = format!("# the secret of production\n\n  ####################\r\n {ENTRY} \r\n");
        for kind in [Kind::Secret, Kind::Token] {
            assert_eq!(parse(kind, &text).unwrap(), [ENTRY]);
            let refusal = parse(kind, "#0123456789abcdef\n").unwrap_err().to_string();
            assert!(refusal.starts_with("it holds no"), "{refusal}");
        }
    }

    #[test]
    fn a_line_that_anyone_could_guess_is_refused_by_its_number() {
        for (kind, line, cause) in [
            (Kind::Secret, "// the secret of production", "only `#` starts one"),
            (Kind::Secret, "-----BEGIN PRIVATE KEY-----", "block of PEM"),
            (Kind::Secret, "\u{1b}[32m# in colour\u{1b}[0m", "a control character"),
            (Kind::Secret, "short", "a secret is under 16 bytes"),
            (Kind::Token, "====================", "a token has no letter or digit"),
            (Kind::Token, "the tokens of production", "a token has a space"),
        ] {
            let refusal = parse(kind, &format!("{ENTRY}\n\n{line}\n")).unwrap_err().to_string();
            assert!(refusal.starts_with("line 3: ") && refusal.contains(cause), "{refusal}");
            assert!(!refusal.contains(line), "{refusal}");
        }
    }
}
