//! Parses the command line, and merges the three sources of settings for `master serve`: flags beat
//! `MASTER_*` variables, which beat the file.
//!
//! `variables.rs` and `file.rs` each give a list of [`Setting`]s, and `cubefs.rs` translates a file
//! that was written for a CubeFS master. [`load`] turns each setting into the flag of the same
//! name, and adds it to the command line unless a stronger source has set that flag or one that
//! conflicts with it. Clap then parses the whole line, so [`ServeOptions`] alone says what settings
//! there are. `home.rs` expands `~` in paths.

mod cubefs;
mod file;
mod home;
#[cfg(test)]
mod tests;
mod variables;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Args, CommandFactory, FromArgMatches};
use itertools::Itertools;

use super::arguments::{Command, ServeOptions};
pub(crate) use variables::{is_setting, node_variables};

/// The setting that names the file.
const CONFIG: &str = "config";
/// The settings without which a node is open to anyone, or founds a cluster of its own. An empty
/// value for one of them is most often a template's variable that was never set, and is refused.
const CRITICAL: [&str; 10] = [
    CONFIG,
    "peers",
    "join",
    "secret-file",
    "token-file",
    "peer-ca",
    "peer-cert",
    "peer-key",
    "tls-cert",
    "tls-key",
];

/// One variable, or one key of the file.
#[derive(Debug)]
struct Setting {
    /// The flag's name, without its dashes in front.
    name: String,
    /// The value as it would be typed. It may be empty.
    value: String,
    /// Where the operator wrote the setting, for error messages.
    origin: String,
}

/// Parses the command line, and for `serve` the variables and the file as well. Warnings are added
/// to `warnings` and not logged, because the log's format is itself a setting.
pub(crate) fn load(
    mut arguments: Vec<OsString>,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
    warnings: &mut Vec<String>,
) -> Result<Command, clap::Error> {
    let mut command = home::expand_in_paths(Command::command());
    let partial = command.clone().ignore_errors(true).try_get_matches_from(&arguments)?;
    if let Some(flags) = partial.subcommand_matches("serve") {
        let further = further_flags(flags, variables, warnings)
            .map_err(|error| clap::Error::raw(ErrorKind::InvalidValue, format!("{error:#}\n")))?;
        arguments.extend(further.into_iter().map(OsString::from));
    }
    let matches = command.try_get_matches_from_mut(arguments)?;
    Command::from_arg_matches(&matches).map_err(|error| error.format(&mut command))
}

/// Returns the flags that the variables and the file add to the `flags` of the command line.
fn further_flags(
    flags: &ArgMatches,
    variables: impl IntoIterator<Item = (OsString, OsString)>,
    warnings: &mut Vec<String>,
) -> Result<Vec<String>> {
    let variables = variables::settings(variables)?;
    let named = variables.iter().find(|it| it.name == CONFIG && !it.value.is_empty());
    let path = match flags.get_one::<PathBuf>(CONFIG) {
        Some(path) => Some(path.clone()),
        None => named.map(|it| home::expand(it.value.clone().into())).transpose()?,
    };
    let read = |path: PathBuf| file::read(&path, warnings).context(path.display().to_string());
    let file = path.map(read).transpose()?.unwrap_or_default();

    let serve = serve_command();
    let is_given =
        |arg: &&Arg| flags.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine);
    let mut settled: Vec<&Arg> = serve.get_arguments().filter(is_given).collect();
    let rules_out = |one: &Arg, other: &Arg| serve.get_arg_conflicts_with(one).contains(&other);
    let is_among = |arg: &Arg, settled: &[&Arg]| {
        settled.iter().any(|&it| it == arg || rules_out(it, arg) || rules_out(arg, it))
    };
    let (mut further, mut empty) = (Vec::new(), Vec::new());
    for source in [variables, file.settings] {
        let (blank, given): (Vec<_>, Vec<_>) =
            source.into_iter().partition(|it| it.value.is_empty());
        empty.extend(blank.into_iter().filter(|it| CRITICAL.contains(&it.name.as_str())));
        if let Some([one, other]) =
            given.iter().array_combinations().find(|[a, b]| a.name == b.name)
        {
            bail!("{} and {} are the same setting: keep one", one.origin, other.origin);
        }
        let stronger = settled.clone();
        for setting in given {
            let arg = setting.find(&serve)?;
            if !is_among(arg, &stronger) {
                further.extend(setting.flag(arg).with_context(|| setting.origin.clone())?);
                settled.push(arg);
            }
        }
    }
    for setting in empty {
        let origin = &setting.origin;
        ensure!(
            is_among(setting.find(&serve)?, &settled),
            "{origin} is empty: give it a value, or remove it if the node is to run without --{}",
            setting.name
        );
    }
    if let Some(origin) = file.demand_for_token {
        ensure!(
            settled.iter().any(|arg| arg.get_long() == Some("token-file")),
            "{origin} asks for CubeFS's authnode, and here tokens do its job: add --token-file"
        );
    }
    Ok(further)
}

/// Builds a parser for the flags of `serve` alone.
fn serve_command() -> clap::Command {
    let command = ServeOptions::augment_args(clap::Command::new("serve").no_binary_name(true));
    home::expand_in_paths(command)
}

impl Setting {
    fn new(name: &str, value: impl Into<String>, origin: String) -> Self {
        Self { name: name.replace('_', "-"), value: value.into(), origin }
    }

    fn arg<'a>(&self, serve: &'a clap::Command) -> Option<&'a Arg> {
        serve.get_arguments().find(|arg| arg.get_long() == Some(&self.name))
    }

    /// Finds the flag of this setting, or fails with the nearest flag's name as a hint.
    fn find<'a>(&self, serve: &'a clap::Command) -> Result<&'a Arg> {
        self.arg(serve).ok_or_else(|| {
            let refusal = serve_command().try_get_matches_from([format!("--{}", self.name)]).err();
            let similar = refusal.as_ref().and_then(|it| it.get(ContextKind::SuggestedArg));
            let hint = similar.map(|flag| format!(" (the nearest is {flag})")).unwrap_or_default();
            anyhow!("{} is not a setting{hint}", self.origin)
        })
    }

    /// Writes the setting as a flag, or returns `None` for a switch that is off. The value is
    /// checked here, so that the error can name the variable or key that it came from.
    fn flag(&self, arg: &Arg) -> Result<Option<String>> {
        let Self { name, value, .. } = self;
        if !arg.get_action().takes_values() {
            return match value.to_ascii_lowercase().as_str() {
                "true" | "1" => Ok(Some(format!("--{name}"))),
                "false" | "0" => Ok(None),
                _ => bail!("{value:?} is neither true nor false"),
            };
        }
        let flag = format!("--{name}={value}");
        match serve_command().try_get_matches_from([&flag]) {
            Err(error) if error.kind() != ErrorKind::MissingRequiredArgument => {
                let text = error.to_string();
                let cause = text.trim_start_matches("error: ").split("\n\n").next();
                bail!("{}", cause.unwrap_or_default())
            }
            _ => Ok(Some(flag)),
        }
    }
}
