//! Scripted races and faults, one for each test, with a file for each topic.
//!
//! A script builds a [`Cluster`], steers it into one situation by blocking wires, intercepting messages
//! or crashing nodes, and checks the result. The harness checks safety all the way through, so a script
//! asserts only what is special to it. This file holds the helpers that scripts share.

mod campaigns;
mod catching_up;
mod clocks;
mod elections;
mod heartbeats;
mod histories;
mod lanes;
mod membership;
mod reads;
mod recovery;
mod routing;
mod snapshots;
mod transfers;

use std::time::Duration;

use consensus::{
    Body, Header, MemberType, Message, NodeId, Packet, PartitionId, ReplicaId, Term, VotePhase,
};

use crate::harness::{Cluster, Config};

/// The only group of most scripts. `A` is its first leader.
const GROUP: PartitionId = PartitionId(0);
const A: NodeId = NodeId(1);
const B: NodeId = NodeId(2);
const C: NodeId = NodeId(3);
const D: NodeId = NodeId(4);
const E: NodeId = NodeId(5);
const F: NodeId = NodeId(6);

/// The default election timeout.
const TIMEOUT: Duration = Duration::from_secs(1);

fn settled(config: Config) -> Cluster {
    let mut cluster = Cluster::start(config);
    cluster.settle();
    cluster
}

/// One settled group, founded by the first few of `nodes`.
fn founded_by(founders: u64, nodes: u64) -> Cluster {
    settled(Config { founders, nodes, ..Config::default() })
}

/// One settled group with a voter on each of `count` nodes.
fn voters(count: u64) -> Cluster {
    founded_by(count, count)
}

/// The default settings of scripts, with this window for each link and this cache for all groups.
fn budgets(window_bytes: usize, cache_bytes: usize) -> consensus::Settings {
    consensus::Settings {
        window_bytes,
        lane_bytes: window_bytes,
        cache_bytes,
        ..Config::default().settings
    }
}

fn has_entries(message: &Message) -> bool {
    matches!(&message.body, Body::Append { entries, .. } if !entries.is_empty())
}

fn is_request_vote(message: &Message) -> bool {
    matches!(message.body, Body::RequestVote { .. })
}

impl Cluster {
    fn term(&self, node: NodeId) -> Term {
        self.status(node, GROUP).view.term
    }

    fn leads(&self, node: NodeId) -> bool {
        self.try_status(node, GROUP).is_some_and(|status| status.view.leader == Some(node))
    }

    fn members(&self, node: NodeId) -> Vec<(NodeId, MemberType)> {
        let membership = self.status(node, GROUP).view.membership;
        membership.members().iter().map(|member| (member.node, member.kind)).collect()
    }

    #[track_caller]
    fn await_leader_other_than(&mut self, old: NodeId) -> NodeId {
        self.run_until(|cluster| cluster.leader(GROUP).is_some_and(|leader| leader != old));
        self.leader(GROUP).expect("there is a leader")
    }

    #[track_caller]
    fn write_many(&mut self, count: usize) {
        (0..count).for_each(|_| self.write(GROUP));
    }

    #[track_caller]
    fn heal_and_settle(&mut self) {
        self.heal();
        self.settle();
    }

    /// Puts a founder in a later term, as a lost election would have.
    fn raise_term(&mut self, node: NodeId, term: Term) {
        let body = Body::VoteReply { phase: VotePhase::PreVote, granted: false };
        self.deliver(A, node, self.between_founders(term, body));
    }

    /// A made-up message from one founder of [`GROUP`] to another.
    fn between_founders(&self, term: Term, body: Body) -> Packet {
        let (from, to) = (ReplicaId::FOUNDER, ReplicaId::FOUNDER);
        let header =
            Header { group: GROUP, fingerprint: self.fingerprint(A, GROUP), from, to, term };
        Packet::Group(Message { header, body })
    }
}
