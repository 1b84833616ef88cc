//! The changes that wait for each of a volume's watchers, and how a change finds the watchers of its key.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tokio::sync::Notify;

use super::budget::EventBudget;
use super::{Event, WatchError};
use crate::state::kv::{KeyChange, Region, Span};

/// An inbox that weighs this much overflows at the next change.
const INBOX_WEIGHT: usize = 128 << 10;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct InboxId(u64);

/// The inboxes of one volume.
#[derive(Default)]
pub(super) struct Inboxes {
    /// The inboxes, by the prefix that all the keys of each one's span have, and first by its length. So a change
    /// costs a lookup for each length, and not a visit to each inbox.
    groups: BTreeMap<usize, HashMap<Vec<u8>, Group>>,
    last_id: InboxId,
}

type Group = HashMap<InboxId, Inbox>;

/// What waits for one watcher.
pub(super) struct Inbox {
    span: Span,
    region: Region,
    /// All the span's changes since they were last taken, or `None` if some are missing.
    events: Option<Vec<Arc<Event>>>,
    weight: usize,
    ending: Option<WatchError>,
    news: Arc<Notify>,
}

impl Inboxes {
    /// Adds an inbox, which starts as one that has overflowed.
    pub(super) fn add(&mut self, span: Span, region: Region, news: Arc<Notify>) -> InboxId {
        self.last_id.0 += 1;
        let prefix = span.common_prefix().to_vec();
        let group = self.groups.entry(prefix.len()).or_default().entry(prefix).or_default();
        let inbox = Inbox { span, region, events: None, weight: 0, ending: None, news };
        group.insert(self.last_id, inbox);
        self.last_id
    }

    /// Adds a change to the inboxes that watch its key. They overflow if the node has no room for it.
    pub(super) fn deliver(&mut self, change: KeyChange, budget: &EventBudget) {
        let inboxes = self.watching(&change.key);
        if inboxes.is_empty() {
            return;
        }
        let (weight, limit) = (change.weight(), budget.allowance(INBOX_WEIGHT));
        let event = budget.charge(weight).map(|charge| Event::shared(change, charge));
        for inbox in inboxes {
            match (&mut inbox.events, &event) {
                (Some(events), Some(event)) if inbox.weight < limit => {
                    events.push(Arc::clone(event));
                    inbox.weight += weight;
                }
                _ => inbox.events = None,
            }
            inbox.news.notify_one();
        }
    }

    fn watching(&mut self, key: &str) -> Vec<&mut Inbox> {
        let groups = self
            .groups
            .range_mut(..=key.len())
            .filter_map(|(&length, it)| it.get_mut(&key.as_bytes()[..length]));
        groups.flat_map(Group::values_mut).filter(|inbox| inbox.span.contains(key)).collect()
    }

    /// Ends the watches whose regions are affected by an error.
    pub(super) fn end(&mut self, error: &WatchError, is_affected: impl Fn(&Region) -> bool) {
        let all =
            self.groups.values_mut().flat_map(HashMap::values_mut).flat_map(Group::values_mut);
        for inbox in all.filter(|inbox| is_affected(&inbox.region)) {
            inbox.ending = Some(error.clone());
            inbox.news.notify_one();
        }
    }

    /// An inbox that has been added with this span, and not removed.
    pub(super) fn get(&mut self, span: &Span, id: InboxId) -> &mut Inbox {
        self.group(span).get_mut(&id).expect("the inbox is there")
    }

    pub(super) fn remove(&mut self, span: &Span, id: InboxId) {
        let (group, prefix) = (self.group(span), span.common_prefix());
        group.remove(&id);
        if group.is_empty() {
            self.groups.entry(prefix.len()).or_default().remove(prefix);
            self.groups.retain(|_, groups| !groups.is_empty());
        }
    }

    fn group(&mut self, span: &Span) -> &mut Group {
        let prefix = span.common_prefix();
        let group = self.groups.get_mut(&prefix.len()).and_then(|it| it.get_mut(prefix));
        group.expect("the inbox is there")
    }
}

impl Inbox {
    /// Fails if the watch has ended.
    pub(super) fn check(&self) -> Result<(), WatchError> {
        self.ending.clone().map_or(Ok(()), Err)
    }

    /// Empties the inbox. Returns `None` if it has overflowed.
    pub(super) fn take(&mut self) -> Option<Vec<Arc<Event>>> {
        self.weight = 0;
        self.events.replace(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::state::kv::Version;

    const MIB: usize = 1 << 20;

    #[test]
    fn events_hold_the_budget_until_they_are_dropped_and_only_a_few_small_ones_pass_beyond_it() {
        let (mut inboxes, budget) = (Inboxes::default(), EventBudget::new(7 * MIB));
        let span = Span::new(None, None);
        let ids =
            [(); 2].map(|()| inboxes.add(span.clone(), Region::between(b"", b"z"), Arc::default()));
        let mut deliver = |sizes: &[usize]| {
            ids.iter().for_each(|&id| _ = inboxes.get(&span, id).take());
            for &size in sizes {
                let value = Some(vec![0; size].into());
                inboxes.deliver(KeyChange { key: "k".into(), version: Version(1), value }, &budget);
            }
            inboxes.get(&span, ids[0]).take()
        };
        let unsent = deliver(&[3 * MIB - 1000]).expect("two inboxes share one charge");
        assert!(deliver(&[MIB]).is_none());
        assert_eq!(deliver(&[1000; 2]).unwrap().len(), 2);
        assert!(deliver(&[1000; 10]).is_none());
        drop(unsent);
        assert!(deliver(&[MIB]).is_some() && deliver(&[1000; 10]).is_some());
    }
}
