//! The interface between the log and the file system, which lets tests substitute a simulated disk.
//!
//! The log calls the wrappers in `folder`, which put a path in every error. They call the traits here.
//! `os` and `mmap` implement the traits for the operating system, and `memory` does for tests. Any call
//! may block.
//!
//! The log assumes only this much of a file system. A write or a change to a folder may be lost until
//! it is synced. Unsynced changes reach the disk in any order. A 512-byte sector or a rename reaches it
//! whole or not at all.

mod folder;
#[cfg(any(test, feature = "testing"))]
mod memory;
mod mmap;
mod os;

use std::io;
use std::path::Path;

pub(crate) use folder::{NamedFile, NamedFolder};
#[cfg(any(test, feature = "testing"))]
pub use memory::MemoryDisk;
pub(crate) use os::OsFileSystem;

/// Where a log keeps its files. Paths are absolute.
pub trait FileSystem: Send + Sync {
    /// Makes a folder and its ancestors, unless it exists.
    fn create_folder(&self, path: &Path) -> io::Result<()>;
    /// Opens a folder in order to sync it.
    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn Folder>>;
    /// The names in a folder, in any order.
    fn list(&self, path: &Path) -> io::Result<Vec<String>>;
    /// Makes an empty file, in place of any that has the name.
    fn create(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Opens a file to read and write.
    fn open(&self, path: &Path) -> io::Result<Box<dyn File>>;
    /// Renames a file within its folder.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    /// Unlinks a file. Its mappings stay readable.
    fn remove(&self, path: &Path) -> io::Result<()>;
}

/// An open folder.
pub trait Folder: Send + Sync {
    /// Makes the folder's names durable.
    fn sync(&self) -> io::Result<()>;
    /// Makes every file and folder on the same file system durable, mapped pages included, and
    /// reports any failure to write since this folder was opened.
    fn sync_file_system(&self) -> io::Result<()>;
}

/// An open file.
pub trait File: Send + Sync {
    /// The length in bytes.
    fn size(&self) -> io::Result<u64>;
    /// Fills all of `buffer`.
    fn read_at(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;
    /// Writes all of `bytes`.
    fn write_at(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Extends the file with zeros to `size`, and reserves its blocks.
    fn allocate(&self, size: u64) -> io::Result<()>;
    /// Makes the content and length durable, pages written through any mapping included.
    fn sync(&self) -> io::Result<()>;
    /// Hints that the file will not be read again, and that every later write is of whole 4 KiB
    /// blocks, aligned both in the file and in memory.
    fn bypass_cache(&self) {}
    /// Maps the whole file. The mapping outlives this handle, and holds no descriptor.
    fn map(&self) -> io::Result<Box<dyn Mapping>>;
}

/// A file that is mapped into memory. A read or a write past its end panics.
pub trait Mapping: Send + Sync {
    /// Fills `buffer` with the bytes at `offset`.
    fn read(&self, offset: usize, buffer: &mut [u8]);
    /// Overwrites the bytes at `offset` with `bytes`.
    fn write(&self, offset: usize, bytes: &[u8]);
    /// Hints that a range is about to be read.
    fn prefetch(&self, _offset: usize, _length: usize) {}
}
