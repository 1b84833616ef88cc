//! Budgets that hold for a whole node, when many partitions press on them at once.

use std::io::Read;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::RwLock;

use super::world::answer;
use crate::testkit::{Cluster, wait_until};
use crate::{BoxError, Bytes, Command, Index, Snapshot, StateMachine};

/// What all of a test's machines share, as real ones might share a store.
#[derive(Default)]
struct Store {
    /// Applying waits while a test holds this for writing.
    applying: RwLock<()>,
    /// Writing a snapshot out waits while a test holds this for writing.
    writing: RwLock<()>,
    /// How many snapshots have been frozen and not yet written.
    views: AtomicUsize,
    most_views: AtomicUsize,
}

/// A state machine that a test can block through the shared [`Store`].
struct SharedStoreMachine(Arc<Store>);

impl StateMachine for SharedStoreMachine {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        drop(self.0.applying.read());
        Ok(Bytes::new())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        let store = Arc::clone(&self.0);
        store.most_views.fetch_max(store.views.fetch_add(1, SeqCst) + 1, SeqCst);
        Ok(Snapshot::stream(move |out| {
            drop(store.writing.read());
            store.views.fetch_sub(1, SeqCst);
            out.write_all(&[0; 20 << 10])
        }))
    }

    fn restore(&mut self, _: &mut dyn Read) -> Result<(), BoxError> {
        Ok(())
    }
}

/// Starts one node with `partitions` partitions, numbered from 0.
async fn start(partitions: u64) -> (Cluster, Arc<Store>) {
    let store = Arc::<Store>::default();
    let shared = Arc::clone(&store);
    let mut cluster = Cluster::start(1, move |_| Ok(SharedStoreMachine(Arc::clone(&shared)))).await;
    for id in 0..partitions {
        cluster.bootstrap(id, [1]).await;
    }
    for id in 0..partitions {
        cluster.submit(id, "").await;
    }
    (cluster, store)
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "the lock is the fault")]
async fn when_more_machines_block_than_there_are_threads_all_of_them_withdraw() {
    let (cluster, store) = start(300).await;
    let hung = store.applying.write();
    let calls: Vec<_> = (0..300).map(|id| cluster.partition(1, id).submit(Bytes::new())).collect();
    wait_until("none leads", async || cluster.server(1).status().leading == 0).await;
    for call in calls {
        assert!(answer(call).await.is_err());
    }
    drop(hung);
    wait_until("all lead again", async || cluster.server(1).status().leading == 300).await;
}

#[tokio::test]
#[expect(clippy::await_holding_lock, reason = "the lock is the fault")]
async fn a_large_snapshot_is_not_frozen_until_it_can_be_written() {
    let (cluster, store) = start(30).await;
    let replicas: Vec<_> = (0..30).map(|id| cluster.partition(1, id)).collect();
    // A first snapshot of each machine tells the node that its snapshots are large.
    for (id, replica) in (0..).zip(&replicas) {
        replica.truncate(Index(u64::MAX)).await.unwrap();
        cluster.submit(id, "").await;
    }
    let slow = store.writing.write();
    let calls: Vec<_> = replicas.iter().map(|replica| replica.truncate(Index(u64::MAX))).collect();
    wait_until("every writer has one", async || store.views.load(SeqCst) >= 8).await;
    // Each command queues behind its machine's request for a snapshot, so once it is answered that
    // request has been handled.
    for id in 0..30 {
        cluster.submit(id, "").await;
    }
    drop(slow);
    for call in calls {
        answer(call).await.unwrap();
    }
    assert_eq!(store.most_views.load(SeqCst), 8);
}
