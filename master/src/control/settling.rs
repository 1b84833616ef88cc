//! Settles the overdue transactions of the partitions that this node leads, so that no key stays held when a
//! coordinator dies.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::Result;
use futures_util::{StreamExt, stream};
use raftstore::{PartitionId, RaftServer};
use tokio::time::sleep;

use crate::base::deadline::Deadline;
use crate::base::format;
use crate::node::Locator;
use crate::service::courier::NodeCourier;
use crate::state::kv::{Dues, Query, Reply};

const INTERVAL: Duration = Duration::from_millis(250);
/// How long one partition's chores may take. One that waits for a partition with no leader delays the next
/// round by this much.
const CHORE_TIME: Duration = Duration::from_secs(2);
/// How many partitions are attended to at once.
const AT_ONCE: usize = 1024;

pub(super) async fn settle_overdue(
    server: RaftServer,
    locator: Locator,
    dues: Dues,
) -> Result<Infallible> {
    loop {
        sleep(INTERVAL).await;
        let settle = async |id| _ = settle(&server, &locator, id).await;
        stream::iter(dues.overdue()).for_each_concurrent(AT_ONCE, settle).await;
    }
}

async fn settle(server: &RaftServer, locator: &Locator, id: PartitionId) -> Option<()> {
    let replica = server.partition(id).filter(|replica| replica.is_leader())?;
    let deadline = Deadline::after(CHORE_TIME);
    let reply = deadline.limit(replica.query_local(format::encode(&Query::Chores).into())).await?;
    let Reply::Chores(chores) = format::decode(&reply.ok()?).ok()? else { return None };
    metrics::counter!("master_transactions_overdue_total").increment(chores.len() as u64);
    let courier = NodeCourier { locator: locator.clone(), deadline };
    stream::iter(chores).for_each_concurrent(None, |chore| chore.run(&courier)).await;
    Some(())
}
