//! `master backup`: copies a cluster's users and volumes to a file, one volume after another.

use std::fs::{File, OpenOptions};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use atomicwrites::{AtomicFile, OverwriteBehavior};
use clap::Args;
use indicatif::ProgressBar;
use itertools::Itertools;
use raftstore::PartitionId;
use raftstore_api::VolumeName;
use serde::Serialize;
use uuid::Uuid;

use super::backup_client::{BackupClient, unexpected};
use super::{Common, progress, spool};
use crate::cli::output::{Output, json_line, plain, print_line, size};
use crate::service::backup::{
    Answer, Catalog, Cursor, Frame, Header, Listing, MAX_BATCH_ITEMS, Mark, PartitionChunk,
    Request, VolumeSpec, Writer,
};
use crate::state::kv::{ChunkNumber, Content, EXPORT_TIME};
use crate::state::metadata::BackupId;

/// How many times the reading of one volume may start, before the backup gives up. It starts over whenever
/// the cluster loses an export.
const MAX_STARTS: u32 = 10;
/// How often the exports of the volume that is being read are renewed.
const RENEWAL_INTERVAL: Duration = Duration::from_secs(EXPORT_TIME.as_secs() / 5);

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// The file to write, or - for standard output. It holds the users' secret keys, and replaces an old one only once it is whole
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Only these volumes, and their owners [default: all volumes and all users]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    volume: Vec<VolumeName>,
    #[command(flatten)]
    common: Common,
}

/// How much a backup holds.
#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Totals {
    pub(super) users: usize,
    pub(super) volumes: usize,
    keys: u64,
    locks: u64,
    sequences: u64,
}

impl Totals {
    pub(super) fn count(&mut self, part: &PartitionChunk) {
        for record in &part.chunk.records {
            match record.content {
                Content::Key(..) => self.keys += 1,
                Content::Lock { .. } | Content::DatedLock { .. } => self.locks += 1,
                Content::Sequence { .. } => self.sequences += 1,
                Content::Expiry { .. } => {}
            }
        }
    }
}

/// The summary that a backup or a restore prints when it ends.
#[derive(Default, Serialize)]
pub(super) struct Report {
    #[serde(flatten)]
    pub(super) totals: Totals,
    /// The size of the backup file.
    pub(super) bytes: u64,
    pub(super) notes: Vec<String>,
}

impl Report {
    pub(super) fn show(&self, output: Output, headline: &str) -> Result<()> {
        print_line(&self.text(output, headline))
    }

    fn text(&self, output: Output, headline: &str) -> String {
        if output == Output::Json {
            return json_line(self);
        }
        let Totals { users, volumes, keys, locks, sequences } = self.totals;
        let totals = format!(
            "{headline} ({}): {users} users, {volumes} volumes, {keys} keys, {locks} locks, {sequences} sequences",
            size(self.bytes)
        );
        [&totals].into_iter().chain(&self.notes).map(|line| plain(line)).join("\n")
    }
}

pub(super) fn run(Options { out, volume, common }: Options) -> Result<()> {
    let is_piped = spool::is_standard_stream(&out);
    if is_piped {
        ensure!(
            !io::stdout().is_terminal(),
            "a backup is not written to a terminal: redirect standard output"
        );
    } else {
        ensure!(!out.exists() || out.is_file(), "{}: it is not a regular file", cannot_write(&out));
    }
    let (connection, output) = common.open()?;
    let (client, mut catalog) = BackupClient::connect(connection)?;
    if !volume.is_empty() {
        narrow(&mut catalog, &volume)?;
    }
    if is_piped {
        // Standard output by itself would look for the ends of lines.
        let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let report = write(&client, catalog, &out, Writer::retract)
            .context("cannot write the backup to standard output")?;
        // The backup is whole by now, so a report that nobody can read is no failure.
        _ = writeln!(io::stderr(), "{}", report.text(output, "wrote standard output"));
        return Ok(());
    }
    let fill =
        |file: &File| write(&client, catalog, file, Writer::cut).context("no backup was written");
    to_file(&out, fill)?.show(output, &format!("wrote {}", out.display()))
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}

/// Has `fill` write a temporary file that only its owner can read, and then renames that to `path`.
fn to_file(path: &Path, fill: impl FnOnce(&File) -> Result<Report>) -> Result<Report> {
    let mut options = OpenOptions::new();
    options.write(true).create_new(true).mode(0o600);
    let file = AtomicFile::new(path, OverwriteBehavior::AllowOverwrite);
    file.write_with_options(|file| fill(file), options).map_err(|error| match error {
        atomicwrites::Error::Internal(error) => {
            anyhow::Error::new(error).context(cannot_write(path))
        }
        atomicwrites::Error::User(error) => error,
    })
}

/// Cuts the catalog down to the named volumes and their owners.
fn narrow(catalog: &mut Catalog, names: &[VolumeName]) -> Result<()> {
    let Catalog { users, volumes, .. } = catalog;
    volumes.retain(|volume| names.contains(&volume.spec.settings.name));
    for name in names {
        let found = volumes.iter().find(|volume| volume.spec.settings.name == *name);
        let found = found.with_context(|| format!("there is no volume {name}"))?;
        ensure!(found.awaits.is_none(), "volume {name} is being restored");
    }
    users.retain(|user| volumes.iter().any(|volume| volume.spec.settings.owner == user.profile.id));
    Ok(())
}

/// How the frames since a mark are taken back.
type Undo<'a> = fn(&mut Writer<&'a File>, Mark) -> io::Result<()>;

/// Writes the whole backup: the header, the users, each volume, and the end frame.
fn write<'a>(
    client: &'a BackupClient,
    catalog: Catalog,
    file: &'a File,
    undo: Undo<'a>,
) -> Result<Report> {
    let Catalog { cluster_name, time, users, volumes } = catalog;
    let partitions = volumes.iter().map(|volume| u64::from(volume.spec.partitions)).sum();
    let bar = progress::bar("backing up".to_owned(), partitions, "partitions");
    let totals = Totals { users: users.len(), ..Totals::default() };
    let mut copier = Copier { client, writer: Writer::new(file)?, undo, totals, bar };

    let header = Header { id: BackupId(Uuid::new_v4()), cluster_name, begun: time };
    copier.writer.write(&Frame::Header(header))?;
    users.into_iter().try_for_each(|user| copier.writer.write(&Frame::User(user.profile)))?;
    let mut notes = Vec::new();
    for volume in &volumes {
        let name = &volume.spec.settings.name;
        if volume.awaits.is_some() {
            notes.push(format!("volume {name} is left out: it is being restored"));
        } else if !copier.copy(volume)? {
            notes.push(format!("volume {name} is left out: it was deleted meanwhile"));
        }
    }
    copier.writer.write(&Frame::End)?;
    Ok(Report { totals: copier.totals, bytes: copier.writer.mark().offset, notes })
}

/// Reads volumes from the cluster, and appends them to the backup file.
struct Copier<'a> {
    client: &'a BackupClient,
    writer: Writer<&'a File>,
    undo: Undo<'a>,
    totals: Totals,
    bar: ProgressBar,
}

/// How one reading of a volume has ended.
#[derive(PartialEq)]
enum Reading {
    Whole,
    ExportLost,
    VolumeDeleted,
}

impl Copier<'_> {
    /// Copies one volume. Returns `false` if it was deleted meanwhile, and then nothing of it
    /// counts in the file.
    fn copy(&mut self, volume: &Listing) -> Result<bool> {
        let (mark, totals, position) = (self.writer.mark(), self.totals, self.bar.position());
        for _ in 0..MAX_STARTS {
            let (cursor, spec, partitions) = match self.client.send(&Request::Capture(volume.id))? {
                Answer::Captured(cursor, spec, partitions) => (cursor, spec, partitions),
                Answer::VolumeDeleted => return Ok(false),
                _ => return Err(unexpected()),
            };
            let reading = self.read(volume, (&spec, &partitions), cursor)?;
            self.client.carry_out(&Request::Release(volume.id, cursor.bookmark.export))?;
            if reading == Reading::Whole {
                return Ok(true);
            }
            (self.undo)(&mut self.writer, mark)?;
            self.totals = totals;
            self.bar.set_position(position);
            if reading == Reading::VolumeDeleted {
                return Ok(false);
            }
        }
        bail!(
            "volume {} was started {MAX_STARTS} times: its nodes keep restarting, or its replicas keep moving",
            volume.spec.settings.name
        )
    }

    /// Reads a volume's exports from their start. The settings and the partitions are those of the capture.
    fn read(
        &mut self,
        volume: &Listing,
        (spec, partitions): (&VolumeSpec, &[PartitionId]),
        mut cursor: Cursor,
    ) -> Result<Reading> {
        let Listing { id, ceiling, grants, split_bytes, .. } = volume;
        self.writer.write(&Frame::Volume(spec.clone()))?;
        self.writer.write(&Frame::Ceiling(*ceiling))?;
        self.writer.write(&Frame::SplitBytes(*split_bytes))?;
        grants.iter().try_for_each(|grant| self.writer.write(&Frame::Grant(grant.clone())))?;
        self.totals.volumes += 1;
        let (mut before_partition, mut renewed) =
            ((self.writer.mark(), self.totals), Instant::now());
        while cursor.slot < spec.partitions {
            let (name, size) = (&spec.settings.name, size(self.writer.mark().offset));
            self.bar.set_message(format!("backing up {name}: {size}"));
            if renewed.elapsed() > RENEWAL_INTERVAL {
                self.client.carry_out(&Request::Renew(*id, cursor.bookmark.export))?;
                renewed = Instant::now();
            }
            let next = partitions.iter().skip(cursor.slot as usize).take(MAX_BATCH_ITEMS);
            match self.client.send(&Request::Read(cursor, next.copied().collect()))? {
                Answer::Chunks(chunks, next) => {
                    cursor = next;
                    for part in chunks {
                        let is_last = part.chunk.is_last;
                        self.totals.count(&part);
                        self.writer.write(&Frame::PartitionChunk(part))?;
                        if is_last {
                            before_partition = (self.writer.mark(), self.totals);
                            self.bar.inc(1);
                        }
                    }
                }
                // A new leader has the partition's export too, but at its start.
                Answer::ExportLost if cursor.bookmark.chunk != ChunkNumber::FIRST => {
                    (self.undo)(&mut self.writer, before_partition.0)?;
                    (self.totals, cursor.bookmark.chunk) = (before_partition.1, ChunkNumber::FIRST);
                }
                Answer::ExportLost => return Ok(Reading::ExportLost),
                Answer::VolumeDeleted => return Ok(Reading::VolumeDeleted),
                _ => return Err(unexpected()),
            }
        }
        Ok(Reading::Whole)
    }
}
