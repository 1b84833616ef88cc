//! Joining by seeds, and the address book that nodes then store and share.

use std::net::SocketAddr;

use tempfile::TempDir;

use super::world::event;
use crate::testkit::wait_until;
use crate::{Availability, Config, Event, RaftServer, Refusal};

/// The folders of one cluster. Its secret keeps it apart from other tests, which may get its old ports.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn config(&self, node: u64, folder: &str) -> Config {
        let secret = self.0.path().as_os_str().as_encoded_bytes();
        Config::new(node, ([127, 0, 0, 1], 0), self.0.path().join(folder)).secret(secret)
    }

    async fn start(&self, node: u64, seed: Option<&RaftServer>) -> RaftServer {
        let config = self.config(node, &node.to_string()).seeds(seed.map(RaftServer::local_addr));
        RaftServer::start(config).await.unwrap()
    }
}

fn peers(server: &RaftServer) -> Vec<u64> {
    server.status().peers.iter().map(|peer| peer.node.0).collect()
}

async fn all_linked(servers: &[&RaftServer]) {
    let hears_all = |server: &&RaftServer| {
        let peers = server.status().peers.into_iter();
        peers.filter(|peer| peer.availability == Availability::Available).count()
            == servers.len() - 1
    };
    wait_until("all nodes are linked", async || servers.iter().all(hears_all)).await;
}

#[tokio::test]
async fn nodes_that_join_through_different_seeds_all_link_and_find_each_other_on_new_ports() {
    let site = Site::new();
    let third = site.start(3, None).await;
    let first = site.start(1, Some(&third)).await;
    let (fourth, second) = tokio::join!(site.start(4, Some(&first)), site.start(2, Some(&third)));
    all_linked(&[&first, &second, &third, &fourth]).await;

    // The stored book is enough to come back by, though only the others dial the highest id.
    fourth.shutdown().await.unwrap();
    let fourth = site.start(4, None).await;
    assert_eq!(peers(&fourth), [1, 2, 3]);
    all_linked(&[&first, &second, &third, &fourth]).await;
}

#[tokio::test]
async fn a_removal_reaches_all_nodes_even_one_that_was_down() {
    let site = Site::new();
    let first = site.start(1, None).await;
    let (second, third) = (site.start(2, Some(&first)).await, site.start(3, Some(&first)).await);
    all_linked(&[&first, &second, &third]).await;
    for server in [&second, &third] {
        server.shutdown().await.unwrap();
    }
    first.remove_node(3);
    let second = site.start(2, None).await;
    wait_until("node 2 drops node 3", async || peers(&second) == [1]).await;
    assert_eq!(peers(&first), [2]);
}

#[tokio::test]
async fn a_node_that_must_not_join_is_told_why_and_changes_no_address() {
    let site = Site::new();
    let first = site.start(1, None).await;
    let second = site.start(2, Some(&first)).await;
    all_linked(&[&first, &second]).await;
    let unshared = RaftServer::start(site.config(8, "8")).await.unwrap();
    unshared.add_node(8, unshared.local_addr()).unwrap();
    let other_cluster = Refusal::OtherCluster { ours: "other".into(), theirs: "raftstore".into() };
    for (config, seed, expected) in [
        (site.config(1, "twin of 1"), &first, Refusal::SameNodeId),
        (site.config(2, "twin of 2"), &first, Refusal::ThisNodeHasAnotherDisk),
        (site.config(5, "5").cluster_name("other"), &first, other_cluster),
        (site.config(6, "6"), &unshared, Refusal::NotASeed),
    ] {
        let mut events = seed.events();
        let joiner = RaftServer::start(config.seeds([seed.local_addr()])).await.unwrap();
        event(&mut events, |event| matches!(event, Event::Refused { .. }).then_some(())).await;
        let is_told = async || {
            joiner.node().peers.status(seed.node_id(), String::new()).refusal.as_ref()
                == Some(&expected)
        };
        wait_until("the joiner is told", is_told).await;
        assert!(peers(&joiner).is_empty());
        joiner.shutdown().await.unwrap();
    }
    assert_eq!(peers(&first), [2]);
    assert_eq!(first.status().peers[0].address, second.local_addr().to_string());
}

#[test]
fn seeds_that_cannot_work_are_refused() {
    let config =
        |address: &str| Config::new(1, address.parse::<SocketAddr>().unwrap(), "unused").insecure();
    for (config, cause) in [
        (config("127.0.0.1:1").seeds(["no port"]), "host:port"),
        (config("0.0.0.0:1").seeds(["h:1"]), "add `advertise`"),
        (config("127.0.0.1:1").advertise("h:1"), "add `seeds`"),
    ] {
        let error = config.check().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    config("0.0.0.0:1").seeds(["h:1"]).advertise("me:1").check().unwrap();
}
