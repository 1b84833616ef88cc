//! State machines that already hold data when they are given to the library.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::ledger::Kind;
use super::world::{MAIN, add, each_kind, quick, retry};
use crate::testkit::{Cluster, Flaw, check_machine};
use crate::{BoxError, Bytes, Command, Error, MemberType, PartitionConfig, Snapshot, StateMachine};

#[tokio::test]
async fn a_later_member_gets_the_state_that_the_founders_came_with() {
    each_kind(async |kind| {
        let mut world = quick(4).kind(kind).start().await;
        const FILLED: u64 = 9;
        for node in 1..=3 {
            world.probe_of(node, FILLED).record().stored.numbers = vec![70, 71];
        }
        world.bootstrap(FILLED, 1..=3).await;
        world.join(4, FILLED).await;
        retry(|| world.partition(1, FILLED).change_member(&[add(4, MemberType::Active)])).await;
        assert_eq!(world.agree(FILLED).await, [70, 71]);
    })
    .await;
}

#[tokio::test]
async fn the_store_of_another_partition_or_node_is_refused_and_left_alone() {
    let mut world = quick(3).kind(Kind::OnDisk).start().await;
    const OTHER: u64 = 9;
    world.bootstrap(OTHER, 1..=3).await;
    world.fill(1, 5, 8).await;
    world.truncate(&[2]).await;
    retry(|| world.partition(1, OTHER).read_barrier()).await;
    world.main(1).stop().await.unwrap();
    let strangers = [(1, OTHER, "the replica of partition 9"), (2, MAIN, "another data folder's")];
    for is_deleted in [false, true] {
        for (node, partition, whose) in strangers {
            let store = world.probe_of(node, partition).record().stored.clone();
            world.probe(1).record().stored = store.clone();
            let refusal = world.create_partition(1, PartitionConfig::join(MAIN)).await.err();
            assert!(
                matches!(&refusal, Some(Error::Failed(why)) if why.contains(whose)),
                "{refusal:?}"
            );
            assert_eq!(world.probe(1).record().stored.index, store.index);
        }
        if !is_deleted {
            world.server(1).delete_partition(MAIN).await.unwrap();
        }
    }
}

/// A state machine that counts commands in a file, and does not declare that through `durable_index`.
struct Undeclared(PathBuf);

impl Undeclared {
    fn open(folder: &Path) -> Result<Self, BoxError> {
        fs::create_dir_all(folder)?;
        Ok(Self(folder.join("count")))
    }

    fn count(&self) -> Vec<u8> {
        fs::read(&self.0).unwrap_or_default()
    }
}

impl StateMachine for Undeclared {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        fs::write(&self.0, [self.count(), b"|".into()].concat())?;
        Ok(self.count().into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.count().into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        Ok(std::io::copy(snapshot, &mut fs::File::create(&self.0)?).map(drop)?)
    }
}

#[tokio::test]
async fn a_machine_that_stores_itself_and_does_not_say_so_applies_nothing_twice() {
    let mut cluster = Cluster::start(1, |place| Undeclared::open(&place.folder)).await;
    cluster.bootstrap(7, [1]).await;
    assert_eq!(cluster.submit(7, "").await, "|");
    cluster.crash(1).await;
    cluster.restart(1).await;
    assert_eq!(cluster.submit(7, "").await, "||");
}

#[test]
fn check_machine_names_a_machine_that_stores_itself_and_does_not_say_so() {
    let flaw = check_machine(Undeclared::open, &[b"one", b"two"], &[]).unwrap_err();
    assert!(matches!(flaw, Flaw::NoDurableIndex(_)), "{flaw}");
}
