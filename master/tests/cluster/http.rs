//! These tests show that a careless HTTP client cannot harm a node.

mod input;

use std::io::{Read, Write};
use std::net::TcpStream;

use itertools::Itertools;

use crate::harness::{
    Client, Cluster, OWNER_KEY, Ports, Process, assert_says, wait_for, wait_until,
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

    let _idle = (0..300).map(|_| TcpStream::connect(&address).unwrap()).collect_vec();
    // The client keeps the connection that it has.
    node.create_volume("busy", 1);
    node.write("busy", "key", "value");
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
