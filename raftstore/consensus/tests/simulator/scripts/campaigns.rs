//! Elections are paced and shared out when many groups need one at once.

use consensus::Settings;

use super::*;
use crate::harness::Path;

const GROUPS: u64 = 60;
/// The only group that does not wait for the others.
const RESERVED: PartitionId = PartitionId(1);

/// A settled cluster of [`GROUPS`] groups, with a window of this many campaigns.
fn crowd(campaigns: usize) -> Cluster {
    let settings = Settings { campaigns, ..Config::default().settings };
    settled(Config { groups: GROUPS, shards: 1, settings, ..Config::default() })
}

fn led_by(cluster: &Cluster, node: NodeId) -> Vec<PartitionId> {
    (0..GROUPS).map(PartitionId).filter(|&group| cluster.leader(group) == Some(node)).collect()
}

#[test]
fn the_groups_of_a_lost_node_are_shared_out_with_one_campaign_each() {
    let mut cluster = crowd(100);
    let (orphans, before) = (led_by(&cluster, A), cluster.count(Path::Campaign));
    cluster.crash(A);
    cluster.run_until(|cluster| orphans.iter().all(|&group| cluster.leader(group).is_some()));
    cluster.run_for(TIMEOUT * 2);
    // A campaign is a pre-vote and a vote, each sent to the one peer that is left.
    assert_eq!(cluster.count(Path::Campaign) - before, 2 * orphans.len() as u64);
    assert!([B, C].iter().all(|&node| led_by(&cluster, node).len() as u64 > GROUPS / 3));
}

#[test]
fn unanswered_campaigns_are_limited_to_the_window_and_a_reserved_group_does_not_wait() {
    let mut cluster = crowd(2);
    let lost = cluster.leader(RESERVED).unwrap();
    cluster.intercept(|_, _, message| is_request_vote(message) && message.header.group != RESERVED);
    cluster.crash(lost);
    cluster.run_until(|cluster| cluster.leader(RESERVED).is_some());
    cluster.run_for(TIMEOUT / 20);
    let held = cluster.stop_intercepting();
    assert!((1..=4).contains(&held.len()), "two nodes have sent {}", held.len());
    cluster.heal_and_settle();
}

#[test]
fn groups_that_no_peer_has_open_do_not_hold_up_the_campaigns_behind_them() {
    let mut cluster = crowd(4);
    let mut favourites = led_by(&cluster, A);
    let last = favourites.pop().unwrap();
    for group in favourites {
        [B, C].into_iter().for_each(|node| cluster.close(node, group));
    }
    let term = cluster.status(A, last).view.term;
    cluster.crash(A);
    cluster.restart(A);
    cluster.run_until(|cluster| cluster.leader(last).is_some());
    assert_eq!(
        (cluster.leader(last), cluster.status(A, last).view.term),
        (Some(A), Term(term.0 + 1))
    );
}
