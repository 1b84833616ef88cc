//! The parameters of `createVol` that say how a volume keeps its keys, and how `getVol` shows them.

use serde_json::{Value, json};

use crate::admin::MAX_PARTITIONS;
use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::{Engine, Layout, Shape};

const DEFAULT_PARTITIONS: u32 = 3;

/// Also gives the number of partitions.
pub(super) fn parse(parameters: &Parameters) -> Result<(Shape, u32), BadParameter> {
    let asked = parameters.number("dpCount", 1..=MAX_PARTITIONS)?;
    let (layout, partitions) = match (parameters.text("layout"), parameters.text("splitKeys")) {
        (None | Some("hash"), None) => (Layout::Hash, asked.unwrap_or(DEFAULT_PARTITIONS)),
        (None | Some("hash"), Some(_)) => {
            return Err(BadParameter::new("splitKeys", "only layout=range takes them"));
        }
        (Some("range"), list) => {
            let splits = list.map_or(Ok(Vec::new()), split_keys)?;
            let partitions = splits.len() as u32 + 1;
            if asked.is_some_and(|asked| asked != partitions) {
                let problem = format!("splitKeys make it {partitions}, so leave it out");
                return Err(BadParameter::new("dpCount", problem));
            }
            (Layout::Range(splits), partitions)
        }
        (Some(_), _) => return Err(BadParameter::new("layout", "it must be hash or range")),
    };
    let engine = match parameters.text("engine") {
        None | Some("sled") => Engine::Sled,
        Some("memory") => Engine::Memory,
        Some(_) => return Err(BadParameter::new("engine", "it must be sled or memory")),
    };
    Ok((Shape { layout, engine, ..Shape::default() }, partitions))
}

fn split_keys(list: &str) -> Result<Vec<String>, BadParameter> {
    let keys: Vec<_> = list.split(',').map(str::to_owned).collect();
    Layout::check_splits(&keys).map_err(|problem| BadParameter::new("splitKeys", problem))?;
    Ok(keys)
}

/// The keys that are added to a volume's own.
pub(super) fn describe(shape: &Shape) -> Vec<(&'static str, Value)> {
    let mut keys = match &shape.layout {
        Layout::Hash => vec![("Layout", json!("hash"))],
        Layout::Range(splits) => vec![("Layout", json!("range")), ("SplitKeys", json!(splits))],
    };
    let engine = match shape.engine {
        Engine::Sled => "sled",
        Engine::Memory => "memory",
    };
    keys.push(("Engine", json!(engine)));
    keys
}
