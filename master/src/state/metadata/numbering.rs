//! Keeps versions, lock tokens and sequence ids (a volume's *numbers*) growing when a volume is deleted
//! and another of its name is created or restored. Otherwise an old version or token could match new
//! data.
//!
//! The first volume of a name counts from 1, and when it is deleted its whole epoch of 2^45 numbers
//! counts as used. There are only 256 epochs, so each later volume instead reserves numbers as it goes:
//! no client is shown a number above the ceiling that is recorded here. The next volume starts above
//! that ceiling.

use raftstore_api::VolumeName;
use serde::{Deserialize, Serialize};

use super::{Cluster, View, Volume, VolumeId};
use crate::base::format::versioned;
use crate::base::timestamp::Timestamp;
use crate::state::kv::NumberBound;

/// How many numbers a restored volume has reserved at first. They are few, so that the next restore
/// still starts on the [`ClockLine`]. Applying a command uses this constant, so it must never change.
pub(crate) const FIRST_RESERVATION: u64 = 1 << 16;
/// How many numbers a volume has reserved at first, if it is created under a name that was used before.
/// They are many, so that it can serve for long without the metadata group. This must never change
/// either.
pub(super) const CREATION_RESERVATION: u64 = 1 << 29;
/// No volume is created with a floor above this, since it would soon have no numbers left.
pub(super) const HIGHEST_FLOOR: NumberBound = NumberBound(NumberBound::LIMIT.0 - (1 << 32));

/// The range of numbers that the latest volume of a name has reserved. The record outlives the volume.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Numbering {
    pub(crate) name: VolumeName,
    pub(crate) volume: VolumeId,
    /// The volume's own numbers are above this.
    pub(crate) floor: NumberBound,
    /// No client is shown a number above this.
    pub(crate) ceiling: NumberBound,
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

    /// An upper bound on the numbers that clients have seen. A recovery may have lost reservations, and
    /// moves partitions to later epochs, so after one the volume's whole epochs count as used.
    fn highest(&self, cluster: &Cluster) -> NumberBound {
        match cluster.recoveries() {
            same if same == self.recoveries => self.ceiling,
            recoveries => self.ceiling.max(self.floor.plus_epochs(recoveries + 1)),
        }
    }
}

impl Cluster {
    /// An upper bound on how often any one partition has been recovered. It grows with each recovery.
    /// The metadata group's own count would not do, since a recovery need not strand that group. But
    /// every recovery gives up a node, so the lost nodes are counted too.
    pub(crate) fn recoveries(&self) -> u16 {
        u16::from(u8::try_from(self.lost.len()).unwrap_or(u8::MAX))
            + u16::from(self.revision.recoveries())
    }
}

/// A line that maps wall-clock time to a floor for numbers. It serves where no record of earlier
/// numbers exists, as in a restore to another cluster: the wall clock is all that two clusters share.
pub(crate) struct ClockLine;

impl ClockLine {
    /// The line rises by this many numbers each millisecond, and so reaches [`END`](Self::END) in 2093.
    pub(crate) const SLOPE: u64 = 2048;
    /// The start of 2024.
    const ORIGIN: Timestamp = Timestamp(1_704_067_200_000);
    /// No floor above this is taken from a clock, so even a wrong clock leaves half of all numbers
    /// free.
    pub(crate) const END: NumberBound = NumberBound(NumberBound::LIMIT.0 / 2);

    pub(crate) fn at(time: Timestamp) -> NumberBound {
        NumberBound(time.0.saturating_sub(Self::ORIGIN.0).saturating_mul(Self::SLOPE))
    }
}

impl View {
    /// The volume's reservation. The first volume of a name has none, and needs none.
    pub(crate) fn numbering(&self, volume: &Volume) -> Option<&Numbering> {
        self.numberings.get(&volume.settings.name).filter(|last| last.volume == volume.id)
    }

    /// An upper bound on the numbers that clients have seen of a live volume.
    pub(crate) fn highest_number(&self, volume: &Volume, cluster: &Cluster) -> NumberBound {
        match self.numbering(volume) {
            Some(numbering) => numbering.highest(cluster),
            None => Numbering::of_whole_epochs(volume, cluster).ceiling,
        }
    }

    /// The floor for a new volume's numbers, or `None` if no earlier volume of this name is known or
    /// may have been forgotten.
    pub(super) fn floor_for(
        &self,
        name: &VolumeName,
        cluster: &Cluster,
        now: Timestamp,
    ) -> Option<NumberBound> {
        let (last, epochs) = (self.numberings.get(name), cluster.recoveries() + 1);
        // In release 0.1, a restored volume could have higher numbers than a later volume of its name.
        // So the record of the last restore counts too.
        let restored =
            self.restorations.get(name).map(|last| last.epoch.floor().plus_epochs(epochs));
        let recorded = last.map(|last| last.highest(cluster)).max(restored);
        // A recovery of the metadata group may have lost every record of a volume, or of a restore.
        let may_be_forgotten = cluster.revision.recoveries() > 0
            && last.is_none_or(|last| last.recoveries != cluster.recoveries());
        let by_clock = Some(ClockLine::at(now)).filter(|&floor| floor <= ClockLine::END);
        let forgotten = by_clock.max(Some(NumberBound::default().plus_epochs(epochs)));
        recorded.max(forgotten.filter(|_| may_be_forgotten))
    }
}
