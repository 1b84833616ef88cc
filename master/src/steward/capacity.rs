//! Commits that a volume has reached its capacity, or has room again.

use tracing::{info, warn};

use super::{Duty, commit, glance};
use crate::admin::Failure;
use crate::metadata::{Change, Terms, View};
use crate::node::Node;

pub(super) struct Quotas;

impl Duty for Quotas {
    async fn perform(&mut self, node: &Node, view: &View) -> Result<(), Failure> {
        let summary = node.metadata.summary(glance()).await?;
        for volume in view.volumes.values().filter(|_| summary.is_complete) {
            let Some(used) = summary.used_bytes(volume) else { continue };
            let is_full = used >= volume.terms.capacity_bytes();
            if is_full == volume.is_full() {
                continue;
            }
            let name = &volume.settings.name;
            let update = Change::UpdateVolume {
                roster: view.roster(),
                name: name.clone(),
                revision: volume.revision,
                terms: Terms { is_full, ..volume.terms.clone() },
                unpin: false,
            };
            commit(node, &update).await?;
            if is_full {
                warn!(volume = %name, "a volume has reached its capacity");
            } else {
                info!(volume = %name, "a volume has room again");
            }
        }
        Ok(())
    }
}
