//! A blocking client of one node, on top of `raftstore-client`.
//!
//! Tests set clusters up with the API's types. Those that pin the wire send raw requests and read raw
//! JSON, since a type that the server shares would change along with it.

use axum::http::{HeaderMap, Request};
use raftstore_api::AdminRoute;
use raftstore_client::{Error, Options};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{PATIENCE, block_on, wait_for, wait_until};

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
        self.parse()
    }

    /// Decodes the body as one of the API's types.
    #[track_caller]
    pub(crate) fn parse<T: DeserializeOwned>(&self) -> T {
        serde_json::from_slice(&self.body).unwrap_or_else(|why| panic!("{why}: {}", self.text()))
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
        self.try_call(route, request).unwrap()
    }

    /// Calls an admin route that may refuse, once the metadata group has a leader.
    #[track_caller]
    pub(crate) fn try_call<Q: Serialize, R: DeserializeOwned>(
        &self,
        route: AdminRoute<Q, R>,
        request: Q,
    ) -> Result<R, Error> {
        let call = || Some(block_on(self.inner.call(route, &request)));
        wait_for(route.path, || call().filter(|it| !matches!(it, Err(Error::Unavailable(_)))))
    }

    /// Sends a raw request, and returns `None` if the connection fails. Only a PUT or a POST sends
    /// its `body`.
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

    /// Sends a request for a key, and repeats it through elections. `key` may end in a query.
    #[track_caller]
    pub(crate) fn key(&self, method: &str, volume: &str, key: &str, body: &[u8]) -> Reply {
        let path = format!("/v1/volumes/{volume}/keys/{key}");
        wait_for(&path, || {
            Some(self.send(method, &path, &[], body))
                .filter(|reply| !matches!(reply.status, 503 | 504))
        })
    }

    /// Writes a key, and returns its new version.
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

    /// Waits until a stale read through this node finds the key.
    #[track_caller]
    pub(crate) fn wait_for_key(&self, volume: &str, key: &str) {
        let stale = format!("{key}?consistency=stale");
        wait_until(&format!("{key} of {volume}"), || self.read(volume, &stale).is_some());
    }

    /// The raw envelope of an admin route, once the metadata group has a leader.
    #[track_caller]
    pub(crate) fn envelope(&self, path: &str) -> Value {
        wait_for(path, || Some(self.get(path).json()).filter(|envelope| envelope["code"] != 33))
    }

    /// The raw data of an admin route that must succeed.
    #[track_caller]
    pub(crate) fn admin(&self, path: &str) -> Value {
        let mut envelope = self.envelope(path);
        assert_eq!(envelope["code"], 0, "{path}: {envelope}");
        envelope["data"].take()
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

    #[track_caller]
    pub(crate) fn wait_until_ready(&self) {
        wait_until(&format!("the node at {} to be ready", self.address), || self.is_ready());
    }

    /// Waits until `/readyz` gives this reason.
    #[track_caller]
    pub(crate) fn wait_for_reason(&self, reason: &str) {
        // The node may restart meanwhile, and drop the connection.
        let answer = || self.try_send("GET", "/readyz", &[], &[]);
        wait_until(reason, || answer().is_some_and(|reply| reply.text().contains(reason)));
    }

    #[track_caller]
    pub(crate) fn wait_for_metric(&self, series: &str, value: f64) {
        wait_until(&format!("{series} to be {value}"), || self.metric(series) == Some(value));
    }

    /// The value of one series, if the node has it.
    pub(crate) fn metric(&self, series: &str) -> Option<f64> {
        self.get("/metrics")
            .text()
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
