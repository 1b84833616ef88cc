//! Watches: the changes to a span of keys, as they happen.
//!
//! A [`Watcher`] has a *position*, which is a [`Frontier`]. It moves on in two ways:
//!
//! - While it keeps up, it takes changes from its inbox in the volume's [`hub`]. The hub gets them from a
//!   [`feed`] for each range, so the node follows a range once however many watch it.
//! - When it starts from a cursor, or its inbox has overflowed, it reads the partitions' history by itself,
//!   at the pace of its client. So a slow client costs little memory, misses nothing, and holds up no other.
//!
//! Either way it passes on only what lies beyond its position, so no change comes twice or out of its key's order.

mod budget;
mod feed;
mod hub;
mod inboxes;
mod watcher;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::Mutex;
use raftstore::Bytes;
use raftstore_api::data::Consistency;
use raftstore_api::limits::{MAX_WATCHED_PARTITIONS, MAX_WATCHERS};
use tokio::sync::Semaphore;

use super::keys::{Call, CallOptions, Charge, KeyRouter, RouteError};
use crate::state::kv::{Frontier, KeyChange, Span};
use crate::state::metadata::{Volume, VolumeId};
use budget::EventBudget;
use hub::Hub;
pub(crate) use watcher::{Burst, Watcher};

/// The most memory for the events that watchers have read by themselves, and for those that have come through
/// inboxes. The two are apart, so that watchers that are behind take no room from those that keep up.
const PAGE_BYTES: usize = 256 << 20;
const LIVE_BYTES: usize = 128 << 20;
/// How many watchers may read a page at once.
const READERS: usize = 16;

/// Why a watch is refused, or has ended.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum WatchError {
    #[error("the changes since the cursor are no longer kept: watch again with initial=true")]
    Expired,
    #[error("the watch spans {0} partitions, and the limit is {MAX_WATCHED_PARTITIONS}")]
    TooWide(usize),
    #[error("the node has {MAX_WATCHERS} watches")]
    TooMany,
    #[error("the node is stopping")]
    Stopping,
    #[error(transparent)]
    Route(#[from] RouteError),
}

/// Where a watch begins.
pub(crate) enum Start {
    Now,
    /// With the keys that exist, and then their changes.
    WithKeys,
    After(Frontier),
}

/// A change, which many watchers may share.
pub(crate) struct Event {
    pub(crate) change: KeyChange,
    /// The event as it is sent. The first watcher to send it fills this in.
    pub(crate) text: OnceLock<Bytes>,
    /// The event's memory, or that of its whole page.
    _charge: Arc<Charge>,
}

impl Event {
    fn shared(change: KeyChange, charge: Arc<Charge>) -> Arc<Self> {
        Arc::new(Self { change, text: OnceLock::new(), _charge: charge })
    }
}

/// The watches on this node.
pub(crate) struct Watches {
    common: Arc<Common>,
    /// `None` once the node is stopping.
    hubs: Mutex<Option<HashMap<VolumeId, Weak<Hub>>>>,
    /// A permit for each watcher.
    places: Arc<Semaphore>,
}

/// What all the node's hubs use.
struct Common {
    router: Arc<KeyRouter>,
    pages: EventBudget,
    live: EventBudget,
    readers: Semaphore,
}

impl Common {
    async fn call(
        &self,
        volume: &Volume,
        consistency: Consistency,
    ) -> Result<Call<'_>, RouteError> {
        self.router.resume(volume, CallOptions::standard(consistency)).await
    }
}

impl Watches {
    pub(super) fn new(router: Arc<KeyRouter>) -> Self {
        let common = Common {
            router,
            pages: EventBudget::new(PAGE_BYTES),
            live: EventBudget::new(LIVE_BYTES),
            readers: Semaphore::new(READERS),
        };
        Self {
            common: common.into(),
            hubs: Some(HashMap::new()).into(),
            places: Semaphore::new(MAX_WATCHERS).into(),
        }
    }

    /// Begins a watch on the call's volume, within the call's deadline.
    pub(crate) async fn open(
        &self,
        call: &Call<'_>,
        span: Span,
        start: Start,
    ) -> Result<Watcher, WatchError> {
        let volume = call.volume();
        match volume.layout().slots_of(&span, volume.partitions()).len() {
            count if count > MAX_WATCHED_PARTITIONS => return Err(WatchError::TooWide(count)),
            _ => {}
        }
        let place =
            Arc::clone(&self.places).try_acquire_owned().map_err(|_| WatchError::TooMany)?;
        let subscription = self.hub(volume)?.subscribe(call, span, place);
        Watcher::open(call, subscription, start).await
    }

    fn hub(&self, volume: &Arc<Volume>) -> Result<Arc<Hub>, WatchError> {
        let mut hubs = self.hubs.lock();
        let hubs = hubs.as_mut().ok_or(WatchError::Stopping)?;
        Ok(hubs.get(&volume.id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let hub = Arc::new(Hub::new(Arc::clone(&self.common), Arc::clone(volume)));
            hubs.retain(|_, other| other.strong_count() > 0);
            hubs.insert(volume.id, Arc::downgrade(&hub));
            hub
        }))
    }

    /// Ends every watch, and refuses new ones.
    pub(crate) fn close(&self) {
        let hubs = self.hubs.lock().take().into_iter().flat_map(HashMap::into_values);
        hubs.filter_map(|hub| hub.upgrade()).for_each(|hub| hub.end_all(&WatchError::Stopping));
    }
}
