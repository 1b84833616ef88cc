//! Remembers which refusals have been reported, so that each retry does not report them again.

use consensus::NodeId;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use crate::api::Refusal;

/// The refusals that have been reported since each peer was last linked.
#[derive(Default)]
pub(super) struct Reported(Mutex<FxHashSet<(NodeId, Refusal)>>);

impl Reported {
    /// The most refusals to remember. At this limit all are forgotten, and may be reported again.
    const LIMIT: usize = 4096;

    /// Records a refusal, and returns whether it has yet to be reported.
    pub(super) fn is_news(&self, peer: NodeId, refusal: &Refusal) -> bool {
        let mut reported = self.0.lock();
        if reported.len() >= Self::LIMIT {
            reported.clear();
        }
        reported.insert((peer, refusal.clone()))
    }

    pub(super) fn clear(&self, peer: NodeId) {
        self.0.lock().retain(|(node, _)| *node != peer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_is_reported_once_until_the_peer_links() {
        let reported = Reported::default();
        assert!(reported.is_news(NodeId(1), &Refusal::Untrusted));
        assert!(reported.is_news(NodeId(1), &Refusal::PeerHasAnotherDisk));
        assert!(reported.is_news(NodeId(2), &Refusal::Untrusted));
        assert!(!reported.is_news(NodeId(1), &Refusal::Untrusted));
        reported.clear(NodeId(1));
        assert!(reported.is_news(NodeId(1), &Refusal::Untrusted));
        assert!(!reported.is_news(NodeId(2), &Refusal::Untrusted));
    }
}
