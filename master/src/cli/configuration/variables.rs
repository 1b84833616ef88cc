//! Reads settings from `MASTER_*` environment variables.

use std::ffi::{OsStr, OsString};

use anyhow::{Result, anyhow};

use super::Setting;

const PREFIX: &str = "MASTER_";

/// The variables that the client commands read or set. A node may share their environment, so it does not
/// refuse these as unknown.
const FOR_CLIENTS: [&str; 4] =
    ["MASTER_ADDR", "MASTER_LOCK_TOKEN", "MASTER_TLS_CA", "MASTER_TOKEN_FILE"];

/// Whether a node would read the variable of this name.
pub(crate) fn is_setting(variable: &OsStr) -> bool {
    variable.to_string_lossy().starts_with(PREFIX)
}

/// Returns the names of the `variables` that only `serve` reads.
pub(crate) fn node_variables(
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> Vec<String> {
    let (serve, settings) = (super::serve_command(), settings(variables).unwrap_or_default());
    let names = settings.into_iter().filter(|it| it.arg(&serve).is_some()).map(|it| it.origin);
    names.filter(|name| !FOR_CLIENTS.contains(&name.as_str())).collect()
}

/// Turns each `MASTER_*` variable into a setting. It skips those that belong to the client commands
/// or to Kubernetes, unless they are also flags of `serve`.
pub(super) fn settings(
    variables: impl IntoIterator<Item = (OsString, OsString)>,
) -> Result<Vec<Setting>> {
    let (serve, mut settings) = (super::serve_command(), Vec::new());
    for (variable, value) in variables {
        let variable = variable.to_string_lossy();
        let Some(name) = variable.strip_prefix(PREFIX) else { continue };
        let value = value.to_str().ok_or_else(|| anyhow!("{variable} is not UTF-8"))?.trim();
        let setting = Setting::new(&name.to_ascii_lowercase(), value, variable.to_string());
        let is_foreign = FOR_CLIENTS.contains(&&*variable) || is_service_link(&variable, value);
        if !is_foreign || setting.arg(&serve).is_some() {
            settings.push(setting);
        }
    }
    Ok(settings)
}

/// Whether Kubernetes set this variable, as it does for a service named `master` or `master-…`.
fn is_service_link(variable: &str, value: &str) -> bool {
    let is_numbered = |rest: &str| rest.starts_with(|c: char| c.is_ascii_digit());
    variable.ends_with("_SERVICE_HOST")
        || variable.contains("_SERVICE_PORT")
        || variable.ends_with("_PORT") && value.contains("://")
        || variable.split("_PORT_").skip(1).any(is_numbered)
}
