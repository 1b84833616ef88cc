// What the samples in docs/embedding/library.md stand on. Each of them includes this file.

/// The guide's first machine, with a query and a digest.
#[derive(Default)]
struct Text(Vec<u8>);

impl raftstore::StateMachine for Text {
    fn apply(
        &mut self,
        command: &raftstore::Command,
    ) -> Result<raftstore::Bytes, raftstore::BoxError> {
        self.0.extend(command.data());
        Ok(self.0.len().to_string().into())
    }

    fn query(&self, _: &[u8]) -> Result<raftstore::Bytes, raftstore::BoxError> {
        Ok(self.0.clone().into())
    }

    fn snapshot(&mut self) -> Result<raftstore::Snapshot, raftstore::BoxError> {
        Ok(self.0.clone().into())
    }

    fn digest(&mut self) -> Result<Option<raftstore::Snapshot>, raftstore::BoxError> {
        Ok(Some(self.0.clone().into()))
    }

    fn restore(&mut self, snapshot: &mut dyn std::io::Read) -> Result<(), raftstore::BoxError> {
        self.0.clear();
        snapshot.read_to_end(&mut self.0)?;
        Ok(())
    }
}

/// Partition 7 on three nodes, and node 2's replica. That leads, and no election interrupts it.
async fn three_nodes() -> (
    raftstore::testkit::Cluster,
    std::sync::Arc<dyn raftstore::Partition>,
) {
    let never = std::time::Duration::from_secs(30);
    let configure = move |_, config: raftstore::Config| config.election_timeout(never);
    let cluster = raftstore::testkit::Cluster::start_with(3, configure, |_| Ok(Text::default()));
    let mut cluster = cluster.await;
    cluster.bootstrap(7, [1, 2, 3]).await;
    for node in [1, 2, 3] {
        cluster.partition(node, 7).read_barrier().await.unwrap();
    }
    let partition = cluster.partition(2, 7);
    (cluster, partition)
}

/// Four nodes that host [`Text`] machines, and have no partitions.
async fn four_hosts() -> raftstore::testkit::Cluster {
    let mut cluster = raftstore::testkit::Cluster::start(4, |_| Ok(Text::default())).await;
    cluster.host().await;
    cluster
}
