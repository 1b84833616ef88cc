//! `master restore`: creates the users and volumes of a backup file in a running cluster.
//!
//! It reads the file twice. The first reading checks all of it and makes a [`Plan`], which is compared
//! with the cluster before anything changes. The command then creates the volumes, users and grants,
//! loads the chunks in a second reading, and tells the cluster that the volumes are finished. A volume
//! serves nothing until then, and running the command again finishes a restore that was cut short.

mod plan;

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, IsTerminal, Seek};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use itertools::Itertools;
use raftstore_api::VolumeName;
use raftstore_client::Error;

use super::backup_client::{BackupClient, unexpected};
use super::{Common, progress, spool};
use crate::service::backup::{
    Answer, BATCH_BYTES, Frame, Header, MAX_BATCH_ITEMS, PartitionChunk, Reader, Request,
    VolumeSpec,
};
use crate::state::kv::{ChunkNumber, NumberBound};
use crate::state::metadata::{BackupId, VolumeId};
use plan::Plan;

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// A file that `master backup` wrote, or - for standard input
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// Only these volumes, and their owners [default: all volumes and all users]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    volume: Vec<VolumeName>,
    /// Restore the one volume of --volume under this name
    #[arg(long = "as", value_name = "NAME", requires = "volume")]
    new_name: Option<VolumeName>,
    /// Jump past this version, token or id too: one that another cluster gave out after the backup
    #[arg(long, value_name = "NUMBER", value_parser = parse_number)]
    past: Option<NumberBound>,
    /// Only check the file, and say what it holds. It needs no cluster
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    common: Common,
}

fn parse_number(text: &str) -> Result<NumberBound> {
    let number = NumberBound(text.parse()?);
    ensure!(number < NumberBound::LIMIT, "no version, token or id is 2^53 or more");
    Ok(number)
}

pub(super) fn run(Options { from, volume, new_name, past, check, common }: Options) -> Result<()> {
    ensure!(new_name.is_none() || volume.len() == 1, "with --as, give --volume only one name");
    let cannot_use = || match spool::is_standard_stream(&from) {
        true => "cannot use standard input".to_owned(),
        false => format!("cannot use {}", from.display()),
    };
    let file = open(&from).with_context(cannot_use)?;
    let mut plan = Plan::of(&file, &volume, past).with_context(cannot_use)?;
    new_name.into_iter().for_each(|name| plan.rename(name));
    let (cluster, time) = (&plan.header.cluster_name, plan.header.begun.rfc3339());
    let origin = format!("the backup of {cluster} from {time}");
    let (connection, output) = common.open()?;
    if check {
        return plan.report.show(output, &format!("checked {origin}"));
    }
    let (client, catalog) = BackupClient::connect(connection)?;
    plan.compare(&catalog)?;
    let mut begun = HashMap::new();
    match plan.carry_out(&client, &file, &mut begun) {
        Ok(()) => plan.report.show(output, &format!("restored {origin}")),
        Err(error)
            if matches!(error.downcast_ref(), Some(Error::Refused(_)))
                && begun.is_empty()
                && !plan.volumes.is_empty() =>
        {
            Err(error)
        }
        Err(error) => bail!(Error::OutcomeUnknown(format!(
            "{error:#}. Volumes that are not finished serve nothing: run the same command again to finish them, or delete them{}",
            plan.report.notes.iter().map(|note| format!("; {note}")).join("")
        ))),
    }
}

/// Opens the backup as a file that can be read twice. A pipe is first copied to a temporary file.
fn open(path: &Path) -> Result<File> {
    if spool::is_standard_stream(path) {
        ensure!(!io::stdin().is_terminal(), "it is a terminal");
        return spool::filled_from(io::stdin().lock());
    }
    let mut file = File::open(path)?;
    if file.rewind().is_ok() { Ok(file) } else { spool::filled_from(file) }
}

/// Starts a reading of the file from its beginning.
fn read(mut file: &File) -> Result<(Reader<BufReader<&File>>, Header)> {
    file.rewind()?;
    Reader::new(BufReader::new(file))
}

impl Plan {
    /// Restores what the plan holds. Each volume is added to `begun` as it is created, so that
    /// after a failure the caller can tell whether anything has changed.
    fn carry_out(
        &mut self,
        client: &BackupClient,
        file: &File,
        begun: &mut HashMap<VolumeName, VolumeId>,
    ) -> Result<()> {
        let (backup, bar) = (self.id, progress::bar(String::new(), self.report.bytes, "bytes"));
        let users: HashMap<_, _> = self.users.iter().map(|user| (&user.id, user)).collect();
        for planned in &self.volumes {
            let (name, spec) = (planned.name(), &planned.spec);
            bar.set_message(format!("creating {name}"));
            // The reader has checked that each volume's owner is in the file.
            let owner = users[&spec.settings.owner].clone();
            let past = planned.past(&self.header);
            let request = Request::Begin {
                backup,
                spec: Box::new(spec.clone()),
                owner,
                past,
                split_bytes: planned.split_bytes,
            };
            let Answer::Begun { volume, replicas } = client.send(&request)? else {
                return Err(unexpected());
            };
            begun.insert(planned.name_in_file.clone(), volume);
            let (has, had) = (replicas, spec.replicas);
            if has < had {
                self.report.notes.push(format!(
                    "volume {name} has {has} replicas and had {had}: it gets the rest as nodes are added"
                ));
            }
        }
        for users in self.users.chunks(MAX_BATCH_ITEMS) {
            client.carry_out(&Request::AddUsers(users.to_vec()))?;
        }
        for planned in &self.volumes {
            for grants in planned.grants.chunks(MAX_BATCH_ITEMS) {
                let (volume, grants) = (begun[&planned.name_in_file], grants.to_vec());
                client.carry_out(&Request::AddGrants { backup, volume, grants })?;
            }
        }

        let (mut reader, header) = read(file)?;
        ensure!(header == self.header, "the file has changed since it was checked");
        let mut batch = Batch { client, backup, volume: None, chunks: Vec::new(), weight: 0 };
        while let Some(frame) = reader.next_frame()? {
            match frame {
                Frame::Volume(VolumeSpec { settings, .. }) => {
                    batch.send()?;
                    batch.volume = begun.get(&settings.name).copied();
                    bar.set_message(format!("restoring {}", settings.name));
                }
                Frame::PartitionChunk(part) => batch.add(part)?,
                _ => {}
            }
            bar.set_position(reader.offset());
        }
        batch.send()?;
        client.carry_out(&Request::Finish(begun.values().copied().collect()))
    }
}

/// The backup chunks that go to the cluster in one request. All are of one volume, and no two are
/// of the same partition.
struct Batch<'a> {
    client: &'a BackupClient,
    backup: BackupId,
    /// The volume that the chunks are for, or `None` while the file is at one that is not being
    /// restored.
    volume: Option<VolumeId>,
    chunks: Vec<PartitionChunk>,
    weight: usize,
}

impl Batch<'_> {
    /// Adds a chunk, and sends the batch if it is full or if more chunks of this partition follow.
    /// The only chunk of an empty partition is skipped.
    fn add(&mut self, part: PartitionChunk) -> Result<()> {
        let PartitionChunk { chunk, .. } = &part;
        let is_last = chunk.is_last;
        if is_last && chunk.number == ChunkNumber::FIRST && chunk.records.is_empty() {
            return Ok(());
        }
        self.weight += chunk.weight();
        self.chunks.push(part);
        let has_room = self.weight < BATCH_BYTES && self.chunks.len() < MAX_BATCH_ITEMS;
        if is_last && has_room { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        let (backup, chunks) = (self.backup, mem::take(&mut self.chunks));
        self.weight = 0;
        match self.volume.filter(|_| !chunks.is_empty()) {
            Some(volume) => self.client.carry_out(&Request::Load { backup, volume, chunks }),
            None => Ok(()),
        }
    }
}
