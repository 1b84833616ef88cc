//! Closes a node's existing folders to the machine's other users, since they hold users' secret keys.
//!
//! What the node makes itself is private through its umask.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tracing::warn;

use super::{LOG_FOLDER, STORE_FOLDER};

const GROUP_AND_OTHERS: u32 = 0o077;
/// It marks a folder that all users share, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// The log's and the store's folders hold all the data, and are always closed. The folders that the
/// operator has named are closed too, if they are the node's alone.
pub(super) fn restrict(data_folder: &Path, store_parent: &Path) {
    for part in [data_folder.join(LOG_FOLDER), store_parent.join(STORE_FOLDER)] {
        match close(&part) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                warn!("other users of this machine can read {}: {error}", part.display());
            }
            _ => {}
        }
    }
    for folder in [data_folder, store_parent] {
        if is_shared(folder).is_ok_and(|is_shared| !is_shared) {
            // It fails on a folder of another user's, as the root of a Kubernetes volume is.
            _ = close(folder);
        }
    }
}

/// Whether others may need to pass through the folder, as they do through `/tmp` or `/mnt`.
fn is_shared(folder: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_ours = |name: &&str| entry.file_name() == **name;
        if entry.path().is_dir() && ![LOG_FOLDER, STORE_FOLDER, "lost+found"].iter().any(is_ours) {
            return Ok(true);
        }
    }
    Ok(fs::metadata(folder)?.permissions().mode() & STICKY != 0)
}

fn close(folder: &Path) -> io::Result<()> {
    match fs::metadata(folder)?.permissions().mode() {
        mode if mode & GROUP_AND_OTHERS == 0 => Ok(()),
        mode => fs::set_permissions(folder, Permissions::from_mode(mode & !GROUP_AND_OTHERS)),
    }
}
