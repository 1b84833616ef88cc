//! `master recover`: gives up lost nodes, so that partitions which have no quorum without them can
//! go on.
//!
//! It changes only this node's log. The node updates the metadata when it next starts, in
//! `control/reconcile/losses.rs`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use clap::Args;
use itertools::Itertools;
use raftstore::{NodeId, PartitionId, StoppedNode};
use raftstore_api::NodeNumber;

use super::Folder;
use crate::cli::output::print_line;
use crate::state::metadata::{METADATA_PARTITION, number_of};

#[derive(Debug, Args)]
pub(crate) struct Recover {
    #[command(flatten)]
    folder: Folder,
    /// The nodes whose disks are gone for good. Give every node that is left the same list
    #[arg(long, value_name = "ID,...", value_delimiter = ',', required = true)]
    lost: Vec<NodeNumber>,
    /// List the partitions that would be affected, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Agree to lose the writes that only the lost nodes held
    #[arg(long, required_unless_present = "dry_run")]
    accept_data_loss: bool,
}

impl Recover {
    pub(crate) fn run(self) -> Result<()> {
        let node = self.folder.open()?;
        let (lost, survivors) = self.lost_and_survivors(&node)?;
        let stranded = if self.dry_run { node.stranded_by(&lost) } else { node.recover(&lost) };
        let (own, lost) = (number_of(node.node_id()), self.lost.iter().unique().join(", "));
        let stranded = stranded.with_context(|| format!("node {own} cannot be recovered"))?;
        print_line(&match stranded.as_slice() {
            [] => format!("Every partition on node {own} has a quorum without nodes {lost}."),
            ids => format!(
                "{} partitions on node {own} have no quorum without nodes {lost}, and may have lost writes: {}",
                ids.len(),
                runs(ids)
            ),
        })?;
        if stranded.contains(&METADATA_PARTITION) {
            print_line(
                "Partition 1 is the metadata: the latest changes to volumes and users may be lost too.",
            )?;
        }
        print_line(&format!(
            "Those partitions will wait to hear from every node that is left. This node knows of: {}.",
            survivors.iter().join(", ")
        ))?;
        print_line(match self.dry_run {
            true => "Nothing has been changed.",
            false => {
                "Their disks are barred. Do the same on every other node that is left, and start them all."
            }
        })
    }

    /// Splits the nodes that this folder knows into the lost and the survivors. The lost are given
    /// by Raft id, since one node number may have had several incarnations in the partitions here.
    fn lost_and_survivors(
        &self,
        node: &StoppedNode,
    ) -> Result<(Vec<NodeId>, BTreeSet<NodeNumber>)> {
        let own = number_of(node.node_id());
        ensure!(
            !self.lost.contains(&own),
            "this is the folder of node {own}, so that node is not lost"
        );
        let mut known = BTreeSet::from_iter(node.lost_nodes());
        for id in node.partitions() {
            known.extend(node.replica(id)?.members.iter().map(|member| member.node));
        }
        let numbers: BTreeSet<_> = known.iter().copied().map(number_of).collect();
        for number in &self.lost {
            ensure!(
                numbers.contains(number),
                "node {own} knows no node {number}, only {}",
                numbers.iter().join(", ")
            );
        }
        let is_lost =
            |id: &NodeId| self.lost.contains(&number_of(*id)) || node.lost_nodes().contains(id);
        let (lost, left): (Vec<_>, Vec<_>) = known.into_iter().partition(is_lost);
        Ok((lost, left.into_iter().map(number_of).collect()))
    }
}

/// Formats sorted ids with consecutive ones joined, such as `1-4, 7`.
fn runs(ids: &[PartitionId]) -> String {
    let runs = ids.chunk_by(|one, next| one.0 + 1 == next.0).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        single => single[0].to_string(),
    });
    runs.collect_vec().join(", ")
}
