//! Hands a volume's changes from its feeds to the inboxes of its watchers on this node.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::timeout;

use super::feed::Feed;
use super::{Common, Event, WatchError};
use crate::service::keys::Call;
use crate::state::kv::{Frontier, KeyChange, Region, Span, Version};
use crate::state::metadata::Volume;

/// An inbox that weighs this much overflows at the next change.
const INBOX_WEIGHT: usize = 128 << 10;

/// The feeds and the inboxes of one volume.
pub(super) struct Hub {
    pub(super) common: Arc<Common>,
    pub(super) volume: Arc<Volume>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// How far the feeds' changes have been handed out.
    reach: Frontier,
    /// The feeds by the starts of their regions, which do not overlap. The subscriptions own them.
    feeds: BTreeMap<Vec<u8>, (Region, Weak<Feed>)>,
    inboxes: Inboxes,
    last_id: InboxId,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct InboxId(u64);

/// The inboxes, by the prefix that all the keys of each one's span have, and first by its length. So a change
/// costs a lookup for each length, and not a visit to each inbox.
#[derive(Default)]
struct Inboxes(BTreeMap<usize, HashMap<Vec<u8>, HashMap<InboxId, Inbox>>>);

struct Inbox {
    span: Span,
    region: Region,
    /// All the span's changes since the last delivery, or `None` if some are missing.
    events: Option<Vec<Arc<Event>>>,
    weight: usize,
    ending: Option<WatchError>,
    news: Arc<Notify>,
}

/// What has reached an inbox since it was last emptied.
pub(super) struct Delivery {
    /// All the changes from the last delivery's reach to this one's, or `None` if the watcher must read them.
    pub(super) events: Option<Vec<Arc<Event>>>,
    pub(super) reach: Frontier,
}

/// A watcher's inbox. It keeps the feeds of its region running.
pub(super) struct Subscription {
    pub(super) hub: Arc<Hub>,
    pub(super) span: Span,
    pub(super) region: Region,
    id: InboxId,
    feeds: Vec<Arc<Feed>>,
    news: Arc<Notify>,
    _place: OwnedSemaphorePermit,
}

impl Hub {
    pub(super) fn new(common: Arc<Common>, volume: Arc<Volume>) -> Self {
        Self { common, volume, state: Mutex::default() }
    }

    /// Adds an inbox, and starts the feeds that it lacks. Its first delivery has no events.
    pub(super) fn subscribe(
        self: Arc<Self>,
        call: &Call,
        span: Span,
        place: OwnedSemaphorePermit,
    ) -> Subscription {
        let (volume, news) = (call.volume(), Arc::new(Notify::new()));
        let region = volume.layout().scheme().points(&span);
        let (mut state, mut feeds) = (self.state.lock(), Vec::new());
        for slot in volume.layout().slots_of(&span, volume.partitions()) {
            state.cover(&self, volume.region(slot), &mut feeds);
        }
        state.last_id.0 += 1;
        let (id, prefix) = (state.last_id, span.common_prefix());
        let (events, weight, ending) = Default::default();
        let inbox = Inbox {
            span: span.clone(),
            region: region.clone(),
            events,
            weight,
            ending,
            news: Arc::clone(&news),
        };
        state
            .inboxes
            .0
            .entry(prefix.len())
            .or_default()
            .entry(prefix.to_vec())
            .or_default()
            .insert(id, inbox);
        drop(state);
        news.notify_one();
        metrics::gauge!("master_watchers").increment(1);
        Subscription { hub: self, span, region, id, feeds, news, _place: place }
    }

    /// The first piece of a region that has been handed out up to one version, and that version.
    pub(super) fn first_piece(&self, region: &Region) -> Option<(Region, Version)> {
        self.state.lock().reach.pieces(region).next()
    }

    /// Hands out a region's changes, which must be all from its reach on, up to `through`.
    pub(super) fn publish(&self, region: &Region, changes: Vec<KeyChange>, through: Version) {
        let (scheme, mut state) = (self.volume.layout().scheme(), self.state.lock());
        for change in changes {
            if change.version > state.reach.at(&scheme.point(change.key.as_bytes())) {
                state.inboxes.deliver(&Event::shared(change));
            }
        }
        state.reach.raise(region, through);
    }

    /// Forgets a feed that has failed, and ends the watches that need it.
    pub(super) fn fail(&self, region: &Region, error: &WatchError) {
        let mut state = self.state.lock();
        state.feeds.remove(region.range().start);
        state.inboxes.end(error, |inbox| inbox.region.overlaps(region));
    }

    pub(super) fn end_all(&self, error: &WatchError) {
        self.state.lock().inboxes.end(error, |_| true);
    }
}

impl State {
    /// Adds to `feeds` those that follow a region between them, and starts any that are missing.
    fn cover(&mut self, hub: &Arc<Hub>, mut rest: Region, feeds: &mut Vec<Arc<Feed>>) {
        while !rest.is_empty() {
            let start = rest.range().start.to_vec();
            let before = self
                .feeds
                .range(..=start.clone())
                .next_back()
                .filter(|(_, it)| it.0.contains(&start));
            let covered = match before
                .map(|(first, (region, feed))| (first.clone(), region.clone(), feed.upgrade()))
            {
                Some((_, region, Some(feed))) => {
                    feeds.push(feed);
                    region
                }
                Some((first, _, None)) => {
                    self.feeds.remove(&first);
                    continue;
                }
                None => {
                    let next =
                        self.feeds.range(start.clone()..).next().map(|(first, _)| &first[..]);
                    let end = next.into_iter().fold(rest.range().end, Ord::min);
                    let gap = Region::between(&start, end);
                    let feed = Arc::new(Feed::start(Arc::clone(hub), gap.clone()));
                    self.feeds.insert(start, (gap.clone(), Arc::downgrade(&feed)));
                    feeds.push(feed);
                    gap
                }
            };
            rest = rest.after(&covered);
        }
    }
}

impl Inboxes {
    fn deliver(&mut self, event: &Arc<Event>) {
        let key = &event.change.key;
        let groups = self
            .0
            .range_mut(..=key.len())
            .filter_map(|(&length, it)| it.get_mut(&key.as_bytes()[..length]));
        for inbox in groups.flat_map(HashMap::values_mut).filter(|inbox| inbox.span.contains(key)) {
            inbox.events.take_if(|_| inbox.weight >= INBOX_WEIGHT);
            inbox.events.iter_mut().for_each(|events| events.push(Arc::clone(event)));
            inbox.weight = inbox.weight.saturating_add(event.change.weight());
            inbox.news.notify_one();
        }
    }

    fn end(&mut self, error: &WatchError, is_affected: impl Fn(&Inbox) -> bool) {
        let all = self.0.values_mut().flat_map(HashMap::values_mut).flat_map(HashMap::values_mut);
        for inbox in all.filter(|inbox| is_affected(inbox)) {
            inbox.ending = Some(error.clone());
            inbox.news.notify_one();
        }
    }

    /// The inboxes whose spans have the same common prefix as this one, which must be among them.
    fn beside(&mut self, span: &Span) -> &mut HashMap<InboxId, Inbox> {
        let prefix = span.common_prefix();
        self.0.get_mut(&prefix.len()).and_then(|it| it.get_mut(prefix)).expect("the inbox is there")
    }

    fn remove(&mut self, span: &Span, id: InboxId) {
        let (group, prefix) = (self.beside(span), span.common_prefix());
        group.remove(&id);
        if group.is_empty() {
            self.0.entry(prefix.len()).or_default().remove(prefix);
            self.0.retain(|_, groups| !groups.is_empty());
        }
    }
}

impl Subscription {
    /// Waits until history is on for all of the region. The first delivery must come after this, since a feed
    /// that starts moves the reach with no changes.
    pub(super) async fn wait_for_feeds(&self) -> Result<(), WatchError> {
        for feed in &self.feeds {
            feed.wait_for_start().await?;
        }
        Ok(())
    }

    /// Waits for a turn at reading, unless the watch has ended. Returns `None` once `patience` is over.
    pub(super) async fn turn<'h>(
        &self,
        hub: &'h Hub,
        patience: Duration,
    ) -> Result<Option<SemaphorePermit<'h>>, WatchError> {
        let turn = timeout(patience, hub.common.readers.acquire()).await.ok().and_then(Result::ok);
        self.check().map(|()| turn)
    }

    /// Fails if the watch has ended.
    pub(super) fn check(&self) -> Result<(), WatchError> {
        self.hub.state.lock().inboxes.beside(&self.span)[&self.id]
            .ending
            .clone()
            .map_or(Ok(()), Err)
    }

    /// Empties the inbox once it has news, or `patience` is over.
    pub(super) async fn next(&self, patience: Duration) -> Result<Delivery, WatchError> {
        _ = timeout(patience, self.news.notified()).await;
        let (mut state, mut reach) = (self.hub.state.lock(), Frontier::default());
        reach.join(&state.reach, &self.region);
        let inbox = state.inboxes.beside(&self.span).get_mut(&self.id).expect("the inbox is there");
        inbox.weight = 0;
        let delivery = Delivery { events: inbox.events.replace(Vec::new()), reach };
        inbox.ending.clone().map_or(Ok(delivery), Err)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.hub.state.lock().inboxes.remove(&self.span, self.id);
        metrics::gauge!("master_watchers").decrement(1);
    }
}
