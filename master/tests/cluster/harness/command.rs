//! Runs a command to its end.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::assert_says;

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// `words` are split at spaces.
pub(crate) fn command(addresses: &str, words: &str) -> Outcome {
    run(words.split(' ').chain(["--addr", addresses]))
}

/// The same for a command on a data folder.
pub(crate) fn offline(folder: &Path, words: &str) -> Outcome {
    run(words.split(' ').chain(["--data-dir", folder.to_str().unwrap()]))
}

fn run<'a>(arguments: impl Iterator<Item = &'a str>) -> Outcome {
    let output =
        Command::new(env!("CARGO_BIN_EXE_master")).args(arguments).env_clear().output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    Outcome {
        code: output.status.code(),
        stdout: text(&output.stdout),
        stderr: text(&output.stderr),
    }
}

impl Outcome {
    /// What it printed. It must have succeeded.
    #[track_caller]
    pub(crate) fn text(self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (Some(0), ""), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_fails(&self, code: i32, cause: &str) {
        assert_eq!((self.code, self.stdout.as_str()), (Some(code), ""), "{self:?}");
        assert_says(&self.stderr, cause);
    }
}
