//! A counter that keeps its own data on disk, and whose replica moves from node 1 to node 4.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;

use raftstore::{BoxError, Bytes, Command, Config, Event, Index, MemberChange, MemberType, NodeId};
use raftstore::{PartitionConfig, RaftServer, ReceiptChange, RequestId, RequestOptions};
use raftstore::{Snapshot, StateMachine};

const PARTITION: u64 = 1;

/// All that the counter stores. It goes in one file, so that the count, the index and the receipts
/// change atomically.
#[derive(Default)]
struct State {
    count: u64,
    index: Index,
    receipts: BTreeMap<RequestId, Bytes>,
}

/// An on-disk state machine that counts its commands.
struct DiskCounter {
    folder: PathBuf,
    state: State,
    /// The index that the file holds. The index in `state` is ahead of it until the next flush.
    durable: Index,
}

fn read_array<const N: usize>(input: &mut dyn Read) -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    input.read_exact(&mut bytes).map(|()| bytes)
}

fn read_number(input: &mut dyn Read) -> std::io::Result<u64> {
    read_array(input).map(u64::from_le_bytes)
}

impl DiskCounter {
    /// Loads the counter from its file in `folder`, or starts at zero if there is no file.
    fn open(folder: PathBuf) -> Result<Self, BoxError> {
        let mut state = State::default();
        if fs::exists(folder.join("counter"))? {
            let file = &mut File::open(folder.join("counter"))?;
            (state.count, state.index) = (read_number(file)?, Index(read_number(file)?));
            for _ in 0..read_number(file)? {
                let id = RequestId(read_array(file)?);
                let mut receipt = vec![0; read_number(file)? as usize];
                file.read_exact(&mut receipt)?;
                state.receipts.insert(id, receipt.into());
            }
        }
        let durable = state.index;
        Ok(Self { folder, state, durable })
    }
}

impl StateMachine for DiskCounter {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        self.state.count += 1;
        Ok(self.state.count.to_string().into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.state.count.to_le_bytes().to_vec().into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.state.count = read_number(snapshot)?;
        self.state.receipts.clear();
        Ok(())
    }

    fn durable_index(&self) -> Option<Index> {
        Some(self.durable)
    }

    /// Only updates the state in memory. The library keeps every command in its log until a flush, so
    /// nothing has to be written yet.
    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        self.state.index = index;
        for change in receipts {
            match change {
                ReceiptChange::Put(id, bytes) => self.state.receipts.insert(*id, bytes.clone()),
                ReceiptChange::Delete(id) => self.state.receipts.remove(id),
            };
        }
        Ok(())
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.state.receipts.values().cloned().collect())
    }

    /// Writes the state to a temporary file and renames that, so that a crash leaves either the old
    /// state or the new.
    fn flush(&mut self) -> Result<(), BoxError> {
        let State { count, index, receipts } = &self.state;
        let mut file = tempfile::NamedTempFile::new_in(&self.folder)?;
        file.write_all(
            [*count, index.0, receipts.len() as u64].map(u64::to_le_bytes).as_flattened(),
        )?;
        for (id, receipt) in receipts {
            file.write_all(&[&id.0[..], &(receipt.len() as u64).to_le_bytes(), receipt].concat())?;
        }
        file.as_file().sync_all()?;
        file.persist(self.folder.join("counter"))?;
        File::open(&self.folder)?.sync_all()?;
        self.durable = *index;
        Ok(())
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        self.state = State::default();
        self.flush()
    }
}

/// Repeats a call while its error is transient or its outcome is unknown. Each call in this example is
/// safe to repeat.
async fn retry<T>(call: impl Fn() -> raftstore::Pending<T>) -> Result<T, raftstore::Error> {
    loop {
        match call().await {
            Err(error) if error.is_transient() || error.is_outcome_unknown() => {}
            result => return result,
        }
    }
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let root = tempfile::tempdir()?;
    let folder = |node: NodeId| root.path().join(node.to_string());
    let mut servers = Vec::new();
    for node in (1..=4).map(NodeId) {
        servers
            .push(RaftServer::start(Config::new(node, ([127, 0, 0, 1], 0), folder(node))).await?);
    }
    let mut replicas = Vec::new();
    for server in &servers {
        for peer in &servers {
            server.add_node(peer.node_id(), peer.local_addr())?;
        }
        // Node 4's replica is blank, and waits to be added.
        let config = match server.node_id() {
            NodeId(4) => PartitionConfig::join(PARTITION),
            _ => PartitionConfig::bootstrap(PARTITION, [1, 2, 3]),
        };
        let counter = DiskCounter::open(folder(server.node_id()))?;
        replicas.push(server.create_partition(config, counter).await?);
    }
    let count = |node: usize, request: u128| {
        let options = RequestOptions::new().request_id(request);
        replicas[node - 1].submit_with(Bytes::new(), options)
    };
    for request in 1..=10 {
        retry(|| count(2, request)).await?;
    }

    // One call does the move: node 4 catches up, and then takes over node 1's vote.
    let mut events = servers[0].events();
    let swap = [MemberChange::Add(NodeId(4), MemberType::Active), MemberChange::Remove(NodeId(1))];
    retry(|| replicas[1].change_member(&swap)).await?;
    while !matches!(events.next().await, Some(Event::Removed { .. }) | None) {}
    retry(|| replicas[3].try_to_leader()).await?;

    // The request ids have moved too, so a repeat gets its first reply.
    assert_eq!(retry(|| count(4, 7)).await?, "7");
    assert_eq!(retry(|| count(4, 11)).await?, "11");
    for server in &servers {
        server.shutdown().await?;
    }
    let [old, new] = [1, 4].map(|node| DiskCounter::open(folder(NodeId(node))));
    let (old, new) = (old?.state.count, new?.state.count);
    assert_eq!((old, new), (0, 11));
    println!("the counter has moved: node 1 stores {old}, and node 4 stores {new}");
    Ok(())
}
