//! The parameters of `createVol` that say how a volume keeps its keys, and how `getVol` shows them.

use serde_json::{Value, json};

use crate::http::parameters::{BadParameter, Parameters};
use crate::kv::{Engine, Layout, Shape};

const DEFAULT_PARTITIONS: u32 = 3;
const MAX_PARTITIONS: u32 = 100_000;

/// Also gives the number of partitions.
pub(super) fn parse(parameters: &Parameters) -> Result<(Shape, u32), BadParameter> {
    let partitions =
        parameters.number("dpCount", 1..=MAX_PARTITIONS)?.unwrap_or(DEFAULT_PARTITIONS);
    let layout = match (parameters.text("layout"), parameters.text("splitKeys")) {
        (None | Some("hash"), None) => Layout::Hash,
        (None | Some("hash"), Some(_)) => {
            return Err(BadParameter::new("splitKeys", "a hash volume has none"));
        }
        (Some(_), _) => return Err(BadParameter::new("layout", "this release has only hash")),
    };
    let engine = match parameters.text("engine") {
        None | Some("sled") => Engine::Sled,
        Some(_) => return Err(BadParameter::new("engine", "this release has only sled")),
    };
    Ok((Shape { layout, engine, ..Shape::default() }, partitions))
}

/// The keys that are added to a volume's own.
pub(super) fn describe(shape: &Shape) -> Vec<(&'static str, Value)> {
    let layout = match shape.layout {
        Layout::Hash => "hash",
    };
    let engine = match shape.engine {
        Engine::Sled => "sled",
    };
    vec![("Layout", json!(layout)), ("Engine", json!(engine))]
}
