//! Sends a snapshot to a follower. An inline snapshot goes on the log channel, and a file goes on a
//! stream of its own.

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

/// Starts sending a snapshot. A file is sent in the background, and the replica's worker is then told
/// whether it arrived.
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

/// Sends a snapshot file over `link`, within the node's rate limit.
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
