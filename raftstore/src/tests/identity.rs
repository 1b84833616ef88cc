//! Nodes whose identity does not match: an empty disk, another cluster, a wrong secret, or a folder
//! that is in use or belongs to another node.

use std::fs;

use super::ledger::{Kind, Ledger};
use super::world::{MAIN, add, event, quick, remove, retry, steady};
use crate::testkit::{wait_for, wait_until};
use crate::{
    Config, Error, Event, MemberType, NodeId, PartitionConfig, RaftServer, Refusal, StartError,
    Term,
};

async fn refusal(server: &RaftServer, peer: u64) -> Refusal {
    wait_for("the link is refused", async || {
        let mut peers = server.status().peers.into_iter();
        peers.find(|status| status.node.0 == peer)?.refusal
    })
    .await
}

#[tokio::test]
async fn a_node_with_an_empty_disk_does_not_vote_until_it_is_replaced() {
    let mut world = quick(3).start().await;
    // Only nodes 1 and 3 get these writes. If node 2 and a wiped node 3 could form a quorum, the writes
    // would be lost.
    world.cut_off(2);
    world.fill(1, 5, 8).await;
    world.crash(3).await;
    world.crash(1).await;
    fs::remove_dir_all(world.folder(3)).unwrap();
    let mut events = world.server(2).events();
    world.heal(2);
    world.restart(3).await;

    let told = refusal(world.server(3), 2).await;
    assert_eq!(told, Refusal::ThisNodeHasAnotherDisk);
    assert!(told.to_string().contains("replace_node"));
    let refused = event(&mut events, |event| match event {
        Event::Refused { node, refusal } => Some((node, refusal)),
        _ => None,
    });
    assert_eq!(refused.await, (NodeId(3), Refusal::PeerHasAnotherDisk));
    let status = world.status(3).await;
    assert_eq!((status.term, status.vote), (Term(0), None));
    assert!(!world.main(2).is_leader());

    world.restart(1).await;
    let early = world.server(1).replace_node(3).await;
    assert_eq!(early, Err(Error::StillAMember(MAIN.into())));
    retry(|| world.main(1).change_member(&[remove(3)])).await;
    world.main(3).stop().await.unwrap();
    world.agree(MAIN).await;
    for node in [1, 2] {
        world.server(node).replace_node(3).await.unwrap();
    }
    world.join(3, MAIN).await;
    retry(|| world.main(1).change_member(&[add(3, MemberType::Active)])).await;
    world.lead(3, MAIN).await;
    world.agree(MAIN).await;
}

#[tokio::test]
async fn a_node_of_another_cluster_with_the_same_id_is_refused() {
    let (mut ours, theirs) = tokio::join!(steady(3).start(), steady(3).start());
    ours.crash(3).await;
    ours.fill(1, 5, 8).await;
    let impostor = theirs.server(3).local_addr();
    ours.server(1).add_node(3, impostor).unwrap();
    ours.server(1).node().transport.block(NodeId(3), false);
    let refused = refusal(ours.server(1), 3).await;
    assert!(matches!(refused, Refusal::OtherCluster { .. }), "{refused}");

    ours.restart(3).await;
    assert_eq!(ours.agree(MAIN).await.len(), 5);
    assert!(theirs.agree(MAIN).await.is_empty());
}

#[tokio::test]
async fn a_folder_serves_one_server_of_one_node_of_one_cluster() {
    let folder = tempfile::tempdir().unwrap();
    let config = |node| Config::new(node, ([127, 0, 0, 1], 0), folder.path());
    let refuses = async |config, cause| match RaftServer::start(config).await {
        Err(StartError::Folder(error)) => assert!(error.to_string().contains(cause), "{error}"),
        other => panic!("{other:?}"),
    };
    let server = RaftServer::start(config(1)).await.unwrap();
    refuses(config(1), "locked").await;
    server.shutdown().await.unwrap();
    refuses(config(2), "belongs to node 1").await;
    refuses(config(1).cluster_name("other"), "belongs to cluster").await;
    let server = RaftServer::start(config(1)).await.unwrap();
    server.shutdown().await.unwrap();
}

#[tokio::test]
async fn nodes_link_only_if_they_share_a_secret() {
    let folder = tempfile::tempdir().unwrap();
    let mut servers = Vec::new();
    for (node, secret) in [(1, "the right one"), (2, "the right one"), (3, "a wrong one")] {
        let config = Config::new(node, ([127, 0, 0, 1], 0), folder.path().join(node.to_string()));
        servers.push(RaftServer::start(config.secret(secret)).await.unwrap());
    }
    for server in &servers {
        for peer in &servers {
            server.add_node(peer.node_id(), peer.local_addr()).unwrap();
        }
    }
    let open = |server: &RaftServer| {
        let machine = Ledger::open(Kind::Inline, 0, Default::default());
        server.create_partition(PartitionConfig::bootstrap(MAIN, [1, 2]), machine)
    };
    let replica = open(&servers[0]).await.unwrap();
    open(&servers[1]).await.unwrap();
    wait_until("the two elect a leader", async || replica.has_quorum()).await;
    assert_eq!(refusal(&servers[0], 3).await, Refusal::Untrusted);
    for server in servers {
        server.shutdown().await.unwrap();
    }
}
