//! What HTTP clients must not be able to do to a node by accident.

use std::net::TcpStream;

use itertools::Itertools;

use crate::harness::{Client, Cluster, OWNER_KEY, Ports, Process, assert_says, wait_until};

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
    wait_until("the node to be ready", || node.is_ready());
    assert_says(&process.output(), "max_connections=200");

    let _idle = (0..300).map(|_| TcpStream::connect(&address).unwrap()).collect_vec();
    // The client keeps the connection that it has.
    node.create_volume("busy", 1);
    node.write("busy", "key", "value");
    assert_eq!(process.terminate(), Some(0));
}
