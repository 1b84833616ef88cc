//! Tests of links, the handshake and its refusals, with real transports on loopback.

use bytes::Bytes;
use consensus::NodeId;

use super::handshake::{HandshakeStream, Hello};
use super::harness::{MALFORMED, Node, Pair};
use super::receive::BUDGET_BYTES;
use super::{Channel, Refusal};

/// Asserts that neither node has pinned the other's disk.
fn assert_strangers(one: &Node, other: &Node) {
    assert_eq!(one.identity.pinned_disk(other.id()), None);
    assert_eq!(other.identity.pinned_disk(one.id()), None);
}

/// Has two nodes that never met try to link, and returns the refusal that each reports.
async fn refusals(low: &mut Node, high: &mut Node) -> [Refusal; 2] {
    high.add(low);
    low.add(high);
    let (dialed, at_low) = low.refusal().await;
    let (dialer, at_high) = high.refusal().await;
    assert_eq!((dialer, dialed), (low.id(), high.id()));
    assert_strangers(low, high);
    [at_low, at_high]
}

#[tokio::test(flavor = "multi_thread")]
async fn frames_arrive_aligned_and_in_the_order_of_their_channel() {
    let mut pair = Pair::linked().await;
    assert!(pair.low.identity.is_introduced(NodeId(2)));
    assert!(pair.high.identity.is_introduced(NodeId(1)));
    let channels = [Channel::Urgent, Channel::Log(0), Channel::Requests(15)];
    let frame = |channel: usize, number: usize| {
        let word = [channel as u8, number as u8, (number >> 8) as u8];
        Bytes::from(word.repeat(1 + number * 37 % 5000))
    };
    let link = pair.high_link.clone();
    let sender = std::thread::spawn(move || {
        for number in 0..500 {
            for (index, channel) in channels.into_iter().enumerate() {
                link.send(channel, frame(index, number));
            }
        }
    });
    let mut next = [0; 3];
    for _ in 0..1500 {
        let (received, _) = pair.low.frame().await;
        let channel = usize::from(received[0]);
        assert!(received == frame(channel, next[channel]));
        assert_eq!(received.as_ptr().addr() % 16, 0);
        next[channel] += 1;
    }
    sender.join().unwrap();
}

#[tokio::test]
async fn the_largest_and_the_smallest_frames_pass() {
    let mut pair = Pair::linked().await;
    let largest = Bytes::from(b"01234".repeat(8 << 20));
    for frame in [Bytes::new(), largest, Bytes::new()] {
        pair.low_link.send(Channel::Log(3), frame.clone());
        let (received, _) = pair.high.frame().await;
        assert!(received == frame);
        assert_eq!(received.as_ptr().addr() % 16, 0);
    }
}

#[tokio::test]
async fn a_spent_budget_pauses_its_own_kind_of_frame_only() {
    let mut pair = Pair::linked().await;
    let half = Bytes::from(vec![0; BUDGET_BYTES / 2]);
    pair.low_link.send(Channel::Requests(0), half.clone());
    pair.low_link.send(Channel::Requests(0), half.clone());
    let held = pair.high.frame().await;
    // Were the second request being read, it would arrive before this longer frame.
    pair.low_link.send(Channel::Log(0), vec![0; 40 << 20].into());
    let log = pair.high.frame().await;
    assert_eq!(log.0.len(), 40 << 20);
    pair.low_link.send(Channel::Urgent, "vote".into());
    assert!(pair.high.frame().await.0 == "vote");
    drop(held);
    assert_eq!(pair.high.frame().await.0.len(), half.len());
}

#[tokio::test]
async fn a_frame_that_cannot_be_queued_ends_the_link() {
    let frame = Bytes::from(vec![0; 32 << 20]);
    for (channel, count, cause) in [
        (Channel::Urgent, 1, "over the 4194304 that Urgent takes"),
        (Channel::Log(0), 33, "waiting to be sent"),
    ] {
        let mut pair = Pair::linked().await;
        (0..count).for_each(|_| pair.low_link.send(channel, frame.clone()));
        pair.both_down().await;
        assert!(pair.high_link.end_reason().unwrap().contains(cause));
    }
}

#[tokio::test]
async fn bad_bytes_end_the_link_and_a_new_one_follows() {
    let rejected = [&b"\x01\x09\0\0\0"[..], &[0; 8], MALFORMED].concat();
    for (bytes, cause) in [
        (&rejected[..], "test frame is malformed"),
        (b"\x01\xff\xff\xff\xff", "a frame of 4294967295 bytes"),
        (b"\x01\x09\0\0\0\0\0\0\0\0\0\0\0cut", "closed a channel"),
        (b"\x41", "unknown channel, 65"),
    ] {
        let mut pair = Pair::linked().await;
        let mut stream = pair.low_link.connection().open_uni().await.unwrap();
        stream.write_all(bytes).await.unwrap();
        stream.finish().unwrap();
        pair.both_down().await;
        let reason = pair.low_link.end_reason().unwrap();
        assert!(reason.contains(cause), "{reason}");
        assert!(pair.low.up().await.id() > pair.low_link.id());
    }
}

#[tokio::test]
async fn closing_tells_the_peer_and_frees_the_port_though_links_are_held() {
    let mut pair = Pair::linked().await;
    pair.high.transport.close().await;
    let mut high = pair.high.restart();
    high.add(&pair.low);
    pair.both_down().await;
    let reason = pair.low_link.end_reason().unwrap();
    assert!(reason.contains("shutting down"), "{reason}");
    pair.low.up().await.send(Channel::Log(0), "again".into());
    high.up().await;
    assert_eq!(high.frame().await.0, "again");
}

#[tokio::test]
async fn a_killed_and_restarted_answerer_resets_the_old_link() {
    let mut pair = Pair::linked().await;
    pair.high.transport.shared.quic.unplug();
    let mut high = pair.high.restart();
    high.add(&pair.low);
    pair.low_link.send(Channel::Urgent, "heartbeat".into());
    assert_eq!(pair.low.down().await, pair.low_link.id());
    assert_eq!(pair.low_link.end_reason(), Some("reset by peer"));
    assert_eq!(pair.low.up().await.peer(), NodeId(2));
    assert_eq!(high.up().await.peer(), NodeId(1));
}

#[tokio::test]
async fn a_new_connection_replaces_the_old() {
    let mut pair = Pair::linked().await;
    pair.low.transport.shared.quic.unplug();
    let mut low = pair.low.restart();
    low.add(&pair.high);
    low.up().await;
    assert_eq!(pair.high.down().await, pair.high_link.id());
    assert!(pair.high.up().await.id() > pair.high_link.id());
}

#[tokio::test]
async fn a_changed_address_is_dialed() {
    let (mut low, high) = (Node::new(1), Node::new(2));
    let silent = super::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    silent.set_nonblocking(true).unwrap();
    let silent = tokio::net::UdpSocket::from_std(silent).unwrap();
    let address = silent.local_addr().unwrap().to_string();
    high.add(&low);
    low.transport.add_node(NodeId(2), address);
    silent.recv(&mut [0; 2000]).await.unwrap();
    let name = format!("localhost:{}", high.transport.local_addr().port());
    low.transport.add_node(NodeId(2), name.clone());
    assert_eq!(low.up().await.peer(), NodeId(2));
    assert_eq!(low.transport.nodes(), [(NodeId(2), name)]);
}

#[tokio::test]
async fn either_side_can_cut_a_link_and_heal_it() {
    for (blocker, peer) in [(0, NodeId(2)), (1, NodeId(1))] {
        let mut pair = Pair::linked().await;
        [&pair.low, &pair.high][blocker].transport.block(peer, true);
        pair.both_down().await;
        let transport = &[&pair.low, &pair.high][blocker].transport;
        transport.block(peer, false);
        pair.low.up().await.send(Channel::Urgent, "healed".into());
        pair.high.up().await;
        assert_eq!(pair.high.frame().await.0, "healed");
    }
}

#[tokio::test]
async fn a_node_is_refused_while_it_is_not_in_the_address_book() {
    let (mut low, mut high) = (Node::new(1), Node::new(2));
    let refusal = Refusal::NotInAddressBook { node: NodeId(1), book_of: NodeId(2) };
    low.add(&high);
    assert_eq!(low.refusal().await, (NodeId(2), refusal.clone()));
    assert_eq!(high.refusal().await, (NodeId(1), refusal.clone()));
    assert_strangers(&low, &high);

    let mut pair = Pair::link(low, high).await;
    pair.high.transport.remove_node(NodeId(1));
    pair.both_down().await;
    assert_eq!(pair.high.transport.nodes(), []);
    assert_eq!(pair.low.refusal().await, (NodeId(2), refusal));
}

#[tokio::test]
async fn another_cluster_is_refused() {
    let (mut low, mut high) = (Node::with(1, "blue", &[]), Node::with(2, "red", &[]));
    let expected = [("blue", "red"), ("red", "blue")].map(|(ours, theirs)| Refusal::OtherCluster {
        ours: ours.to_owned(),
        theirs: theirs.to_owned(),
    });
    assert_eq!(refusals(&mut low, &mut high).await, expected);
}

#[tokio::test]
async fn a_secret_that_either_side_does_not_accept_is_refused() {
    let cases: [(&[&str], &[&str]); 4] = [
        (&["old"], &["new"]),
        (&[], &["new"]),
        (&["new", "old"], &["old"]),
        (&["old"], &["new", "old"]),
    ];
    for (low, high) in cases {
        let (mut low, mut high) = (Node::with(1, "blue", low), Node::with(2, "blue", high));
        let expected = [Refusal::Untrusted, Refusal::Untrusted];
        assert_eq!(refusals(&mut low, &mut high).await, expected);
    }
}

#[tokio::test]
async fn nodes_link_halfway_through_a_rotation_of_the_secret() {
    let low = Node::with(1, "blue", &["new", "old"]);
    let high = Node::with(2, "blue", &["old", "new"]);
    assert_eq!(Pair::link(low, high).await.low_link.peer(), NodeId(2));
}

#[tokio::test]
async fn a_link_survives_added_secrets_and_ends_when_its_own_secret_is_withdrawn() {
    let set_secrets = |node: &Node, secrets: &[&str]| {
        let secrets = secrets.iter().map(|&secret| secret.into()).collect();
        node.transport.set_trust(&super::Trust { secrets, ..Default::default() })
    };
    let [low, high] = [1, 2].map(|id| Node::with(id, "blue", &["old"]));
    let mut pair = Pair::link(low, high).await;
    set_secrets(&pair.low, &[""]).unwrap_err();
    set_secrets(&pair.low, &["new", "old"]).unwrap();
    assert_eq!(pair.low_link.end_reason(), None);

    set_secrets(&pair.low, &["new"]).unwrap();
    pair.both_down().await;
    assert_eq!(pair.low.refusal().await, (NodeId(2), Refusal::Untrusted));
    set_secrets(&pair.high, &["new"]).unwrap();
    assert_eq!(pair.low.up().await.peer(), NodeId(2));
}

#[tokio::test]
async fn another_node_at_the_address_is_refused() {
    let (mut low, mut third) = (Node::new(1), Node::new(3));
    third.add(&low);
    let address = third.transport.local_addr().to_string();
    low.transport.add_node(NodeId(2), address);
    let refusal = Refusal::WrongNode { dialer: NodeId(1), expected: NodeId(2), found: NodeId(3) };
    assert_eq!(low.refusal().await, (NodeId(2), refusal.clone()));
    assert_eq!(third.refusal().await, (NodeId(1), refusal));
    assert_strangers(&low, &third);
    assert_eq!(low.identity.pinned_disk(NodeId(2)), None);
}

#[tokio::test]
async fn a_release_with_no_common_wire_version_is_refused() {
    let (low, mut high) = (Node::new(1), Node::new(2));
    high.add(&low);
    let mut future = Hello::new(&low.identity, Some(NodeId(2)));
    (future.oldest_wire_version, future.newest_wire_version) = (7, 9);
    let quic = &low.transport.shared.quic;
    let connecting = quic.connect(high.transport.local_addr()).unwrap();
    let connection = connecting.await.unwrap();
    let mut stream = HandshakeStream::from(connection.open_bi().await.unwrap());
    stream.say_hello(&future).await.unwrap();
    let answer = stream.hear_hello().await.unwrap();

    let refusal = |ours, theirs| Refusal::NoCommonWireVersion { ours, theirs };
    assert_eq!(future.judge(&answer), Err(refusal(7..=9, 2..=2)));
    assert_eq!(high.refusal().await, (NodeId(1), refusal(2..=2, 7..=9)));
    assert_strangers(&low, &high);
}

#[tokio::test]
async fn a_wiped_node_is_refused_until_its_old_disk_is_forgotten() {
    for wiped_id in [1, 2] {
        let mut pair = Pair::linked().await;
        let (kept, lost) = match wiped_id {
            1 => (&mut pair.high, &pair.low),
            _ => (&mut pair.low, &pair.high),
        };
        lost.transport.close().await;
        kept.down().await;
        let mut wiped = Node::new(wiped_id);
        wiped.add(kept);
        kept.add(&wiped);
        let told = (wiped.refusal().await, kept.refusal().await);
        assert_eq!(told.0, (kept.id(), Refusal::ThisNodeHasAnotherDisk));
        assert_eq!(told.1, (wiped.id(), Refusal::PeerHasAnotherDisk));
        assert_eq!(wiped.identity.pinned_disk(kept.id()), None);
        let pinned = |node: &Node| node.identity.pinned_disk(NodeId(wiped_id));
        assert_eq!(pinned(kept), Some(lost.identity.disk()));

        kept.identity.forget(wiped.id()).unwrap();
        kept.up().await;
        wiped.up().await;
        assert_eq!(pinned(kept), Some(wiped.identity.disk()));
    }
}
