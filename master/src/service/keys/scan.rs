//! Reads one page of keys, in order across partitions.
//!
//! Each partition is asked for about its share of the page, and also names the first key that it
//! left out. Such a key holds a place in the page, so it is plain which partitions must be asked for
//! more, and the page is cut to size after every round. So the work and the memory follow the page's
//! size, and not that size times the number of partitions.

use std::collections::BTreeMap;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::{Call, MAX_FAN_OUT, RouteError};
use crate::state::kv::{Item, Layout, Page, Query, Reply, Scan, Span};

/// How much each round widens over a range volume, whose first partitions usually fill the page.
const WIDENING: usize = 16;

/// A place in the page.
enum Entry {
    Read(Item),
    /// The first key that this partition has not sent, which weighs this much.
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

/// An item's key is held twice.
fn held_bytes(item: &Item) -> usize {
    size_of::<(String, Entry)>() + 2 * item.key.len() + item.value.len()
}

/// What one partition is to be asked for.
struct PartRequest {
    slot: u32,
    span: Span,
    /// Enough for its first item.
    least_weight: u32,
}

/// The page so far.
struct PageBuilder<'a> {
    scan: &'a Scan,
    entries: BTreeMap<String, Entry>,
    /// The nearest key that is known not to fit.
    overflow: Option<String>,
}

impl Call<'_> {
    /// Gives the page's items, and the key that the next page starts with unless they are the last.
    pub(crate) async fn scan(
        &self,
        scan: &Scan,
    ) -> Result<(Vec<Item>, Option<String>), RouteError> {
        let layout = &self.volume.settings.shape.layout;
        let slots_of = |span: &Span| layout.slots_of(span, self.volume.partitions());
        let mut unasked = scan.direction.order(slots_of(&scan.span));
        let mut width = if *layout == Layout::Hash { MAX_FAN_OUT } else { 1 };
        let mut page = PageBuilder { scan, entries: BTreeMap::new(), overflow: None };
        let mut charge = self.router.answers.charge();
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
                width = MAX_FAN_OUT.min(width * WIDENING);
            }
            if requests.is_empty() {
                return Ok(page.finish());
            }
            let sharers = requests.len() as u32;
            let mut parts = stream::iter(requests)
                .map(|request| self.read_part(scan, request, sharers))
                .buffer_unordered(MAX_FAN_OUT);
            while let Some((slot, part)) = parts.try_next().await? {
                charge.add(part.items.iter().map(held_bytes).sum())?;
                page.add(slot, part);
            }
            page.trim();
            charge.set(page.held_bytes())?;
        }
    }

    async fn read_part(
        &self,
        whole: &Scan,
        PartRequest { slot, span, least_weight }: PartRequest,
        sharers: u32,
    ) -> Result<(u32, Page), RouteError> {
        // Hashing spreads keys at random, and three standard deviations make a second round rare.
        let average = whole.max_items.div_ceil(sharers);
        let max_items = whole.max_items.min(average + 3 * average.isqrt());
        let max_weight = least_weight.max(whole.max_weight / sharers);
        let scan = Scan { span, max_items, max_weight, ..*whole };
        match self.ask(slot, &Query::Scan(self.epoch(), scan)).await? {
            Reply::Page(page) => Ok((slot, page)),
            _ => Err(RouteError::Unreadable),
        }
    }
}

impl PageBuilder<'_> {
    /// Where keys that fit may be.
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
