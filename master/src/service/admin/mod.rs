//! What an operator can ask of the cluster, apart from how it is asked.
//!
//! A request is judged on the current view, and is then one entry in the metadata group, which the
//! nodes finish by themselves. One that cannot be met is refused before that, and changes nothing.

mod failure;
mod nodes;
mod partitions;
mod users;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use raftstore_api::Code;
use tokio::time::sleep;

use crate::base::deadline::Deadline;
use crate::node::Metadata;
use crate::state::metadata::{Change, View};
pub(crate) use failure::{Failure, refuse};
pub(crate) use nodes::{Nodes, check_room_for_node, find_node};
pub(crate) use partitions::{Partitions, Relocation, find_partition};
pub(crate) use users::{Users, check_room_for_grants, check_room_for_user};
pub(crate) use volumes::{CapacityChange, NewVolume, VolumeUpdate, Volumes, authorize};

/// How long a request waits for what its change has set in motion.
const SETTLING_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Makes a change that rests on no view.
pub(crate) async fn commit(metadata: &Metadata, change: Change) -> Result<(), Failure> {
    metadata.decide(Deadline::standard(), |_| Ok((Some(change.clone()), ()))).await
}

/// A view with a change that has just been made. Failing to get one is no refusal of that change.
async fn view_after_change(metadata: &Metadata) -> Result<Arc<View>, Failure> {
    let unanswered = "the change was made, and then the metadata group did not answer";
    let view = metadata.current_view(Deadline::standard()).await;
    view.map_err(|_| Failure::new(Code::OutcomeUnknown, unanswered))
}

/// Whether it came to hold within `time`.
async fn wait_until(time: Duration, holds: impl Fn() -> bool) -> bool {
    let poll = async {
        while !holds() {
            sleep(POLL_INTERVAL).await;
        }
    };
    Deadline::after(time).limit(poll).await.is_some()
}
