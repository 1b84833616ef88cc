//! These tests show that a careless HTTP client cannot harm a node.

mod input;

use std::io::{Read, Write};
use std::net::TcpStream;

use itertools::Itertools;
use raftstore_api::data::CommonParameters;

use crate::harness::{
    Client, Cluster, OWNER_KEY, Ports, Process, assert_says, block_on, wait_for, wait_until,
};

#[test]
fn head_neither_creates_nor_deletes_a_volume() {
    let cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("kept", 1);
    let delete = format!("/vol/delete?name=kept&authKey={OWNER_KEY}");
    for path in ["/admin/createVol?name=made&owner=me&capacity=1", &delete] {
        let reply = node.send("HEAD", path, &[], &[]);
        assert_eq!((reply.status, reply.headers["allow"].as_bytes()), (405, &b"GET,POST"[..]));
    }
    assert_eq!(node.envelope("/admin/getVol?name=made")["code"], 7);
    assert_eq!(node.envelope("/admin/getVol?name=kept")["code"], 0);
}

#[test]
fn a_node_raises_its_file_limit_and_keeps_half_from_idle_clients() {
    let (ports, folder) = (Ports::reserve(), tempfile::tempdir().unwrap());
    let (address, folder) = (ports.address(1), folder.path().to_str().unwrap());
    let arguments = ["serve", "--id", "1", "--listen", &address, "--data-dir", folder];
    let mut process = Process::start_with_file_limits(64, 400, &arguments);
    let node = Client::new(address.clone());
    node.wait_until_ready();
    assert_says(&process.output(), "max_connections=200");

    // A client's pool may open a new connection at any time, which would be over the cap.
    let mut own = TcpStream::connect(&address).unwrap();
    let _idle = (0..300).map(|_| TcpStream::connect(&address).unwrap()).collect_vec();
    let create = "GET /admin/createVol?name=busy&owner=me&capacity=1&dpCount=1 HTTP/1.1";
    let put = "PUT /v1/volumes/busy/keys/key?timeout_ms=60000 HTTP/1.1\r\nContent-Length: 0";
    let host = "Host: localhost";
    write!(own, "{create}\r\n{host}\r\n\r\n{put}\r\n{host}\r\nConnection: close\r\n\r\n").unwrap();
    let replies = std::io::read_to_string(own).unwrap();
    assert_eq!(replies.matches("HTTP/1.1 200").count(), 2, "{replies}");
    assert_eq!(process.terminate(), Some(0));
}

/// Sends the start of a request, and reads nothing.
fn begin(node: &Client, head: &str) -> TcpStream {
    let mut stream = TcpStream::connect(&node.address).unwrap();
    stream.write_all(format!("{head}\r\n\r\n").as_bytes()).unwrap();
    stream
}

#[test]
fn requests_past_the_cap_are_refused_at_once_and_probes_are_not() {
    let cluster = Cluster::start_with(1, &["--max-requests", "4"]);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    let head = "PUT /v1/volumes/vol/keys/slow?timeout_ms=600000 HTTP/1.1\r\nContent-Length: 9";
    let mut slow = Vec::new();
    let refusal = wait_for("the cap", || {
        slow.push(begin(&node, head));
        Some(node.get("/vol/list")).filter(|reply| reply.status != 200)
    });
    refusal.assert_error(503, "overloaded", "4 requests in flight");
    assert!(slow.len() >= 4 && node.is_ready());
    drop(slow);
    node.write("vol", "key", "value");

    let mut reply = [0; 12];
    let long = format!("GET /healthz HTTP/1.1\r\nX: {}", "x".repeat(200 << 10));
    let mut stream = TcpStream::connect(&node.address).unwrap();
    // The node may have answered, and closed, before the last of it is sent.
    _ = stream.write_all(long.as_bytes());
    stream.read_exact(&mut reply).unwrap();
    assert_eq!(&reply, b"HTTP/1.1 431");
}

#[test]
fn unsigned_messages_have_a_cap_of_their_own_and_keep_no_client_out() {
    let cluster = Cluster::start_with(1, &["--max-requests", "4"]);
    let (node, mut slow) = (cluster.node(1), Vec::new());
    let greet = || node.send("POST", "/peer/greet", &[], b"unsigned");
    let refusal = wait_for("the cap", || {
        slow.extend((0..16).map(|_| begin(&node, "POST /peer/join HTTP/1.1\r\nContent-Length: 9")));
        Some(greet()).filter(|reply| reply.status != 401)
    });
    refusal.assert_error(503, "overloaded", "messages of other nodes");
    assert_eq!(node.get("/vol/list").status, 200);
    drop(slow);
    wait_until("room again", || greet().status == 401);
}

#[test]
fn answers_that_are_never_read_take_no_more_than_their_budget() {
    let mut cluster = Cluster::start(1);
    let node = cluster.node(1);
    node.create_volume("vol", 1);
    node.write("vol", "big", vec![1; 4 << 20]);
    node.write("vol", "small", "value");
    // Two answers are more than a socket's buffers hold. Unbounded, these would take 1,000 MiB.
    let head = "GET /v1/volumes/vol/keys/big HTTP/1.1\r\n\r\nGET /v1/volumes/vol/keys/big HTTP/1.1";
    let hoard = |_| {
        let stream = begin(&node, head);
        stream.peek(&mut [0]).unwrap();
        stream
    };
    let mut hoarders = (0..250).map(hoard).collect_vec();
    let big = || node.get("/v1/volumes/vol/keys/big");
    let refusal = wait_for("the refusal", || {
        hoarders.push(hoard(0));
        Some(big()).filter(|reply| reply.status != 200)
    });
    refusal.assert_error(503, "overloaded", "have not read");
    assert_eq!(node.read("vol", "small").unwrap(), "value");
    let peak = cluster.process(1).peak_resident_bytes();
    assert!(peak < 700 << 20, "{peak}");
    drop(hoarders);
    wait_until("room again", || big().status == 200);
}

#[test]
fn http2_carries_many_calls_and_large_values_at_once_and_is_guarded_alike() {
    let cluster = Cluster::start(1);
    cluster.node(1).create_volume("vol", 2);
    let options = raftstore_client::Options { http2: true, ..Default::default() };
    let client = raftstore_client::Client::new([cluster.address(1).parse().unwrap()], options);
    let client = client.unwrap();
    let common = CommonParameters { timeout_ms: Some(60_000), consistency: None };
    let volume = client.volume("vol".parse().unwrap()).direct().with(common);
    let round_trip = async |number: usize| {
        let (key, bytes) = (number.to_string(), if number < 3 { 1 << 20 } else { number });
        volume.put(&key, vec![7; bytes], Default::default()).await.unwrap();
        assert_eq!(volume.get(&key).await.unwrap().unwrap().value, vec![7; bytes]);
    };
    block_on(futures_util::future::join_all((0..400).map(round_trip)));

    let status = |origin: &str| {
        let request = axum::http::Request::get("/vol/list").header("origin", origin);
        let reply = client.exchange(&client.nodes()[0], request.body(Default::default()).unwrap());
        let reply = block_on(reply).unwrap();
        assert_eq!(reply.version(), axum::http::Version::HTTP_2);
        reply.status().as_u16()
    };
    assert_eq!(status(&format!("http://{}", cluster.address(1))), 200);
    assert_eq!(status("http://elsewhere.test"), 400);
}
