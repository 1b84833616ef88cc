//! `master restore`. It reads the file twice: to check all of it, and then to load it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Seek};
use std::mem;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::backup::Report;
use super::courier::{Courier, Refused, unexpected};
use super::{Common, OutcomeUnknown, progress};
use crate::backup::{
    Answer, BATCH_BYTES, Blueprint, Catalog, Frame, Header, MAX_BATCH_ITEMS, Piece, Reader, Request,
};
use crate::kv::{ParcelNumber, VersionEpoch};
use crate::metadata::{BackupId, Profile, VolumeId, VolumeName};

#[derive(Debug, Args)]
pub(crate) struct Options {
    /// A file that `master backup` wrote
    #[arg(long, value_name = "FILE")]
    from: PathBuf,
    /// Only these volumes, and their owners [default: all volumes and all users]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    volume: Vec<VolumeName>,
    /// Jump past this version, token or id too: one that another cluster gave out after the backup
    #[arg(long, value_name = "NUMBER", value_parser = parse_epoch)]
    past: Option<VersionEpoch>,
    /// Only check the file, and say what it holds. It needs no cluster
    #[arg(long)]
    check: bool,
    #[command(flatten)]
    common: Common,
}

fn parse_epoch(text: &str) -> Result<VersionEpoch> {
    VersionEpoch::of(text.parse()?).context("no version, token or id is 2^53 or more")
}

/// What is to be restored from a file that has been checked.
struct Plan {
    header: Header,
    users: Vec<Profile>,
    /// Each has the highest epoch that it is known to have used.
    volumes: Vec<Blueprint>,
    report: Report,
}

pub(super) fn run(Options { from, volume, past, check, common }: Options) -> Result<()> {
    let cannot_use = || format!("cannot use {}", from.display());
    let file = File::open(&from).with_context(cannot_use)?;
    let mut plan = Plan::of(&file, &volume, past.unwrap_or_default()).with_context(cannot_use)?;
    let (cluster, time) = (&plan.header.cluster_name, plan.header.begun.rfc3339());
    let origin = format!("the backup of {cluster} from {time}");
    let (connection, output) = common.open()?;
    if check {
        return plan.report.show(output, &format!("checked {origin}"));
    }
    let (courier, catalog) = Courier::connect(connection)?;
    plan.compare(&catalog)?;
    let mut begun = HashMap::new();
    match plan.carry_out(&courier, &file, &mut begun) {
        Ok(()) => plan.report.show(output, &format!("restored {origin}")),
        Err(error) if error.is::<Refused>() && begun.is_empty() && !plan.volumes.is_empty() => {
            Err(error)
        }
        Err(error) => bail!(OutcomeUnknown(format!(
            "{error:#}. Volumes that are not finished serve nothing: run the same command again to finish them, or delete them"
        ))),
    }
}

fn read(mut file: &File) -> Result<(Reader<BufReader<&File>>, Header)> {
    file.rewind().context("it has to be read twice")?;
    Reader::new(BufReader::new(file))
}

impl Plan {
    fn of(file: &File, names: &[VolumeName], past: VersionEpoch) -> Result<Self> {
        let bar = progress::bytes("checking the file".to_owned(), file.metadata()?.len());
        let (mut reader, header) = read(file)?;
        let (mut users, mut volumes) = (Vec::new(), Vec::<Blueprint>::new());
        let (mut report, mut is_wanted) = (Report::default(), false);
        while let Some(frame) = reader.next_frame()? {
            match frame {
                Frame::User(user) => users.push(user),
                Frame::Volume(volume) => {
                    is_wanted = names.is_empty() || names.contains(&volume.settings.name);
                    volumes.extend(is_wanted.then_some(volume));
                }
                Frame::Piece(piece) if is_wanted && let Some(volume) = volumes.last_mut() => {
                    let epoch = &mut volume.settings.shape.version_epoch;
                    *epoch = piece.parcel.epoch().unwrap_or_default().max(past).max(*epoch);
                    report.tally.count(&piece);
                }
                _ => {}
            }
            bar.set_position(reader.offset());
        }
        for name in names {
            ensure!(volumes.iter().any(|it| it.settings.name == *name), "it has no volume {name}");
        }
        if !names.is_empty() {
            users.retain(|user| volumes.iter().any(|volume| volume.settings.owner == user.id));
        }
        (report.tally.users, report.tally.volumes) = (users.len(), volumes.len());
        report.bytes = reader.offset();
        Ok(Self { header, users, volumes, report })
    }

    /// Refuses, before anything has changed, what the cluster would refuse halfway.
    fn compare(&mut self, cluster: &Catalog) -> Result<()> {
        let awaited: HashMap<_, _> =
            cluster.volumes.iter().map(|it| (&it.blueprint.settings.name, it.awaits)).collect();
        for name in self.volumes.iter().map(|volume| &volume.settings.name) {
            match awaited.get(name) {
                Some(None) => {
                    bail!("volume {name} exists: delete it, or name others with --volume")
                }
                Some(&Some(backup)) if backup != self.header.id => {
                    bail!("volume {name} exists, half restored from another backup: delete it")
                }
                _ => {}
            }
        }
        let by_id: HashMap<_, _> = cluster.users.iter().map(|it| (&it.id, it)).collect();
        let by_key: HashMap<_, _> = cluster.users.iter().map(|it| (&it.access_key, it)).collect();
        for Profile { id, access_key, secret_key, .. } in &self.users {
            match (by_id.get(id), by_key.get(access_key)) {
                (Some(own), _)
                    if (&own.access_key, &own.secret_key) != (access_key, secret_key) =>
                {
                    let note =
                        format!("user {id} exists, and keeps keys that are not the backup's");
                    self.report.notes.push(note);
                }
                (None, Some(other)) => {
                    bail!("user {} has the access key that user {id} has in the backup", other.id)
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// `begun` gets each volume as it is made.
    fn carry_out(
        &mut self,
        courier: &Courier,
        file: &File,
        begun: &mut HashMap<VolumeName, VolumeId>,
    ) -> Result<()> {
        let (backup, bar) = (self.header.id, progress::bytes(String::new(), self.report.bytes));
        let users: HashMap<_, _> = self.users.iter().map(|user| (&user.id, user)).collect();
        for blueprint in &self.volumes {
            let name = &blueprint.settings.name;
            bar.set_message(format!("creating {name}"));
            // The reader has checked that there is one.
            let owner = users[&blueprint.settings.owner].clone();
            let request = Request::Begin { backup, blueprint: blueprint.clone(), owner };
            let Answer::Begun(made) = courier.send(&request)? else { return Err(unexpected()) };
            begun.insert(name.clone(), made.id);
            let (has, had) = (made.blueprint.replicas, blueprint.replicas);
            if has < had {
                self.report.notes.push(format!(
                    "volume {name} has {has} replicas and had {had}: add nodes, and run `master volume update {name} --replicas {had}`"
                ));
            }
        }
        for users in self.users.chunks(MAX_BATCH_ITEMS) {
            courier.carry_out(&Request::AddUsers(users.to_vec()))?;
        }

        let (mut reader, header) = read(file)?;
        ensure!(header == self.header, "the file has changed since it was checked");
        let mut batch = Batch { courier, backup, volume: None, pieces: Vec::new(), weight: 0 };
        while let Some(frame) = reader.next_frame()? {
            match frame {
                Frame::Volume(Blueprint { settings, .. }) => {
                    batch.send()?;
                    batch.volume = begun.get(&settings.name).copied();
                    bar.set_message(format!("restoring {}", settings.name));
                }
                Frame::Piece(piece) => batch.add(piece)?,
                _ => {}
            }
            bar.set_position(reader.offset());
        }
        batch.send()?;
        courier.carry_out(&Request::Finish(begun.values().copied().collect()))
    }
}

/// Pieces of one volume, each for another partition, on their way to the cluster.
struct Batch<'a> {
    courier: &'a Courier,
    backup: BackupId,
    /// `None` while the file is at a volume that is not wanted.
    volume: Option<VolumeId>,
    pieces: Vec<Piece>,
    weight: usize,
}

impl Batch<'_> {
    fn add(&mut self, piece: Piece) -> Result<()> {
        let Piece { parcel, .. } = &piece;
        let is_last = parcel.is_last;
        if is_last && parcel.number == ParcelNumber::FIRST && parcel.records.is_empty() {
            return Ok(());
        }
        self.weight += parcel.weight();
        self.pieces.push(piece);
        let has_room = self.weight < BATCH_BYTES && self.pieces.len() < MAX_BATCH_ITEMS;
        if is_last && has_room { Ok(()) } else { self.send() }
    }

    fn send(&mut self) -> Result<()> {
        let (backup, pieces) = (self.backup, mem::take(&mut self.pieces));
        self.weight = 0;
        match self.volume.filter(|_| !pieces.is_empty()) {
            Some(volume) => self.courier.carry_out(&Request::Load { backup, volume, pieces }),
            None => Ok(()),
        }
    }
}
