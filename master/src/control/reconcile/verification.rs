//! Compares the replicas of the partitions that this node leads, one at a time, and replaces a replica of this
//! node that differs from most of its partition's voters.
//!
//! The library does the comparing, and paces each node's reading. It tells the node whose replica differs,
//! whichever node has asked for the comparison.

use std::collections::HashMap;
use std::convert::Infallible;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use raftstore::{Consistency, Event, Index, PartitionId, RaftServer};
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{debug, error, warn};

use super::Reconciler;
use super::rebuild::rebuild;
use crate::node::folder::keep_diverged;
use crate::service::admin::compare_replicas;
use crate::state::kv::KeyValueFsm;
use crate::state::metadata::METADATA_PARTITION;

/// The shortest pause between two partitions, however many there are.
const SHORTEST_PAUSE: Duration = Duration::from_millis(100);
/// How soon the removal of a replica that has been set aside is tried again.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How long that removal is tried.
const REMOVAL_TIME: Duration = Duration::from_secs(5);

/// Goes round this node's replicas once in each `period`, and verifies those that lead at that moment. A
/// period of zero verifies none.
pub(super) async fn verify_in_turn(server: RaftServer, period: Duration) -> Result<Infallible> {
    if period.is_zero() {
        return std::future::pending().await;
    }
    loop {
        let mut ids = server.stored_partitions();
        // The order is random, so that a node which restarts often still comes to every partition.
        fastrand::shuffle(&mut ids);
        let pause = period.div_f64(ids.len().max(1) as f64).max(SHORTEST_PAUSE);
        sleep(pause.mul_f64(fastrand::f64())).await;
        for id in ids.into_iter().filter(|id| *id != METADATA_PARTITION) {
            let replica =
                server.partition(id).filter(|it| it.is_leader() && it.members().len() > 1);
            if let Some(replica) = replica
                && let Err(error) = compare_replicas(&*replica).await
            {
                debug!(partition = %id, %error, "the replicas were not compared");
            }
            sleep(pause).await;
        }
    }
}

/// Sets aside each replica of this node that has been found to differ, and then has it rebuilt.
pub(super) async fn replace_diverged(
    shared: Arc<Reconciler>,
    data_folder: PathBuf,
) -> Result<Infallible> {
    let server = &shared.replicas.server;
    // How far each replica had come that was replaced. An earlier finding is not about its successor.
    let (mut events, mut replaced) = (server.events(), HashMap::<PartitionId, Index>::new());
    loop {
        let event = events.next().await.context("the server has stopped")?;
        let Event::Diverged { partition: id, index, .. } = event else { continue };
        let is_news = replaced.get(&id).is_none_or(|reached| *reached < index);
        let Some(replica) = server.partition(id).filter(|_| is_news) else { continue };
        match set_aside(server, &data_folder, id).await {
            Ok(file) => {
                warn!(partition = %id, file = %file.display(), "set aside a replica that differs from the others")
            }
            Err(cause) => {
                error!(partition = %id, "a replica that differs stays, since it cannot be set aside: {cause:#}");
                continue;
            }
        }
        metrics::counter!("master_set_aside_total").increment(1);
        // The replica has stopped whether or not its last flush succeeds.
        _ = replica.stop().await;
        if drop_or_reopen(&shared, id).await? {
            replaced.insert(id, replica.committed_index());
        }
    }
}

/// Has a stopped replica removed and deleted, and returns whether it is gone. If its partition has lost
/// the quorum for that, the replica is reopened, since the others may need its vote.
async fn drop_or_reopen(shared: &Reconciler, id: PartitionId) -> Result<bool> {
    let (server, start) = (&shared.replicas.server, Instant::now());
    let is_left = || server.partition(id).is_none() && server.stored_partitions().contains(&id);
    while is_left() && rebuild(shared, &[id]).await?.is_empty() {
        if start.elapsed() > REMOVAL_TIME {
            error!(partition = %id, "a replica that differs stays, since the others have no quorum");
            let _turn = shared.turn.lock().await;
            if is_left() {
                shared.replicas.open(&shared.metadata.view(), &[id]).await;
            }
            return Ok(false);
        }
        sleep(RETRY_INTERVAL).await;
    }
    Ok(true)
}

async fn set_aside(server: &RaftServer, data_folder: &Path, id: PartitionId) -> Result<PathBuf> {
    let state = server.read(id, Consistency::Stale, KeyValueFsm::frozen).await?;
    let (server, data_folder) = (server.clone(), data_folder.to_owned());
    let keep = move || {
        keep_diverged(&data_folder, id, |file| state.write_to(&mut WhileRoom { file, server }))
    };
    Ok(spawn_blocking(keep).await??)
}

/// A file that takes no more once the node is down to its disk reserve.
struct WhileRoom<W> {
    file: W,
    server: RaftServer,
}

impl<W: Write> Write for WhileRoom<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.server.status().disk_full {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
