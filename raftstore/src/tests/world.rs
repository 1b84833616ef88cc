//! A cluster of ledgers, with a history of every write and what its caller was told.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::fs;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use wal::fs::MemoryDisk;

use super::ledger::{Kind, Ledger, Probe, numbers, padded};
use crate::testkit::{Cluster, wait_for, wait_until};
use crate::{
    Bytes, Config, Error, Event, Events, Index, MemberChange, MemberType, NodeId, Partition,
    PartitionConfig, PartitionId, PartitionStatus, Pending, Term,
};

/// The partition that every world starts with, on its first three nodes. Node 1 campaigns first.
pub(super) const MAIN: u64 = 6;
/// The term of the first elected leader. It is 2 because the founding membership takes a term and an
/// index of its own.
pub(super) const FIRST_TERM: Term = Term(2);
pub(super) const SECOND_TERM: Term = Term(3);
pub(super) const KIB: usize = 1 << 10;
pub(super) const MIB: usize = 1 << 20;

type Tune = Box<dyn Fn(NodeId, Config) -> Config + Send + Sync>;
type Probes = Arc<Mutex<BTreeMap<(NodeId, PartitionId), Arc<Probe>>>>;

/// A builder for a [`World`]. Start from [`quick`] or [`steady`].
pub(super) struct Setup {
    nodes: u64,
    kind: Kind,
    padding: usize,
    is_steady: bool,
    is_breakable: bool,
    tune: Tune,
}

/// Sets up nodes with short timeouts. They replace a lost leader quickly, and may replace a healthy one
/// too.
pub(super) fn quick(nodes: u64) -> Setup {
    Setup {
        nodes,
        kind: Kind::Inline,
        padding: 20 * KIB,
        is_steady: false,
        is_breakable: false,
        tune: Box::new(|_, config| config),
    }
}

/// Sets up nodes whose leaders change only on request, with node 1 leading [`MAIN`].
pub(super) fn steady(nodes: u64) -> Setup {
    Setup { is_steady: true, ..quick(nodes) }
}

impl Setup {
    pub(super) fn kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    pub(super) fn padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    /// Puts the logs on simulated disks.
    pub(super) fn breakable(mut self) -> Self {
        self.is_breakable = true;
        self
    }

    pub(super) fn tune(
        mut self,
        tune: impl Fn(NodeId, Config) -> Config + Send + Sync + 'static,
    ) -> Self {
        self.tune = Box::new(tune);
        self
    }

    pub(super) async fn start(self) -> World {
        let (kind, padding, nodes) = (self.kind, self.padding, self.nodes);
        let disks: Vec<_> = (0..nodes).map(MemoryDisk::new).collect();
        let probes = Probes::default();
        let (own_disks, own_probes) = (disks.clone(), Arc::clone(&probes));
        let configure = move |node: NodeId, mut config: Config| {
            if self.is_steady {
                let never = Duration::from_secs(100);
                config = config.election_timeout(never).request_timeout(never);
            }
            if self.is_breakable {
                config.file_system = Some(own_disks[node.0 as usize - 1].file_system());
            }
            (self.tune)(node, config.workers(1))
        };
        let cluster = Cluster::start_with(nodes, configure, move |place| {
            let mut probes = own_probes.lock();
            let probe = probes.entry((place.node, place.partition)).or_default();
            Ok(Ledger::open(kind, padding, Arc::clone(probe)))
        });
        let mut world = World { cluster: cluster.await, disks, probes, history: Arc::default() };
        // With `starts_empty` there is no first snapshot, so each snapshot in a test is one that the
        // test causes.
        let config = PartitionConfig::bootstrap(MAIN, 1..=nodes.min(3)).starts_empty();
        for node in 1..=nodes.min(3) {
            world.create_partition(node, config.clone()).await.unwrap();
        }
        world.lead(1, MAIN).await;
        world.agree(MAIN).await;
        world
    }
}

/// Each write's partition and outcome, indexed by the write's number. The outcome says whether the
/// write was applied, and is `None` while that is not known.
#[derive(Default)]
struct History(Mutex<Vec<(PartitionId, Option<bool>)>>);

impl History {
    fn write(
        self: &Arc<Self>,
        handle: &dyn Partition,
        bytes: usize,
    ) -> impl Future<Output = Result<Bytes, Error>> + use<> {
        let mut writes = self.0.lock();
        let number = writes.len();
        writes.push((handle.id(), None));
        let (pending, history) = (handle.submit(padded(number as u64, bytes)), Arc::clone(self));
        async move {
            let result = pending.await;
            history.0.lock()[number].1 =
                (result != Err(Error::OutcomeUnknown)).then_some(result.is_ok());
            result
        }
    }

    fn with_outcome(&self, id: PartitionId, was_applied: bool) -> BTreeSet<u64> {
        let writes = self.0.lock();
        let numbered = (0..).zip(writes.iter());
        numbered
            .filter_map(|(number, write)| (*write == (id, Some(was_applied))).then_some(number))
            .collect()
    }
}

/// A running test cluster, with its simulated disks, its state machines' probes and its history of
/// writes.
pub(super) struct World {
    cluster: Cluster,
    disks: Vec<MemoryDisk>,
    probes: Probes,
    history: Arc<History>,
}

impl World {
    pub(super) fn main(&self, node: u64) -> Arc<dyn Partition> {
        self.partition(node, MAIN)
    }

    pub(super) async fn status(&self, node: u64) -> PartitionStatus {
        self.main(node).status().await.unwrap()
    }

    pub(super) fn probe(&self, node: u64) -> Arc<Probe> {
        self.probe_of(node, MAIN)
    }

    pub(super) fn probe_of(&self, node: u64, id: u64) -> Arc<Probe> {
        let mut probes = self.probes.lock();
        Arc::clone(probes.entry((node.into(), id.into())).or_default())
    }

    pub(super) fn disk(&self, node: u64) -> &MemoryDisk {
        &self.disks[node as usize - 1]
    }

    pub(super) async fn join(&mut self, node: u64, id: u64) -> Arc<dyn Partition> {
        let joined = self.create_partition(node, PartitionConfig::join(id));
        joined.await.unwrap()
    }

    pub(super) async fn lead(&self, node: u64, id: u64) {
        retry(|| self.partition(node, id).try_to_leader()).await;
    }

    /// Submits the next number, and notes what its caller is told.
    pub(super) fn write(
        &self,
        handle: &dyn Partition,
        bytes: usize,
    ) -> impl Future<Output = Result<Bytes, Error>> + use<> {
        self.history.write(handle, bytes)
    }

    /// Writes commands of `bytes` bytes to [`MAIN`] through `node`, until `count` more are
    /// acknowledged.
    pub(super) async fn fill(&self, node: u64, mut count: usize, bytes: usize) {
        let handle = self.main(node);
        wait_until("the writes are acknowledged", async || {
            let writes: Vec<_> = (0..count).map(|_| self.write(&*handle, bytes)).collect();
            for write in writes {
                count -= usize::from(write.await.is_ok());
            }
            count == 0
        })
        .await;
    }

    /// Keeps writing through each handle until the result is dropped.
    pub(super) fn load(
        &self,
        handles: impl IntoIterator<Item = Arc<dyn Partition>>,
        bytes: usize,
    ) -> JoinSet<()> {
        let writer = |handle: Arc<dyn Partition>| {
            let history = Arc::clone(&self.history);
            async move {
                loop {
                    // The history has the result. The pause leaves the cores to other tests.
                    let _ = history.write(&*handle, bytes).await;
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
        };
        handles.into_iter().map(writer).collect()
    }

    pub(super) fn acknowledged(&self) -> usize {
        self.history.with_outcome(MAIN.into(), true).len()
    }

    /// Waits until a [`load`](Self::load) on [`MAIN`] has had `count` more writes acknowledged.
    pub(super) async fn progress(&self, count: usize) {
        let goal = self.acknowledged() + count;
        wait_until("writes go on", async || self.acknowledged() >= goal).await;
    }

    /// Asserts that the reachable replicas come to hold one list, which has each acknowledged write
    /// once and no refused one. Returns it.
    pub(super) async fn agree(&self, id: u64) -> Vec<u64> {
        let acknowledged = self.history.with_outcome(id.into(), true);
        let list = wait_for("the replicas agree", async || {
            let mut lists = BTreeSet::new();
            for (node, replica) in self.replicas(id) {
                match replica.read_barrier().await {
                    Err(Error::NotLocal) => continue,
                    barrier => barrier.ok()?,
                }
                let list = numbers(&replica.query_local(Bytes::new()).await.ok()?);
                let held = BTreeSet::from_iter(list.iter().copied());
                assert_eq!(held.len(), list.len(), "node {node} has a repeat");
                let lost: Vec<_> = acknowledged.difference(&held).collect();
                assert!(lost.is_empty(), "node {node} has lost writes: {lost:?}");
                lists.insert(list);
            }
            lists.pop_first().filter(|_| lists.is_empty())
        })
        .await;
        let refused = self.history.with_outcome(id.into(), false);
        let applied = list.iter().find(|number| refused.contains(number));
        assert_eq!(applied, None, "a refused write was applied");
        list
    }

    /// Drops all of [`MAIN`]'s log on these nodes, so that only a snapshot can repair another.
    pub(super) async fn truncate(&self, nodes: &[u64]) {
        for &node in nodes {
            let replica = self.main(node);
            retry(|| replica.read_barrier()).await;
            let applied = replica.applied_index();
            assert!(replica.truncate(Index(u64::MAX)).await.unwrap() >= applied);
        }
    }

    /// Crashes nodes at one instant. Their logs lose all that is unsynced, and their machines and
    /// snapshot files stay as that instant found them.
    pub(super) async fn cut_power(&mut self, nodes: &[u64]) {
        for &node in nodes {
            self.disk(node).crash_keeping(|| false);
        }
        for &node in nodes {
            let paths = self.snapshot_files(node).into_iter();
            let files: Vec<_> =
                paths.filter_map(|path| Some((fs::read(&path).ok()?, path))).collect();
            self.probe(node).kill();
            self.crash(node).await;
            for (bytes, path) in files {
                fs::write(path, bytes).unwrap();
            }
        }
    }

    pub(super) fn snapshot_files(&self, node: u64) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.folder(node).join("snapshots")).unwrap();
        entries.map(|entry| entry.unwrap().path()).collect()
    }

    /// Waits until `node` neither runs nor stores a replica of [`MAIN`].
    pub(super) async fn departed(&self, node: u64) {
        let server = self.server(node);
        wait_until("the replica is gone", async || {
            server.node().replica(MAIN.into()).is_none()
                && !server.stored_partitions().contains(&MAIN.into())
        })
        .await;
    }
}

impl Deref for World {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for World {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Drop for World {
    /// Releases every state machine and disk, because a failed test may have left one stuck.
    fn drop(&mut self) {
        (self.probes.lock().values()).for_each(|probe| probe.release());
        self.disks.iter().for_each(|disk| disk.hang_syncs(false));
    }
}

/// Repeats a call that is harmless to repeat, for as long as an election could be why it fails.
pub(super) async fn retry<T: Debug>(call: impl Fn() -> Pending<T>) -> T {
    wait_for("a call succeeds", async || match call().await {
        Err(Error::OutcomeUnknown | Error::NotCaughtUp(_)) => None,
        Err(error) if error.is_transient() => None,
        result => Some(result.unwrap()),
    })
    .await
}

/// Awaits a call that must not hang.
pub(super) async fn answer<T>(call: impl Future<Output = T>) -> T {
    let answered = tokio::time::timeout(Duration::from_secs(60), call).await;
    answered.expect("the call hangs")
}

/// Skips to the first event that `pick` wants.
pub(super) async fn event<T>(events: &mut Events, pick: impl Fn(Event) -> Option<T>) -> T {
    answer(async {
        loop {
            if let Some(found) = pick(events.next().await.expect("the events have ended")) {
                return found;
            }
        }
    })
    .await
}

/// Runs a test for every kind of machine, all at once.
pub(super) async fn each_kind(test: impl AsyncFn(Kind)) {
    let run = |kind| Box::pin(test(kind));
    tokio::join!(run(Kind::Inline), run(Kind::File), run(Kind::OnDisk));
}

pub(super) fn add(node: u64, member_type: MemberType) -> MemberChange {
    MemberChange::Add(node.into(), member_type)
}

pub(super) fn remove(node: u64) -> MemberChange {
    MemberChange::Remove(node.into())
}

/// The size of the files directly in a folder.
pub(super) fn folder_bytes(folder: &Path) -> usize {
    let entries = fs::read_dir(folder).unwrap();
    let sizes = entries.filter_map(|entry| Some(entry.ok()?.metadata().ok()?.len()));
    sizes.sum::<u64>() as usize
}
