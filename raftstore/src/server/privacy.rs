//! Closes a data folder to the machine's other users.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::identity::LOG_FOLDER_NAME;
use crate::snapshot;

/// The folders that hold what state machines were given or have saved.
const PARTS: [&str; 2] = [LOG_FOLDER_NAME, snapshot::FOLDER_NAME];
const GROUP_AND_OTHERS: u32 = 0o077;
/// It marks a folder that all users share, such as `/tmp`.
const STICKY: u32 = 0o1000;

/// Where the folder is shared or another user's, as a container's volume often is, its parts are
/// closed instead. A file system without permissions gets a warning. It blocks.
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
