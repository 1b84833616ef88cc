//! Rebuilds a volume's routes from its partitions' own records.
//!
//! A recovery rolls partitions and the metadata back one by one, which can leave a region with two owners or
//! with none. A partition's first point never changes, so the routes follow from which partitions stay: each
//! owns everything up to the next. One goes if another has activated its first point later than it has itself.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use raftstore::PartitionId;

use super::driver::{expect, sweep};
use super::{Crew, HandOverId, Setback, Standing, Step, Tenure};
use crate::state::kv::transaction::on_each;
use crate::state::kv::{Region, RouteTable, Scheme};

/// A partition that the metadata knows.
pub(crate) struct Candidate {
    pub(crate) id: PartitionId,
    pub(crate) start: String,
    pub(crate) is_routed: bool,
    /// No survivor has any of its log, so it cannot be asked.
    pub(crate) is_extinct: bool,
}

/// One try at rebuilding a volume's routes.
pub(crate) struct Rebuild {
    pub(crate) id: HandOverId,
    pub(crate) scheme: Scheme,
    pub(crate) candidates: Vec<Candidate>,
    /// The cluster's count of recoveries, whose epoch is above every number that a partition has given out.
    pub(crate) recoveries: u8,
    /// Whether the metadata knows of any hand-over in the volume.
    pub(crate) has_handed_over: bool,
}

impl Rebuild {
    /// Makes the partitions agree. Returns the routes for the metadata. Before anything changes, `name_loss` is
    /// shown each region whose records may have been lost on their way from one partition to another.
    pub(crate) async fn run(
        &self,
        crew: &impl Crew,
        name_loss: impl Fn(Region),
    ) -> Result<RouteTable, Setback> {
        let all = &self.candidates;
        let tenures = on_each(0..all.len(), |at| self.ask(&all[at], crew)).await;
        let tenures: Vec<_> = tenures.into_iter().try_collect()?;
        let table = self.routes(&tenures);
        let mut regions: HashMap<_, _> =
            (0..).zip(&table.partitions).map(|(slot, &id)| (id, table.region(slot))).collect();
        let (mut resets, mut have_agreed) = (Vec::new(), true);
        for (candidate, tenure) in all.iter().zip(tenures) {
            let region = regions.remove(&candidate.id).unwrap_or_else(Region::empty);
            let Some(Tenure { region: had, activated, is_idle }) = tenure else { continue };
            have_agreed &= is_idle && had == region && activated == Some(HandOverId::default());
            let kept_until = if had.is_empty() { Some(region.start()) } else { had.end() };
            let missing = kept_until.map(|start| region.intersection(&Region::new(start, None)));
            missing.into_iter().filter(|missing| !missing.is_empty()).for_each(&name_loss);
            resets.push((candidate.id, region));
        }
        if self.has_handed_over || !have_agreed {
            let results = on_each(0..resets.len(), |at| self.reset(&resets[at], crew)).await;
            results.into_iter().try_collect::<_, (), _>()?;
        }
        Ok(table)
    }

    /// Has the partitions that stay remove what they no longer own. This follows the metadata's commit.
    pub(crate) async fn tidy(&self, table: &RouteTable, crew: &impl Crew) {
        let routed: HashSet<_> = table.partitions.iter().collect();
        let staying = self.candidates.iter().filter(|it| self.has_handed_over && !it.is_extinct);
        let staying = staying.filter(|it| routed.contains(&it.id));
        let staying = staying.collect_vec();
        on_each(0..staying.len(), |at| sweep(crew, staying[at].id)).await;
    }

    async fn ask(&self, whom: &Candidate, crew: &impl Crew) -> Result<Option<Tenure>, Setback> {
        if whom.is_extinct {
            return Ok(None);
        }
        match crew.send(whom.id, self.id, Step::Report).await? {
            Standing::Reported(tenure) => Ok(Some(tenure)),
            _ => Err(Setback::Overtaken),
        }
    }

    async fn reset(&self, to: &(PartitionId, Region), crew: &impl Crew) -> Result<(), Setback> {
        let step = Step::Reset(to.1.clone(), self.recoveries);
        expect(Standing::Completed, crew.send(to.0, self.id, step).await?)
    }

    fn routes(&self, tenures: &[Option<Tenure>]) -> RouteTable {
        let activated = |tenure: &Option<Tenure>| tenure.as_ref().and_then(|it| it.activated);
        let all =
            self.candidates.iter().zip(tenures).sorted_by_key(|(candidate, _)| &candidate.start);
        // These are the tenures so far that reach the present point.
        let (mut reaching, mut starts) = (Vec::<&Tenure>::new(), Vec::new());
        for (Candidate { id, start, is_routed, .. }, tenure) in all {
            reaching.retain(|other| other.region.contains(start.as_bytes()));
            let is_superseded = reaching.iter().any(|other| other.activated > activated(tenure));
            if !is_superseded && (*is_routed || activated(tenure).is_some()) {
                starts.push((start.clone(), *id));
            }
            reaching.extend(tenure);
        }
        RouteTable::new(self.scheme, starts)
    }
}
