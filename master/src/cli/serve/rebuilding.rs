//! How a node rebuilds itself once it has found that its data cannot be trusted.
//!
//! A node whose journal or store is damaged, or that runs on an older copy of its folder, is replaced
//! whole, like one that has lost its disk. The cluster agrees to that only once every group has a quorum
//! without the node. A replica that a leader has contradicted is emptied and filled again. Either way the
//! old data is set aside first. Nothing may write to the folder meanwhile, so the node restarts to do it.

use std::convert::Infallible;

use anyhow::Result;
use itertools::Itertools;
use raftstore::Error;
use tokio::task::block_in_place;
use tracing::{error, warn};

use super::Lifecycle;
use crate::control::join::{JoinStatus, Joiner};
use crate::node::Restart;
use crate::node::folder::Refills;
use crate::node::peers::{JoinRequest, NodeIdentity};
use crate::state::metadata::METADATA_PARTITION;

pub(super) const OLDER_COPY: &str = "its data folder is an older copy";

impl Lifecycle {
    /// Records damage, and returns the [`Restart`] after which the node asks to be replaced.
    pub(super) fn restart_after_damage(&self, cause: &str) -> anyhow::Error {
        match block_in_place(|| self.folder.mark_damaged(cause)) {
            Ok(()) => Restart("its data is damaged").into(),
            Err(error) => error.context(cause.to_owned()),
        }
    }

    /// If the node has ended because it needs a rebuild, shuts it down and returns the [`Restart`]
    /// that begins the rebuild.
    pub(super) async fn restart_to_rebuild(&mut self) -> Option<anyhow::Error> {
        let server = self.server.as_ref()?;
        let restart = if let Some(Error::RolledBack(_)) = server.status().stopped {
            Restart(OLDER_COPY)
        } else if !server.contradicted_partitions().is_empty() && !self.settings.refills.has_failed
        {
            if let Err(error) = block_in_place(|| self.folder.request_copy()) {
                return Some(error);
            }
            Restart("its data must be set aside before its contradicted replicas are refilled")
        } else {
            return None;
        };
        // The next start acts on what the library has stored, so the library gets time to sync it.
        if let Err(error) = self.shut_down().await {
            warn!("{error:#}");
        }
        Some(restart.into())
    }

    /// Returns the reason why the node must wait for its operator, if it must. The node does not
    /// exit, since a supervisor would start it again, and each start would fill the disk with
    /// another try at the copy.
    pub(super) fn cannot_rebuild(&self) -> Option<String> {
        let contradicted = self.server.as_ref()?.contradicted_partitions();
        (self.settings.refills.has_failed && contradicted.contains(&METADATA_PARTITION)).then(|| {
            "the node's replica of the metadata is contradicted, and its data could not be set aside: \
             make room for a copy of the data folder, and restart the node"
                .to_owned()
        })
    }

    /// Asks the cluster for a new incarnation in place of `former`, sets the old data aside, and
    /// restarts. While the cluster refuses, the node says so, along with `cause`.
    pub(super) async fn replace_itself(
        &mut self,
        former: &NodeIdentity,
        cause: &str,
    ) -> Result<Infallible> {
        let ticket = block_in_place(|| self.folder.successor())?;
        let replaces = Some(former.id);
        let known = former.directory.contacts.iter().filter(|contact| contact.id != former.id);
        let known = known.map(|contact| &contact.address);
        let contacts = self.settings.seeds.iter().chain(known).unique().cloned().collect_vec();
        let reason = format!("the node must be replaced, since {cause}");
        error!("{reason}");
        self.join_status.send_replace(JoinStatus::waiting(reason));
        let identity = Joiner {
            request: JoinRequest { ticket, replaces, ..self.request() },
            contacts: &contacts,
            founder: None,
            former: Some((former, cause)),
            peer_client: &self.setup.keys.peer_client(),
            greeting_interval: self.settings.election_timeout,
        }
        .apply(&self.join_status)
        .await;
        let listener = self.setup.listener.clone();
        let aside = block_in_place(|| self.folder.begin_next_incarnation(identity, listener))?;
        warn!(folder = %aside.display(), "the node has been replaced, and its old data is set aside");
        Err(Restart("it begins a new incarnation, which its peers will fill").into())
    }

    /// Copies the data folder if the last run asked for that. Returns the replicas that may then be
    /// refilled.
    pub(super) fn copy_contradicted(&self) -> Refills {
        match block_in_place(|| self.folder.copy_if_requested()) {
            Ok(None) => Refills::default(),
            Ok(Some((aside, refills))) => {
                warn!(folder = %aside.display(), "the node's data is set aside, so its contradicted replicas will be refilled");
                refills
            }
            Err(error) => {
                error!(
                    "contradicted replicas stay stopped until the next start that can set their data aside: {error:#}"
                );
                Refills::failed()
            }
        }
    }
}
