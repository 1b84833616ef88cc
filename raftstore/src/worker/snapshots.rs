//! Sends a snapshot to a follower: an inline one among the log's frames, and a file on its own stream.

use std::io;
use std::sync::Arc;

use consensus::host::{OutgoingSnapshot, Update};

use super::outbound::Outbound;
use crate::format::archive;
use crate::format::call::{Call, CallBody, Offer};
use crate::node::input::Report;
use crate::node::replica::Replica;
use crate::node::series::SNAPSHOT_FAILURES;
use crate::snapshot::{Content, SnapshotFile};
use crate::transport::Link;
use crate::transport::transfer::{self, RateLimit};

pub(super) fn send(
    outbound: &Outbound,
    replica: &Arc<Replica>,
    outgoing: OutgoingSnapshot<Content>,
) {
    let OutgoingSnapshot { to, header, meta, content } = outgoing;
    let offer = Offer::new(header, &meta);
    match content {
        Content::Inline(data) => outbound.call_in_log_order(
            to,
            Call::new(replica.id, CallBody::Snapshot(Box::new(offer), data)),
        ),
        Content::File(file) => {
            let (owner, link) = (Arc::clone(replica), outbound.link(to).cloned());
            replica.node.runtime.spawn(async move {
                let sent = stream(link, &offer, file, &owner.node.snapshot_rate).await;
                if let Err(error) = &sent {
                    metrics::counter!(SNAPSHOT_FAILURES).increment(1);
                    tracing::warn!(partition = %owner.id, peer = %to, "a snapshot was not delivered: {error}");
                }
                owner.report(Report::Update(Update::SnapshotSent(to, sent.is_ok())));
            });
        }
    }
}

async fn stream(
    link: Option<Link>,
    offer: &Offer,
    file: Arc<SnapshotFile>,
    rate: &RateLimit,
) -> io::Result<()> {
    let (link, path) = (link.ok_or(io::ErrorKind::NotConnected)?, file.path());
    let opened = tokio::task::spawn_blocking(|| std::fs::File::open(path)).await??;
    transfer::send(&link, archive::encode(offer).into(), opened, rate).await
}
