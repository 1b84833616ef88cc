//! These tests show that no stranger gets in through a comment, a shared authority or a replay.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;

use super::*;

#[test]
fn a_comment_is_neither_a_secret_nor_a_token() {
    const RULE: &str = "########################";
    let files = Files::new();
    let tokens = files.save("tokens", &format!("{RULE}\nthe-clusters-own-token\n"));
    let [ours, theirs] =
        [OLD, NEW].map(|secret| files.save(secret, &format!("# the cluster's secret\n{secret}\n")));
    let mut cluster = Cluster::start_with(1, &["--secret-file", &ours, "--token-file", &tokens]);
    let status = |token| cluster.node(1).get(&format!("/vol/list?clientIDKey={token}")).status;
    assert_eq!([status(&*RULE.replace('#', "%23")), status("the-clusters-own-token")], [401, 200]);

    cluster.set_flags(&["--secret-file", &theirs, "--token-file", &tokens]);
    cluster.launch(2);
    cluster.node(2).wait_for_reason("each other's secret");
}

#[test]
fn a_certificate_of_the_right_authority_gives_no_link_without_the_token() {
    let files = Files::new();
    let issued = files.issue("shared", |_| {});
    let [ours, theirs] =
        ["the-clusters-own-token", "another-clusters-token"].map(|text| files.save(text, text));
    let mut cluster =
        Cluster::start_with(2, &[&peer_flags(&issued)[..], &["--token-file", &ours]].concat());
    for token in [&["--token-file", &theirs][..], &[]] {
        cluster.kill([2]);
        cluster.set_flags(&[&peer_flags(&issued), token].concat());
        cluster.launch(2);
        cluster.node(2).wait_for_reason("cluster key or token");
    }
}

/// Passes connections on to `node`, one at a time, until one has carried a POST. Returns its bytes.
fn overhear_a_post(relay: &TcpListener, node: &str) -> Vec<u8> {
    loop {
        let (client, server) = (relay.accept().unwrap().0, TcpStream::connect(node).unwrap());
        let (mut heard, mut buffer) = (Vec::new(), [0; 4096]);
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &server, &mut &client));
            while let Ok(length @ 1..) = (&client).read(&mut buffer) {
                (&server).write_all(&buffer[..length]).unwrap();
                heard.extend(&buffer[..length]);
            }
            _ = server.shutdown(Shutdown::Both);
        });
        if heard.starts_with(b"POST") {
            return heard;
        }
    }
}

#[test]
fn a_join_request_that_was_overheard_cannot_be_sent_again() {
    let files = Files::new();
    let mut cluster = Cluster::start_with(1, &["--secret-file", &files.save("secret", OLD)]);
    let relay = TcpListener::bind("127.0.0.1:0").unwrap();
    cluster.launch_with(2, &["--join", &relay.local_addr().unwrap().to_string()]);
    let request = overhear_a_post(&relay, &cluster.address(1));

    let mut replay = TcpStream::connect(cluster.address(1)).unwrap();
    replay.write_all(&request).unwrap();
    let mut status = [0; 12];
    replay.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 401");
    cluster.wait_for_log(1, "has been sent before");
}
