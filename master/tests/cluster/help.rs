//! These tests check the program's version, its help and its shell completions.

use crate::harness::{assert_says, shell};

/// What a line of Bash prints, where `master` is the program.
fn bash(line: &str) -> String {
    let output = shell("bash", line).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn the_program_gives_its_version_and_help_with_examples() {
    assert_eq!(bash("master --version"), format!("master {}\n", env!("CARGO_PKG_VERSION")));
    assert_says(&bash("master --help"), "\n  master dev\n");
    let help = bash("master kv get --help");
    assert!(help.contains("\n  master kv get demo") && !help.contains("kv put"), "{help}");
    assert_says(&bash("master serve --help"), "which beat the file.\n\nExamples:");
}

#[test]
fn bash_completes_commands_and_flags() {
    let complete = |words: &str| {
        bash(&format!(
            "source <(master completions bash); COMP_WORDS=(master {words}); \
             COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _master master ${{COMP_WORDS[-1]}} ${{COMP_WORDS[-2]}}; echo ${{COMPREPLY[@]}}"
        ))
    };
    assert_eq!(complete("vol"), "volume\n");
    assert_eq!(complete("volume create --split-k"), "--split-keys\n");
    assert_says(&bash("master completions zsh"), "#compdef master");
    assert_says(&bash("master completions fish"), "complete -c master");
    assert_says(&bash("master completions dos 2>&1; echo exit $?"), "exit 2");
}
