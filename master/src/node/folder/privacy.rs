//! Closes a node's existing folders to the machine's other users, since they hold users' secret keys.
//!
//! Files and folders that the node creates itself are private through its umask.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tracing::warn;

use super::{LOG_FOLDER, STORE_FOLDER, set_aside};

const GROUP_AND_OTHERS: u32 = 0o077;
/// The sticky bit, which marks a folder that all users share, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// Closes the log's and the store's folders, which hold all the data. The folders that the operator has
/// named are closed too, unless they seem to be shared. A failure does not stop the node.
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
            // This fails on a folder that another user owns, such as the root of a Kubernetes volume.
            _ = close(folder);
        }
    }
}

/// Whether others may need to pass through the folder, as they do through `/tmp` or `/mnt`. The signs
/// are a subfolder that is not the node's own or `lost+found`, and the sticky bit.
fn is_shared(folder: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let is_ours = |name: &&str| entry.file_name() == **name;
        if entry.path().is_dir()
            && ![LOG_FOLDER, STORE_FOLDER, set_aside::FOLDER, "lost+found"].iter().any(is_ours)
        {
            return Ok(true);
        }
    }
    Ok(fs::metadata(folder)?.permissions().mode() & STICKY != 0)
}

/// Takes all permissions on the folder away from its group and from others.
fn close(folder: &Path) -> io::Result<()> {
    match fs::metadata(folder)?.permissions().mode() {
        mode if mode & GROUP_AND_OTHERS == 0 => Ok(()),
        mode => fs::set_permissions(folder, Permissions::from_mode(mode & !GROUP_AND_OTHERS)),
    }
}
