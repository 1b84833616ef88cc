//! What an operator can ask of the cluster, apart from how it is asked.
//!
//! [`Volumes`], [`Partitions`], [`Reshaping`], [`Nodes`] and [`Users`] all work in the same way:
//!
//! 1. The request is checked against the current view, in [`Metadata::decide`]. One that cannot be met
//!    is refused with a [`Failure`], and changes nothing.
//! 2. The request is committed as a [`Change`], which is one entry in the metadata group.
//! 3. The nodes carry the change out by themselves. Some requests wait a limited time for that.
//!
//! So every change needs a quorum of the metadata group. Nothing here touches the disk.

mod failure;
mod nodes;
mod partitions;
mod reshaping;
mod users;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use raftstore_api::Code;
use tokio::time::sleep;

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::state::metadata::{Change, View};
use failure::unfinished;
pub(crate) use failure::{Failure, refuse};
pub(crate) use nodes::{Nodes, check_room_for_node, find_node};
pub(crate) use partitions::{Partitions, Relocation, compare_replicas, find_partition};
pub(crate) use reshaping::{Cut, Reshaping};
pub(crate) use users::{Users, check_room_for_grants, check_room_for_user};
pub(crate) use volumes::{CapacityChange, NewVolume, VolumeUpdate, Volumes, authorize};

/// How long a request waits for the nodes to carry out its change.
const SETTLING_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Commits a change that does not depend on what the current view holds.
pub(crate) async fn commit(metadata: &Metadata, change: Change) -> Result<(), Failure> {
    metadata.decide(Deadline::standard(), |_| Ok((Some(change.clone()), ()))).await
}

/// Returns a view that includes a change which has just been made. A failure is reported as an unknown
/// outcome, so that the caller does not take it for a refusal of the change.
async fn view_after_change(metadata: &Metadata) -> Result<Arc<View>, Failure> {
    let unanswered = "the change was made, and then the metadata group did not answer";
    let view = metadata.current_view(Deadline::standard()).await;
    view.map_err(|_| Failure::new(Code::OutcomeUnknown, unanswered))
}

/// Polls `holds` for up to `time`, and returns whether it became true.
async fn wait_until(time: Duration, holds: impl Fn() -> bool) -> bool {
    let poll = async {
        while !holds() {
            sleep(POLL_INTERVAL).await;
        }
    };
    Deadline::after(time).limit(poll).await.is_some()
}
