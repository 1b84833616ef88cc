//! Reads one page of keys, in order across partitions.
//!
//! The page is filled in rounds. Each partition is asked for about its share of the page, and also
//! names the first key that it left out. That key holds a place in the page, which is cut to size after
//! every round. A partition is asked for more only if its placeholder survives the cut. So the work and
//! the memory follow the page's size, and not that size times the number of partitions.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::SemaphorePermit;
use tokio::time::timeout;

use super::routing::Destination;
use super::{Call, RouteError};
use crate::state::kv::{Item, Page, Query, Reply, Scan, Scheme, Span};

/// The factor by which each round asks more partitions of a range volume. The scan starts with one,
/// since the first partitions usually fill the page.
const WIDENING: usize = 16;
/// The most partitions that one round asks. Other requests queue behind a round, so it is kept short.
const ROUND_PARTITIONS: usize = 512;
/// A scan that has heard nothing for this long lets the next one start, so that a volume without a
/// quorum holds up no other.
const STALL_TIME: Duration = Duration::from_millis(200);

/// What the page holds under one key.
enum Entry {
    Read(Item),
    /// A placeholder for the first key that a partition has not sent, with the weight of its item.
    Unread {
        slot: u32,
        weight: u32,
    },
}

impl Entry {
    fn weight(&self) -> u32 {
        match self {
            Self::Read(item) => Item::weight(item.key.as_bytes(), item.value.len()),
            Self::Unread { weight, .. } => *weight,
        }
    }
}

/// The memory that an item takes in the page. Its key is held twice: in the item, and as the map's key.
fn held_bytes(item: &Item) -> usize {
    size_of::<(String, Entry)>() + 2 * item.key.len() + item.value.len()
}

/// What one partition is to be asked for.
struct PartRequest {
    slot: u32,
    span: Span,
    /// The weight of the partition's next item, if it is known. The request must allow at least this.
    least_weight: u32,
}

/// The page so far.
struct PageBuilder<'a> {
    scan: &'a Scan,
    entries: BTreeMap<String, Entry>,
    /// The first key in the scan's direction that is known not to fit. The next page starts there.
    overflow: Option<String>,
}

impl Call<'_> {
    /// Returns one page of items, and the key that the next page starts with unless this page is the
    /// last.
    pub(crate) async fn scan(
        &self,
        scan: &Scan,
    ) -> Result<(Vec<Item>, Option<String>), RouteError> {
        let (mut call, mut round) = (self.clone(), 0);
        loop {
            match call.read_page(scan).await {
                Err(RouteError::Moved { partition, .. }) => {
                    call = call.reroute(&[partition], round).await?
                }
                page => return page,
            }
            round += 1;
        }
    }

    /// Reads a page by one set of routes, each partition for just the region that they give it.
    async fn read_page(&self, scan: &Scan) -> Result<(Vec<Item>, Option<String>), RouteError> {
        let layout = self.volume.layout();
        let slots_of = |span: &Span| layout.slots_of(span, self.volume.partitions());
        let mut unasked = scan.direction.order(slots_of(&scan.span));
        let mut width = if layout.scheme() == Scheme::Hash { ROUND_PARTITIONS } else { 1 };
        let mut page = PageBuilder { scan, entries: BTreeMap::new(), overflow: None };
        let mut charge = self.router.answers.charge();
        let (mut asked, mut turn) = (0, None);
        loop {
            let mut requests = page.take_unread();
            if requests.is_empty() {
                let span = page.span();
                let wanted = slots_of(&span);
                let slots = unasked.by_ref().filter(|slot| wanted.contains(slot)).take(width);
                requests.extend(slots.map(|slot| PartRequest {
                    slot,
                    span: span.clone(),
                    least_weight: 0,
                }));
                width = ROUND_PARTITIONS.min(width * WIDENING);
            }
            if requests.is_empty() {
                return Ok(page.finish());
            }
            if (asked..asked + requests.len()).contains(&ROUND_PARTITIONS) {
                turn = Some(self.wait_for_turn().await?);
            }
            asked += requests.len();
            let sharers = requests.len() as u32;
            let mut parts = stream::iter(requests)
                .map(|request| self.read_part(scan, request, sharers))
                .buffer_unordered(ROUND_PARTITIONS);
            loop {
                let next = match turn {
                    Some(_) => timeout(STALL_TIME, parts.try_next()).await,
                    None => Ok(parts.try_next().await),
                };
                let Ok(next) = next else {
                    turn = None;
                    continue;
                };
                let Some((slot, part)) = next? else { break };
                charge.add(part.items.iter().map(held_bytes).sum())?;
                page.add(slot, part);
            }
            page.trim();
            charge.set(page.held_bytes())?;
        }
    }

    /// Waits until no other scan on this node is asking more partitions than fit in one round. Such scans
    /// take turns, so that together they cost other requests no more than one does.
    async fn wait_for_turn(&self) -> Result<SemaphorePermit<'_>, RouteError> {
        let turn = self.options.deadline.limit(self.router.wide_scans.acquire()).await;
        turn.and_then(Result::ok).ok_or(RouteError::Partition(raftstore::Error::Overloaded))
    }

    /// Asks one partition for its part of the page, which `sharers` partitions fill in this round.
    async fn read_part(
        &self,
        whole: &Scan,
        PartRequest { slot, span, least_weight }: PartRequest,
        sharers: u32,
    ) -> Result<(u32, Page), RouteError> {
        // Hashing spreads keys at random, so asking for three standard deviations more than the average
        // makes a second round rare.
        let average = whole.max_items.div_ceil(sharers);
        let max_items = whole.max_items.min(average + 3 * average.isqrt());
        let max_weight = least_weight.max(whole.max_weight / sharers);
        let (mut scan, mut round) = (Scan { span, max_items, max_weight, ..*whole }, 0);
        loop {
            let to = Destination::Partition(self.volume.partition(slot));
            match self.ask(to, &Query::Scan(self.volume.region(slot), scan.clone())).await? {
                Reply::Page(page) => return Ok((slot, page)),
                Reply::ScanBlocked(horizon) => scan.horizon = Some(horizon),
                _ => return Err(RouteError::Unreadable),
            }
            if !self.options.deadline.back_off(round).await {
                return Err(RouteError::Contended);
            }
            round += 1;
        }
    }
}

impl PageBuilder<'_> {
    /// The part of the scan's span that comes before the overflow, and so may hold keys that fit.
    fn span(&self) -> Span {
        let Scan { span, direction, .. } = self.scan;
        self.overflow.as_ref().map_or_else(|| span.clone(), |key| span.short_of(key, *direction))
    }

    fn add(&mut self, slot: u32, Page { items, next }: Page) {
        self.entries.extend(items.into_iter().map(|item| (item.key.clone(), Entry::Read(item))));
        self.entries.extend(next.map(|(key, weight)| (key, Entry::Unread { slot, weight })));
    }

    fn held_bytes(&self) -> usize {
        let bytes = |entry: &Entry| match entry {
            Entry::Read(item) => held_bytes(item),
            Entry::Unread { .. } => 0,
        };
        self.entries.values().map(bytes).sum()
    }

    /// Cuts the page to the scan's limits on items and weight, and notes the first key that did not
    /// fit.
    fn trim(&mut self) {
        let (mut items, mut weight) = (0, 0);
        let overflow = self.scan.direction.order(self.entries.iter()).find(|(_, entry)| {
            (items, weight) = (items + 1, weight + entry.weight());
            items > self.scan.max_items || weight > self.scan.max_weight
        });
        if let Some((key, _)) = overflow {
            self.overflow = Some(key.clone());
            let span = self.span();
            self.entries.retain(|key, _| span.contains(key));
        }
    }

    /// Removes the placeholders, and returns a request to go on from each.
    fn take_unread(&mut self) -> Vec<PartRequest> {
        let span = self.span();
        let requests = self.entries.iter().filter_map(|(key, entry)| match *entry {
            Entry::Read(_) => None,
            Entry::Unread { slot, weight } => Some(PartRequest {
                slot,
                span: span.onward(key, self.scan.direction),
                least_weight: weight,
            }),
        });
        let requests = requests.collect();
        self.entries.retain(|_, entry| matches!(entry, Entry::Read(_)));
        requests
    }

    fn finish(self) -> (Vec<Item>, Option<String>) {
        let items = self.entries.into_values().filter_map(|entry| match entry {
            Entry::Read(item) => Some(item),
            Entry::Unread { .. } => None,
        });
        (self.scan.direction.order(items).collect(), self.overflow)
    }
}
