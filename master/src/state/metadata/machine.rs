//! The state machine of the metadata group. It applies commands to the records, and publishes the
//! resulting [`View`].
//!
//! A view is published only when it is complete: never in the middle of a command or of a restore.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use raftstore::{BoxError, Bytes, Command, Index, ReceiptChange, Snapshot, StateMachine};
use tokio::sync::watch;

use super::apply::apply;
use super::records::Records;
use super::reports::NodeReports;
use super::{Revision, View};
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::store::{Store, Table};

/// This node's replica of the metadata, as the library drives it.
pub(crate) struct MetadataFsm {
    records: Records,
    /// The nodes' latest reports. They arrive as queries, and are not part of the replicated state.
    reports: Mutex<NodeReports>,
    /// Publishes the view after each command. Requests are routed by this view.
    pub(crate) applied: watch::Sender<Arc<View>>,
    /// Publishes the view once its changes are staged, so that syncing the store makes it durable.
    /// Replicas are created and deleted by this view.
    pub(crate) staged: watch::Sender<Arc<View>>,
}

impl MetadataFsm {
    pub(crate) fn open(store: &Store) -> io::Result<Self> {
        let records = Records::open(store.metadata_space()?)?;
        let [applied, staged] = [(); 2].map(|()| watch::Sender::new(Arc::clone(&records.view)));
        Ok(Self { records, reports: Mutex::default(), applied, staged })
    }

    pub(crate) fn view(&self) -> &View {
        &self.records.view
    }

    /// Sends the current view to a channel, unless the channel has it already.
    fn publish(&self, to: &watch::Sender<Arc<View>>) {
        if !Arc::ptr_eq(&to.borrow(), &self.records.view) {
            to.send_replace(Arc::clone(&self.records.view));
        }
    }
}

impl StateMachine for MetadataFsm {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        let (revision, now) = (Revision::of(command), Timestamp::of(command.time()));
        let outcome = apply(&mut self.records, format::decode(command.data())?, revision, now);
        self.publish(&self.applied);
        Ok(format::encode(&outcome).into())
    }

    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        let question = format::decode(query)?;
        let answer = self.reports.lock().answer(question, &self.records.view, Instant::now());
        Ok(format::encode(&answer).into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.records.space.snapshot()?)
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.records.space.restore(snapshot)?;
        self.records.reload()?;
        self.publish(&self.applied);
        metrics::counter!("master_snapshots_restored_total", "machine" => "metadata").increment(1);
        Ok(())
    }

    fn durable_index(&self) -> Option<Index> {
        Some(self.records.space.durable_index())
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        self.records.space.stage(index, receipts)?;
        self.publish(&self.staged);
        Ok(())
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.records.space.values(Table::Receipts)?)
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        Ok(self.records.space.flush()?)
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        self.records.space.destroy()?;
        Ok(self.records.reload()?)
    }
}
