//! Reads settings from a file, which is TOML if its name ends in `.toml`, and otherwise JSON.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use config::{FileFormat, Format, Value, ValueKind};
use itertools::Itertools;
use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, Visitor};

use super::{CONFIG, Setting, cubefs};
use crate::base::text_file;

/// What a file asks for.
#[derive(Default)]
pub(super) struct File {
    pub(super) settings: Vec<Setting>,
    /// The origin of CubeFS's `authenticate` key, if that is on. The node must then have `--token-file`.
    pub(super) demand_for_token: Option<String>,
}

/// The keys of a file that have yet to be used.
pub(super) struct Keys<'a> {
    pub(super) path: &'a Path,
    pub(super) values: BTreeMap<String, Value>,
    /// The keys that the file has more than once. The JSON parser would silently keep the last value.
    repeated: Vec<String>,
}

pub(super) fn read(path: &Path, warnings: &mut Vec<String>) -> Result<File> {
    let is_toml = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"));
    let (format, name) =
        if is_toml { (FileFormat::Toml, "TOML") } else { (FileFormat::Json, "JSON") };
    let text = text_file::read(path)?;
    let values = format
        .parse(None, &text)
        .map_err(|error| anyhow!("it is not a table of settings in {name}: {error}"))?;
    let repeated = if is_toml {
        Vec::new()
    } else {
        serde_json::Deserializer::from_str(&text).deserialize_map(RepeatedKeys)?
    };
    let mut keys = Keys { path, values: values.into_iter().collect(), repeated };

    let mut file = cubefs::translate(&mut keys, warnings)?;
    for key in keys.values.keys().cloned().collect_vec() {
        file.settings.extend(keys.take(&key)?.map(|value| keys.setting(&key, &key, value)));
    }
    let names_a_file = file.settings.iter().any(|setting| setting.name == CONFIG);
    ensure!(!names_a_file, "the key {CONFIG:?} cannot name another file");
    Ok(file)
}

impl Keys<'_> {
    /// Removes a key, and returns its value as it would be typed in a flag, with commas between a
    /// list's items. Null counts as unset.
    pub(super) fn take(&mut self, key: &str) -> Result<Option<String>> {
        ensure!(!self.repeated.iter().any(|it| it == key), "the key {key:?} is there twice");
        let items = match self.values.remove(key) {
            None | Some(Value { kind: ValueKind::Nil, .. }) => return Ok(None),
            Some(Value { kind: ValueKind::Array(items), .. }) => items,
            Some(value) => vec![value],
        };
        let items = items.into_iter().map(Value::into_string);
        items.process_results(|mut items| Some(items.join(","))).ok().with_context(|| {
            format!("the key {key:?} must hold text, a number, true, false, or a list of those")
        })
    }

    pub(super) fn setting(&self, key: &str, name: &str, value: String) -> Setting {
        Setting::new(name, value, self.origin(key))
    }

    pub(super) fn origin(&self, key: &str) -> String {
        format!("the key {key:?} in {}", self.path.display())
    }
}

/// A serde visitor that lists the keys which a JSON object has more than once.
struct RepeatedKeys;

impl<'de> Visitor<'de> for RepeatedKeys {
    type Value = Vec<String>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a table of settings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Vec<String>, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry::<String, IgnoredAny>().transpose());
        entries.process_results(|entries| entries.map(|(key, _)| key).duplicates().collect())
    }
}
