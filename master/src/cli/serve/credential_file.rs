//! Tracks one file of secrets, tokens or PEM: the text that is in use, and the text that the file holds.
//!
//! Each *look* reads the whole file again by its path. That notices every way of changing the file,
//! including the swap of symbolic links that Kubernetes makes, and depends on no timestamp.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use metrics::gauge;
use tracing::{info, warn};

use crate::base::text_file;
use crate::base::tls::Validity;

/// A file's text, or why it cannot be read.
type Contents = Result<String, String>;

/// A credential file that may be replaced while the node runs. The type has no `Debug`, so that its
/// text cannot reach a log. Its methods block on the disk.
pub(super) struct CredentialFile {
    /// The flag that names the file, without its dashes in front.
    flag: &'static str,
    path: PathBuf,
    /// Whether the file is worth reading again. A pipe is not, since it can be read only once.
    can_change: bool,
    in_use: String,
    last_read: Contents,
    /// The last contents that two looks in a row have found. This keeps out a file that one look
    /// caught half written.
    settled: Contents,
    /// Whether the log has said why `settled` is not in use.
    is_reported: bool,
}

impl CredentialFile {
    pub(super) fn open(flag: &'static str, path: &Path) -> Result<Self> {
        let text = text_file::read(path)
            .with_context(|| format!("cannot use --{flag} {}", path.display()))?;
        let file = Self {
            flag,
            path: path.to_owned(),
            can_change: check_replaceable(path).is_ok(),
            last_read: Ok(text.clone()),
            settled: Ok(text.clone()),
            in_use: text,
            is_reported: false,
        };
        file.set_broken(false);
        Ok(file)
    }

    pub(super) fn in_use(&self) -> &str {
        &self.in_use
    }

    /// Reads the file again.
    pub(super) fn look(&mut self) {
        if !self.can_change {
            return;
        }
        let read = check_replaceable(&self.path).and_then(|()| text_file::read(&self.path));
        let read = read.map_err(|error| format!("{error:#}"));
        if read == self.last_read && read != self.settled {
            (self.settled, self.is_reported) = (read.clone(), false);
        }
        self.last_read = read;
        match self.settled.clone() {
            Err(cause) => self.reject(&cause),
            Ok(text) if text == self.in_use => self.set_broken(false),
            Ok(_) => {}
        }
    }

    /// Returns the changed text that waits to be [accepted](Self::accept) or
    /// [rejected](Self::reject), if any.
    pub(super) fn change(&self) -> Option<&str> {
        self.settled.as_deref().ok().filter(|text| *text != self.in_use)
    }

    /// Returns the text that would be in use if any change were accepted.
    pub(super) fn newest(&self) -> &str {
        self.change().unwrap_or(&self.in_use)
    }

    /// Puts the changed text, if any, in use.
    pub(super) fn accept(&mut self) {
        if let Some(text) = self.change() {
            self.in_use = text.to_owned();
            self.set_broken(false);
            info!("--{} {} has changed, and is in use", self.flag, self.path.display());
        }
    }

    /// Keeps the text that is in use, marks the file as broken, and logs `cause` once for each
    /// change. It does nothing if the file holds the text in use.
    pub(super) fn reject(&mut self, cause: &str) {
        if self.settled.as_ref() == Ok(&self.in_use) {
            return;
        }
        if !std::mem::replace(&mut self.is_reported, true) {
            let (flag, path) = (self.flag, self.path.display());
            warn!("cannot use --{flag} {path}, so what it held before stays in use: {cause}");
        }
        self.set_broken(true);
    }

    /// Sets the metric for the certificate's expiry. The text in use must be a certificate chain.
    pub(super) fn publish_expiry(&self) {
        if let Ok(Validity { not_after, .. }) = Validity::of(&self.in_use) {
            gauge!("master_certificate_expiry_timestamp_seconds", "file" => self.flag)
                .set(not_after as f64);
        }
    }

    fn set_broken(&self, is_broken: bool) {
        gauge!("master_credential_file_broken", "file" => self.flag).set(u8::from(is_broken));
    }
}

/// Fails unless reading `path` again would show a new version of the file.
fn check_replaceable(path: &Path) -> Result<()> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    ensure!(
        metadata.nlink() > 0,
        "it is mounted from a file that has since been deleted or replaced: restart the container"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_counts_once_two_looks_in_a_row_have_found_it() {
        let saved = tempfile::NamedTempFile::new().unwrap();
        let mut file = CredentialFile::open("token-file", saved.path()).unwrap();
        for (text, change) in [("ha", None), ("half", None), ("half", Some("half"))] {
            fs::write(&saved, text).unwrap();
            file.look();
            assert_eq!((file.in_use(), file.change()), ("", change));
        }
        file.accept();
        assert_eq!((file.in_use(), file.change()), ("half", None));
    }
}
