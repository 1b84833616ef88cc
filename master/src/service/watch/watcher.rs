//! One client's way through the changes of a span.

use std::sync::Arc;
use std::time::Duration;

use raftstore_api::data::Consistency;
use tokio::time::sleep;

use super::budget::EventBudget;
use super::hub::{Delivery, Subscription};
use super::{Event, Start, WatchError};
use crate::service::keys::{Call, HistoryRequest, Part};
use crate::state::kv::{
    ChangeScan, Frontier, Item, KeyChange, Listing, Region, Reply, Scan, Span, Version,
};
use crate::store::Direction;

/// After so long with no change, a burst comes all the same.
const SILENCE: Duration = Duration::from_secs(5);
const PAGE_WEIGHT: usize = 128 << 10;
/// The limits on a page of existing keys. The largest key and value must fit.
const LISTED_KEYS: u32 = 500;
const LISTED_WEIGHT: u32 = 6 << 20;

/// How often a watcher looks for room, once a page has found none.
const ROOM_PAUSE: Duration = Duration::from_millis(500);

/// The next events of a watch. There may be none.
#[derive(Default)]
pub(crate) struct Burst {
    pub(crate) events: Vec<Arc<Event>>,
    /// The watch has just caught up for the first time.
    pub(crate) has_synced: bool,
}

enum Phase {
    /// The keys that exist in this span have yet to be sent.
    Listing(Span),
    CatchingUp,
    Synced,
}

/// A watch that has begun.
pub(crate) struct Watcher {
    subscription: Subscription,
    phase: Phase,
    /// Every change up to here has been sent, or is in the keys that are listed.
    position: Frontier,
    /// The watcher reads history by itself until it has come this far.
    goal: Frontier,
    has_cursor: bool,
    shortage: Option<Shortage>,
}

/// What a watcher does next, when its last page has found no room.
#[derive(Debug, PartialEq)]
enum Shortage {
    /// It reads a page of this weight.
    Shorten(usize),
    /// The page cannot be shorter, so it waits until there is room for this weight.
    WaitFor(usize),
}

impl Shortage {
    /// The next page leaves out the last version, which may have a large value, and half of the rest.
    fn after(page: &[KeyChange]) -> Self {
        let last = page.last().map(|change| change.version);
        match weight_of(page.iter().take_while(|change| Some(change.version) != last)) {
            0 => Self::WaitFor(weight_of(page)),
            earlier => Self::Shorten(earlier / 2),
        }
    }
}

fn weight_of<'a>(changes: impl IntoIterator<Item = &'a KeyChange>) -> usize {
    changes.into_iter().map(KeyChange::weight).sum()
}

impl Watcher {
    pub(super) async fn open(
        call: &Call<'_>,
        subscription: Subscription,
        start: Start,
    ) -> Result<Self, WatchError> {
        subscription.wait_for_feeds().await?;
        let Subscription { span, region, .. } = &subscription;
        let (mut position, mut goal) = (Frontier::default(), Frontier::default());
        if let Start::After(cursor) = &start {
            position.join(cursor, region);
            for (piece, after) in cursor.pieces(region) {
                find_present(call, &piece, Some(after), &mut goal).await?;
            }
        } else {
            find_present(call, region, None, &mut position).await?;
        }
        let phase = if let Start::WithKeys = start {
            Phase::Listing(span.clone())
        } else {
            Phase::CatchingUp
        };
        Ok(Self {
            subscription,
            phase,
            position,
            goal,
            has_cursor: matches!(start, Start::After(_)),
            shortage: None,
        })
    }

    pub(crate) fn position(&self) -> &Frontier {
        &self.position
    }

    /// Whether a client that has had every burst so far may go on from the position.
    pub(crate) fn has_cursor(&self) -> bool {
        self.has_cursor
    }

    /// Returns the next burst within some seconds, or fails.
    pub(crate) async fn next(&mut self) -> Result<Burst, WatchError> {
        if let Some(Shortage::WaitFor(weight)) = self.shortage
            && !self.budget().has_room(weight)
        {
            sleep(ROOM_PAUSE).await;
            return self.subscription.check().map(|()| Burst::default());
        } else if let Phase::Listing(rest) = &self.phase {
            return Box::pin(self.list(rest.clone())).await;
        } else if let Some((piece, after)) =
            self.position.first_behind(&self.goal, &self.subscription.region)
        {
            return Box::pin(self.read_history(piece, after)).await;
        } else if let Phase::CatchingUp = self.phase {
            (self.phase, self.has_cursor) = (Phase::Synced, true);
            return Ok(Burst { has_synced: true, ..Burst::default() });
        }
        let Delivery { events, reach } = self.subscription.next(SILENCE).await?;
        let Some(mut events) = events else {
            self.goal = reach;
            return Ok(Burst::default());
        };
        events.retain(|event| self.is_new(&event.change));
        self.position.join(&reach, &self.subscription.region);
        self.goal = Frontier::default();
        Ok(Burst { events, has_synced: false })
    }

    fn is_new(&self, change: &KeyChange) -> bool {
        let scheme = self.subscription.hub.volume.layout().scheme();
        change.version > self.position.at(&scheme.point(change.key.as_bytes()))
    }

    /// Sends a page of the keys that exist. One that has changed since the watch began is left to the history.
    async fn list(&mut self, span: Span) -> Result<Burst, WatchError> {
        let hub = Arc::clone(&self.subscription.hub);
        let Some(turn) = self.subscription.turn(&hub, SILENCE).await? else {
            return Ok(Burst::default());
        };
        let call = hub.common.call(&hub.volume, Consistency::Linearizable).await?;
        let (direction, listing) = (Direction::Forward, Listing::KeysAndValues);
        let has_room = self.shortage.is_none() && self.budget().has_room(LISTED_WEIGHT as usize);
        let scan = Scan {
            span,
            direction,
            listing,
            max_items: if has_room { LISTED_KEYS } else { 1 },
            max_weight: LISTED_WEIGHT,
            horizon: None,
        };
        let (items, next) = call.scan(&scan).await?;
        drop(turn);
        let put = |Item { key, version, value, .. }| KeyChange {
            key,
            version,
            value: Some(value.into()),
        };
        let changes = items.into_iter().map(put).filter(|change| !self.is_new(change));
        let Some(burst) = self.charged(changes.collect()) else {
            return Ok(Burst::default());
        };
        match next {
            Some(next) => self.phase = Phase::Listing(scan.span.onward(&next, direction)),
            None => {
                find_present(&call, &self.subscription.region, None, &mut self.goal).await?;
                self.phase = Phase::CatchingUp;
            }
        }
        Ok(burst)
    }

    async fn read_history(&mut self, piece: Region, after: Version) -> Result<Burst, WatchError> {
        let (hub, span) = (&Arc::clone(&self.subscription.hub), &self.subscription.span);
        let Some(turn) = self.subscription.turn(hub, SILENCE).await? else {
            return Ok(Burst::default());
        };
        let call = hub.common.call(&hub.volume, Consistency::Linearizable).await?;
        let request = HistoryRequest::Changes(ChangeScan {
            span: span.clone(),
            after,
            max_weight: match self.shortage {
                Some(Shortage::Shorten(weight)) => weight,
                _ => self.budget().allowance(PAGE_WEIGHT),
            },
        });
        let Part { region, reply } = call.ask_first(&piece, &request).await?;
        drop(turn);
        match reply {
            Reply::Changes(page) if page.through > after => {
                let burst = self.charged(page.changes);
                Ok(burst
                    .inspect(|_| self.position.raise(&region, page.through))
                    .unwrap_or_default())
            }
            _ => Err(WatchError::Expired),
        }
    }

    fn budget(&self) -> &EventBudget {
        &self.subscription.hub.common.pages
    }

    /// Makes a burst of a page, unless there is no room for it.
    fn charged(&mut self, changes: Vec<KeyChange>) -> Option<Burst> {
        let charge = self.budget().charge(weight_of(&changes));
        self.shortage = charge.is_none().then(|| Shortage::after(&changes));
        let charge = charge?;
        let events = changes.into_iter().map(|change| Event::shared(change, Arc::clone(&charge)));
        Some(Burst { events: events.collect(), has_synced: false })
    }
}

/// Raises `frontier` to the present in a region. It fails unless all changes since `after` are kept.
async fn find_present(
    call: &Call<'_>,
    region: &Region,
    after: Option<Version>,
    frontier: &mut Frontier,
) -> Result<(), WatchError> {
    for Part { region, reply } in call.ask_all(region, &HistoryRequest::Position(after)).await? {
        let Reply::Position(last) = reply else { return Err(WatchError::Expired) };
        frontier.raise(&region, last);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_page_without_room_is_shortened_until_it_has_one_version_and_only_then_waited_for() {
        let change = |(version, weight): (u64, usize)| {
            let empty = KeyChange { key: "k".into(), version: Version(version), value: None };
            KeyChange { value: Some(vec![0; weight - empty.weight()].into()), ..empty }
        };
        let after = |page: &[_]| Shortage::after(&Vec::from_iter(page.iter().copied().map(change)));
        assert_eq!(after(&[(1, 200), (2, 400), (3, 90_000)]), Shortage::Shorten(300));
        assert_eq!(after(&[(1, 200), (2, 400), (2, 90_000)]), Shortage::Shorten(100));
        assert_eq!(after(&[(2, 400), (2, 90_000)]), Shortage::WaitFor(90_400));
        assert_eq!(after(&[(3, 90_000)]), Shortage::WaitFor(90_000));
    }
}
