//! The reconciler: makes this node's replicas, and the partitions that it leads, agree with the
//! metadata.
//!
//! The core is the *pass* in `replicas.rs`, which runs whenever the metadata changes or a replica ends.
//! It reopens the stored replicas and founds new partitions. Later members are opened by the library, when
//! their leader adds them. The pass leaves three kinds of slower work to other tasks:
//!
//! - `strays.rs` drops the replicas that are placed elsewhere.
//! - `rebuild.rs` replaces the replicas that have failed.
//! - `deletion.rs` erases the data of deleted volumes.
//!
//! For the partitions that this node leads, `moves.rs` changes the members to match the placement, and
//! `leaders.rs` hands over to the preferred leader. `losses.rs` finishes the work of `master recover`.
//! `verification.rs` compares replicas in the background, and replaces one that differs.
//! `local.rs` has the operations that open and delete replicas in the library and the store.
//!
//! Every step compares what should be with what is, so a crash at any point needs no recovery of
//! its own. Whichever node leads a partition next carries its move on.

mod deletion;
mod leaders;
mod local;
mod losses;
mod moves;
mod rebuild;
mod replicas;
mod strays;
mod verification;

use std::sync::Arc;

use raftstore::{Event, Events};
use tokio::sync::{Mutex, watch};

use super::Tasks;
use crate::node::{Locator, Metadata, Node, ReconcileStatus, Settings};
use crate::service::status::Status;
use crate::state::kv::Dues;
use crate::state::usage::Meters;
use crate::store::Store;
use local::LocalReplicas;
pub(super) use rebuild::rebuild_metadata;

/// What the tasks that open and drop this node's replicas share.
struct Reconciler {
    replicas: LocalReplicas,
    metadata: Metadata,
    locator: Locator,
    /// Where each pass publishes its result.
    status: ReconcileStatus,
    /// Held while replicas are opened or dropped, so that no replica is opened and dropped at once.
    turn: Mutex<()>,
}

/// Spawns the reconciler's tasks.
pub(super) fn start(
    node: &Node,
    status: &Status,
    store: Store,
    reports: (Meters, Dues),
    tasks: &mut Tasks,
) {
    let (server, metadata) = (|| node.server.clone(), || node.metadata.clone());
    let Settings { election_timeout, verify_every, ref refills, ref data_folder, .. } =
        node.settings;
    let shared = Arc::new(Reconciler {
        replicas: LocalReplicas::new(server(), store.clone(), reports, refills.clone()),
        metadata: metadata(),
        locator: node.locator.clone(),
        status: node.reconciled.clone(),
        turn: Mutex::default(),
    });
    let (deleted, to_erase) = watch::channel(Default::default());
    let (strays, to_drop) = watch::channel(Vec::new());
    tasks.spawn(replicas::follow_metadata(Arc::clone(&shared), deleted, strays));
    tasks.spawn(rebuild::rebuild_failed(Arc::clone(&shared)));
    tasks.spawn(verification::replace_diverged(Arc::clone(&shared), data_folder.clone()));
    tasks.spawn(verification::verify_in_turn(server(), verify_every));
    tasks.spawn(strays::drop_strays(shared, to_drop));
    tasks.spawn(rebuild::watch_for_contradictions(server(), refills.clone(), election_timeout));
    tasks.spawn(deletion::erase_deleted(store, to_erase));
    tasks.spawn(deletion::report_retired(node.identity.id, metadata(), node.reconciled.clone()));
    tasks.spawn(losses::write_off(server().lost_nodes(), metadata(), election_timeout));
    tasks.spawn(moves::carry_out(server(), metadata(), election_timeout));
    tasks.spawn(leaders::return_to_preferred(
        server(),
        metadata(),
        status.clone(),
        election_timeout,
    ));
}

/// Resolves when an event passes `is_awaited`, or when the subscription has lagged and may have
/// missed one.
async fn next_event(mut events: Events, is_awaited: fn(&Event) -> bool) {
    while let Some(event) = events.next().await {
        if is_awaited(&event) || matches!(event, Event::Lagged(_)) {
            return;
        }
    }
    std::future::pending().await
}
