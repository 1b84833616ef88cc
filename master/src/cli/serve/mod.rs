//! `master serve`: runs one node, from its flags to its exit code.
//!
//! [`run`] takes these steps:
//!
//! 1. [`Setup`] checks the flags, reads the credentials (`key_files.rs`, `keys.rs`) and binds the
//!    port (`socket.rs`).
//! 2. [`Lifecycle`] opens the data folder, and the HTTP server starts.
//! 3. If the folder is empty, a [`Joiner`] gets the node its identity.
//! 4. The library starts, then the [`RunningNode`], and the HTTP server gets the full routes.
//! 5. On a signal, requests in flight get a moment to finish, and the library hands over the node's
//!    leaderships. If the node's data turns out not to be trustworthy, `rebuilding.rs` restarts it.
//!
//! The node answers HTTP from step 2 on. While it is in no cluster, before it has joined or after
//! it has been removed, it stays up and answers with a [`JoinStatus`] that says why.

mod credential_file;
mod key_files;
mod keys;
mod rebuilding;
mod secret_list;
mod setup;
mod socket;

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::Router;
use raftstore::{RaftServer, StartError};
use tokio::sync::{oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::arguments::ServeOptions;
use super::{logging, signals};
use crate::base::telemetry::Telemetry;
use crate::control::join::{JoinStatus, Joiner};
use crate::control::{RunningNode, disk_reserve, upgrade};
use crate::http::{self, ConnectionLimits, HttpPolicy};
use crate::node::folder::DataFolder;
use crate::node::peers::{JoinRequest, NodeIdentity};
use crate::node::{Damaged, Forked, Retired, Settings};
use crate::service::status;
use rebuilding::OLDER_COPY;
use setup::Setup;

/// How long requests in flight get to finish. With `HANDOVER_TIME` it keeps a stop within 10 s.
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// How long the library gets to hand over its leaderships and shut down.
const HANDOVER_TIME: Duration = Duration::from_secs(7);

/// Runs a node until it is asked to stop, or fails.
pub(crate) async fn run(options: ServeOptions) -> Result<()> {
    let (signal, stop_with_stdin) = (signals::stop_signal()?, options.stop_with_stdin);
    let stop = async {
        tokio::select! {
            () = signal => {}
            () = signals::stdin_closed(), if stop_with_stdin => {}
        }
    };
    tokio::pin!(stop);
    tokio::spawn(logging::summarise_repeats());
    let telemetry = Telemetry::install(logging::dropped_lines)?;
    status::register_metrics();
    http::register_metrics();
    let limits = ConnectionLimits::claim_files(options.max_connections)
        .context("cannot raise the limit on open files")?;
    let (setup, listener) = tokio::select! {
        prepared = Setup::prepare(options) => prepared?,
        () = &mut stop => return Ok(()),
    };
    let mut lifecycle = block_in_place(|| Lifecycle::begin(setup, telemetry))?;

    let (node, address) = (lifecycle.setup.number.get(), listener.local_addr()?);
    info!(node, %address, max_connections = limits.connections, "listening");
    let (drain, draining) = oneshot::channel::<()>();
    let routes = lifecycle.routes.subscribe();
    let tls = lifecycle.setup.keys.https.as_ref().map(watch::Sender::subscribe);
    let http =
        tokio::spawn(http::serve(listener, tls, routes, limits, async { _ = draining.await }));
    tokio::select! {
        Err(failure) = lifecycle.run() => return Err(failure),
        () = stop => info!("stopping"),
    }
    drop(drain);
    if timeout(DRAIN_TIME, http).await.is_err() {
        warn!("stopping with requests still in flight");
    }
    lifecycle.shut_down().await
}

/// Takes a node through its stages: joining, serving and retired.
struct Lifecycle {
    setup: Setup,
    folder: DataFolder,
    settings: Settings,
    http_policy: HttpPolicy,
    telemetry: Telemetry,
    join_status: watch::Sender<JoinStatus>,
    /// The router that the HTTP server uses. It is replaced as the node changes stage.
    routes: watch::Sender<Router>,
    /// The library's server, from its start until it is shut down.
    server: Option<RaftServer>,
}

impl Lifecycle {
    /// Opens the data folder, checks that it is this cluster's, and sets the routes of a joining node.
    fn begin(setup: Setup, telemetry: Telemetry) -> Result<Self> {
        let ServeOptions { data_dir, store_dir, cluster_name, .. } = &setup.options;
        let folder =
            DataFolder::open(data_dir, store_dir.as_ref().unwrap_or(data_dir), setup.number)?;
        if let Some(NodeIdentity { cluster_name: owner, .. }) = folder.identity() {
            ensure!(
                owner == cluster_name,
                "the data folder {} belongs to cluster {owner:?}, not to cluster {cluster_name:?}",
                data_dir.display()
            );
        }
        let settings = setup.settings(&folder);
        let http_policy = setup.http_policy(&settings.address);
        let join_status = watch::Sender::new(JoinStatus::waiting("the node is starting"));
        let routes = watch::Sender::new(http_policy.routes_while_joining(join_status.clone()));
        Ok(Self {
            setup,
            folder,
            settings,
            http_policy,
            telemetry,
            join_status,
            routes,
            server: None,
        })
    }

    /// Serves for as long as the node has a place in its cluster. After that the node shuts the library
    /// down, and stays up only to say why. It returns only with an error, which may ask for a restart.
    async fn run(&mut self) -> Result<Infallible> {
        let reason = match block_in_place(|| self.folder.fork())? {
            Some(reason) => reason,
            None => self.serve_until_out().await?,
        };
        error!("{reason}");
        self.join_status.send_replace(JoinStatus::waiting(reason));
        _ = self
            .routes
            .send_replace(self.http_policy.routes_while_joining(self.join_status.clone()));
        self.shut_down().await?;
        std::future::pending().await
    }

    /// Serves until the node has no place in its cluster any more, and returns the reason.
    async fn serve_until_out(&mut self) -> Result<String> {
        if !self.folder.is_retired() {
            let Err(failure) = self.serve().await;
            if let Some(Forked(cause)) = failure.downcast_ref() {
                return block_in_place(|| self.folder.mark_forked(cause));
            }
            if let Some(Damaged(cause)) = failure.downcast_ref() {
                return Err(self.restart_after_damage(cause));
            }
            if let Some(reason) = self.cannot_rebuild() {
                return Ok(reason);
            }
            if !failure.is::<Retired>() {
                return Err(self.restart_to_rebuild().await.unwrap_or(failure));
            }
            block_in_place(|| self.folder.retire())?;
        }
        Ok(format!(
            "{Retired}: stop it. To use it again, empty its data folder and start it with --join"
        ))
    }

    /// Joins if need be, starts the library and the node, and runs them until something ends the node.
    async fn serve(&mut self) -> Result<Infallible> {
        while let Some(obstacle) = block_in_place(|| disk_reserve::obstacle(&self.settings)) {
            self.join_status.send_replace(JoinStatus::waiting(obstacle));
            sleep(self.settings.election_timeout).await;
        }
        let identity = self.identity().await?;
        let config = self.setup.config(identity.id).cluster_name(identity.cluster_id());
        if let Some(damage) = block_in_place(|| self.folder.damage())? {
            return self.replace_itself(&identity, &damage).await;
        }
        if block_in_place(|| self.folder.is_half_replaced())? {
            return self.replace_itself(&identity, OLDER_COPY).await;
        }
        upgrade::upgrade_store(&self.settings, &self.join_status).await?;
        self.settings.refills = self.copy_contradicted();
        // The count comes from the disk, since a rebuild restarts the node and would reset a counter.
        metrics::counter!("master_set_aside_total").absolute(self.folder.set_aside_count() as u64);
        let server = match RaftServer::start(config).await {
            Err(cause @ StartError::RolledBack(_)) => {
                error!("{cause}");
                return self.replace_itself(&identity, OLDER_COPY).await;
            }
            Err(cause) if cause.is_damage() => return Err(Damaged(cause.to_string()).into()),
            started => started.map_err(|error| anyhow!("{error}"))?,
        };
        self.server = Some(server.clone());
        let _renewals = self.setup.keys.supply(server.clone());
        let (settings, telemetry) = (self.settings.clone(), self.telemetry.clone());
        let node =
            RunningNode::open(server, settings, identity, self.setup.keys.peer_client(), telemetry)
                .await?;
        _ = self.routes.send_replace(self.http_policy.routes_of_node(&node.services));
        Err(node.run().await)
    }

    /// Returns the identity in the data folder. An empty folder first joins or founds a cluster,
    /// and records the identity that it gets.
    async fn identity(&mut self) -> Result<NodeIdentity> {
        if let Some(identity) = self.folder.identity() {
            return Ok(identity.clone());
        }
        let identity = Joiner {
            request: self.request(),
            contacts: &self.settings.seeds,
            founder: self.setup.founder_identity(&self.settings.address),
            former: None,
            peer_client: &self.setup.keys.peer_client(),
            greeting_interval: self.settings.election_timeout,
        }
        .apply(&self.join_status)
        .await;
        block_in_place(|| {
            self.folder.record_identity(identity.clone(), self.setup.listener.clone())
        })?;
        Ok(identity)
    }

    fn request(&self) -> JoinRequest {
        JoinRequest {
            ticket: self.folder.ticket(),
            number: self.setup.number,
            address: self.settings.address.clone(),
            zone: self.settings.zone.clone(),
            cluster_name: self.setup.options.cluster_name.clone(),
            replaces: None,
        }
    }

    async fn shut_down(&mut self) -> Result<()> {
        let Some(server) = self.server.take() else {
            return Ok(());
        };
        match timeout(HANDOVER_TIME, server.shutdown()).await {
            Ok(stopped) => stopped.context("the node did not stop cleanly")?,
            Err(_) => {
                warn!("stopping before the handover has ended: the next start replays the log")
            }
        }
        Ok(())
    }
}
