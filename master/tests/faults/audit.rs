//! The end of a run: the cluster must be whole again, and its replicas must agree.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use raftstore_api::data::{ScanItem, ScanPage};

use crate::clients::VOLUMES;
use crate::harness::{Client, runs_its_replicas, wait_for};
use crate::history::{Event, History, Item, Key, Step, Value};
use crate::network::{HOSTS, Host, address};

type Contents = BTreeMap<Key, Item>;

/// Only a run that fails waits this long.
const PATIENCE: Duration = Duration::from_secs(120);

/// Ends each key's history with a read, which every replica must come to agree with.
pub(crate) fn read_everything(history: &mut History, started: Instant) {
    eventually(is_whole);
    let (host, called) = (HOSTS[0], started.elapsed());
    let contents = wait_for("a scan", || scan(host, "linearizable"));
    let returned = started.elapsed();
    for host in HOSTS {
        eventually(|| agrees(host, &contents));
    }
    println!("replicas: all agree on {} keys", contents.len());

    for key in contents.keys() {
        assert!(history.0.contains_key(key), "nobody wrote {key:?}");
    }
    for (key, events) in &mut history.0 {
        events.push(Event { called, returned, host, step: Step::Read(contents.get(key).copied()) });
    }
}

fn eventually(check: impl Fn() -> Result<(), String>) {
    let started = Instant::now();
    while let Err(complaint) = check() {
        assert!(started.elapsed() < PATIENCE, "{complaint}");
        std::thread::sleep(Duration::from_millis(200));
    }
}

/// Each node must run just the replicas that are placed on it. A stale read of one that it lacked
/// would go to the leader, and so agree.
fn is_whole() -> Result<(), String> {
    let status = Client::new(address(HOSTS[0])).status();
    let is_whole =
        status.healthy && status.moving == 0 && status.nodes.iter().all(runs_its_replicas);
    is_whole.then_some(()).ok_or_else(|| format!("the cluster has not recovered: {status:#?}"))
}

fn agrees(host: Host, contents: &Contents) -> Result<(), String> {
    let own = scan(host, "stale").ok_or_else(|| format!("node {host} cannot be scanned"))?;
    match own.keys().chain(contents.keys()).find(|key| own.get(key) != contents.get(key)) {
        Some(key) => Err(format!(
            "for {key:?} node {host} has {:?}, and the leader {:?}",
            own.get(key),
            contents.get(key)
        )),
        None => Ok(()),
    }
}

fn scan(host: Host, consistency: &str) -> Option<Contents> {
    let (node, mut contents) = (Client::new(address(host)), Contents::new());
    for volume in VOLUMES {
        let first = format!("/v1/volumes/{volume}/keys?consistency={consistency}");
        let mut next = Some(first.clone());
        while let Some(path) = next {
            let page: ScanPage = Some(node.get(&path)).filter(|reply| reply.status != 503)?.parse();
            for ScanItem { key: name, value, version, .. } in page.items {
                let value = Value::from_bytes(&value.unwrap().0);
                contents.insert(Key { volume, name }, Item { value, version });
            }
            next = page.cursor.map(|cursor| format!("{first}&cursor={cursor}"));
        }
    }
    Some(contents)
}
