//! Stops writes before the disk is full, so that deletes still have room to be carried out.
//!
//! Another program may fill the disk at a stroke. So the node holds a *disk reserve*, which is space
//! allocated to a file with no name, and releases it when little else is left. With a reserve of R:
//!
//! | free space | what happens |
//! |---|---|
//! | under R | The reserve is released, and as a leader the node takes only deletes |
//! | under R / 2 after that | As a follower, too, the node takes only deletes |
//! | 3 R or more | The reserve is allocated again, and all writes resume |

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

/// Returns the reason why the node cannot start yet, if one of its disks is full. Opening the log
/// and the store writes a little.
pub(crate) fn obstacle(settings: &Settings) -> Option<String> {
    let is_full = |folder: &&PathBuf| DiskSpace::of(folder).is_ok_and(|space| !space.fits(0));
    let full = [&settings.data_folder, &settings.store_folder].into_iter().find(is_full)?;
    Some(format!("the disk of {} is full: the node starts once it has room", full.display()))
}

/// Watches the disks of the data folder and the store, holds a reserve on each, and tells the
/// library how much room the fuller one has.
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

/// One file system that the node writes to, with its reserve and its metrics.
struct Watched<'a> {
    folder: &'a Path,
    state: State,
    size_bytes: Gauge,
    free_bytes: Gauge,
}

enum State {
    /// No reserve has been allocated yet. A node stays so if it starts with too little room to
    /// spare one.
    Unreserved,
    /// The disk has room. The file holds the reserve, and is `None` if it could not be allocated.
    Reserved { _file: Option<File> },
    /// The reserve has been released, and writes are restricted.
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

    /// Measures the disk, releases or allocates the reserve, and says how much room there is.
    /// `is_needed` releases the reserve whatever is free, for a store that is waiting for room.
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

/// Allocates `bytes` to a file and unlinks it. The space comes back when the file is closed,
/// however the process ends.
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
