//! How far this node has come in making its replicas agree with the metadata.

use raftstore::PartitionId;
use tokio::sync::watch;

use crate::state::metadata::Revision;

/// How the last pass over this node's replicas went.
#[derive(Clone, Debug)]
pub(crate) struct Reconciled {
    /// Of the metadata that they agree with.
    pub(crate) revision: Revision,
    /// Which should be here and did not open, and why.
    pub(crate) unopened: Option<String>,
    /// Those, and the ones that have failed since they opened.
    pub(crate) stopped: Vec<PartitionId>,
    /// Those that had replaced a failed one, and had no vote yet.
    pub(crate) unfilled: Vec<PartitionId>,
}

/// The reconciler publishes each pass here, and services read it or wait for it.
#[derive(Clone, Default)]
pub(crate) struct ReconcileStatus(watch::Sender<Option<Reconciled>>);

impl ReconcileStatus {
    /// The last pass, or `None` until the stored replicas have been reopened.
    pub(crate) fn last(&self) -> watch::Ref<'_, Option<Reconciled>> {
        self.0.borrow()
    }

    /// Returns the pass before this one.
    pub(crate) fn publish(&self, pass: Reconciled) -> Option<Reconciled> {
        self.0.send_replace(Some(pass))
    }

    pub(crate) async fn wait_for(&self, test: impl Fn(&Reconciled) -> bool) {
        let mut passes = self.0.subscribe();
        let passed = passes.wait_for(|last| last.as_ref().is_some_and(&test)).await;
        passed.expect("`self` holds the sender");
    }
}
