//! Settings from a file: TOML if its name ends so, and otherwise JSON.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use config::{FileFormat, Format, Value, ValueKind};
use itertools::Itertools;

use super::{CONFIG, Setting, cubefs};
use crate::text_file;

/// The keys of a file that have yet to be used.
pub(super) struct Keys<'a> {
    pub(super) path: &'a Path,
    pub(super) values: BTreeMap<String, Value>,
}

pub(super) fn settings(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Setting>> {
    let is_toml = path.extension().is_some_and(|it| it.eq_ignore_ascii_case("toml"));
    let (format, name) =
        if is_toml { (FileFormat::Toml, "TOML") } else { (FileFormat::Json, "JSON") };
    let values = format
        .parse(None, &text_file::read(path)?)
        .map_err(|error| anyhow!("it is not a table of settings in {name}: {error}"))?;
    let mut keys = Keys { path, values: values.into_iter().collect() };
    ensure!(!keys.values.contains_key(CONFIG), "the key {CONFIG:?} cannot name another file");

    let mut settings = cubefs::translate(&mut keys, warnings)?;
    for key in keys.values.keys().cloned().collect_vec() {
        settings.extend(keys.take(&key)?.map(|value| keys.setting(&key, &key, value)));
    }
    Ok(settings)
}

impl Keys<'_> {
    /// A value as it would be typed, with commas between a list's items. Null and empty count as unset.
    pub(super) fn take(&mut self, key: &str) -> Result<Option<String>> {
        let items = match self.values.remove(key) {
            None | Some(Value { kind: ValueKind::Nil, .. }) => Vec::new(),
            Some(Value { kind: ValueKind::Array(items), .. }) => items,
            Some(value) => vec![value],
        };
        let items = items.into_iter().map(Value::into_string);
        let text = items.process_results(|mut items| items.join(",")).ok().with_context(|| {
            format!("the key {key:?} must hold text, a number, true, false, or a list of those")
        })?;
        Ok(Some(text).filter(|text| !text.is_empty()))
    }

    pub(super) fn setting(&self, key: &str, name: &str, value: String) -> Setting {
        Setting::new(name, value, format!("the key {key:?} in {}", self.path.display()))
    }
}
