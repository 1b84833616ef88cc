//! Deals faults in rounds: up to three that overlap, and then the end of them all.
//!
//! Its choices follow from the seed alone. What they hit, such as a leader, depends on timing.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::thread::sleep;
use std::time::{Duration, Instant};

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use raftstore_api::Address;
use raftstore_api::partitions::{self, MoveReplica, WhichPartition, WhichReplica};

use crate::clients::{Clients, VOLUMES};
use crate::harness::{block_on, which_volume};
use crate::network::{Cut, HOSTS, Host, address};
use crate::nodes::Nodes;
use crate::requests::Caller;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    Kill,
    Freeze,
    /// Two sides that do not hear each other.
    FullPartition,
    /// One side hears the other, and is not heard.
    OneWayPartition,
    /// Some pairs of nodes do not hear each other, while others hear both.
    PartialPartition,
    PacketLoss,
    ReplicaMove,
    LeaderTransfer,
    PowerCut,
    /// A power cut of every node at once.
    Blackout,
}

impl Fault {
    pub(crate) const ALL: &[Self] = &[
        Self::Kill,
        Self::Freeze,
        Self::FullPartition,
        Self::OneWayPartition,
        Self::PartialPartition,
        Self::PacketLoss,
        Self::ReplicaMove,
        Self::LeaderTransfer,
        Self::PowerCut,
        Self::Blackout,
    ];
}

pub(crate) struct Nemesis<'a> {
    pub(crate) rng: Rng,
    pub(crate) started: Instant,
    pub(crate) nodes: &'a mut Nodes,
    pub(crate) clients: &'a Clients,
}

impl Nemesis<'_> {
    /// Goes on until the time is up, and each of the faults has taken effect.
    pub(crate) fn run(mut self, faults: &[Fault], duration: Duration) {
        let (mut deck, mut counts) = (Vec::new(), BTreeMap::<Fault, u32>::new());
        let mut overtime = 0..10 * faults.len();
        while self.started.elapsed() < duration || counts.len() < faults.len() {
            if deck.is_empty() {
                deck = faults.to_vec();
                if self.started.elapsed() >= duration {
                    deck.retain(|fault| !counts.contains_key(fault));
                    assert!(overtime.next().is_some(), "{deck:?} never took effect");
                }
                self.rng.shuffle(&mut deck);
            }
            let hand = deck.split_off(deck.len().saturating_sub(self.rng.usize(1..=3)));
            for fault in self.play(&hand) {
                *counts.entry(fault).or_default() += 1;
            }
        }
        self.clients.wait_for_a_write_through_every_node();
        let dropped = self.nodes.network.dropped_packets();
        println!("faults: {counts:?}\npackets dropped: {dropped}");
        assert!(dropped > 0, "the network's faults did nothing");
    }

    /// Deals one round of faults, ends them, and returns those that took effect.
    fn play(&mut self, hand: &[Fault]) -> Vec<Fault> {
        let mut dealt = Vec::new();
        for &fault in hand {
            dealt.extend(self.deal(fault).then_some(fault));
            self.pause(500);
        }
        // Now and then the faults last long enough for the cluster to give a node up and move its replicas.
        let longest_ms = if self.rng.u8(..8) == 0 { 12_000 } else { 4_000 };
        self.pause(longest_ms);

        self.note(format_args!("The end of"), hand);
        self.nodes.recover();
        self.clients.assert_running();
        // A third of the time, the next faults come while nodes are starting and catching up.
        if self.rng.u8(..3) != 0 {
            self.clients.wait_for_a_write_through_every_node();
        }
        self.pause(2_000);
        dealt
    }

    fn deal(&mut self, fault: Fault) -> bool {
        let mut hosts = HOSTS;
        self.rng.shuffle(&mut hosts);
        let (few, rest) = hosts.split_at([1, 1, 2, 2, 3][self.rng.usize(..5)]);
        let cuts = |from: &[Host], to: &[Host]| {
            iproduct!(from, to).map(|(&from, &to)| Cut { from, to }).collect_vec()
        };
        let both_ways =
            |one: &[Host], other: &[Host]| [cuts(one, other), cuts(other, one)].concat();
        match fault {
            Fault::Kill => self.strike(fault, few, Nodes::kill),
            Fault::Freeze => self.strike(fault, few, Nodes::freeze),
            Fault::PowerCut => self.strike(fault, few, Nodes::cut_power),
            Fault::Blackout => self.strike(fault, &HOSTS, Nodes::cut_power),
            Fault::FullPartition => self.sever(fault, &both_ways(few, rest), 100),
            Fault::OneWayPartition if self.rng.bool() => self.sever(fault, &cuts(few, rest), 100),
            Fault::OneWayPartition => self.sever(fault, &cuts(rest, few), 100),
            Fault::PartialPartition => self.sever(fault, &both_ways(few, &rest[1..]), 100),
            Fault::PacketLoss => {
                let percent = self.rng.u8(5..=50);
                self.sever(fault, &both_ways(few, rest), percent)
            }
            Fault::ReplicaMove | Fault::LeaderTransfer => self.steer(fault, &hosts),
        }
    }

    fn strike(&mut self, fault: Fault, hosts: &[Host], hit: fn(&mut Nodes, &[Host])) -> bool {
        self.note(fault, hosts);
        let has_victim = hosts.iter().any(|&host| self.nodes.is_up(host));
        hit(self.nodes, hosts);
        has_victim
    }

    fn sever(&self, fault: Fault, cuts: &[Cut], percent: u8) -> bool {
        let links = cuts.iter().map(|cut| format!("{}>{}", cut.from, cut.to)).join(" ");
        self.note(fault, format_args!("{percent}% of {links}"));
        self.nodes.network.drop_packets(cuts, percent);
        true
    }

    /// Asks for a change to one partition, with the first hosts that suit. It may well be refused.
    fn steer(&mut self, fault: Fault, hosts: &[Host]) -> bool {
        let (volume, choice) = (VOLUMES[self.rng.usize(..VOLUMES.len())], self.rng.usize(..));
        let ask = || {
            let caller = Caller::new(*hosts.iter().find(|&&host| self.nodes.is_up(host))?);
            let ranges = block_on(caller.client.call(partitions::RANGES, &which_volume(volume)))
                .ok()?
                .ranges;
            let id = ranges[choice % ranges.len()].id;
            let partition =
                block_on(caller.client.call(partitions::GET, &WhichPartition { id, name: None }))
                    .ok()?;
            let hosts = hosts.iter().map(|&host| address(host).parse::<Address>().unwrap());
            let (members, others): (Vec<_>, Vec<_>) =
                hosts.partition(|host| partition.hosts.contains(&host.to_string()));
            if fault == Fault::ReplicaMove {
                let request = MoveReplica {
                    id,
                    addr: members.first()?.clone(),
                    to_addr: Some(others.first()?.clone()),
                };
                block_on(caller.client.call(partitions::MOVE, &request))
                    .ok()
                    .map(|_| format!("{request:?}"))
            } else {
                let addr =
                    members.into_iter().find(|member| member.as_str() != partition.leader_addr)?;
                let request = WhichReplica { id, addr };
                block_on(caller.client.call(partitions::CHANGE_LEADER, &request))
                    .ok()
                    .map(|_| format!("{request:?}"))
            }
        };
        let accepted = ask();
        self.note(fault, &accepted);
        accepted.is_some()
    }

    fn pause(&mut self, longest_ms: u64) {
        sleep(Duration::from_millis(self.rng.u64(..longest_ms)));
    }

    fn note(&self, what: impl Debug, detail: impl Debug) {
        println!("{:9.3} s  {what:?} {detail:?}", self.started.elapsed().as_secs_f64());
    }
}
