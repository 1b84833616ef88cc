//! `master serve`: one node, from its flags to its exit code.
//!
//! It answers HTTP from the start. While it is in no cluster, before it has a seat or after it has
//! been removed, it stays up in a lobby that says why.

mod credential_file;
mod key_files;
mod keys;
mod secret_list;
mod setup;
mod socket;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use axum::Router;
use raftstore::RaftServer;
use tokio::sync::{oneshot, watch};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use crate::cli::ServeOptions;
use crate::enrolment::{Applicant, Application, DataFolder, Lobby, Seat};
use crate::http::{self, ConnectionLimits, Door};
use crate::node::{Node, Retired, Settings};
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
        if !self.folder.is_retired() {
            let Err(failure) = self.serve().await;
            failure.downcast::<Retired>()?;
            block_in_place(|| self.folder.retire())?;
        }
        let reason = format!(
            "{Retired}: stop it. To use it again, empty its data folder and start it with --join"
        );
        warn!("{reason}");
        self.lobby.send_replace(Lobby::waiting(reason));
        _ = self.routes.send_replace(self.door.to_lobby(self.lobby.clone()));
        self.shut_down().await?;
        std::future::pending().await
    }

    async fn serve(&mut self) -> Result<Infallible> {
        while let Some(obstacle) = block_in_place(|| headroom::obstacle(&self.settings)) {
            self.lobby.send_replace(Lobby::waiting(obstacle));
            sleep(self.settings.election_timeout).await;
        }
        let seat = self.seat().await?;
        let config = self.setup.config(seat.id).cluster_name(seat.cluster_id());
        let server = RaftServer::start(config).await.map_err(|error| anyhow!("{error}"))?;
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
        let Settings { address, zone, seeds, .. } = &self.settings;
        let application = Application {
            ticket: self.folder.ticket(),
            number: self.setup.number,
            address: address.clone(),
            zone: zone.clone(),
            cluster_name: self.setup.options.cluster_name.clone(),
        };
        let (founder, caller) = (self.setup.founders_seat(address), &self.setup.keys.caller());
        let seat = Applicant {
            application,
            contacts: seeds,
            founder,
            caller,
            greeting_interval: self.settings.election_timeout,
        }
        .apply(&self.lobby)
        .await;
        block_in_place(|| self.folder.take_seat(seat.clone(), self.setup.listener.clone()))?;
        Ok(seat)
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
