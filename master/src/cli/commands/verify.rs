//! `master volume verify`: has the cluster compare the replicas of each of a volume's partitions.

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use raftstore_api::VolumeName;
use raftstore_api::partitions::{Comparison, VERIFY, WhichPartition};
use raftstore_api::volumes::{PARTITIONS, PartitionRow, WhichVolume};

use super::connection::Connection;
use super::progress;
use crate::cli::output::{Output, table};

/// How many partitions are compared at once. Each node reads only one replica at a time, so more would only
/// wait.
const AT_ONCE: usize = 4;

pub(super) fn run(name: VolumeName, connection: &Connection, output: Output) -> Result<()> {
    let partitions =
        connection.call(PARTITIONS, WhichVolume { name: name.clone() })?.data_partitions;
    let bar = progress::bar(format!("verifying {name}"), partitions.len() as u64, "partitions");
    let compare = async |partition: &PartitionRow| {
        let which = WhichPartition { id: partition.id, name: None };
        connection.client.call(VERIFY, &which).await.inspect(|_| bar.inc(1))
    };
    let comparisons = stream::iter(&partitions).map(compare).buffered(AT_ONCE);
    let comparisons: Vec<_> = connection.wait(comparisons.try_collect())?;
    drop(bar);
    output.show(&comparisons, |comparisons| describe(comparisons))?;
    let differing = comparisons.iter().filter(|it| !it.differing.is_empty()).count();
    ensure!(differing == 0, "replicas differ in {differing} of the partitions");
    let unchecked = comparisons.iter().filter(|it| !it.unchecked.is_empty()).count();
    ensure!(unchecked == 0, "some replicas were not compared in {unchecked} of the partitions");
    Ok(())
}

fn describe(comparisons: &[Comparison]) -> String {
    let mut rows = Vec::new();
    for Comparison { id, differing, unchecked, has_majority, .. } in comparisons {
        let finding = match has_majority {
            true => "differs from the majority, and is set aside and rebuilt",
            false => "differs, and no majority agrees, so nothing is rebuilt",
        };
        rows.extend(
            differing.iter().map(|node| [id.to_string(), node.clone(), finding.to_owned()]),
        );
        rows.extend(
            unchecked
                .iter()
                .map(|(node, why)| [id.to_string(), node.clone(), format!("not compared: {why}")]),
        );
    }
    match rows.is_empty() {
        true => format!("the replicas agree in all {} partitions", comparisons.len()),
        false => table(["PARTITION", "REPLICA", "FINDING"], rows),
    }
}
