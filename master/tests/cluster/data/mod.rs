//! The modules here test the data routes, and this file holds the calls that they share.

mod atomic;
mod batches;
mod commands;
mod coordination;
mod expiry;
mod keys;
mod model;
mod scans;
mod storage;
mod waiting;
mod watch;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use raftstore_api::data::{Ids, Lock, ScanItem};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::harness::{Client, Reply, wait_for, wait_until};

fn escape(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

fn base64(value: impl AsRef<[u8]>) -> String {
    BASE64_STANDARD.encode(value)
}

pub(crate) fn put(key: &str, value: impl AsRef<[u8]>) -> Value {
    json!({ "op": "put", "key": key, "value": base64(value) })
}

fn get(key: &str) -> Value {
    json!({ "op": "get", "key": key })
}

/// One field of each element of a list.
fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|element| element[field].clone()).collect()
}

/// A client of one volume, which sends every request to one node.
#[derive(Clone)]
pub(crate) struct Volume {
    node: Client,
    name: String,
}

impl Volume {
    /// Creates a volume. `settings` is a query of `createVol`, which refuses a misspelt parameter.
    pub(crate) fn create(node: &Client, name: &str, settings: &str) -> Self {
        node.admin(&format!("/admin/createVol?name={name}&owner=me&capacity=10&{settings}"));
        Self::named(node, name)
    }

    pub(crate) fn named(node: &Client, name: &str) -> Self {
        Self { node: node.clone(), name: name.to_owned() }
    }

    /// Takes a lock for a day, or renews it, and returns the token.
    #[track_caller]
    pub(crate) fn lock_for_a_day(&self, name: &str, owner: &str) -> u64 {
        let request = json!({ "owner": owner, "ttl_ms": 86_400_000 });
        self.insist::<Lock>(&format!("locks/{name}"), &request.to_string()).token
    }

    #[track_caller]
    pub(crate) fn next_id(&self, sequence: &str) -> u64 {
        self.insist::<Ids>(&format!("sequences/{sequence}"), "").first
    }

    /// Repeats a batch until each of its operations has succeeded.
    #[track_caller]
    pub(crate) fn fill(&self, puts: impl IntoIterator<Item = Value>) {
        let (puts, is_done) = (Vec::from_iter(puts), |result: &Value| result["status"] == 200);
        wait_until("a batch", || self.batch(puts.clone()).as_array().unwrap().iter().all(is_done));
    }

    pub(crate) fn through(&self, node: &Client) -> Self {
        Self { node: node.clone(), name: self.name.clone() }
    }

    pub(crate) fn path(&self, rest: &str) -> String {
        format!("/v1/volumes/{}/{rest}", self.name)
    }

    /// Repeats a request while nothing has been applied.
    #[track_caller]
    pub(crate) fn send(
        &self,
        method: &str,
        rest: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Reply {
        let send = || self.node.send(method, &self.path(rest), headers, body);
        wait_for(rest, || Some(send()).filter(|reply| reply.status != 503))
    }

    #[track_caller]
    fn post(&self, rest: &str, body: Value) -> Reply {
        self.send("POST", rest, &[], body.to_string().as_bytes())
    }

    /// Repeats a request that does no harm twice, until its outcome is known.
    #[track_caller]
    fn insist<T: DeserializeOwned>(&self, rest: &str, body: &str) -> T {
        let send = || self.send("POST", rest, &[], body.as_bytes());
        let reply = wait_for(rest, || Some(send()).filter(|reply| reply.status != 504));
        serde_json::from_value(succeeded(reply)).unwrap()
    }

    /// The results of a batch that is not atomic.
    #[track_caller]
    pub(crate) fn batch(&self, ops: impl IntoIterator<Item = Value>) -> Value {
        let reply = self.post("batch?timeout_ms=50000", json!({ "ops": Value::from_iter(ops) }));
        succeeded(reply)["results"].take()
    }

    #[track_caller]
    fn page(&self, query: &str) -> Value {
        succeeded(self.send("GET", &format!("keys?timeout_ms=50000&{query}"), &[], &[]))
    }

    /// The items of all pages of a scan.
    #[track_caller]
    pub(crate) fn items(&self, query: &str) -> Vec<ScanItem> {
        serde_json::from_value(self.scan(query)).unwrap()
    }

    /// The items of all pages of a scan, as raw JSON.
    #[track_caller]
    pub(crate) fn scan(&self, query: &str) -> Value {
        let (mut items, mut cursor) = (Vec::new(), String::new());
        loop {
            let mut page = self.page(&format!("{query}&cursor={cursor}"));
            items.append(page["items"].as_array_mut().unwrap());
            match page["cursor"].as_str() {
                Some(next) => cursor = next.to_owned(),
                None => return items.into(),
            }
        }
    }
}

#[track_caller]
fn succeeded(reply: Reply) -> Value {
    assert_eq!(reply.status, 200, "{}", reply.text());
    reply.json()
}
