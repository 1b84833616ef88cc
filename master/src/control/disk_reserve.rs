//! Stops writes before the disk is full, so that deletes still have room to be carried out.
//!
//! Something else may fill the disk at a stroke. So the node holds a reserve, as a file with no
//! name, and lets go of it when little else is left. With a reserve of R:
//!
//! | free | |
//! |---|---|
//! | under R | the reserve is released, and as a leader the node takes only deletes |
//! | under R / 2 even so | as a follower too |
//! | 3 R | the reserve is taken again, and all writes resume |

use std::convert::Infallible;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::Itertools;
use metrics::{Gauge, gauge};
use raftstore::{RaftServer, Room};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;
use tokio::task::block_in_place;
use tokio::time::sleep;
use tracing::{debug, info, warn};

use crate::base::disk_space::DiskSpace;
use crate::node::Settings;
use crate::store::Store;

const INTERVAL: Duration = Duration::from_millis(100);
const RESERVE_FILE: &str = "reserve";

/// Says why a node could not start now: opening the log and the store writes a little.
pub(crate) fn obstacle(settings: &Settings) -> Option<String> {
    let is_full = |folder: &&PathBuf| DiskSpace::of(folder).is_ok_and(|space| !space.fits(0));
    let full = [&settings.data_folder, &settings.store_folder].into_iter().find(is_full)?;
    Some(format!("the disk of {} is full: the node starts once it has room", full.display()))
}

pub(super) async fn keep(
    server: RaftServer,
    store: Store,
    settings: Settings,
) -> Result<Infallible> {
    let folders = [("data", &settings.data_folder), ("store", &settings.store_folder)];
    let device = |(_, folder): &(_, &PathBuf)| fs::metadata(folder).map(|found| found.dev()).ok();
    let mut disks =
        block_in_place(|| folders.into_iter().unique_by(device).map(Watched::new).collect_vec());
    let mut before = Room::Plenty;
    loop {
        let is_store_waiting = store.is_waiting_for_room();
        let mut room = if is_store_waiting { Room::Exhausted } else { Room::Plenty };
        for disk in &mut disks {
            let found = block_in_place(|| disk.look(is_store_waiting))
                .with_context(|| format!("cannot measure the disk of {}", disk.folder.display()))?;
            room = room.max(found);
        }
        server.set_room(room);
        match (std::mem::replace(&mut before, room), room) {
            (Room::Plenty, Room::Plenty) => {}
            (Room::Plenty, _) => warn!("the disk is full: only reads and deletes go on"),
            (_, Room::Plenty) => info!("the disk has room again"),
            _ => {}
        }
        sleep(INTERVAL).await;
    }
}

/// One file system.
struct Watched<'a> {
    folder: &'a Path,
    state: State,
    size_bytes: Gauge,
    free_bytes: Gauge,
}

enum State {
    /// The node has started with too little room to spare a reserve.
    Unreserved,
    /// `None` if the file system would not allocate it.
    Reserved {
        _file: Option<File>,
    },
    Full,
}

impl<'a> Watched<'a> {
    fn new((disk, folder): (&'static str, &'a PathBuf)) -> Self {
        Self {
            folder,
            state: State::Unreserved,
            size_bytes: gauge!("master_disk_size_bytes", "disk" => disk),
            free_bytes: gauge!("master_disk_free_bytes", "disk" => disk),
        }
    }

    fn look(&mut self, is_needed: bool) -> io::Result<Room> {
        let mut space = DiskSpace::of(self.folder)?;
        let reserve_bytes = space.reserve_bytes();
        if is_needed || space.free_bytes < reserve_bytes {
            self.state = State::Full;
            space = DiskSpace::of(self.folder)?;
        } else if space.free_bytes >= 3 * reserve_bytes
            && !matches!(self.state, State::Reserved { .. })
        {
            let file = allocate(&self.folder.join(RESERVE_FILE), reserve_bytes)
                .inspect_err(|error| debug!(%error, "the disk has no reserve"));
            self.state = State::Reserved { _file: file.ok() };
        }
        self.size_bytes.set(space.total_bytes as f64);
        self.free_bytes.set(space.free_bytes as f64);
        Ok(match self.state {
            State::Full if space.free_bytes < reserve_bytes / 2 => Room::Exhausted,
            State::Full => Room::Low,
            State::Unreserved | State::Reserved { .. } => Room::Plenty,
        })
    }
}

/// The space comes back when the file is closed, however the process ends.
fn allocate(path: &Path, bytes: u64) -> io::Result<File> {
    let mut file = File::create(path)?;
    fs::remove_file(path)?;
    match fallocate(&file, FallocateFlags::empty(), 0, bytes) {
        Err(Errno::OPNOTSUPP | Errno::NOSYS) => {
            _ = io::copy(&mut io::repeat(0).take(bytes), &mut file)?
        }
        allocated => allocated?,
    }
    Ok(file)
}
