//! Paces the elections of a shard: decides when each replica that wants to campaign may start.
//!
//! In plain Raft a replica campaigns as soon as its election timer ends (section 3.4 of the Raft
//! thesis). But after a restart or a failover, a shard can need a million elections. If all began at
//! once, their messages would queue for longer than an election timeout, and every election would be
//! started over.
//!
//! So a replica whose timer ends joins a queue, and only a *window* of campaigns is under way at a
//! time. Each campaign that ends makes room for the next, so elections go as fast as the slowest disk,
//! link or peer allows, and no faster. The wait is safe because it amounts to a longer election
//! timeout, and Raft's safety does not depend on timing (section 3.9).

use std::collections::VecDeque;
use std::time::Duration;

use crate::{Instant, PartitionId, Settings};

/// The queue that a replica waits in. A queue is served only when those before it are empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Priority {
    /// The partition is reserved, so its campaign starts even if the window is full.
    Reserved,
    /// The other voters expect this replica to campaign: it led before a restart, or it is the first
    /// in line after a lost leader.
    Favourite,
    /// The replica has not campaigned since it lost its leader.
    FirstTry,
    /// The replica's last campaign failed, and its next may well fail too. Retries go last and at a
    /// fixed rate, so that partitions with no quorum cost little and delay no other group's first try.
    Retry,
}

/// Numbers a span of half an election timeout. A campaign that nobody answers leaves the window when
/// the period after its own has ended, so campaigns need no deadline of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Period(u8);

/// The replicas that wait to campaign, and a count of the campaigns that are under way.
#[derive(Debug)]
pub(crate) struct Campaigns {
    /// The most campaigns that may be under way, and also the most retries that may begin in a period.
    window: usize,
    /// A queue for each priority. It may still name replicas that have found a leader since.
    waiting: [VecDeque<PartitionId>; 4],
    period: Period,
    period_length: Duration,
    period_ends: Instant,
    /// How many campaigns in the window began in this period, and how many in the one before.
    running: [usize; 2],
    /// How many retries have begun in this period.
    retries: usize,
}

impl Campaigns {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            window: settings.campaigns,
            waiting: Default::default(),
            period: Period::default(),
            period_length: settings.election_timeout / 2,
            period_ends: Instant::START,
            running: [0; 2],
            retries: 0,
        }
    }

    pub(crate) fn enqueue(&mut self, id: PartitionId, priority: Priority) {
        self.waiting[priority as usize].push_back(id);
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.iter().all(VecDeque::is_empty)
    }

    /// Starts the next period if the current one has ended, which frees the room of old campaigns.
    pub(crate) fn advance(&mut self, now: Instant) {
        if now >= self.period_ends {
            let is_next = now < self.period_ends + self.period_length;
            self.period = Period(self.period.0.wrapping_add(if is_next { 1 } else { 2 }));
            self.period_ends = now + self.period_length;
            self.running = [0, if is_next { self.running[0] } else { 0 }];
            self.retries = 0;
            self.waiting.iter_mut().for_each(|queue| queue.shrink_to(queue.len() * 4));
        }
    }

    /// Takes the replica whose turn it is, if there is room for its campaign.
    pub(crate) fn next(&mut self) -> Option<(PartitionId, Priority)> {
        use Priority::{Favourite, FirstTry, Reserved, Retry};
        let priority = [Reserved, Favourite, FirstTry, Retry]
            .into_iter()
            .find(|priority| !self.waiting[*priority as usize].is_empty())?;
        let has_room = match priority {
            Reserved => true,
            Favourite | FirstTry => self.running[0] + self.running[1] < self.window,
            Retry => self.retries < self.window,
        };
        Some((self.waiting[priority as usize].pop_front_if(|_| has_room)?, priority))
    }

    /// Some of the replicas at the front of this priority's queue, so that their groups can be
    /// prefetched.
    pub(crate) fn following(&self, priority: Priority) -> &[PartitionId] {
        self.waiting[priority as usize].as_slices().0
    }

    /// Counts a campaign that has begun. If the campaign takes room in the window, returns the period
    /// to pass to [`end`](Self::end).
    pub(crate) fn begin(&mut self, priority: Priority) -> Option<Period> {
        match priority {
            Priority::Reserved => None,
            Priority::Favourite | Priority::FirstTry => {
                self.running[0] += 1;
                Some(self.period)
            }
            Priority::Retry => {
                self.retries += 1;
                None
            }
        }
    }

    /// Frees the room of a campaign that `began` in that period, and has been won, lost or refused.
    pub(crate) fn end(&mut self, began: Period) {
        let age = self.period.0.wrapping_sub(began.0);
        if let Some(running) = self.running.get_mut(usize::from(age)) {
            // The count of periods wraps, so a very old campaign can pass for a recent one.
            *running = running.saturating_sub(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Priority::*;
    use super::*;

    fn with_waiting(groups: &[(u64, Priority)]) -> Campaigns {
        let mut campaigns = Campaigns::new(&Settings { campaigns: 2, ..Settings::default() });
        groups.iter().for_each(|&(id, priority)| campaigns.enqueue(PartitionId(id), priority));
        campaigns
    }

    /// Begins every campaign that may begin at this time, and returns their groups.
    fn begin_at(campaigns: &mut Campaigns, milliseconds: u64) -> Vec<u64> {
        campaigns.advance(Instant::START + Duration::from_millis(milliseconds));
        let begin_next = || {
            let (id, priority) = campaigns.next()?;
            campaigns.begin(priority);
            Some(id.0)
        };
        std::iter::from_fn(begin_next).collect()
    }

    #[test]
    fn a_campaign_makes_room_when_it_ends_or_has_gone_unanswered_for_long() {
        let mut campaigns = with_waiting(&[1, 2, 3, 4, 5, 6].map(|id| (id, FirstTry)));
        assert_eq!(begin_at(&mut campaigns, 0), [1, 2]);
        campaigns.end(campaigns.period);
        assert_eq!(begin_at(&mut campaigns, 1), [3]);
        assert_eq!(begin_at(&mut campaigns, 500), []);
        assert_eq!(begin_at(&mut campaigns, 1000), [4, 5]);
    }

    #[test]
    fn retries_go_last_and_take_no_room_and_a_reserved_partition_never_waits() {
        let waiting = [(1, Retry), (2, Retry), (3, Retry), (4, FirstTry), (5, Favourite)];
        let mut campaigns = with_waiting(&waiting);
        assert_eq!(begin_at(&mut campaigns, 0), [5, 4, 1, 2]);
        campaigns.enqueue(PartitionId(6), FirstTry);
        campaigns.enqueue(PartitionId(7), Reserved);
        assert_eq!(begin_at(&mut campaigns, 1), [7]);
        campaigns.end(campaigns.period);
        assert_eq!(begin_at(&mut campaigns, 2), [6]);
        assert_eq!(begin_at(&mut campaigns, 500), [3]);
    }
}
