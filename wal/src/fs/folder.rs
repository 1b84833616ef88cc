//! Folders and files that know their paths, so that every error names one. Every failed sync becomes
//! [`Error::NotDurable`], which stops the log.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{File, FileSystem, Folder, Mapping};
use crate::Error;

/// An open folder, with its path.
pub(crate) struct NamedFolder {
    file_system: Arc<dyn FileSystem>,
    path: PathBuf,
    /// Kept open from the start, because `syncfs` reports only the failures since its descriptor was
    /// opened.
    folder: Box<dyn Folder>,
}

/// An open file, with its path.
pub(crate) struct NamedFile {
    path: PathBuf,
    file: Box<dyn File>,
}

impl NamedFolder {
    /// Opens the folder, making it if need be.
    pub(crate) fn new(file_system: &Arc<dyn FileSystem>, path: &Path) -> Result<Self, Error> {
        file_system
            .create_folder(path)
            .map_err(|cause| Error::io("make the folder", path, cause))?;
        Self::open_existing(file_system, path)
    }

    pub(crate) fn open_existing(
        file_system: &Arc<dyn FileSystem>,
        path: &Path,
    ) -> Result<Self, Error> {
        let folder = file_system
            .open_folder(path)
            .map_err(|cause| Error::io("open the folder", path, cause))?;
        Ok(Self { file_system: file_system.clone(), path: path.to_owned(), folder })
    }

    pub(crate) fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub(crate) fn list(&self) -> Result<Vec<String>, Error> {
        self.file_system.list(&self.path).map_err(|cause| Error::io("list", &self.path, cause))
    }

    pub(crate) fn create(&self, name: &str) -> Result<NamedFile, Error> {
        let path = self.path_of(name);
        match self.file_system.create(&path) {
            Ok(file) => Ok(NamedFile { path, file }),
            Err(cause) => Err(Error::io("create", &path, cause)),
        }
    }

    /// Opens a file that is known to have been made durable with at least `size` bytes. A missing or
    /// shorter file is therefore reported as damage.
    pub(crate) fn open(&self, name: &str, size: u64) -> Result<NamedFile, Error> {
        let path = self.path_of(name);
        match self.file_system.open(&path).and_then(|file| Ok((file.size()?, file))) {
            Ok((found, file)) if found >= size => Ok(NamedFile { path, file }),
            Ok((found, _)) => Err(Error::damaged(&path, found, "the file is cut short")),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                Err(Error::damaged(&path, 0, "the file is missing"))
            }
            Err(cause) => Err(Error::io("open", &path, cause)),
        }
    }

    pub(crate) fn rename(&self, from: &str, to: &str) -> Result<(), Error> {
        let from = self.path_of(from);
        self.file_system
            .rename(&from, &self.path_of(to))
            .map_err(|cause| Error::io("rename", &from, cause))
    }

    /// Unlinks a file, if it is there.
    pub(crate) fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.path_of(name);
        match self.file_system.remove(&path) {
            Err(cause) if cause.kind() != io::ErrorKind::NotFound => {
                Err(Error::io("remove", &path, cause))
            }
            _ => Ok(()),
        }
    }

    /// Unlinks a file that nothing refers to. If that fails, the next open tries again.
    pub(crate) fn discard(&self, name: &str) {
        if let Err(error) = self.remove(name) {
            tracing::warn!(%error, "an unused log file is left behind");
        }
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.folder.sync().map_err(|cause| Error::not_durable(&self.path, cause))
    }

    pub(crate) fn sync_file_system(&self) -> Result<(), Error> {
        self.folder.sync_file_system().map_err(|cause| Error::not_durable(&self.path, cause))
    }
}

impl NamedFile {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; length];
        self.file
            .read_at(offset, &mut bytes)
            .map_err(|cause| Error::io("read", &self.path, cause))?;
        Ok(bytes)
    }

    pub(crate) fn write(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.file.write_at(offset, bytes).map_err(|cause| Error::io("write", &self.path, cause))
    }

    /// Overwrites bytes that recovery reads, and syncs them. Even a failed write may have changed some
    /// of them, so a failure of either step stops the log.
    pub(crate) fn overwrite_durably(&self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        self.file
            .write_at(offset, bytes)
            .and_then(|()| self.file.sync())
            .map_err(|cause| Error::not_durable(&self.path, cause))
    }

    pub(crate) fn allocate(&self, size: u64) -> Result<(), Error> {
        self.file.allocate(size).map_err(|cause| Error::io("allocate", &self.path, cause))
    }

    pub(crate) fn sync(&self) -> Result<(), Error> {
        self.file.sync().map_err(|cause| Error::not_durable(&self.path, cause))
    }

    pub(crate) fn bypass_cache(&self) {
        self.file.bypass_cache();
    }

    pub(crate) fn map(&self) -> Result<Box<dyn Mapping>, Error> {
        self.file.map().map_err(|cause| Error::io("map", &self.path, cause))
    }
}
