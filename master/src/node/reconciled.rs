//! How far this node has come in making its replicas agree with the metadata.

use raftstore::PartitionId;
use tokio::sync::watch;

use crate::state::metadata::Revision;

/// The result of one pass of the reconciler over this node's replicas.
#[derive(Clone, Debug)]
pub(crate) struct Reconciled {
    /// The revision of the metadata that the pass worked from.
    pub(crate) revision: Revision,
    /// A message about the replicas that should be here and did not open, if there are any.
    pub(crate) unopened: Option<String>,
    /// The replicas that did not open, and those that have failed since they opened.
    pub(crate) stopped: Vec<PartitionId>,
    /// The replicas that are being rebuilt: each has replaced a failed one, and is not yet a voter.
    pub(crate) rebuilding: Vec<PartitionId>,
}

/// The reconciler publishes each pass here, and services read it or wait for it.
#[derive(Clone, Default)]
pub(crate) struct ReconcileStatus(watch::Sender<Option<Reconciled>>);

impl ReconcileStatus {
    /// The last pass, or `None` until the stored replicas have been reopened.
    pub(crate) fn last(&self) -> watch::Ref<'_, Option<Reconciled>> {
        self.0.borrow()
    }

    /// Publishes a pass, and returns the one before it.
    pub(crate) fn publish(&self, pass: Reconciled) -> Option<Reconciled> {
        self.0.send_replace(Some(pass))
    }

    /// Resolves once the latest pass satisfies `test`.
    pub(crate) async fn wait_for(&self, test: impl Fn(&Reconciled) -> bool) {
        let mut passes = self.0.subscribe();
        let passed = passes.wait_for(|last| last.as_ref().is_some_and(&test)).await;
        passed.expect("`self` holds the sender");
    }
}
