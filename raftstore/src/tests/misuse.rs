//! Every wrong call gets a typed error, changes nothing, and neither panics nor hangs.

use std::net::UdpSocket;
use std::time::Duration;

use super::ledger::{Kind, Ledger, command};
use super::world::{MAIN, add, answer, remove, steady};
use crate::MemberType::{Active, Passive};
use crate::MembershipError::{NamedTwice, NoVoter, NotAMember, TooManyMembers, TooManyVoters};
use crate::testkit::wait_until;
use crate::{
    Bytes, Config, Error, Index, MAX_BYTES, MemberChange, NodeId, Partition, PartitionConfig,
    RaftServer, RequestOptions, StartError, Term,
};

/// Makes each call that needs a local replica, except `delete`, and returns their errors.
async fn local_errors(handle: &dyn Partition) -> [Option<Error>; 6] {
    [
        answer(handle.query_local(Bytes::new())).await.err(),
        answer(handle.read_barrier()).await.err(),
        answer(handle.truncate(Index(1))).await.err(),
        answer(handle.try_to_leader()).await.err(),
        answer(handle.status()).await.err(),
        answer(handle.stop()).await.err(),
    ]
}

/// Makes each call that goes to the leader, and returns their errors.
async fn leader_errors(handle: &dyn Partition) -> [Option<Error>; 4] {
    [
        answer(handle.submit(command(0))).await.err(),
        answer(handle.query(Bytes::new())).await.err(),
        answer(handle.change_member(&[remove(2)])).await.err(),
        answer(handle.transfer_leader(NodeId(1))).await.err(),
    ]
}

fn all<const N: usize>(error: &Error) -> [Option<Error>; N] {
    std::array::from_fn(|_| Some(error.clone()))
}

#[tokio::test]
async fn every_call_says_why_its_replica_or_server_is_gone() {
    let mut world = steady(3).start().await;
    let handles = [1, 2, 3].map(|node| world.main(node));
    let (server, remote) = (world.server(3).clone(), world.server(3).remote(MAIN, [1]));
    world.stop(3).await;
    handles[1].delete().await.unwrap();
    handles[0].stop().await.unwrap();
    for (handle, error) in handles.iter().zip([Error::Stopped, Error::Removed, Error::ShutDown]) {
        assert_eq!(local_errors(&**handle).await, all(&error));
        assert_eq!(leader_errors(&**handle).await, all(&error));
        assert!(!handle.has_quorum());
    }
    assert_eq!(handles[1].delete().await, Ok(()));
    assert_eq!(handles[2].delete().await, Err(Error::ShutDown));
    assert_eq!(leader_errors(&*remote).await, all(&Error::ShutDown));

    let machine = Ledger::open(Kind::Inline, 0, Default::default());
    let created = server.create_partition(PartitionConfig::join(9), machine);
    let errors = [
        created.await.err(),
        server.add_node(1, world.server(1).local_addr()).err(),
        server.replace_node(1).await.err(),
        server.delete_partition(MAIN).await.err(),
        server.status().stopped,
    ];
    assert_eq!(errors, all(&Error::ShutDown));
    server.remove_node(1);
    assert!(server.partition(MAIN).is_none());
    assert_eq!(server.shutdown().await, Ok(()));
}

#[tokio::test]
async fn calls_that_race_with_a_shutdown_are_all_answered() {
    let mut world = steady(3).start().await;
    for node in [2, 1] {
        let (server, replica) = (world.server(node).clone(), world.main(node));
        let remote = server.remote(99, 1..=3);
        let mut calls = tokio::task::JoinSet::new();
        let racing = async {
            for id in (100..2000).take_while(|_| server.status().stopped.is_none()) {
                let machine = Ledger::open(Kind::Inline, 0, Default::default());
                let created = server.create_partition(PartitionConfig::join(id), machine);
                let (write, lost) = (world.write(&*replica, 8), remote.submit(command(0)));
                let (status, cut) = (replica.status(), replica.truncate(Index(id)));
                calls.spawn(async move { drop(tokio::join!(created, write, lost, status, cut)) });
                tokio::task::yield_now().await;
            }
        };
        let stopping = async {
            world.write(&*replica, 8).await.unwrap();
            server.shutdown().await
        };
        answer(async { tokio::join!(racing, stopping) }).await.1.unwrap();
        answer(calls.join_all()).await;
        world.stop(node).await;
        world.restart(node).await;
        world.agree(MAIN).await;
    }
}

#[tokio::test]
async fn a_remote_handle_refuses_what_needs_a_replica() {
    let brief = Duration::from_millis(100);
    let setup = steady(2).tune(move |_, config| config.request_timeout(brief));
    let world = setup.start().await;
    let remote = world.server(2).remote(MAIN, [1]);
    assert_eq!(local_errors(&*remote).await, all(&Error::NotLocal));
    assert_eq!(remote.delete().await, Err(Error::NotLocal));
    assert_eq!(remote.leader_term(), (None, Term(0)));
    assert!(remote.members().is_empty());

    assert!(world.server(2).partition(99).is_none());
    let unknown = all(&Error::UnknownPartition(99.into()));
    let nowhere = world.server(2).remote(99, [0u64; 0]);
    assert_eq!(leader_errors(&*nowhere).await, unknown);
    // If the peer answers after the timeout, the error is `NoLeader`, so the calls are retried.
    let elsewhere = world.server(1).remote(99, [2]);
    let is_unknown = async || leader_errors(&*elsewhere).await == unknown;
    wait_until("the partition is said to be unknown", is_unknown).await;
    let stranger = world.server(2).remote(98, [77]);
    assert_eq!(leader_errors(&*stranger).await, all(&Error::NoLeader));
}

#[tokio::test]
async fn impossible_changes_and_oversized_requests_change_nothing() {
    let world = steady(2).start().await;
    let two = NodeId(2);
    let last = world.status(1).await.last_index;
    for handle in [world.main(1), world.main(2)] {
        let changes = [
            (vec![remove(1), remove(2)], NoVoter.into()),
            (vec![remove(1), MemberChange::Demote(two)], NoVoter.into()),
            (vec![remove(2), add(2, Passive)], NamedTwice(two).into()),
            (vec![MemberChange::Promote(NodeId(9))], NotAMember(NodeId(9)).into()),
            (vec![add(9, Active)], Error::UnknownNode(NodeId(9))),
            ((10..2000).map(remove).collect(), TooManyMembers.into()),
        ];
        for (changes, error) in changes {
            assert_eq!(handle.change_member(&changes).await, Err(error));
        }
        assert_eq!(handle.change_member(&[]).await, Ok(()));
        assert_eq!(handle.change_member(&[remove(9)]).await, Ok(()));
        let transfer = handle.transfer_leader(NodeId(9)).await;
        assert_eq!(transfer, Err(Error::NotAVoter(NodeId(9))));

        let huge = Bytes::from(vec![0; MAX_BYTES + 1]);
        let errors = [
            handle.submit(huge.clone()).await.err(),
            handle.query(huge.clone()).await.err(),
            handle.query_local(huge).await.err(),
            handle.query(command(MAX_BYTES as u64 + 1)).await.err(),
        ];
        assert_eq!(errors, all(&Error::TooLarge(MAX_BYTES + 1)));
        let refused = handle.query("no such query".into()).await;
        assert!(matches!(refused, Err(Error::QueryFailed(_))), "{refused:?}");
        let forever = RequestOptions::new().timeout(Duration::MAX);
        assert_eq!(handle.query_with(Bytes::new(), forever).await, Ok(Bytes::new()));
    }
    assert_eq!(world.status(1).await.last_index, last);
}

#[tokio::test]
async fn impossible_partitions_and_addresses_are_refused() {
    let mut world = steady(1).start().await;
    let configs = [
        (PartitionConfig::join(MAIN), Error::AlreadyOpen(MAIN.into())),
        (PartitionConfig::bootstrap(9, [0u64; 0]), NoVoter.into()),
        (PartitionConfig::bootstrap(9, [1, 1]), NamedTwice(NodeId(1)).into()),
        (PartitionConfig::bootstrap(9, [2, 3]), NotAMember(NodeId(1)).into()),
        (PartitionConfig::bootstrap(9, 1..=16), TooManyVoters.into()),
        (PartitionConfig::bootstrap(9, [1]).first_leader(2), NotAMember(NodeId(2)).into()),
    ];
    for (config, error) in configs {
        assert_eq!(world.create_partition(1, config).await.unwrap_err(), error);
    }
    assert_eq!(world.server(1).stored_partitions(), [MAIN.into()]);

    // Node 1 never dials node 0, so a bad address that was wrongly accepted would not be contacted.
    for address in ["", "host", ":1", "host:", "host:65536", "a b:1", &"é".repeat(200)] {
        let added = world.server(1).add_node(0, address);
        assert!(matches!(added, Err(Error::BadAddress(_))), "{address}");
    }
    assert_eq!(world.server(1).status().peers, []);
}

#[tokio::test]
async fn a_server_that_cannot_start_says_why_and_leaves_no_folder() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("node");
    let taken = UdpSocket::bind("127.0.0.1:0").unwrap();
    let config = Config::new(1, ([127, 0, 0, 1], 0), &folder);
    let configs = [
        (config.clone().secret(""), "secret is empty"),
        (config.clone().heartbeat(Duration::ZERO), "heartbeat"),
        (config.clone().heartbeat(Duration::MAX), "heartbeat"),
        (config.clone().election_timeout(Duration::from_millis(399)), "election timeout"),
        (config.clone().workers(0), "workers"),
        (config.clone().workers(17), "workers"),
        (config.clone().request_bytes(0), "request_bytes"),
        (config.clone().journal_bytes(256), "journal_bytes"),
        (config.clone().cluster_name(""), "cluster name"),
        (Config::new(1, taken.local_addr().unwrap(), &folder), "cannot listen"),
    ];
    for (config, cause) in configs {
        let error = RaftServer::start(config).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
        assert!(!folder.exists());
    }

    // These configurations are checked and never started, so that nothing listens off loopback.
    let exposed = Config::new(1, ([0, 0, 0, 0], 0), &folder);
    assert!(matches!(exposed.check(), Err(StartError::Config(_))));
    assert!(exposed.clone().secret("sixteen or more bytes").check().is_ok());
    assert!(exposed.insecure().check().is_ok());
}

#[tokio::test]
async fn budgets_at_either_extreme_still_work() {
    for bytes in [0, u64::MAX] {
        let setup = steady(3).kind(Kind::File).tune(move |_, config| {
            let config = config.snapshot_after_bytes(bytes).log_bytes(bytes);
            let config = config.retained_log_bytes(bytes).request_bytes(bytes.max(1));
            config.snapshot_bytes_per_second(bytes)
        });
        let world = setup.start().await;
        world.fill(1, 20, 512).await;
        world.truncate(&[1, 2, 3]).await;
        world.agree(MAIN).await;
    }
}
