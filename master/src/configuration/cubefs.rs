//! The config of a CubeFS master, in our terms. Our own keys may be mixed in.

use anyhow::{Context, Result, ensure};
use itertools::Itertools;

use super::Setting;
use super::file::Keys;

/// CubeFS needs both, and we have neither.
const TELLTALES: [&str; 2] = ["role", "walDir"];
const RENAMED: [(&str, &str); 3] =
    [("clusterName", "cluster-name"), ("walDir", "data-dir"), ("storeDir", "store-dir")];

/// If the file is CubeFS's, takes every key that is not also ours.
pub(super) fn translate(keys: &mut Keys, warnings: &mut Vec<String>) -> Result<Vec<Setting>> {
    if !TELLTALES.iter().any(|&key| keys.values.contains_key(key)) {
        return Ok(Vec::new());
    }
    if let Some(role) = keys.take("role")? {
        ensure!(
            role == "master",
            "the key \"role\" is {role:?}, and only a master's config is read"
        );
    }
    let mut settings = timing(keys)?;
    settings.extend(address(keys)?);
    for (key, name) in RENAMED {
        settings.extend(keys.take(key)?.map(|value| keys.setting(key, name, value)));
    }

    let serve = super::serve_command();
    let is_ours = |key: &str| Setting::new(key, "", String::new()).arg(&serve).is_some();
    let unused =
        keys.values.extract_if(.., |key, _| !is_ours(key)).map(|(key, _)| key).collect_vec();
    if !unused.is_empty() {
        warnings.push(format!("{} has keys that are not used: {unused:?}", keys.path.display()));
    }
    Ok(settings)
}

/// CubeFS's `listen` is only a port. The host is `ip`, or else this node's among the peers.
fn address(keys: &mut Keys) -> Result<Option<Setting>> {
    let ip = keys.take("ip")?;
    let Some(listen) = keys.take("listen")? else { return Ok(None) };
    if listen.contains(':') {
        return Ok(Some(keys.setting("listen", "listen", listen)));
    }
    let port: u16 = listen.parse().with_context(|| format!("the key \"listen\" is {listen:?}"))?;
    let host = ip.or_else(|| own_host(keys));
    let host =
        host.context("it needs the key \"ip\", or this node's \"id\" among its \"peers\"")?;
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let address = if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    Ok(Some(keys.setting("listen", "listen", address)))
}

fn own_host(keys: &Keys) -> Option<String> {
    let (id, peers) = (keys.values.get("id")?, keys.values.get("peers")?.to_string());
    let address = peers.split(',').find_map(|peer| peer.trim().strip_prefix(&format!("{id}:")))?;
    Some(address.rsplit_once(':')?.0.to_owned())
}

/// If either key is given, the timing is what CubeFS would make of it.
fn timing(keys: &mut Keys) -> Result<Vec<Setting>> {
    let mut number = |key| {
        let parse =
            |text: String| text.parse().with_context(|| format!("the key {key:?} is {text:?}"));
        keys.take(key)?.map(parse).transpose()
    };
    let (tick_ms, ticks): (Option<u32>, Option<u32>) =
        (number("tickInterval")?, number("electionTick")?);
    if tick_ms.or(ticks).is_none() {
        return Ok(Vec::new());
    }
    let tick_ms = u64::from(tick_ms.filter(|&tick_ms| tick_ms > 300).unwrap_or(500));
    let timeout_ms = tick_ms * u64::from(ticks.filter(|&ticks| ticks > 3).unwrap_or(5));
    Ok(vec![
        keys.setting("tickInterval", "heartbeat", format!("{tick_ms}ms")),
        keys.setting("electionTick", "election-timeout", format!("{timeout_ms}ms")),
    ])
}
