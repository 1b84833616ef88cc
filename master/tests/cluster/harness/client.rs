//! A blocking client of one node, on top of `raftstore-client`.
//!
//! Tests set clusters up with the API's types. Those that pin the wire send raw requests and read raw
//! JSON, since a type that the server shares would change along with it.

use axum::http::{HeaderMap, Request};
use raftstore_api::AdminRoute;
use raftstore_api::volumes::{self, CreateVolume, OwnedVolume};
use raftstore_client::{Error, Options};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{PATIENCE, block_on, wait_for};

/// The MD5 of `me`, who owns the tests' volumes.
pub(crate) const OWNER_KEY: &str = "ab86a1e1ef70dff97959067b723c5c24";

#[derive(Clone)]
pub(crate) struct Client {
    pub(crate) address: String,
    inner: raftstore_client::Client,
}

pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Vec<u8>,
}

impl Reply {
    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.text()))
    }

    pub(crate) fn version(&self) -> u64 {
        self.headers["etag"]
            .to_str()
            .unwrap()
            .strip_prefix('"')
            .unwrap()
            .strip_suffix('"')
            .unwrap()
            .parse()
            .unwrap()
    }

    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, code: &str, cause: &str) {
        assert_eq!(
            (self.status, self.json()["error"].as_str()),
            (status, Some(code)),
            "{}",
            self.text()
        );
        super::assert_says(self.json()["message"].as_str().unwrap(), cause);
    }
}

impl Client {
    pub(crate) fn new(address: String) -> Self {
        let options =
            Options { timeout: PATIENCE, connect_timeout: PATIENCE, ..Options::default() };
        Self {
            inner: raftstore_client::Client::new([address.parse().unwrap()], options).unwrap(),
            address,
        }
    }

    /// Calls an admin route that must succeed, once the metadata group has a leader.
    #[track_caller]
    pub(crate) fn call<Q: Serialize, R: DeserializeOwned>(
        &self,
        route: AdminRoute<Q, R>,
        request: Q,
    ) -> R {
        let call = || Some(block_on(self.inner.call(route, &request)));
        wait_for(route.path, || call().filter(|it| !matches!(it, Err(Error::Unavailable(_)))))
            .unwrap()
    }

    /// `None` if the connection failed. Only a PUT or a POST sends its `body`.
    pub(crate) fn try_send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Option<Reply> {
        let request = Request::builder().method(method).uri(path);
        let request =
            headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let body = if matches!(method, "PUT" | "POST") { body } else { &[] };
        let request = request.body(body.to_vec().into()).unwrap();
        let (head, body) =
            block_on(self.inner.exchange(&self.inner.nodes()[0], request)).ok()?.into_parts();
        Some(Reply { status: head.status.as_u16(), headers: head.headers, body: body.into() })
    }

    #[track_caller]
    pub(crate) fn send(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Reply {
        self.try_send(method, path, headers, body).expect("the node answers")
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], &[])
    }

    /// A request for a key, repeated through elections. `key` may end in a query.
    #[track_caller]
    pub(crate) fn key(&self, method: &str, volume: &str, key: &str, body: &[u8]) -> Reply {
        let path = format!("/v1/volumes/{volume}/keys/{key}");
        wait_for(&path, || {
            Some(self.send(method, &path, &[], body))
                .filter(|reply| !matches!(reply.status, 503 | 504))
        })
    }

    /// Returns the new version.
    #[track_caller]
    pub(crate) fn write(&self, volume: &str, key: &str, value: impl AsRef<[u8]>) -> u64 {
        let reply = self.key("PUT", volume, key, value.as_ref());
        assert_eq!(reply.status, 200, "{}", reply.text());
        reply.version()
    }

    #[track_caller]
    pub(crate) fn read(&self, volume: &str, key: &str) -> Option<String> {
        let reply = self.key("GET", volume, key, &[]);
        if reply.status != 200 {
            reply.assert_error(404, "no_key", "");
        }
        (reply.status == 200).then(|| reply.text())
    }

    /// The envelope of an admin route, once the metadata group has a leader.
    #[track_caller]
    pub(crate) fn envelope(&self, path: &str) -> Value {
        wait_for(path, || Some(self.get(path).json()).filter(|envelope| envelope["code"] != 33))
    }

    /// The data of an admin route that must succeed.
    #[track_caller]
    pub(crate) fn admin(&self, path: &str) -> Value {
        let mut envelope = self.envelope(path);
        assert_eq!(envelope["code"], 0, "{path}: {envelope}");
        envelope["data"].take()
    }

    #[track_caller]
    pub(crate) fn create_volume(&self, name: &str, partitions: u32) {
        let volume = CreateVolume::new(name.parse().unwrap(), "me".parse().unwrap(), 1);
        self.call(volumes::CREATE, CreateVolume { dp_count: Some(partitions), ..volume });
    }

    #[track_caller]
    pub(crate) fn delete_volume(&self, name: &str) {
        self.call(
            volumes::DELETE,
            OwnedVolume { name: name.parse().unwrap(), auth_key: OWNER_KEY.into() },
        );
    }

    #[track_caller]
    pub(crate) fn partitions(&self, volume: &str) -> Vec<Value> {
        self.admin(&format!("/client/partitions?name={volume}"))["DataPartitions"]
            .as_array()
            .unwrap()
            .clone()
    }

    /// Checks that an admin route refuses with this code, and names the cause.
    #[track_caller]
    pub(crate) fn assert_refuses(&self, path: &str, code: u8, cause: &str) {
        let envelope = self.envelope(path);
        assert_eq!(
            (&envelope["code"], &envelope["data"]),
            (&code.into(), &Value::Null),
            "{path}: {envelope}"
        );
        super::assert_says(envelope["msg"].as_str().unwrap(), cause);
    }

    pub(crate) fn is_ready(&self) -> bool {
        self.try_send("GET", "/readyz", &[], &[]).is_some_and(|reply| reply.status == 200)
    }

    /// The value of one series, if the node has it.
    pub(crate) fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .text()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
