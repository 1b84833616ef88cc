//! Expands `~` in every path of every command. A shell does not do so in a file, a variable in
//! quotes, or `--flag=~/path`.

use std::any::TypeId;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Command;
use clap::builder::{PathBufValueParser, TypedValueParser};

/// Makes every path argument of `command` and its subcommands go through [`expand`].
pub(super) fn expand_in_paths(command: Command) -> Command {
    command.mut_subcommands(expand_in_paths).mut_args(|arg| {
        if arg.get_value_parser().type_id() == TypeId::of::<PathBuf>() {
            arg.value_parser(PathBufValueParser::new().try_map(expand))
        } else {
            arg
        }
    })
}

/// Replaces a leading `~` with the home folder. It refuses `~name`, and a path that also exists
/// under a folder that is really called `~`.
pub(super) fn expand(path: PathBuf) -> Result<PathBuf> {
    if !path.as_os_str().as_encoded_bytes().starts_with(b"~") {
        return Ok(path);
    }
    let literal = Path::new(".").join(&path);
    let name = literal.display();
    let rest = path.strip_prefix("~").ok().with_context(|| {
        format!("only ~/ stands for a home folder: write the whole path, or {name} if it is here")
    })?;
    ensure!(
        !literal.exists(),
        "~ stands for the home folder, but there is also {name}: move that, or write its name so"
    );
    Ok(std::env::home_dir().context("there is no home folder for ~ to stand for")?.join(rest))
}
