//! Takes a hand-over through its steps. The driver stores nothing, so it may vanish at any moment, and several
//! may run at once.

use futures_util::future::try_join_all;
use raftstore::{Error, Index, PartitionId};
use uuid::Uuid;

use super::copy::MAX_BACKLOG_BYTES;
use super::{Baton, HandOverId, Reading, Standing, Step, Transfer};

/// How many parcels are under way at once.
const GROUP_PARCELS: usize = 4;
/// The giver freezes after a round of so few parcels, since the next is then about as short.
const FREEZING_PARCELS: usize = 2;
/// The most rounds of a copy, and the most tries at anything that must wait.
const MAX_ROUNDS: u32 = 100;

/// How a driver reaches the partitions and the metadata, and how it waits.
pub(crate) trait Crew: Sync {
    /// Has a partition apply a step, once or more.
    fn send(
        &self,
        to: PartitionId,
        id: HandOverId,
        step: Step,
    ) -> impl Future<Output = Result<Standing, Error>> + Send;

    /// Reads the next parcel from one replica of the giver, always the same. The first reading begins a copy.
    fn read(&self, of: &Transfer, is_first: bool) -> impl Future<Output = Option<Reading>> + Send;

    /// Commits the hand-over's route in the metadata.
    fn route(&self, id: HandOverId) -> impl Future<Output = Result<(), Error>> + Send;

    /// Waits before another try, for longer in later rounds.
    fn pause(&self, round: u32) -> impl Future<Output = ()> + Send;
}

/// Why a driver has stopped short.
#[derive(Debug, PartialEq, thiserror::Error)]
pub(crate) enum Setback {
    #[error("a leader changed while it was under way")]
    Overtaken,
    #[error("writes came faster than they could be copied")]
    Outpaced,
    #[error("atomic batches did not end in time")]
    Undrained,
    #[error("a backup was reading the partition")]
    Exporting,
    #[error("the partition has idempotency keys from before the upgrade, which last ten minutes")]
    OldReceipts,
    #[error("a partition did not take a step: {0}")]
    Partition(#[from] Error),
}

/// One node's work on one hand-over.
pub(crate) struct Driver<'a, C> {
    pub(crate) transfer: &'a Transfer,
    pub(crate) is_merge: bool,
    pub(crate) crew: &'a C,
}

/// How far a copy has come.
#[derive(Default)]
struct Progress {
    groups: u32,
    is_slowed: bool,
}

impl<C: Crew> Driver<'_, C> {
    /// Copies the region, freezes it, and activates it. `name` must be new each time. Whatever comes of this,
    /// [`settle`](Self::settle) must follow.
    pub(crate) async fn hand_over(&self, name: Uuid) -> Result<(), Setback> {
        let (Transfer { to, .. }, mut progress) = (self.transfer, Progress::default());
        let open = || self.send(*to, Step::Open(self.transfer.clone(), name));
        let mut standing = open().await?;
        if standing == Standing::Littered {
            self.sweep(*to).await?;
            standing = open().await?;
        }
        expect(Standing::Going, standing)?;
        self.catch_up(&mut progress).await?;
        let baton = self.freeze().await?;
        for round in 0..MAX_ROUNDS {
            if let (_, true) = self.copy_round(&mut progress).await? {
                return expect(Standing::Completed, self.send(*to, Step::Activate(baton)).await?);
            }
            self.crew.pause(round).await;
        }
        Err(Setback::Overtaken)
    }

    /// Copies until few changes are left. Writers are slowed if the rounds do not get shorter.
    async fn catch_up(&self, progress: &mut Progress) -> Result<(), Setback> {
        let mut before = usize::MAX;
        for round in 0..MAX_ROUNDS {
            let (parcels, _) = self.copy_round(progress).await?;
            if round > 0 && parcels <= FREEZING_PARCELS {
                return Ok(());
            } else if round > 1 && parcels > before - before / 4 {
                self.slow(progress).await?;
            }
            before = parcels;
        }
        Err(Setback::Outpaced)
    }

    /// Copies one round. Returns its number of parcels, and whether the region is frozen and all copied.
    async fn copy_round(&self, progress: &mut Progress) -> Result<(usize, bool), Setback> {
        let (mut group, mut parcels) = (Vec::new(), 0);
        loop {
            let is_first = progress.groups == 0 && parcels == 0;
            let Reading { changes, ends_round, backlog_bytes, is_frozen } =
                self.crew.read(self.transfer, is_first).await.ok_or(Setback::Overtaken)?;
            parcels += 1;
            if !changes.is_empty() {
                group.push(Step::Copy { group: progress.groups, changes });
            }
            if ends_round || group.len() == GROUP_PARCELS {
                let send =
                    async |step| expect(Standing::Going, self.send(self.transfer.to, step).await?);
                try_join_all(group.drain(..).map(send).collect::<Vec<_>>()).await?;
                progress.groups += 1;
            }
            if backlog_bytes > MAX_BACKLOG_BYTES / 4 {
                self.slow(progress).await?;
            }
            if ends_round {
                return Ok((parcels, is_frozen && backlog_bytes == 0));
            }
        }
    }

    async fn slow(&self, progress: &mut Progress) -> Result<(), Setback> {
        if std::mem::replace(&mut progress.is_slowed, true) {
            return Ok(());
        }
        let step = Step::Slow(self.transfer.clone());
        expect(Standing::Going, self.send(self.transfer.from, step).await?)
    }

    async fn freeze(&self) -> Result<Baton, Setback> {
        for round in 0..MAX_ROUNDS {
            match self.send(self.transfer.from, Step::Freeze(self.transfer.clone())).await? {
                Standing::Frozen(baton) => return Ok(baton),
                Standing::Draining => self.crew.pause(round).await,
                Standing::Exporting => return Err(Setback::Exporting),
                _ => return Err(Setback::Overtaken),
            }
        }
        Err(Setback::Undrained)
    }

    /// Finishes the hand-over if the taker has activated, and otherwise calls it off. The metadata can then
    /// forget it. Returns `None` if it was called off, and otherwise the index by which a giver that stays has
    /// swept the region away.
    pub(crate) async fn settle(&self, is_activated: bool) -> Result<Option<Index>, Setback> {
        let Transfer { id, from, to, .. } = *self.transfer;
        if !is_activated && !self.decide().await? {
            // The taker of a split is deleted, so it need not even have a leader.
            if self.is_merge {
                expect(Standing::CalledOff, self.send(to, Step::Bar).await?)?;
                self.sweep(to).await?;
            }
            return Ok(None);
        }
        self.crew.route(id).await?;
        if self.is_merge {
            return Ok(Some(Index::default()));
        }
        expect(Standing::Completed, self.send(from, Step::Finish).await?)?;
        self.sweep(from).await.map(Some)
    }

    /// Returns whether the taker has activated. If not, it never will, and the giver serves the region.
    async fn decide(&self) -> Result<bool, Setback> {
        let Transfer { from, to, .. } = *self.transfer;
        let standing = match self.send(from, Step::CallOff).await? {
            Standing::Frozen(_) => match self.send(to, Step::Bar).await? {
                Standing::CalledOff => self.send(from, Step::Thaw).await?,
                standing => standing,
            },
            standing => standing,
        };
        match standing {
            Standing::Completed => Ok(true),
            standing => expect(Standing::CalledOff, standing).map(|()| false),
        }
    }

    async fn sweep(&self, partition: PartitionId) -> Result<Index, Setback> {
        sweep(self.crew, partition).await
    }

    async fn send(&self, to: PartitionId, step: Step) -> Result<Standing, Error> {
        self.crew.send(to, self.transfer.id, step).await
    }
}

/// Has a partition remove all the records that it does not own.
pub(super) async fn sweep(crew: &impl Crew, partition: PartitionId) -> Result<Index, Setback> {
    loop {
        match crew.send(partition, HandOverId::default(), Step::Sweep).await? {
            Standing::Swept(index) => return Ok(index),
            standing => expect(Standing::Littered, standing)?,
        }
    }
}

pub(super) fn expect(expected: Standing, found: Standing) -> Result<(), Setback> {
    if expected == found { Ok(()) } else { Err(Setback::Overtaken) }
}
