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
    /// The last page has found no room. The next one is as short as can be, and is read once there is room for this.
    refused_weight: Option<usize>,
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
            refused_weight: None,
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
        if self.refused_weight.is_some_and(|weight| !self.budget().has_room(weight)) {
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
        let is_short_of_room =
            self.refused_weight.is_some() || !self.budget().has_room(LISTED_WEIGHT as usize);
        let scan = Scan {
            span,
            direction,
            listing,
            max_items: if is_short_of_room { 1 } else { LISTED_KEYS },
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
            max_weight: self.refused_weight.map_or(self.budget().allowance(PAGE_WEIGHT), |_| 1),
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
        let weight = changes.iter().map(KeyChange::weight).sum();
        let charge = self.budget().charge(weight);
        let least = changes.first().filter(|_| self.refused_weight.is_none());
        self.refused_weight = charge.is_none().then(|| least.map_or(weight, KeyChange::weight));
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
