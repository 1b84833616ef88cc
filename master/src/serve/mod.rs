//! `master serve`: one node, from its flags to its exit code.
//!
//! It answers HTTP from the start. While it is in no cluster, before it has a seat or after it has
//! been removed, it stays up in a lobby that says why.

mod credential_file;
mod key_files;
mod keys;
mod rebuilding;
mod secret_list;
mod setup;
mod socket;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::Router;
use raftstore::{RaftServer, StartError};
use tokio::sync::{oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use crate::cli::ServeOptions;
use crate::enrolment::{Applicant, Application, DataFolder, Lobby, Seat};
use crate::http::{self, ConnectionLimits, Door};
use crate::node::{Forked, Node, Retired, Settings};
use crate::{exporter, headroom, logging, signals};
use setup::Setup;

/// How long requests in flight get to finish. With `HANDOVER_TIME` it keeps a stop within 10 s.
const DRAIN_TIME: Duration = Duration::from_secs(2);
const HANDOVER_TIME: Duration = Duration::from_secs(7);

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
    exporter::install()?;
    http::register_metrics();
    let limits = ConnectionLimits::claim_files(options.max_connections)
        .context("cannot raise the limit on open files")?;
    let (setup, listener) = tokio::select! {
        prepared = Setup::prepare(options) => prepared?,
        () = &mut stop => return Ok(()),
    };
    let mut career = block_in_place(|| Career::begin(setup))?;

    let (node, address) = (career.setup.number.get(), listener.local_addr()?);
    info!(node, %address, max_connections = limits.connections, "listening");
    let (drain, draining) = oneshot::channel::<()>();
    let routes = career.routes.subscribe();
    let tls = career.setup.keys.https.as_ref().map(watch::Sender::subscribe);
    let http =
        tokio::spawn(http::serve(listener, tls, routes, limits, async { _ = draining.await }));
    tokio::select! {
        Err(failure) = career.run() => return Err(failure),
        () = stop => info!("stopping"),
    }
    drop(drain);
    if timeout(DRAIN_TIME, http).await.is_err() {
        warn!("stopping with requests still in flight");
    }
    career.shut_down().await
}

/// A node through its stages: applying, serving and retired.
struct Career {
    setup: Setup,
    folder: DataFolder,
    settings: Settings,
    door: Door,
    lobby: watch::Sender<Lobby>,
    routes: watch::Sender<Router>,
    server: Option<RaftServer>,
}

impl Career {
    fn begin(setup: Setup) -> Result<Self> {
        let ServeOptions { data_dir, store_dir, cluster_name, .. } = &setup.options;
        let folder =
            DataFolder::open(data_dir, store_dir.as_ref().unwrap_or(data_dir), setup.number)?;
        if let Some(Seat { cluster_name: owner, .. }) = folder.seat() {
            ensure!(
                owner == cluster_name,
                "the data folder {} belongs to cluster {owner:?}, not to cluster {cluster_name:?}",
                data_dir.display()
            );
        }
        let settings = setup.settings(&folder);
        let door = setup.door(&settings.address);
        let lobby = watch::Sender::new(Lobby::waiting("the node is starting"));
        let routes = watch::Sender::new(door.to_lobby(lobby.clone()));
        Ok(Self { setup, folder, settings, door, lobby, routes, server: None })
    }

    async fn run(&mut self) -> Result<Infallible> {
        let reason = match block_in_place(|| self.folder.fork())? {
            Some(reason) => reason,
            None => self.serve_until_out().await?,
        };
        error!("{reason}");
        self.lobby.send_replace(Lobby::waiting(reason));
        _ = self.routes.send_replace(self.door.to_lobby(self.lobby.clone()));
        self.shut_down().await?;
        std::future::pending().await
    }

    /// Serves until the node has no place in its cluster any more, and says why it has none.
    async fn serve_until_out(&mut self) -> Result<String> {
        if !self.folder.is_retired() {
            let Err(failure) = self.serve().await;
            if let Some(Forked(cause)) = failure.downcast_ref() {
                return block_in_place(|| self.folder.mark_forked(cause));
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

    async fn serve(&mut self) -> Result<Infallible> {
        while let Some(obstacle) = block_in_place(|| headroom::obstacle(&self.settings)) {
            self.lobby.send_replace(Lobby::waiting(obstacle));
            sleep(self.settings.election_timeout).await;
        }
        let seat = self.seat().await?;
        let config = self.setup.config(seat.id).cluster_name(seat.cluster_id());
        if block_in_place(|| self.folder.is_half_replaced())? {
            return self.replace_itself(&seat).await;
        }
        self.settings.refills = self.copy_contradicted();
        // A rebuild restarts the node, so this is counted from the disk.
        metrics::counter!("master_set_aside_total").absolute(self.folder.set_aside_count() as u64);
        let server = match RaftServer::start(config).await {
            Err(cause @ StartError::RolledBack(_)) => {
                error!("{cause}");
                return self.replace_itself(&seat).await;
            }
            started => started.map_err(|error| anyhow!("{error}"))?,
        };
        self.server = Some(server.clone());
        let _renewals = self.setup.keys.supply(server.clone());
        let node = Arc::new(
            Node::open(server, self.settings.clone(), seat, self.setup.keys.caller()).await?,
        );
        _ = self.routes.send_replace(self.door.to_node(&node));
        Err(node.run().await)
    }

    async fn seat(&mut self) -> Result<Seat> {
        if let Some(seat) = self.folder.seat() {
            return Ok(seat.clone());
        }
        let seat = Applicant {
            application: self.application(),
            contacts: &self.settings.seeds,
            founder: self.setup.founders_seat(&self.settings.address),
            former: None,
            caller: &self.setup.keys.caller(),
            greeting_interval: self.settings.election_timeout,
        }
        .apply(&self.lobby)
        .await;
        block_in_place(|| self.folder.take_seat(seat.clone(), self.setup.listener.clone()))?;
        Ok(seat)
    }

    fn application(&self) -> Application {
        Application {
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
