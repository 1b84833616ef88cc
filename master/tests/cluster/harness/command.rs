//! Runs a command to its end.

use std::path::Path;
use std::process::Command;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::assert_says;

#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// Runs a client command against these nodes. `words` are split at spaces.
pub(crate) fn command(addresses: &str, words: &str) -> Outcome {
    run(words.split(' ').chain(["--addr", addresses]))
}

/// Runs a command on a stopped node's data folder. `words` are split at spaces.
pub(crate) fn offline(folder: &Path, words: &str) -> Outcome {
    run(words.split(' ').chain(["--data-dir", folder.to_str().unwrap()]))
}

/// A command that has a shell run `line`, in which `master` stands for the program under test.
pub(crate) fn shell(program: &str, line: &str) -> Command {
    let script = format!(r#"master() {{ "$0" "$@"; }}; {line}"#);
    let mut shell = Command::new(program);
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_master")]);
    shell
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
    /// Checks that the command has succeeded, and returns what it printed.
    #[track_caller]
    pub(crate) fn text(self) -> String {
        assert_eq!((self.code, self.stderr.as_str()), (Some(0), ""), "{self:?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        self.parse()
    }

    /// Decodes what a command with `--json` printed as one of the API's types.
    #[track_caller]
    pub(crate) fn parse<T: DeserializeOwned>(self) -> T {
        serde_json::from_str(&self.text()).unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_fails(&self, code: i32, cause: &str) {
        assert_eq!((self.code, self.stdout.as_str()), (Some(code), ""), "{self:?}");
        assert_says(&self.stderr, cause);
    }
}
