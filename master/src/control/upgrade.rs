//! Converts a store of format version 1 before the node starts, and says how far that has got.
//!
//! It runs before the library upgrades the log. So while a node waits for room, release 0.1 can still
//! start on its folder.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytesize::ByteSize;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{info, warn};

use super::join::JoinStatus;
use super::start::opening_failure;
use crate::base::disk_space::DiskSpace;
use crate::node::Settings;
use crate::state::metadata::METADATA_PARTITION;
use crate::store::{Owner, Upgrade};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// Upgrades the store if it needs that. Meanwhile `status` has the progress, for `/readyz`.
pub(crate) async fn upgrade_store(
    settings: &Settings,
    status: &watch::Sender<JoinStatus>,
) -> Result<()> {
    run(settings, status.clone()).await.map_err(|error| opening_failure(settings, error))
}

async fn run(settings: &Settings, status: watch::Sender<JoinStatus>) -> Result<()> {
    let (folder, owner) = (settings.store_folder.clone(), Owner(settings.ticket));
    let plan = move || -> Result<_> {
        // This refuses another folder's store before anything in it is changed.
        owner.has_claimed(&folder)?;
        Ok(Upgrade::of(&folder)?)
    };
    let Some(upgrade) = spawn_blocking(plan).await?? else { return Ok(()) };
    wait_for_room(settings, upgrade.room_bytes(), &status).await?;

    let (total, cache_bytes) = (ByteSize(upgrade.data_bytes()), settings.cache_bytes);
    let report = move |copied: u64| {
        let progress =
            format!("upgrading the store: {} of {total} copied", ByteSize(copied).min(total));
        info!("{progress}");
        status.send_replace(JoinStatus::waiting(progress));
        Instant::now()
    };
    let (mut copied, mut reported) = (0, report(0));
    let progress = move |bytes| {
        copied += bytes;
        if reported.elapsed() >= PROGRESS_INTERVAL {
            reported = report(copied);
        }
    };
    spawn_blocking(move || upgrade.run(METADATA_PARTITION, cache_bytes, progress)).await??;
    info!("upgraded the store");
    Ok(())
}

async fn wait_for_room(
    settings: &Settings,
    bytes: u64,
    status: &watch::Sender<JoinStatus>,
) -> Result<()> {
    let fits = || DiskSpace::of(&settings.store_folder).map(|space| space.fits(bytes));
    if !fits()? {
        let (folder, room) = (settings.store_folder.display(), ByteSize(bytes));
        let reason = format!(
            "upgrading the store needs {room} free on the disk of {folder}: the node starts once it has that room"
        );
        warn!("{reason}");
        status.send_replace(JoinStatus::waiting(reason));
    }
    while !fits()? {
        sleep(settings.election_timeout).await;
    }
    Ok(())
}
