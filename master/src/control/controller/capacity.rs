//! Commits that a volume has reached its capacity, or has room again.

use tracing::{info, warn};

use super::{Task, brief, commit};
use crate::node::Metadata;
use crate::service::admin::Failure;
use crate::state::metadata::{Change, View, VolumeLimits};

/// The task that compares each volume's reported size with its capacity. It acts only on a complete
/// summary of the nodes' reports.
pub(super) struct CapacityTask;

impl Task for CapacityTask {
    async fn run_once(&mut self, metadata: &Metadata, view: &View) -> Result<(), Failure> {
        let summary = metadata.summary(brief()).await?;
        for volume in view.volumes.values().filter(|_| summary.is_complete) {
            let Some(used) = summary.used_bytes(volume) else { continue };
            let is_full = used >= volume.limits.capacity_bytes();
            // During a hand-over some keys are not counted, so the volume only seems to have room.
            if is_full == volume.is_full() || (!is_full && !volume.hand_overs().is_empty()) {
                continue;
            }
            let name = &volume.settings.name;
            let update = Change::UpdateVolume {
                nodes_revision: view.nodes_revision(),
                name: name.clone(),
                revision: volume.revision,
                limits: VolumeLimits { is_full, ..volume.limits.clone() },
                unpin: false,
            };
            commit(metadata, &update).await?;
            if is_full {
                warn!(volume = %name, "a volume has reached its capacity");
            } else {
                info!(volume = %name, "a volume has room again");
            }
        }
        Ok(())
    }
}
