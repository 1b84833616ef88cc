//! These tests start, stop and restart `master dev`.

use std::net::UdpSocket;

use crate::harness::{Dev, Ports, Process, wait_for, wait_until};

#[test]
fn dev_serves_demo_stops_on_sigterm_finds_its_data_again_and_leaves_no_children() {
    let mut dev = Dev::start();
    dev.node(1).write("demo", "greeting", "hello");
    assert_eq!(dev.process.terminate(), Some(0));
    assert!(dev.has_freed_its_ports());

    let (port, folder) = (dev.ports.of(1).to_string(), dev.folder.path().to_str().unwrap());
    Process::start(["dev", "--nodes", "2", "--port", &port, "--data-dir", folder])
        .assert_exits(1, &format!("made with --nodes 3 --port {port}"));

    dev.start_again();
    assert_eq!(dev.node(3).read("demo", "greeting").unwrap(), "hello");
    dev.process.kill();
    wait_until("the nodes to follow their parent", || dev.has_freed_its_ports());
}

#[test]
fn dev_names_a_port_in_use_and_creates_nothing() {
    let (ports, parent) = (Ports::reserve(), tempfile::tempdir().unwrap());
    let _taken = wait_for("the port", || UdpSocket::bind(ports.address(3)).ok());
    let (port, folder) = (ports.of(1).to_string(), parent.path().join("data"));
    Process::start(["dev", "--port", &port, "--data-dir", folder.to_str().unwrap()])
        .assert_exits(1, &format!("cannot listen on {}", ports.address(3)));
    assert!(!folder.exists());
}
