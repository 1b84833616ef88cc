//! Implements the file-system traits on the operating system's own files.

use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;
use std::{fs, io};

use rustix::io::Errno;

use super::mmap::OsMapping;
use super::{File, FileSystem, Folder, Mapping};

/// The real file system.
#[derive(Clone, Copy)]
pub(crate) struct OsFileSystem {
    /// How many bytes an allocation must leave free.
    leave_free: fn() -> u64,
    may_write: bool,
}

impl OsFileSystem {
    /// Opens files for reading only, so it works on a read-only mount too.
    pub(crate) const READ_ONLY: Self = Self { leave_free: || 0, may_write: false };

    pub(crate) fn leaving_free(leave_free: fn() -> u64) -> Self {
        Self { leave_free, may_write: true }
    }
}

struct OsFolder(fs::File);

struct OsFile {
    file: fs::File,
    system: OsFileSystem,
}

impl FileSystem for OsFileSystem {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        // Only the owner may enter the folder. Journal files are reused, so anyone who opened one once
        // could read all later entries.
        fs::DirBuilder::new().recursive(true).mode(0o700).create(path)
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn Folder>> {
        Ok(Box::new(OsFolder(fs::File::open(path)?)))
    }

    fn list(&self, path: &Path) -> io::Result<Vec<String>> {
        fs::read_dir(path)?
            .map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()))
            .collect()
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file =
            fs::File::options().read(true).write(true).create(true).truncate(true).open(path)?;
        Ok(Box::new(OsFile { file, system: *self }))
    }

    fn open(&self, path: &Path) -> io::Result<Box<dyn File>> {
        let file = fs::File::options().read(true).write(self.may_write).open(path)?;
        Ok(Box::new(OsFile { file, system: *self }))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }
}

impl Folder for OsFolder {
    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }

    fn sync_file_system(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&self.0)?)
    }
}

impl OsFile {
    /// Reserves blocks by writing them, for a file system without `fallocate`. A sparse file would
    /// not do: on a full disk, a write to its mapping would kill the process.
    fn extend_with_zeros(&self, size: u64) -> io::Result<()> {
        static ZEROS: [u8; 64 << 10] = [0; _];
        (self.size()?..size).step_by(ZEROS.len()).try_for_each(|offset| {
            self.write_at(offset, &ZEROS[..(size - offset).min(ZEROS.len() as u64) as usize])
        })
    }
}

impl File for OsFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }

    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)
    }

    fn allocate(&self, size: u64) -> io::Result<()> {
        let spared = (self.system.leave_free)();
        if spared > 0 {
            let disk = rustix::fs::fstatvfs(&self.file)?;
            if disk.f_blocks > 0 && disk.f_bavail * disk.f_frsize < size + spared {
                return Err(io::ErrorKind::StorageFull.into());
            }
        }
        match rustix::fs::fallocate(&self.file, rustix::fs::FallocateFlags::empty(), 0, size) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS) => self.extend_with_zeros(size),
            allocated => Ok(allocated?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn bypass_cache(&self) {
        // Where this is refused the file stays buffered, which is slower and no less durable.
        let _ = rustix::fs::fcntl_setfl(&self.file, rustix::fs::OFlags::DIRECT);
    }

    fn map(&self) -> io::Result<Box<dyn Mapping>> {
        Ok(Box::new(OsMapping::new(&self.file, self.system.may_write)?))
    }
}
