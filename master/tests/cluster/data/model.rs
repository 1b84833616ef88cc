//! Random requests to every layout and engine agree with a plain ordered map, while nodes are
//! killed, fall behind the log and catch up through snapshots.

use std::collections::BTreeMap;
use std::thread;

use fastrand::Rng;
use itertools::Itertools;
use serde_json::{Value, json};

use super::{Volume, base64, escape, get, put};
use crate::harness::{Client, Cluster, Reply, wait_for, wait_until};

const SEED: u64 = 1;
const SHAPES: [(&str, &str); 4] = [
    ("hash-disk", "dpCount=4"),
    ("hash-memory", "dpCount=4&engine=memory"),
    ("range-disk", "layout=range&splitKeys=b,c%2B,%7Bt%7D"),
    ("range-memory", "layout=range&splitKeys=b,c%2B,%7Bt%7D&engine=memory"),
];
const LETTERS: [&str; 7] = ["a", "b", "c", "+", "/", " ", "é"];
/// Keys that start with this tag share a partition, in either layout.
const TAG: &str = "{t}";

/// One volume, and what it should hold.
struct Trial {
    volume: Volume,
    /// Each key's value, in base64, and its version.
    map: BTreeMap<String, (String, u64)>,
    /// The highest version that each key has had.
    highest: BTreeMap<String, u64>,
    random: Rng,
}

impl Trial {
    fn key(&mut self, tag: &str) -> String {
        let letters = (0..self.random.usize(1..=2)).map(|_| self.random.choice(LETTERS).unwrap());
        [tag].into_iter().chain(letters).collect()
    }

    fn any_key(&mut self) -> String {
        let tag = if self.random.u8(..4) == 0 { TAG } else { "" };
        self.key(tag)
    }

    fn operation(&mut self, key: String, end: String) -> Value {
        let mut op = match self.random.u8(..20) {
            0 => return json!({ "op": "delete_range", "start": key, "end": end }),
            1..4 => json!({ "op": "delete", "key": key }),
            4..7 => get(&key),
            7 => put(&key, vec![self.random.u8(..); self.random.usize(..20_000)]),
            _ => put(&key, vec![self.random.u8(..); self.random.usize(..300)]),
        };
        match self.random.u8(..12) {
            0 => op["if_absent"] = true.into(),
            1 => op["if_version"] = self.highest.get(&key).copied().unwrap_or_default().into(),
            _ => {}
        }
        op
    }

    /// Repeats a request, through any nodes, until all of it is known to have been carried out once.
    fn send(
        &mut self,
        nodes: &[Client],
        line: (&str, &str),
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Reply {
        let key = self.random.u128(..).to_string();
        let headers = [headers, &[("Idempotency-Key", &key)]].concat();
        let path = self.volume.path(line.1);
        wait_for(&path, || {
            let reply =
                self.random.choice(nodes).unwrap().try_send(line.0, &path, &headers, body)?;
            let is_open = |status| matches!(status, 503 | 504);
            let parts =
                if line.1 == "batch" { reply.json()["results"].take() } else { Value::Null };
            let mut parts = parts.as_array().into_iter().flatten();
            let has_open_part = parts.any(|part| is_open(part["status"].as_u64().unwrap()));
            (!is_open(reply.status.into()) && !has_open_part).then_some(reply)
        })
    }

    /// Carries an operation out on the map, and gives its result. A put takes `version`.
    fn expect(&mut self, op: &Value, version: u64) -> Value {
        let text = |field: &str| op[field].as_str().unwrap().to_owned();
        if op["op"] == "delete_range" {
            let range = text("start")..text("end");
            let deleted = self.map.extract_if(.., |key, _| range.contains(key)).count();
            return json!({ "status": 200, "deleted": deleted });
        }
        let (key, wanted) = (text("key"), op["if_version"].as_u64());
        let current = self.map.get(&key).cloned();
        if op["if_absent"] == true && current.is_some()
            || wanted.is_some() && wanted != current.as_ref().map(|(_, version)| *version)
        {
            return json!({ "status": 412 });
        }
        match (text("op").as_str(), current) {
            ("put", _) => {
                let before = self.highest.insert(key.clone(), version);
                assert!(before < Some(version), "{key}: version {version} follows {before:?}");
                self.map.insert(key, (text("value"), version));
                json!({ "status": 200, "version": version })
            }
            (_, None) => json!({ "status": 404 }),
            ("get", Some((value, version))) => {
                json!({ "status": 200, "value": value, "version": version })
            }
            _ => {
                self.map.remove(&key);
                json!({ "status": 200 })
            }
        }
    }

    fn check(&mut self, op: &Value, mut result: Value) {
        result.as_object_mut().unwrap().retain(|field, _| !matches!(&**field, "error" | "message"));
        let expected = self.expect(op, result["version"].as_u64().unwrap_or_default());
        assert_eq!(result, expected, "{}, seed {SEED}: {op}", self.volume.name);
    }

    fn single(&mut self, nodes: &[Client]) {
        let key = self.any_key();
        let (path, value) = (format!("keys/{}", escape(&key)), self.random.u64(..).to_string());
        let (method, op) = match self.random.u8(..4) {
            0 => ("DELETE", json!({ "op": "delete", "key": key })),
            1 => ("GET", get(&key)),
            _ => ("PUT", put(&key, &value)),
        };
        let reply = self.send(nodes, (method, &path), &[], value.as_bytes());
        let mut result = json!({ "status": reply.status });
        if reply.headers.contains_key("etag") {
            result["version"] = reply.version().into();
        }
        if (method, reply.status) == ("GET", 200) {
            result["value"] = base64(&reply.body).into();
        }
        self.check(&op, result);
    }

    fn batch(&mut self, nodes: &[Client], is_atomic: bool) {
        let is_tagged = is_atomic && self.random.bool();
        let draw = |trial: &mut Self| {
            let [key, end] =
                [(); 2].map(|()| if is_tagged { trial.key(TAG) } else { trial.any_key() });
            trial.operation(key, end)
        };
        let ops = (0..self.random.usize(1..12)).map(|_| draw(self)).collect_vec();
        let body = json!({ "atomic": is_atomic, "ops": ops }).to_string();
        let reply = self.send(nodes, ("POST", "batch"), &[], body.as_bytes());
        if is_atomic && reply.status == 412 {
            let before = (self.map.clone(), self.highest.clone());
            let mut unused_versions = 1 << 60..;
            let mut fails = |op| self.expect(op, unused_versions.next().unwrap())["status"] == 412;
            // A batch that spans partitions names the first failure in any one of them.
            let culprits =
                ops.iter().positions(&mut fails).take(if is_tagged { 1 } else { ops.len() });
            let is_named = |at| reply.text().contains(&format!("ops[{at}]"));
            assert!(culprits.collect_vec().into_iter().any(is_named), "{}", reply.text());
            (self.map, self.highest) = before;
            return;
        }
        assert_eq!(reply.status, 200, "{}", reply.text());
        for (op, result) in ops.iter().zip_eq(reply.json()["results"].as_array().unwrap()) {
            assert!(!is_atomic || result["status"] != 412);
            self.check(op, result.clone());
        }
    }

    fn items(&self, is_wanted: impl Fn(&str) -> bool) -> Vec<Value> {
        let wanted = self.map.iter().filter(|(key, _)| is_wanted(key));
        wanted
            .map(
                |(key, (value, version))| json!({ "key": key, "value": value, "version": version }),
            )
            .collect()
    }

    fn scan(&mut self, nodes: &[Client]) {
        let prefix = self.random.choice(["", "", "", "a", "c", "é", TAG]).unwrap();
        let [start, end] =
            [(); 2].map(|()| Some(self.any_key()).filter(|_| self.random.u8(..3) == 0));
        let (start, end) = (start.unwrap_or_default(), end.unwrap_or_default());
        let (limit, reverse) = (self.random.usize(1..30), self.random.bool());
        let mut expected = self.items(|key| {
            key.starts_with(prefix)
                && key >= start.as_str()
                && (end.is_empty() || key < end.as_str())
        });
        if reverse {
            expected.reverse();
        }
        let [prefix, start, end] = [prefix, &start, &end].map(escape);
        let query =
            format!("keys?prefix={prefix}&start={start}&end={end}&limit={limit}&reverse={reverse}");
        let (mut cursor, mut rest) = (String::new(), &expected[..]);
        loop {
            let page =
                self.send(nodes, ("GET", &format!("{query}&cursor={cursor}")), &[], &[]).json();
            let due = rest.split_off(..limit.min(rest.len())).unwrap();
            assert_eq!(page["items"], json!(due), "{}, seed {SEED}: {query}", self.volume.name);
            assert_eq!(page["cursor"].is_null(), rest.is_empty());
            match page["cursor"].as_str() {
                Some(next) => cursor = next.to_owned(),
                None => return,
            }
        }
    }

    fn run(&mut self, nodes: &[Client]) {
        for _ in 0..40 {
            match self.random.u8(..10) {
                0..3 => self.single(nodes),
                3..6 => self.batch(nodes, false),
                6..8 => self.batch(nodes, true),
                _ => self.scan(nodes),
            }
        }
    }
}

#[test]
fn random_requests_agree_with_an_ordered_map_on_every_layout_and_engine() {
    let mut cluster = Cluster::start_with(3, &["--compact-after", "1024"]);
    let mut random = Rng::with_seed(SEED);
    let mut trials = SHAPES.map(|(name, settings)| Trial {
        volume: Volume::create(&cluster.node(1), name, settings),
        map: BTreeMap::new(),
        highest: BTreeMap::new(),
        random: random.fork(),
    });
    let mut restores = 0.0;
    for absent in 1..=3 {
        cluster.kill([absent]);
        let nodes = (1..=3).filter(|&id| id != absent).map(|id| cluster.node(id)).collect_vec();
        thread::scope(|scope| {
            trials.iter_mut().for_each(|trial| _ = scope.spawn(|| trial.run(&nodes)))
        });
        if absent == 2 {
            cluster.kill([1, 3]);
            cluster.restart(1..=3);
        } else {
            cluster.restart([absent]);
        }
        for (trial, node) in trials.iter().cartesian_product(cluster.nodes()) {
            let (own_copy, expected) = (trial.volume.through(&node), json!(trial.items(|_| true)));
            wait_until("a replica to agree", || own_copy.scan("consistency=stale") == expected);
        }
        // A memory replica also restores its own snapshot as it starts. On disk only a peer's counts.
        let series = "master_snapshots_restored_total{machine=\"keys\",engine=\"disk\"}";
        restores += cluster.node(absent).metric(series).unwrap_or_default();
    }
    assert!(restores > 0.0);
}
