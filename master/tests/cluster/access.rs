//! These tests show which requests are let in by users, tokens and rate limits.

mod grants;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine};
use itertools::Itertools;
use raftstore_api::raft::{self, WhoseStatus};
use raftstore_api::volumes::{self, Search};
use raftstore_api::{NoParameters, cluster, users};
use serde_json::{Value, json};

use crate::harness::{
    Client, Cluster, TOKEN, command, credential, file_with, new_volume, wait_until,
};

fn status(node: &Client, credential: &str, method: &str, path: &str) -> u16 {
    node.send(method, path, &[("Authorization", &format!("Bearer {credential}"))], b"v").status
}

fn create_user(node: &Client, body: Value) -> Value {
    node.send("POST", "/user/create", &[], format!("\u{feff}{body}").as_bytes()).json()
}

/// A write of one byte that the node has admitted, and whose body has not been sent.
struct SlowWrite(BufReader<TcpStream>);

impl SlowWrite {
    fn begin(node: &Client, credential: &str, path: &str) -> Self {
        let mut slow = Self(BufReader::new(TcpStream::connect(&node.address).unwrap()));
        let line = format!("PUT {path}?timeout_ms=600000 HTTP/1.1");
        let headers = "Content-Length: 1\r\nExpect: 100-continue\r\nAuthorization: Bearer";
        write!(slow.0.get_mut(), "{line}\r\n{headers} {credential}\r\n\r\n").unwrap();
        assert_eq!(slow.next_status(), "HTTP/1.1 100 Continue");
        slow
    }

    /// Sends the body, and returns the reply's status line.
    fn finish(mut self) -> String {
        self.0.get_mut().write_all(b"v").unwrap();
        self.next_status()
    }

    fn next_status(&mut self) -> String {
        (&mut self.0).lines().map(Result::unwrap).find(|line| line.starts_with("HTTP")).unwrap()
    }
}

#[test]
fn users_and_limits_hold_on_every_node_even_one_that_joins_by_snapshot() {
    let mut cluster = Cluster::start_with(3, &["--compact-after", "1024"]);
    let node = cluster.node(1);
    let user =
        create_user(&node, json!({ "id": "me", "type": "3", "ak": "", "pwd": "" }))["data"].take();
    let keys = ["access_key", "secret_key"].map(|key| user[key].as_str().unwrap());
    node.create_volume("vol", 1);
    node.call(volumes::CREATE, new_volume("theirs", "them"));
    for (body, code) in [
        (json!({ "id": "them", "type": 3 }), 45),
        (json!({ "id": "1x", "type": 3 }), 55),
        (json!({ "id": "x", "type": 1 }), 56),
        (json!({ "id": "x", "type": 3, "ak": keys[0] }), 59),
        (json!({ "id": "x", "type": 3, "sk": "short" }), 60),
        (json!({ "type": 3 }), 2),
    ] {
        assert_eq!(create_user(&node, body)["code"], code);
    }
    node.assert_refuses("/user/delete?user=me", 53, "such as vol");
    node.assert_refuses("/user/info?user=x", 46, "user not exists");
    node.assert_refuses(
        "/admin/setApiQpsLimit?name=nothing&limit=1&timeout=1",
        2,
        "getMasterApiList",
    );
    node.assert_refuses(
        "/admin/setApiQpsLimit?name=adminsetapiqpslimit&limit=1&timeout=1",
        2,
        "cannot be limited",
    );
    for name in ["AdminGetIp", "deletekey"] {
        node.limit_rate(name, 0, 1);
    }
    wait_until("the log to be compacted", || {
        node.describe_volume("vol", &"d".repeat(1000));
        cluster.nodes().iter().all(|node| node.metric("master_metadata_flushes_total") > Some(20.0))
    });
    cluster.restart([4]);
    assert!(
        cluster.node(4).metric("master_snapshots_restored_total{machine=\"metadata\"}") > Some(0.0)
    );
    cluster.kill([cluster.metadata_leader()]);

    let nodes = cluster.running_nodes();
    for node in &nodes {
        assert_eq!(node.user("me").policy.own_vols, ["vol".parse().unwrap()]);
        assert_eq!(node.admin("/admin/getApiQpsLimit")["/admin/getIp"]["api_name"], "admingetip");
        assert_eq!(node.get("/admin/getIp").status, 429);
        node.send("DELETE", "/v1/volumes/vol/keys/a/b", &[], &[]).assert_error(
            429,
            "rate_limited",
            "deletekey",
        );
        wait_until("a write", || {
            status(node, &keys.join(":"), "PUT", "/v1/volumes/vol/keys/a") == 200
        });
        assert_eq!(status(node, &keys.join(":"), "PUT", "/v1/volumes/theirs/keys/a"), 401);
        assert_eq!(status(node, &keys.join(":"), "GET", "/user/list"), 401);
        let wrong_secret = format!("{}:{}", keys[0], "x".repeat(32));
        assert_eq!(status(node, &wrong_secret, "GET", "/v1/volumes/vol/keys/a"), 401);
    }

    nodes[0].admin("/admin/rmApiQpsLimit?name=admingetip");
    nodes[0].delete_volume("vol");
    nodes[0].delete_user("me");
    nodes[0].create_volume("vol", 1);
    assert_eq!(nodes[1].call(users::LIST, Search { keywords: Some("me".into()) }).len(), 1);
    assert_eq!(nodes[1].call(cluster::CALLER, NoParameters {}).ip.to_string(), "127.0.0.1");
    assert_eq!(status(&nodes[1], &keys.join(":"), "GET", "/v1/volumes/vol/keys/a"), 401);
}

#[test]
fn a_burst_past_a_limit_is_refused_in_part() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.limit_rate("admingetip", 1, 1);
    let statuses = std::thread::scope(|scope| {
        let calls = (0..40).map(|_| scope.spawn(|| node.get("/admin/getIp").status)).collect_vec();
        calls.into_iter().map(|call| call.join().unwrap()).sorted().dedup().collect_vec()
    });
    assert_eq!(statuses, [200, 429]);
}

#[test]
fn a_request_waits_for_its_turn_only_within_its_timeout() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    // The limit's own timeout is so long that only `timeout_ms` can get a request refused.
    node.limit_rate("getkey", 1, 60);
    let status =
        |timeout_ms| node.get(&format!("/v1/volumes/vol/keys/k?timeout_ms={timeout_ms}")).status;
    wait_until("a refusal", || status(100) == 429);
    assert_eq!(status(30_000), 404);
}

#[test]
fn with_a_token_every_described_route_but_the_probes_is_closed_and_nodes_still_join() {
    let tokens = file_with(&format!("\u{feff}a-newer-token-that-is-sent\r\n{TOKEN}\r\n"));
    let mut cluster = Cluster::start_with(1, &["--token-file", tokens.path().to_str().unwrap()]);
    cluster.launch_with(2, &["--join", &cluster.address(1), "--public-reads"]);
    let (closed, public) = (cluster.node(1), cluster.node(2));
    public.wait_until_ready();

    let paths = public.get("/openapi.json").json()["paths"].take();
    let operations = paths.as_object().unwrap().iter().flat_map(|(path, methods)| {
        methods
            .as_object()
            .unwrap()
            .iter()
            .map(move |(method, it)| (path, method.to_uppercase(), it))
    });
    assert!(operations.clone().map(|(_, _, it)| it["operationId"].as_str().unwrap()).all_unique());
    for (path, method, operation) in operations.filter(|(_, _, it)| it["tags"][0] != "probes") {
        let path = path.replace(['{', '}'], "");
        let is_view = operation["tags"][0] == "views";
        closed.send(&method, &path, &[], &[]).assert_error(401, "unauthorized", "Bearer");
        assert_eq!(status(&closed, "not-the-operators-token", &method, &path), 401);
        assert_eq!(
            public.send(&method, &path, &[], &[]).status,
            if is_view { 200 } else { 401 },
            "{path}"
        );
        assert!(
            !is_view
                || !["/user/", "/v1/"].iter().any(|part| path.starts_with(part))
                    && path != "/client/vol"
        );
    }
    for path in ["/peer/join", "/peer/greet"] {
        public.send("POST", path, &[], b"\x01\x00\x00\x00").assert_error(
            401,
            "unauthorized",
            "token",
        );
    }
    closed.admin(&format!("/admin/createVol?name=vol&owner=me&capacity=1&clientIDKey={TOKEN}"));
    assert_eq!(status(&closed, TOKEN, "PUT", "/v1/volumes/vol/keys/a"), 200);
    assert_eq!(public.call(raft::STATUS, WhoseStatus { local: None }).state, "StateLeader");
    assert!(!cluster.log(1).contains(TOKEN));
}

#[test]
fn a_users_slow_request_does_not_reach_a_later_volume_of_the_same_name() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let slow = SlowWrite::begin(&node, &credential(&node.user("me")), "/v1/volumes/vol/keys/a");

    node.delete_volume("vol");
    node.call(volumes::CREATE, new_volume("vol", "them"));
    assert_eq!(slow.finish(), "HTTP/1.1 404 Not Found");
    assert_eq!(node.read("vol", "a"), None);
}

#[test]
fn a_token_is_taken_as_the_password_in_an_address_and_from_under_a_comment_in_a_file() {
    let tokens = file_with(TOKEN);
    let commented = file_with(&format!("# for the test cluster\n\n{TOKEN}\n"));
    let cluster = Cluster::start_with(1, &["--token-file", tokens.path().to_str().unwrap()]);
    let cancel = |password: &str| {
        let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("cfs:{password}")));
        let path = format!("/dataNode/cancelDecommission?addr={}", cluster.address(1));
        cluster.node(1).send("GET", &path, &[("Authorization", &basic)], &[])
    };
    assert_eq!(cancel(TOKEN).json()["data"], "node 1 stays");
    cancel("not-the-operators-token").assert_error(401, "unauthorized", "token");
    let words = format!("user list --json --token-file {}", commented.path().display());
    assert_eq!(command(&cluster.address(1), &words).json(), json!([]));
}
