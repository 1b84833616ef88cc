//! Comparing a partition's replicas.

use std::io::{self, Read};
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::typed::Words;
use super::world::{answer, event, retry, steady};
use crate::testkit::{Cluster, Place, wait_until};
use crate::{
    BoxError, Bytes, Command, Config, Error, Event, NodeId, PartitionConfig, Snapshot,
    StateMachine, Verification,
};

/// Three replicas of [`Words`], in which those of the `odd` nodes start with a word of their own.
async fn cluster(odd: &'static [u64]) -> Cluster {
    let machine = |place: &Place| {
        let counts = odd.contains(&place.node.0).then(|| (place.node.to_string(), 0));
        Ok(Words { counts: counts.into_iter().collect(), ..Words::default() })
    };
    let mut cluster = Cluster::start(4, machine).await;
    for node in 1..=3 {
        let config = PartitionConfig::bootstrap(7, [1, 2, 3]).starts_empty();
        cluster.create_partition(node, config).await.unwrap();
    }
    cluster.leader(7).await;
    cluster
}

async fn verify(cluster: &Cluster) -> Verification {
    let hears_all =
        async || cluster.server(4).status().peers.iter().all(|it| it.silent_for.is_some());
    wait_until("node 4 is linked", hears_all).await;
    answer(cluster.server(4).locate(7).verify()).await.unwrap()
}

#[tokio::test]
async fn equal_replicas_agree_while_commands_go_on_whatever_the_order_of_their_maps() {
    let cluster = cluster(&[]).await;
    let session = answer(cluster.server(1).typed::<Words>(7).session()).await.unwrap();
    for round in 0..5 {
        (0..200).for_each(|word| drop(session.submit(&format!("{round} {word}"))));
        let found = verify(&cluster).await;
        assert!(found.is_sound() && found.has_majority && found.agreeing.len() == 3, "{found:?}");
    }
}

#[tokio::test]
async fn a_replica_that_differs_from_the_majority_is_named_and_told() {
    let cluster = cluster(&[2]).await;
    let mut events = cluster.server(2).events();
    let found = verify(&cluster).await;
    assert_eq!(
        (&found.agreeing[..], &found.differing[..]),
        (&[NodeId(1), NodeId(3)][..], &[NodeId(2)][..])
    );
    let index = |event| if let Event::Diverged { index, .. } = event { Some(index) } else { None };
    assert_eq!(event(&mut events, index).await, found.index);
}

#[tokio::test]
async fn two_replicas_that_differ_while_the_third_is_down_have_no_majority() {
    let mut cluster = cluster(&[2]).await;
    assert!(verify(&cluster).await.has_majority);
    cluster.stop(3).await;
    let found = verify(&cluster).await;
    assert_eq!(
        (found.has_majority, found.differing.len(), found.unchecked[0].0),
        (false, 1, NodeId(3))
    );
}

#[tokio::test]
async fn a_machine_with_no_digest_is_told_to_implement_one() {
    let world = steady(3).start().await;
    assert_eq!(answer(world.main(2).verify()).await, Err(Error::NoDigest));
}

/// A machine whose digest fails on node 1, panics on node 2, and on node 3 hangs while the test runs.
struct Undigestible(NodeId, Receiver<()>);

impl StateMachine for Undigestible {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        Ok(Bytes::new())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(Vec::new().into())
    }

    fn restore(&mut self, _: &mut dyn Read) -> Result<(), BoxError> {
        Ok(())
    }

    fn digest(&mut self) -> Result<Option<Snapshot>, BoxError> {
        let end = self.1.clone();
        match self.0.0 {
            1 => Err("no digest today".into()),
            2 => panic!("a planted panic"),
            _ => Ok(Some(Snapshot::stream(move |_| end.recv().map_err(io::Error::other)))),
        }
    }
}

#[tokio::test]
async fn a_digest_that_fails_panics_or_hangs_leaves_its_replica_unchecked_and_running() {
    let (running, end) = crossbeam_channel::bounded(0);
    let configure = |_, config: Config| config.request_timeout(Duration::from_secs(3));
    let machine = move |place: &Place| Ok(Undigestible(place.node, end.clone()));
    let mut cluster = Cluster::start_with(3, configure, machine).await;
    cluster.bootstrap(7, [1, 2, 3]).await;
    for node in 1..=3 {
        retry(|| cluster.partition(node, 7).read_barrier()).await;
    }
    let found = retry(|| cluster.partition(1, 7).verify()).await;
    drop(running);
    assert_eq!(found.unchecked.len(), 3, "{found:?}");
    for ((node, reason), cause) in found.unchecked.iter().zip(["today", "planted", "progress"]) {
        assert!(reason.contains(cause), "{reason}");
        retry(|| cluster.partition(*node, 7).read_barrier()).await;
    }
}
