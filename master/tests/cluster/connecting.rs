//! These tests use stand-in nodes to show how a client command treats each answer, or a missing one.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::iter;
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use axum::http::Request;
use itertools::Itertools;
use raftstore::Bytes;
use raftstore_api::{Effect, cluster};
use raftstore_client::{Client, Error, Options};
use serde_json::json;

use crate::harness::{Ports, assert_says, command};

const CHANGE: &str = "user delete alice";
const READ: &str = "volume list";

/// A stand-in node answers each request, and then hangs up.
struct StandIn {
    address: String,
    heads: Receiver<String>,
}

impl StandIn {
    fn start(answer: String) -> Self {
        Self::answering(iter::repeat(answer))
    }

    fn answering(answers: impl IntoIterator<Item = String> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, (sender, heads)) =
            (listener.local_addr().unwrap().to_string(), mpsc::channel());
        thread::spawn(move || {
            for (answer, mut stream) in iter::zip(answers, listener.incoming().map(Result::unwrap))
            {
                let lines = BufReader::new(&stream).lines().map(Result::unwrap);
                sender.send(lines.take_while(|line| !line.is_empty()).join("\n")).unwrap();
                stream.write_all(answer.as_bytes()).unwrap();
            }
        });
        Self { address, heads }
    }

    fn requests(&self) -> Vec<String> {
        self.heads.try_iter().collect()
    }
}

fn answer(status: u16, body: impl ToString) -> String {
    let body = body.to_string();
    format!("HTTP/1.1 {status} Any\r\nContent-Length: {}\r\n\r\n{body}", body.len())
}

fn envelope(status: u16, code: u8, message: &str) -> String {
    answer(status, json!({ "code": code, "msg": message, "data": null }))
}

fn success(data: serde_json::Value) -> String {
    answer(200, json!({ "code": 0, "msg": "success", "data": data }))
}

/// The status of a cluster whose one node, 1, should have four replicas.
fn status(ports: &Ports, state: &str, running: u8, moving: u8) -> String {
    success(json!({
        "Name": "c", "Healthy": false, "Problems": [], "FailuresTolerated": 0, "Leader": 1,
        "SurvivesZoneLoss": false, "Frozen": false, "Volumes": 1, "Partitions": 4, "Moving": moving,
        "UnderReplicated": 0, "WithoutQuorum": 0,
        "Nodes": [{
            "ID": 1, "Addr": ports.address(1), "Zone": "z", "State": state, "Voter": true,
            "Replicas": 4, "Running": running, "Moving": moving,
        }],
    }))
}

#[test]
fn a_refill_is_followed_through_lulls_and_lost_answers_to_its_end() {
    let ports = Ports::reserve();
    let status = |state, running, moving| status(&ports, state, running, moving);
    let before = [status("down", 0, 0), success(json!("begun")), status("expected", 0, 0)];
    let during = [status("up", 0, 0), String::new(), status("up", 4, 2), status("up", 4, 0)];
    let node = StandIn::answering(before.into_iter().chain(during));
    assert_says(&command(&node.address, "node replace 1").text(), "has rejoined and been refilled");
    assert_eq!(node.requests().len(), 7);
}

#[test]
fn a_removal_that_is_called_off_exits_1() {
    let ports = Ports::reserve();
    let (up, begun) = (status(&ports, "up", 4, 0), success(json!("begun")));
    let node = StandIn::answering([up.clone(), begun, status(&ports, "draining", 4, 1), up]);
    command(&node.address, "node remove 1").assert_fails(1, "the removal was called off");
}

#[test]
fn a_change_whose_outcome_is_unknown_exits_3_and_is_not_sent_again() {
    for (lost, cause) in [
        (String::new(), "no whole answer"),
        ("HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{".to_owned(), "no whole answer"),
        (answer(504, json!({ "error": "outcome_unknown", "message": "too slow" })), "too slow"),
        (answer(500, "a proxy failed"), "a proxy failed"),
        (answer(503, "upstream reset"), "upstream reset"),
        (envelope(200, 4, "may or may not"), "may or may not"),
        (answer(200, "<html>"), "is not a master's"),
    ] {
        let (first, second) = (StandIn::start(lost), StandIn::start(success(json!("done"))));
        command(&format!("{},{}", first.address, second.address), CHANGE).assert_fails(3, cause);
        assert_eq!((first.requests().len(), second.requests().len()), (1, 0));
    }
}

#[test]
fn a_node_that_never_answers_is_given_up_after_the_timeout() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = silent.local_addr().unwrap().to_string();
    command(&address, &format!("{CHANGE} --timeout 1s")).assert_fails(3, "no answer within 1s");
}

#[test]
fn a_request_goes_on_to_the_next_node_when_that_is_safe() {
    let (ports, leaderless) = (Ports::reserve(), StandIn::start(envelope(400, 33, "no leader")));
    let useless = format!("{},{}", ports.address(1), leaderless.address);
    let (mute, good) = (StandIn::start(String::new()), StandIn::start(success(json!("done"))));
    assert_eq!(command(&format!("{useless},{}", good.address), CHANGE).text(), "done\n");

    let lister = StandIn::start(success(json!([])));
    let all = format!("{useless},{},{}", mute.address, lister.address);
    assert_eq!(command(&all, "volume list --json").json(), json!([]));

    let refused = command(&useless, CHANGE);
    refused.assert_fails(1, &format!("{}: cannot connect", ports.address(1)));
    refused.assert_fails(1, &format!("{}: no leader", leaderless.address));
    command(&mute.address, READ).assert_fails(1, "no whole answer");
}

#[test]
fn a_refusal_exits_1_with_its_reason() {
    for (refusal, cause) in [
        (envelope(200, 46, "no such user"), "error: no such user"),
        (answer(429, "slow down"), "429 Too Many Requests: slow down"),
        (answer(401, json!({ "error": "unauthorized", "message": "no token" })), "error: no token"),
    ] {
        let (first, second) = (StandIn::start(refusal), StandIn::start(success(json!("done"))));
        command(&format!("{},{}", first.address, second.address), CHANGE).assert_fails(1, cause);
        assert_eq!(second.requests(), [""; 0]);
    }
}

#[test]
fn bad_usage_exits_2_and_sends_nothing() {
    let node = StandIn::start(success(json!("done")));
    for (words, cause) in [
        ("volume update vol", "required arguments were not provided"),
        ("node remove somewhere", "neither a node's id nor its host:port"),
        ("volume list --timeout 0s", "must be above 0"),
    ] {
        command(&node.address, words).assert_fails(2, cause);
    }
    command(&format!("{},127.0.0.1", node.address), READ)
        .assert_fails(2, "an address is host:port");
    assert_eq!(node.requests(), [""; 0]);
}

#[test]
fn the_token_files_first_line_is_sent_and_arguments_are_encoded() {
    let (node, file) =
        (StandIn::start(success(json!([]))), tempfile::NamedTempFile::new().unwrap());
    let words = format!("volume list a&b=c --token-file {}", file.path().display());
    command(&node.address, &words).assert_fails(1, "its first line is empty");
    fs::write(&file, "\u{feff}first\r\nsecond\r\n").unwrap();
    command(&node.address, &words).text();
    let [request] = node.requests().try_into().unwrap();
    assert_says(&request, "GET /vol/list?keywords=a%26b%3Dc ");
    assert!(request.lines().any(|line| line == "authorization: Bearer first"), "{request}");
}

#[test]
fn a_servers_text_cannot_drive_the_terminal() {
    let text = "a\u{1b}[2J\u{9b}\r\n\u{202e}z";
    let users = json!([{
        "user_id": "me", "access_key": "a".repeat(16), "secret_key": "s".repeat(32), "user_type": 3,
        "create_time": "", "description": text, "policy": { "own_vols": [], "authorized_vols": {} },
    }]);
    let spelt = r"a\u{1b}[2J\u{9b}\r\n\u{202e}z";
    let lister = StandIn::start(success(users.clone()));
    assert_says(&command(&lister.address, "user list").text(), spelt);
    assert_says(&command(&StandIn::start(success(json!(text))).address, CHANGE).text(), spelt);
    command(&StandIn::start(envelope(200, 1, text)).address, READ).assert_fails(1, spelt);

    let json = command(&lister.address, "user list --json").text();
    assert!(json.trim_end().chars().all(|c| c.is_ascii_graphic()), "{json:?}");
    assert_eq!(serde_json::from_str::<serde_json::Value>(&json).unwrap(), users);
}

#[tokio::test]
async fn a_uri_cannot_lead_the_client_to_another_host() {
    let (node, other) = (StandIn::start(answer(200, "")), StandIn::start(answer(200, "")));
    let client = Client::new([node.address.parse().unwrap()], Options::default()).unwrap();
    let request = Request::get(format!("@{}", other.address)).body(Bytes::new()).unwrap();
    client.send(Effect::Read, &request).await.unwrap();
    assert_eq!((node.requests().len(), other.requests().len()), (1, 0));
}

#[tokio::test]
async fn a_change_that_was_made_but_has_not_settled_is_no_refusal() {
    let reply = json!({ "code": 1, "msg": "deleted, but", "data": null, "applied": true });
    let node = StandIn::start(answer(200, reply));
    let client = Client::new([node.address.parse().unwrap()], Options::default()).unwrap();
    let error = client.call(cluster::FREEZE, &cluster::Freeze { enable: true }).await.unwrap_err();
    assert!(matches!(error, Error::Unfinished(_)), "{error:?}");
}
