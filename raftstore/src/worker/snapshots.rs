//! Snapshots that repair a follower: finding one to send, and installing one that has come.
//!
//! An install goes in this order: the file is verified and synced, the journal records it, and the
//! state machine restores it. A crash before the record loses only a file, and one after it makes
//! the next open restore again.

use std::io;
use std::sync::Arc;

use consensus::{Header, LinkId, SnapshotMeta};

use super::Worker;
use super::compaction::Want;
use crate::apply::Task;
use crate::format::call::{Call, CallBody, Offer};
use crate::monitor::SNAPSHOT_FAILURES;
use crate::node::group;
use crate::snapshot::{Content, SnapshotFile, Store, transfer};
use crate::transport::Link;
use crate::{Error, Index, NodeId, PartitionId, archive};

impl Worker {
    pub(super) fn on_snapshot_needed(&mut self, id: PartitionId, to: NodeId, header: Header) {
        let Some(hosted) = self.hosted.get_mut(&id) else {
            return;
        };
        let work = hosted.compactor.work.get_or_insert_default();
        // The end of the one that is on its way will make Raft look again.
        if !work.sending.contains(&to) {
            work.wants.retain(|want| !matches!(want, Want::Send(node, _) if *node == to));
            work.wants.push(Want::Send(to, header));
            self.serve_wants(id, None);
        }
    }

    /// Serves those who wait for the replica's state to be saved, or starts the save that they need.
    /// `fresh` is a snapshot that has just been taken.
    pub(super) fn serve_wants(&mut self, id: PartitionId, fresh: Option<(SnapshotMeta, Content)>) {
        let Some(compactor) = self.hosted.get_mut(&id).map(|hosted| &mut hosted.compactor) else {
            return;
        };
        let Some(work) = &mut compactor.work else {
            return;
        };
        work.is_suspect &= fresh.is_none();
        let durable = compactor.durable;
        let stored = compactor.recorded.clone().filter(|_| !work.is_suspect && !compactor.on_disk);
        let snapshot = fresh.or_else(|| self.shard.snapshot_meta(id, durable).zip(stored));
        let mut unserved = Vec::new();
        for want in std::mem::take(&mut work.wants) {
            match (want, &snapshot) {
                (Want::Truncate(index, promise), _) if index <= durable => {
                    self.cut(id, index, promise)
                }
                (Want::Send(to, header), Some((meta, content))) => {
                    self.send_snapshot(to, header, meta, content.clone())
                }
                (want, _) => unserved.push(want),
            }
        }
        if unserved.iter().any(|want| matches!(want, Want::Send(..))) {
            self.take_snapshot(id);
        } else if !unserved.is_empty() {
            self.make_durable(id);
        }
        if let Some(slot) = self.hosted.get_mut(&id).map(|hosted| &mut hosted.compactor.work) {
            slot.get_or_insert_default().wants = unserved;
            slot.take_if(|work| {
                work.wants.is_empty()
                    && work.sending.is_empty()
                    && work.incoming.is_none()
                    && !work.is_suspect
            });
        }
    }

    pub(super) fn fail_wants(&mut self, id: PartitionId, error: &Error) {
        let work = self.hosted.get_mut(&id).and_then(|hosted| hosted.compactor.work.as_mut());
        for want in work.map(|work| std::mem::take(&mut work.wants)).unwrap_or_default() {
            match want {
                Want::Truncate(_, promise) => promise.settle(Err(error.clone())),
                Want::Send(to, _) => self.shard.snapshot_sent(id, to, false),
            }
        }
    }

    fn send_snapshot(&mut self, to: NodeId, header: Header, meta: &SnapshotMeta, content: Content) {
        let id = header.group;
        let offer = Offer::new(header, meta);
        match (content, self.outbound.link(to), self.hosted.get_mut(&id)) {
            (Content::Inline(data), Some(_), _) => {
                self.outbound.call_in_log_order(
                    to,
                    Call::new(id, CallBody::Snapshot(Box::new(offer), data)),
                );
                self.shard.snapshot_sent(id, to, true);
            }
            (Content::File(file), Some(link), Some(hosted)) => {
                hosted.compactor.work.get_or_insert_default().sending.push(to);
                let (replica, link) = (Arc::clone(&hosted.replica), link.clone());
                self.node.runtime.spawn(async move {
                    let sent = stream(&link, &offer, file, &replica.node.snapshots).await;
                    replica.tell_worker(move |worker, id| worker.on_snapshot_sent(id, to, sent));
                });
            }
            _ => self.shard.snapshot_sent(id, to, false),
        }
    }

    fn on_snapshot_sent(&mut self, id: PartitionId, to: NodeId, sent: io::Result<()>) {
        if let Some(work) =
            self.hosted.get_mut(&id).and_then(|hosted| hosted.compactor.work.as_mut())
        {
            work.sending.retain(|node| *node != to);
            work.is_suspect |= sent.is_err();
        }
        if let Err(error) = &sent {
            metrics::counter!(SNAPSHOT_FAILURES).increment(1);
            tracing::warn!(partition = %id, peer = %to, "a snapshot was not delivered: {error}");
        }
        self.shard.snapshot_sent(id, to, sent.is_ok());
        self.serve_wants(id, None);
    }

    pub(crate) fn receive_snapshot(
        &mut self,
        peer: NodeId,
        link: LinkId,
        header: Header,
        meta: SnapshotMeta,
        content: Content,
    ) {
        if self.outbound.is_current(peer, link)
            && let Some(hosted) = self.hosted.get_mut(&header.group)
            && self.shard.receive_snapshot(peer, header, meta)
        {
            hosted.compactor.work.get_or_insert_default().incoming = Some(content);
        }
    }

    /// Makes the snapshot that Raft accepted in this turn the replica's own.
    pub(super) fn record_install(&mut self, id: PartitionId, meta: &SnapshotMeta) {
        let compactor =
            &mut self.hosted.get_mut(&id).expect("a replica stays until its last writes").compactor;
        let content = compactor
            .work
            .as_mut()
            .and_then(|work| work.incoming.take())
            .expect("an install follows a snapshot");
        self.journal.batch.set_snapshot(group(id), &content.record(meta, compactor.on_disk));
        if let Some(replaced) = compactor.recorded.replace(content) {
            self.journal.after_sync(move || replaced.discard());
        }
    }

    /// The install is durable.
    pub(super) fn on_restore(&mut self, id: PartitionId, index: Index) {
        let (Some(hosted), Some(meta)) =
            (self.hosted.get_mut(&id), self.shard.snapshot_meta(id, index))
        else {
            return;
        };
        let compactor = &mut hosted.compactor;
        let content = compactor.recorded.clone().expect("a restore follows an install");
        // Only an in-memory machine's file is of any use afterwards.
        compactor
            .recorded
            .take_if(|content| compactor.on_disk || matches!(content, Content::Inline(_)));
        compactor.restart(index, content.bytes(), &self.node.config, &mut self.log_budget);
        // A founder may have taken commands before it restores its first state.
        hosted.waiters.retain(|(at, _)| *at > index);
        hosted.replica.enqueue(Task::Restore(Box::new((meta, content))));
        // The snapshot at index 1 may be a founder's own first state, which nobody has sent.
        self.counters.snapshots_installed.increment(u64::from(index > Index(1)));
        self.serve_wants(id, None);
    }
}

async fn stream(
    link: &Link,
    offer: &Offer,
    file: Arc<SnapshotFile>,
    store: &Store,
) -> io::Result<()> {
    let path = file.path();
    let opened = tokio::task::spawn_blocking(|| std::fs::File::open(path)).await??;
    transfer::send(link, archive::encode(offer).into(), opened, &store.rate_limit).await
}
