//! `master partition list`, `split` and `merge`.

use std::ops::ControlFlow::{Break, Continue};

use anyhow::{Result, anyhow};
use raftstore_api::VolumeName;
use raftstore_api::partitions::{
    self, PartitionRange, SplitPartition, VolumeRanges, WhichPartition,
};
use raftstore_api::volumes::WhichVolume;

use super::connection::Connection;
use super::progress;
use crate::cli::output::{Output, or_dash, size, table};

pub(super) fn list(name: VolumeName, connection: &Connection, output: Output) -> Result<()> {
    output.show(&fetch(connection, &name)?, describe)
}

pub(super) fn split(
    connection: &Connection,
    id: u64,
    key: Option<String>,
    no_wait: bool,
) -> Result<String> {
    let begin = || connection.call(partitions::SPLIT, SplitPartition { id, key });
    reshape(connection, id, no_wait, begin, |next| {
        format!(
            "partition {id} is split, and partition {} has the upper part",
            or_dash(next.map(|it| it.id))
        )
    })
}

pub(super) fn merge(connection: &Connection, id: u64, no_wait: bool) -> Result<String> {
    let begin = || connection.call(partitions::MERGE, WhichPartition { id, name: None });
    reshape(connection, id, no_wait, begin, |_| format!("partition {id} has taken in the next one"))
}

/// Begins a hand-over, and waits until it has changed the partition's end. `done` is given the next partition.
fn reshape(
    connection: &Connection,
    id: u64,
    no_wait: bool,
    begin: impl FnOnce() -> Result<String>,
    done: impl Fn(Option<&PartitionRange>) -> String,
) -> Result<String> {
    let volume = connection.call(partitions::GET, WhichPartition { id, name: None })?.vol_name;
    let end = |volume: &VolumeRanges| {
        volume.ranges.iter().find(|it| it.id == id).map(|it| it.end.clone())
    };
    let (before, spinner) =
        (end(&fetch(connection, &volume)?), progress::spinner(format!("reading partition {id}")));
    let begun = begin()?;
    if no_wait {
        return Ok(begun);
    }
    spinner.set_message(begun);
    let judge = |now: VolumeRanges| {
        let setback = now.called_off.as_ref().filter(|it| it.from == id || it.to == id);
        if now.hand_overs.iter().any(|it| it.from == id || it.to == id) {
            Continue(())
        } else if end(&now) == before {
            Break(Err(anyhow!(
                "it was called off: {}",
                setback.map_or("the giver's log says why", |it| &it.reason)
            )))
        } else {
            Break(Ok(done(now.ranges.iter().skip_while(|it| it.id != id).nth(1))))
        }
    };
    progress::follow(|| fetch(connection, &volume), judge)
}

fn fetch(connection: &Connection, name: &VolumeName) -> Result<VolumeRanges> {
    connection.call(partitions::RANGES, WhichVolume { name: name.clone() })
}

fn describe(volume: &VolumeRanges) -> String {
    let row = |it: &PartitionRange| {
        let hand_over =
            volume.hand_overs.iter().find(|other| [other.from, other.to].contains(&it.id));
        let work = hand_over.map(|it| {
            format!("{} {} > {}", if it.is_merge { "merge" } else { "split" }, it.from, it.to)
        });
        let start = or_dash(Some(&it.start).filter(|start| !start.is_empty()));
        [
            it.id.to_string(),
            start,
            or_dash(it.end.as_ref()),
            or_dash(it.used_size.map(size)),
            or_dash(it.load),
            or_dash(work),
        ]
    };
    table(["ID", "START", "END", "USED", "OPS/S", "UNDER WAY"], volume.ranges.iter().map(row))
}
