//! Tests how the leader takes in the nodes' reports and adds up their sizes.

use std::time::Instant;

use super::super::reports::{Answer, NodeReports, Question};
use super::*;
use crate::state::usage::Usage;

/// The metadata and the reports as a leader holds them, with a clock that the test sets.
struct Leader {
    replica: Replica,
    reports: NodeReports,
    now: Instant,
}

impl Leader {
    /// Starts with three nodes and one volume, whose partitions 2 and 3 are on nodes 1 and 2.
    fn new() -> Self {
        let mut replica = Replica::founded(&["a"; 3]);
        replica.create("vol", &[&[1, 2]], 2).unwrap();
        Self { replica, reports: NodeReports::default(), now: Instant::now() }
    }

    /// Sends a node's report. Each size is a partition id, an applied index and a count of bytes.
    fn report(&mut self, node: u64, number: u64, sizes: &[(u64, u64, u64)]) -> Answer {
        let size = |&(id, index, bytes)| (PartitionId(id), Usage { index: Index(index), bytes });
        let sizes = sizes.iter().map(size).collect();
        let report =
            Report { node: NodeId(node), number, gauges: Gauges::default(), sizes, loads: vec![] };
        self.reports.answer(Question::Report(report), &self.replica.view(), self.now)
    }

    fn used_and_complete(&mut self) -> (Option<u64>, bool) {
        let view = self.replica.view();
        let Answer::Summary(summary) = self.reports.answer(Question::Summary, &view, self.now)
        else {
            unreachable!()
        };
        (summary.used_bytes(view.volumes.values().next().unwrap()), summary.is_complete)
    }
}

#[test]
fn a_partition_counts_once_as_its_most_advanced_member_says() {
    let mut leader = Leader::new();
    assert_eq!(leader.used_and_complete(), (None, false));
    leader.report(1, 0, &[(2, 5, 100), (3, 9, 1)]);
    leader.report(2, 0, &[(2, 6, 40)]);
    assert_eq!(leader.used_and_complete(), (Some(41), false));
    leader.report(3, 0, &[(2, 7, 7000)]);
    leader.report(1, 1, &[(3, 10, 2)]);
    assert_eq!(leader.used_and_complete(), (Some(42), true));
    leader.report(2, 1, &[(3, 11, 9), (2, 8, 30)]);
    leader.report(1, 2, &[(2, 7, 5)]);
    assert_eq!(leader.used_and_complete(), (Some(39), true));
    leader.report(2, 0, &[]);
    assert_eq!(leader.used_and_complete(), (Some(7), true));
}

#[test]
fn a_leader_that_has_missed_a_report_asks_for_all() {
    let mut leader = Leader::new();
    assert_eq!(leader.report(1, 4, &[(2, 5, 100)]), Answer::StartAgain);
    assert_eq!(leader.report(1, 0, &[(2, 5, 1)]), Answer::Noted);
    assert_eq!(leader.report(1, 2, &[(2, 6, 100)]), Answer::StartAgain);
    assert_eq!(leader.used_and_complete().0, Some(1));
}

#[test]
fn a_node_that_never_reports_holds_the_summary_up_only_for_a_while() {
    let mut leader = Leader::new();
    for number in 0..6 {
        leader.now += REPORT_INTERVAL;
        assert!(!leader.used_and_complete().1);
        leader.report(1, number, &[]);
    }
    assert!(leader.used_and_complete().1);
    leader.now += 60 * REPORT_INTERVAL;
    leader.report(1, 0, &[]);
    assert!(!leader.used_and_complete().1);
}
