//! Keeps versions, lock tokens and sequence ids growing from one volume to the next of its name.
//!
//! The first volume of a name counts from 1, and its deletion writes off its whole epoch. There are
//! only 256 epochs, so each later volume instead reserves numbers as it goes: no client is shown a
//! number above the ceiling that is recorded here. The next volume starts above that ceiling.

use raftstore_api::VolumeName;
use serde::{Deserialize, Serialize};

use super::{Cluster, View, Volume, VolumeId};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::Watermark;

/// How many numbers a restored volume is born with: few, so that the next restore still starts on the
/// [`ClockLine`]. Apply uses this and the next, so they never change.
pub(crate) const FIRST_RESERVATION: u64 = 1 << 16;
/// The same for a volume that is made again, which can then serve for long without the metadata group.
pub(super) const CREATION_RESERVATION: u64 = 1 << 29;
/// No volume is born above this, since it would soon have no numbers left.
pub(super) const HIGHEST_FLOOR: Watermark = Watermark(Watermark::LIMIT.0 - (1 << 32));

/// The numbers of the latest volume of a name. The record outlives the volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Numbering {
    pub(crate) name: VolumeName,
    pub(crate) volume: VolumeId,
    /// The volume's own numbers are above this.
    pub(crate) floor: Watermark,
    pub(crate) ceiling: Watermark,
    /// The cluster's [count of recoveries](Cluster::recoveries) when the record was made.
    pub(crate) recoveries: u16,
}

versioned!(Numbering, "record of a volume's numbers", 1);

impl Numbering {
    /// The record of a volume that has reserved nothing, and so may have used all of its epochs.
    pub(super) fn of_whole_epochs(volume: &Volume, cluster: &Cluster) -> Self {
        let (floor, recoveries) = (volume.floor(), cluster.recoveries());
        let ceiling = floor.plus_epochs(recoveries + 1);
        Self { name: volume.settings.name.clone(), volume: volume.id, floor, ceiling, recoveries }
    }

    /// Bounds the numbers that clients have seen. A recovery may have lost reservations, and moves
    /// partitions to later epochs, so after one the volume's whole epochs count as used.
    fn highest(&self, cluster: &Cluster) -> Watermark {
        match cluster.recoveries() {
            same if same == self.recoveries => self.ceiling,
            recoveries => self.ceiling.max(self.floor.plus_epochs(recoveries + 1)),
        }
    }
}

impl Cluster {
    /// Grows with each recovery, and is no less than that of any partition. A recovery need not
    /// strand the metadata group, but each gives up a node.
    pub(crate) fn recoveries(&self) -> u16 {
        u16::from(u8::try_from(self.lost.len()).unwrap_or(u8::MAX))
            + u16::from(self.revision.recoveries())
    }
}

/// Turns the wall clock, which is all that two clusters share, into floors for numbers.
pub(crate) struct ClockLine;

impl ClockLine {
    /// The line rises by this many numbers each millisecond, which lasts until 2093.
    pub(crate) const SLOPE: u64 = 2048;
    /// The start of 2024.
    const ORIGIN: Timestamp = Timestamp(1_704_067_200_000);
    /// No floor above this is taken from a clock, so wrong clocks leave half of all numbers.
    pub(crate) const END: Watermark = Watermark(Watermark::LIMIT.0 / 2);

    pub(crate) fn at(time: Timestamp) -> Watermark {
        Watermark(time.0.saturating_sub(Self::ORIGIN.0).saturating_mul(Self::SLOPE))
    }
}

impl View {
    /// The volume's reservation. The first volume of a name has none, and needs none.
    pub(crate) fn numbering(&self, volume: &Volume) -> Option<&Numbering> {
        self.numberings.get(&volume.settings.name).filter(|last| last.volume == volume.id)
    }

    /// Bounds the numbers that clients have seen of a live volume.
    pub(crate) fn highest_number(&self, volume: &Volume, cluster: &Cluster) -> Watermark {
        match self.numbering(volume) {
            Some(numbering) => numbering.highest(cluster),
            None => Numbering::of_whole_epochs(volume, cluster).ceiling,
        }
    }

    /// What a new volume's numbers must be above, if the name may have had a volume before.
    pub(super) fn floor_for(
        &self,
        name: &VolumeName,
        cluster: &Cluster,
        now: Timestamp,
    ) -> Option<Watermark> {
        let (last, epochs) = (self.numberings.get(name), cluster.recoveries() + 1);
        // A restore by release 0.1 may have been higher than a later volume of that release.
        let restored =
            self.restorations.get(name).map(|last| last.epoch.floor().plus_epochs(epochs));
        let recorded = last.map(|last| last.highest(cluster)).max(restored);
        // A recovery of the metadata group may have lost every record of a volume, or of a restore.
        let may_be_forgotten = cluster.revision.recoveries() > 0
            && last.is_none_or(|last| last.recoveries != cluster.recoveries());
        let by_clock = Some(ClockLine::at(now)).filter(|&floor| floor <= ClockLine::END);
        let forgotten = by_clock.max(Some(Watermark::default().plus_epochs(epochs)));
        recorded.max(forgotten.filter(|_| may_be_forgotten))
    }
}
