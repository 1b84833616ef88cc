//! A real disk that can lose power, fill up or hang. It needs root, `mkfs.ext4` and `fsfreeze`.
//!
//! The disk is ext4 on a loop device, whose image lies on a second ext4. That one's page cache plays
//! the drive's write cache, so a cut loses even a direct write that no flush has followed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, fallocate};
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};
use tempfile::TempDir;

const EXT4_IOC_SHUTDOWN: Opcode = opcode::read::<u32>(b'X', 125);
const EXT4_GOING_FLAGS_NOLOGFLUSH: u32 = 2;
/// What the outer file system needs beyond the image.
const OUTER_OVERHEAD_MIB: u64 = 128;
const UNMOUNT_PATIENCE: Duration = Duration::from_secs(30);

/// A disk is unmounted when dropped, so declare it before the processes that use it.
pub(crate) struct Disk {
    // The inner image is dropped first, since it keeps the outer one busy.
    inner: Image,
    outer: Image,
    _folder: TempDir,
}

impl Disk {
    pub(crate) fn new(mebibytes: u64) -> Self {
        let folder = TempDir::new().unwrap();
        let at = |name| folder.path().join(name);
        let outer = Image::new(at("drive.img"), at("drive"), mebibytes + OUTER_OVERHEAD_MIB);
        let inner = Image::new(at("drive/disk.img"), at("disk"), mebibytes);
        File::open(&outer.mount_point).and_then(|root| Ok(rustix::fs::syncfs(root)?)).unwrap();
        Self { inner, outer, _folder: folder }
    }

    pub(crate) fn path(&self) -> &Path {
        &self.inner.mount_point
    }

    /// From now on nothing more reaches the disk, and all that was not synced is lost.
    pub(crate) fn cut_power(&self) {
        self.outer.shut_down();
        self.inner.shut_down();
    }

    /// Mounts the disk again after a cut. The processes that used it must have ended.
    pub(crate) fn restore_power(&self) {
        assert!(self.inner.unmount() && self.outer.unmount(), "the disk is still in use");
        self.outer.mount();
        self.inner.mount();
    }

    /// Takes all the space that is free now.
    pub(crate) fn fill(&self) {
        let filler = File::options().create(true).append(true).open(self.filler()).unwrap();
        for step in [16 << 20, 1 << 20, 4 << 10] {
            let end = || filler.metadata().unwrap().len();
            while fallocate(&filler, FallocateFlags::empty(), end(), step).is_ok() {}
        }
    }

    /// Gives back what [`fill`](Self::fill) took.
    pub(crate) fn unfill(&self) {
        fs::remove_file(self.filler()).unwrap();
    }

    fn filler(&self) -> PathBuf {
        self.path().join("filler")
    }

    /// Every write blocks until the result is dropped. A process cannot end while it is blocked so.
    pub(crate) fn hang(&self) -> Hang<'_> {
        run(Command::new("fsfreeze").arg("--freeze").arg(self.path()));
        Hang(self)
    }
}

#[must_use]
pub(crate) struct Hang<'a>(&'a Disk);

impl Drop for Hang<'_> {
    fn drop(&mut self) {
        succeeds(Command::new("fsfreeze").arg("--unfreeze").arg(self.0.path()));
    }
}

/// A file system in a file. Its loop device goes when it is unmounted.
struct Image {
    file: PathBuf,
    mount_point: PathBuf,
}

impl Image {
    fn new(file: PathBuf, mount_point: PathBuf, mebibytes: u64) -> Self {
        File::create(&file).unwrap().set_len(mebibytes << 20).unwrap();
        fs::create_dir(&mount_point).unwrap();
        run(Command::new("mkfs.ext4").args(["-q", "-b", "4096", "-m", "0"]).arg(&file));
        let image = Self { file, mount_point };
        image.mount();
        image
    }

    fn mount(&self) {
        let options = ["-t", "ext4", "-o", "loop,noinit_itable"];
        run(Command::new("mount").args(options).arg(&self.file).arg(&self.mount_point));
    }

    /// A loop device lets go of its file a moment after it is unmounted, so this may have to wait.
    fn unmount(&self) -> bool {
        let started = Instant::now();
        while self.is_mounted() && !succeeds(Command::new("umount").arg(&self.mount_point)) {
            if started.elapsed() > UNMOUNT_PATIENCE {
                return false;
            }
            thread::sleep(Duration::from_millis(20));
        }
        true
    }

    fn is_mounted(&self) -> bool {
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let points = mounts.lines().filter_map(|line| line.split(' ').nth(1));
        points.map(Path::new).any(|point| point == self.mount_point)
    }

    #[allow(unsafe_code)]
    fn shut_down(&self) {
        let root = File::open(&self.mount_point).unwrap();
        // SAFETY: the kernel reads one `u32` for this request, and writes nothing.
        unsafe { ioctl(root, Setter::<EXT4_IOC_SHUTDOWN, u32>::new(EXT4_GOING_FLAGS_NOLOGFLUSH)) }
            .unwrap();
    }
}

impl Drop for Image {
    fn drop(&mut self) {
        if !self.unmount() {
            // A lazy unmount removes the file system once its last user has gone.
            succeeds(Command::new("umount").arg("--lazy").arg(&self.mount_point));
        }
    }
}

#[track_caller]
fn run(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

fn succeeds(command: &mut Command) -> bool {
    command.output().is_ok_and(|output| output.status.success())
}
