//! Hands a volume's changes from its feeds to the inboxes of its watchers on this node.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, SemaphorePermit};
use tokio::time::timeout;

use super::feed::Feed;
use super::inboxes::{InboxId, Inboxes};
use super::{Common, Event, WatchError};
use crate::service::keys::Call;
use crate::state::kv::{Frontier, KeyChange, Region, Span, Version};
use crate::state::metadata::Volume;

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
        let id = state.inboxes.add(span.clone(), region.clone(), Arc::clone(&news));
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
                state.inboxes.deliver(change, &self.common.live);
            }
        }
        state.reach.raise(region, through);
    }

    /// Forgets a feed that has failed, and ends the watches that need it.
    pub(super) fn fail(&self, region: &Region, error: &WatchError) {
        let mut state = self.state.lock();
        state.feeds.remove(region.range().start);
        state.inboxes.end(error, |own| own.overlaps(region));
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
        self.hub.state.lock().inboxes.get(&self.span, self.id).check()
    }

    /// Empties the inbox once it has news, or `patience` is over.
    pub(super) async fn next(&self, patience: Duration) -> Result<Delivery, WatchError> {
        _ = timeout(patience, self.news.notified()).await;
        let (mut state, mut reach) = (self.hub.state.lock(), Frontier::default());
        reach.join(&state.reach, &self.region);
        let inbox = state.inboxes.get(&self.span, self.id);
        inbox.check().map(|()| Delivery { events: inbox.take(), reach })
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.hub.state.lock().inboxes.remove(&self.span, self.id);
        metrics::gauge!("master_watchers").decrement(1);
    }
}
