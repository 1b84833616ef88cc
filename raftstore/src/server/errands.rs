//! Carries out what the workers leave in the node's inbox: errands, and leaders' wishes for replicas.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use consensus::{Index, PartitionId};

use super::founding::Claims;
use super::hosting::Hosting;
use super::verifying;
use crate::api::{Error, Event};
use crate::format::errand::{Errand, ErrandReply};
use crate::node::errands::{Inbox, Incoming};

/// Starts a task for each item, until the node's runtime stops.
pub(super) async fn serve(hosting: Arc<Hosting>, mut inbox: Inbox) {
    let claims = Claims::default();
    while let Some(incoming) = inbox.recv().await {
        let hosting = Arc::clone(&hosting);
        match incoming {
            Incoming::Wanted(peer, header) => drop(tokio::spawn(async move {
                if let Err(Error::Failed(cause)) = hosting.accept(peer, header).await {
                    tracing::warn!(partition = %header.group, %peer, "cannot open the replica that this peer asks for: {}", cause.escape_debug());
                }
            })),
            Incoming::Errand(id, errand, reply_to) => {
                // Claims change here, so that a release never overtakes its claim.
                let is_granted = match errand {
                    Errand::Claim(token) => claims.take(&hosting.node, id, token),
                    Errand::Release(token) => {
                        claims.release(id, token);
                        false
                    }
                    _ => false,
                };
                tokio::spawn(async move {
                    let reply = carry_out(&hosting, id, errand, is_granted).await;
                    reply_to.send(id, reply.unwrap_or_else(refusal));
                });
            }
        }
    }
}

/// Works out an errand's reply. `is_granted` says that the errand is a claim, and has got it.
async fn carry_out(
    hosting: &Hosting,
    id: PartitionId,
    errand: Errand,
    is_granted: bool,
) -> Result<ErrandReply, Error> {
    let node = &hosting.node;
    Ok(match errand {
        Errand::Claim(_) => match hosting.trace_of(id).await? {
            Some(trace) => trace,
            None if !is_granted => ErrandReply::Busy,
            None => ErrandReply::Granted {
                is_hosting: node.errands.is_hosting.load(Relaxed),
                has_replicas: !node.registry.is_empty(),
                silent_seed: node.transport.silent_seed(),
            },
        },
        Errand::Release(_) => ErrandReply::Done,
        Errand::Found { founders, first_state } => {
            hosting.originate(id, founders, first_state).await?
        }
        Errand::Invite(founding) => hosting.join_founding(id, founding).await?,
        Errand::Digest(index) => {
            let digest = verifying::digest(node, id, Index(index)).await;
            digest.map_or_else(ErrandReply::Failed, ErrandReply::Digest)
        }
        Errand::Differs(index) => {
            tracing::error!(partition = %id, index, "this node's replica differs from most of the voters");
            node.publish(Event::Diverged { partition: id, index: Index(index) });
            ErrandReply::Done
        }
    })
}

fn refusal(error: Error) -> ErrandReply {
    match error {
        Error::AlreadyOpen(_) => ErrandReply::Done,
        Error::Busy | Error::ShutDown => ErrandReply::Busy,
        Error::Removed => ErrandReply::Dropped,
        Error::NotHosting(_) => ErrandReply::NotHosting,
        Error::Failed(cause) => ErrandReply::Failed(cause),
        other => ErrandReply::Failed(other.to_string()),
    }
}
