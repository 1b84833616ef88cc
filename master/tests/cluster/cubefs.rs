//! Replays what CubeFS's `cfs-cli` 3.5.3 was recorded sending, and checks that it could decode each reply.
//!
//! `requests.txt` has each command and then its requests; only names and addresses were replaced.
//! `types.json` has, for each route, the keys of our reply and the Go type that the client decodes each
//! into. A key that it has no field for is `ignored`, and `*` stands for any key of a map.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::harness::Cluster;

const REQUESTS: &str = include_str!("cubefs/requests.txt");
const TYPES: &str = include_str!("cubefs/types.json");
/// `cfs-cli` sends these headers, though the last one only with `volume info -d`.
const HEADERS: [(&str, &str); 5] = [
    ("User-Agent", "cubefs-sdk/ (commit )"),
    ("Connection", "close"),
    ("Content-Type", "application/json"),
    ("Accept-Encoding", "gzip"),
    ("X-Cfs-Accept-Encoding", "gzip"),
];

/// The places where `value` does not fit `shape`.
fn misfits(shape: &Value, value: &Value, path: &str) -> Vec<String> {
    match (shape, value) {
        (Value::String(name), _) if is_of_type(name, value) => Vec::new(),
        (Value::Array(shape), Value::Array(items)) if shape.is_empty() == items.is_empty() => {
            items.iter().flat_map(|item| misfits(&shape[0], item, path)).collect()
        }
        (Value::Object(fields), Value::Object(_)) => {
            let named = fields.keys().filter(|key| *key != "*");
            let keys = named.chain(value.as_object().unwrap().keys()).unique();
            let check = |key: &String| match (fields.get(key).or(fields.get("*")), value.get(key)) {
                (Some(shape), Some(value)) => misfits(shape, value, &format!("{path}.{key}")),
                (None, _) => vec![format!("{path}.{key} has no known type")],
                (_, None) => vec![format!("{path}.{key} is missing")],
            };
            keys.flat_map(check).collect()
        }
        _ => vec![format!("{path} is {value}, not {shape}")],
    }
}

fn is_of_type(name: &str, value: &Value) -> bool {
    match name {
        "ignored" => true,
        // Go leaves a null field at zero. Only a null struct makes the client panic.
        _ if value.is_null() => true,
        "bool" => value.is_boolean(),
        "string" => value.is_string(),
        "time" => value.as_str().is_some_and(|time| humantime::parse_rfc3339(time).is_ok()),
        "float64" => value.is_number(),
        "int8" => value.as_i64().is_some_and(|number| i8::try_from(number).is_ok()),
        "int" | "int64" => value.is_i64(),
        "uint8" => value.as_u64().is_some_and(|number| u8::try_from(number).is_ok()),
        "uint32" => value.as_u64().is_some_and(|number| u32::try_from(number).is_ok()),
        "uint64" => value.is_u64(),
        _ => panic!("{name} is no Go type that this test knows"),
    }
}

#[test]
fn the_type_check_names_each_value_that_go_would_not_decode() {
    let shape = json!({ "A": ["uint8"], "B": { "*": "string" }, "C": { "D": "bool" }, "E": "int" });
    let value = json!({ "A": [1, 256], "B": { "x": 1 }, "C": null, "F": 0 });
    let expected = [
        r#".A is 256, not "uint8""#,
        r#".B.x is 1, not "string""#,
        r#".C is null, not {"D":"bool"}"#,
        ".E is missing",
        ".F has no known type",
    ];
    assert_eq!(misfits(&shape, &value, ""), expected);
}

#[test]
fn every_request_of_cfs_cli_succeeds_with_a_reply_that_it_can_decode() {
    let (cluster, types) = (Cluster::start(3), serde_json::from_str::<Value>(TYPES).unwrap());
    let requests = REQUESTS.replace("{address}", &cluster.address(1));
    let requests = requests.lines().filter(|line| !line.is_empty() && !line.starts_with("cfs-cli"));
    for (line, node) in requests.zip(cluster.nodes().iter().cycle()) {
        let (method, rest) = line.split_once(' ').unwrap();
        let (target, body) = rest.split_once(' ').unwrap_or((rest, ""));
        let reply = node.send(method, target, &HEADERS, body.as_bytes());
        let mut envelope = reply.json();
        // A busy machine may hold a node up, and the reply then names it in a key that Go passes over.
        if let Some(data) = envelope["data"].as_object_mut() {
            data.remove("unconfirmed_nodes");
        }
        assert_eq!((reply.status, &envelope["code"]), (200, &json!(0)), "{line}: {envelope}");
        let route = target.split('?').next().unwrap();
        assert_eq!(misfits(&types[route], &envelope["data"], route), [""; 0]);
    }
    cluster.node(1).assert_refuses("/admin/getVol?name=orders", 7, "vol not exists");
}

#[test]
fn the_extra_parameters_that_cfs_cli_sends_to_move_replicas_are_accepted() {
    let cluster = Cluster::start(1);
    let (node, address) = (cluster.node(1), cluster.address(1));
    node.create_volume("vol", 1);
    for (request, code, cause) in [
        ("/dataNode/decommission?count=0&raftForceDel=false&weight=2", 25, ""),
        (
            "/dataPartition/decommission?raftForceDel=false&weight=2&decommissionType=1&id=2",
            23,
            "no other node",
        ),
        ("/dataReplica/add?id=2", 1, "already"),
        ("/dataReplica/delete?id=2&raftForceDel=false", 32, "must keep"),
    ] {
        node.assert_refuses(&format!("{request}&clientIDKey=&addr={address}"), code, cause);
    }
}
