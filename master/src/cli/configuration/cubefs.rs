//! Translates the config file of a CubeFS master into our settings.
//!
//! Our own keys may be mixed in, also in CubeFS's spelling, such as `tokenFile`. CubeFS has many
//! keys for features that we lack, so an unknown key is only a warning. But one that seems to be
//! about security or membership is refused, because without it the node might start open to anyone,
//! or as a cluster of its own.

use anyhow::{Context, Result, bail, ensure};
use config::{Value, ValueKind};
use itertools::Itertools;

use super::file::{File, Keys};
use super::{CRITICAL, Setting};

/// The keys that mark a file as CubeFS's. CubeFS needs both, and we have neither.
const TELLTALES: [&str; 2] = ["role", "walDir"];
/// A key that contains one of these words is taken to be about security or membership.
const CRITICAL_WORDS: [&str; 14] = [
    "auth",
    "cert",
    "encrypt",
    "https",
    "join",
    "members",
    "passw",
    "peer",
    "privatekey",
    "secret",
    "secur",
    "ssl",
    "tls",
    "token",
];
/// Keys with this prefix say how to reach CubeFS's authnode, and are not refused. CubeFS's stock
/// configs have them, and they protect nothing unless `authenticate` is on.
const AUTHNODE_PREFIX: &str = "authnode";

/// If the file is CubeFS's, takes all its keys out of `keys` and returns their settings. For any
/// other file it takes nothing.
pub(super) fn translate(keys: &mut Keys, warnings: &mut Vec<String>) -> Result<File> {
    if !TELLTALES.iter().any(|&key| keys.values.contains_key(key)) {
        return Ok(File::default());
    }
    if let Some(role) = take_given(keys, "role")? {
        ensure!(
            role == "master",
            "the key \"role\" is {role:?}, and only a master's config is read"
        );
    }
    let mut file = File { settings: timing(keys)?, demand_for_token: None };
    file.settings.extend(address(keys)?);

    let (serve, mut unused) = (super::serve_command(), Vec::new());
    let flags = serve.get_arguments().filter_map(|arg| arg.get_long()).collect_vec();
    for (key, value) in keys.values.clone() {
        let folded = fold(&key);
        let own = flags.iter().copied().find(|flag| fold(flag) == folded);
        if let Some(flag) = own.or((folded == "waldir").then_some("data-dir")) {
            file.settings.extend(keys.take(&key)?.map(|value| keys.setting(&key, flag, value)));
        } else if folded == "authenticate" {
            keys.take(&key)?;
            if !is_off(&value) {
                file.demand_for_token = Some(keys.origin(&key));
            }
        } else if seems_critical(&folded) && !is_off(&value) {
            let nearest = CRITICAL.iter().min_by_key(|flag| distance(&folded, flag));
            bail!(
                "the key {key:?} seems to be about security or membership, and is not a setting \
                 (the nearest is --{}): correct it, or remove it",
                nearest.expect("the list is not empty")
            );
        } else {
            keys.values.remove(&key);
            unused.push(key);
        }
    }
    if !unused.is_empty() {
        warnings.push(format!("{} has keys that are not used: {unused:?}", keys.path.display()));
    }
    Ok(file)
}

/// Reduces a key to lower-case letters and digits, so `tokenFile`, `token_file` and `Token-File` match.
fn fold(key: &str) -> String {
    key.chars().filter(char::is_ascii_alphanumeric).map(|c| c.to_ascii_lowercase()).collect()
}

/// Counts the typing mistakes between a folded key and a flag.
fn distance(folded: &str, flag: &str) -> usize {
    strsim::osa_distance(folded, &fold(flag))
}

/// Whether an unknown key seems to be about security or membership, by its words or as a misspelt flag.
fn seems_critical(folded: &str) -> bool {
    let has_word = CRITICAL_WORDS.iter().any(|word| folded.contains(word));
    let is_misspelt = CRITICAL.iter().any(|flag| distance(folded, flag) <= flag.len() / 4);
    (has_word || is_misspelt) && !folded.starts_with(AUTHNODE_PREFIX)
}

/// Whether the value turns its feature off, so that ignoring the key is the same as obeying it.
fn is_off(value: &Value) -> bool {
    matches!(value.kind, ValueKind::Nil)
        || ["", "false", "0"].contains(&value.to_string().to_ascii_lowercase().as_str())
}

/// Takes a key's value. As in CubeFS, an empty value counts as absent.
fn take_given(keys: &mut Keys, key: &str) -> Result<Option<String>> {
    Ok(keys.take(key)?.filter(|value| !value.is_empty()))
}

/// Works out `--listen`. CubeFS's `listen` is only a port, so the host comes from `ip`, or else
/// from this node's entry in `peers`.
fn address(keys: &mut Keys) -> Result<Option<Setting>> {
    let Some(listen) = take_given(keys, "listen")? else { return Ok(None) };
    if listen.contains(':') {
        return Ok(Some(keys.setting("listen", "listen", listen)));
    }
    let port: u16 = listen.parse().with_context(|| format!("the key \"listen\" is {listen:?}"))?;
    let host = take_given(keys, "ip")?.or_else(|| own_host(keys));
    let host =
        host.context("it needs the key \"ip\", or this node's \"id\" among its \"peers\"")?;
    let is_bare_ipv6 = host.contains(':') && !host.starts_with('[');
    let address = if is_bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") };
    Ok(Some(keys.setting("listen", "listen", address)))
}

fn own_host(keys: &Keys) -> Option<String> {
    let value = |name| Some(keys.values.iter().find(|(key, _)| fold(key) == name)?.1.to_string());
    let (id, peers) = (value("id")?, value("peers")?);
    let address = peers.split(',').find_map(|peer| peer.trim().strip_prefix(&format!("{id}:")))?;
    Some(address.rsplit_once(':')?.0.to_owned())
}

/// Works out the heartbeat and the election timeout from `tickInterval` and `electionTick`. If either
/// key is given, both settings are what CubeFS would use, with its defaults for values that are too low.
fn timing(keys: &mut Keys) -> Result<Vec<Setting>> {
    let mut number = |key| {
        let parse =
            |text: String| text.parse().with_context(|| format!("the key {key:?} is {text:?}"));
        take_given(keys, key)?.map(parse).transpose()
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
