//! Catches a node that starts on an older copy of its data folder.
//!
//! Such a node has forgotten votes and entries that it acknowledged, and Raft is safe only among nodes
//! that never forget (section 3.8 of the Raft thesis). The node cannot tell by itself, since the copy
//! is whole and consistent. Its peers can:
//!
//! - Each start of a node gets the next number and a random token, and is stored before the node links
//!   with anyone. The stored starts are the folder's [`StartHistory`].
//! - Whatever the node sends comes with a [`Stamp`]: its current start, and how many journal writes it
//!   has synced. A peer remembers the last stamp that it has heard.
//! - Before two nodes link, each one's start history must have reached the stamp that the other
//!   remembers.
//!
//! A crash or a power cut loses only writes that were not synced, and a stamp never counts those. So an
//! ordinary restart always passes. A copy that was taken while the node was stopped lacks a later
//! start. A copy that was taken while it ran has that start, but its next start shows too few synced
//! writes. Further writes on the copy hide neither, because the count at each start is kept.

/// How many starts a history keeps. For a stamp from a start that has been dropped, only the count of
/// synced writes is checked.
const KEPT_STARTS: usize = 256;

/// How far a data folder had come at some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp {
    /// The number of the node's start, counting from 1.
    pub start: u64,
    /// A random number for this start, which tells it from a start of the same number on another copy.
    pub token: u64,
    /// How many journal writes had been synced since the folder was created.
    pub synced: u64,
}

/// The stamp that a data folder had at each of its latest starts, oldest first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StartHistory(pub Vec<Stamp>);

impl StartHistory {
    /// Adds a start. The runtime must make the history durable before it sends a stamp. Otherwise a
    /// crash could lose a start that a peer remembers, and the folder would look like an older copy.
    pub fn begin(&mut self, token: u64, synced: u64) {
        let start = self.0.last().map_or(1, |last| last.start + 1);
        self.0.push(Stamp { start, token, synced });
        self.0.drain(..self.0.len().saturating_sub(KEPT_STARTS));
    }

    /// The stamp of the current start, now that `synced` writes are durable.
    pub fn stamp(&self, synced: u64) -> Stamp {
        Stamp { synced, ..self.0.last().copied().unwrap_or_default() }
    }

    /// Whether the folder still has all that it had when it sent the stamp that a peer has `heard`.
    /// `synced` is the folder's current count of durable writes.
    pub fn has_reached(&self, heard: Stamp, synced: u64) -> bool {
        let is_dropped = self.0.first().is_some_and(|oldest| heard.start < oldest.start);
        let is_ours = self.0.iter().any(|own| (own.start, own.token) == (heard.start, heard.token));
        let mut later = self.0.iter().filter(|own| own.start > heard.start);
        (is_ours || is_dropped)
            && later.all(|own| own.synced >= heard.synced)
            && synced >= heard.synced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn started(starts: &[(u64, u64)]) -> StartHistory {
        let mut start_history = StartHistory::default();
        starts.iter().for_each(|&(token, synced)| start_history.begin(token, synced));
        start_history
    }

    #[test]
    fn a_folder_that_only_restarts_has_reached_every_stamp() {
        let heard = started(&[(7, 0)]).stamp(40);
        let mut start_history = started(&[(7, 0)]);
        for restart in 0..2 * KEPT_STARTS as u64 {
            start_history.begin(restart, 40);
            assert!(start_history.has_reached(heard, 40));
        }
    }

    #[test]
    fn a_copy_of_a_stopped_node_is_caught_however_much_it_writes() {
        let heard = started(&[(7, 0), (8, 10)]).stamp(12);
        assert!(!started(&[(7, 0), (9, 10)]).has_reached(heard, 1000));
        assert!(!started(&[(7, 0), (9, 10), (5, 1000)]).has_reached(heard, 1000));
    }

    #[test]
    fn a_copy_of_a_running_node_is_caught_however_much_it_writes() {
        let heard = started(&[(7, 0)]).stamp(12);
        assert!(!started(&[(7, 0), (9, 11)]).has_reached(heard, 1000));
        assert!(!started(&[(7, 0)]).has_reached(heard, 11), "its memory was copied too");
    }
}
