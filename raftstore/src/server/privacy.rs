//! Sets a data folder's permissions so that the machine's other users cannot read it.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::identity::LOG_FOLDER_NAME;
use crate::snapshot;

/// The subfolders that hold users' data: the log and the snapshots.
const PARTS: [&str; 2] = [LOG_FOLDER_NAME, snapshot::FOLDER_NAME];
const GROUP_AND_OTHERS: u32 = 0o077;
/// The sticky bit, which marks a folder that all users share, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// Takes away all access to `folder` but its owner's. This blocks on the disk.
///
/// If the folder is shared or belongs to another user, as a container's volume often does, the
/// subfolders in [`PARTS`] are restricted instead. If that fails too, as on a file system without
/// permissions, a warning is logged.
pub(super) fn restrict(folder: &Path) {
    if close(folder).is_ok() {
        return;
    }
    for part in PARTS.map(|name| folder.join(name)) {
        if let Err(error) = close(&part) {
            tracing::warn!("other users of this machine can read {}: {error}", part.display());
        }
    }
}

/// Removes the permissions of the group and of others from one folder, unless all users share it.
fn close(folder: &Path) -> io::Result<()> {
    match fs::metadata(folder)?.permissions().mode() {
        mode if mode & GROUP_AND_OTHERS == 0 => Ok(()),
        mode if mode & STICKY != 0 => Err(io::Error::other("the folder is shared by all users")),
        mode => fs::set_permissions(folder, Permissions::from_mode(mode & !GROUP_AND_OTHERS)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Config, RaftServer};

    #[tokio::test]
    async fn a_server_closes_its_folder_or_if_that_is_shared_all_the_folders_in_it() {
        let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o7777;
        for (before, after) in [(0o755, 0o700), (0o1777, 0o1777)] {
            let folder = tempfile::tempdir().unwrap();
            fs::set_permissions(&folder, Permissions::from_mode(before)).unwrap();
            let config = Config::new(1, ([127, 0, 0, 1], 0), folder.path());
            RaftServer::start(config).await.unwrap().shutdown().await.unwrap();

            assert_eq!(mode(folder.path()), after);
            let entries = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
            let mut parts = entries.filter(|path| path.is_dir());
            assert!(after == 0o700 || parts.all(|part| mode(&part) == 0o700));
        }
    }
}
