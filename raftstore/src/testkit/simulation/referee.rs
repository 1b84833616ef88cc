//! Drives a simulated replica's state machine, and compares all that it does with what the first machine
//! to reach the same index did.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry as Place;
use std::time::Duration;

use bytes::Bytes;
use consensus::{Entry, Index, NodeId, Payload, Position, SnapshotMeta};
use xxhash_rust::xxh3::xxh3_128;

use super::super::check::compare;
use crate::api::{BoxError, Command, Logged, Member, StateMachine, apply_some};

/// All that can be seen of a machine's state.
struct Sighting {
    answers: Vec<Option<Bytes>>,
    digest: Option<u128>,
    wake: Option<Duration>,
}

/// A node's state machine, with the last index that it has applied.
pub(super) struct Player {
    pub(super) node: NodeId,
    pub(super) machine: Box<dyn StateMachine>,
    pub(super) applied: Index,
}

/// The first reply to each command and the first sighting at each index, each with its node.
pub(super) struct Referee<'a> {
    queries: &'a [&'a [u8]],
    replies: BTreeMap<Index, (NodeId, Bytes)>,
    sightings: BTreeMap<Index, (NodeId, Sighting)>,
}

impl<'a> Referee<'a> {
    pub(super) fn new(queries: &'a [&'a [u8]]) -> Self {
        Self { queries, replies: BTreeMap::new(), sightings: BTreeMap::new() }
    }

    pub(super) fn commands(&self) -> u64 {
        self.replies.len() as u64
    }

    /// Applies the player's next entries, with consecutive commands in one batch, and stages them.
    pub(super) fn apply(
        &mut self,
        player: &mut Player,
        entries: Vec<Entry>,
    ) -> Result<(), BoxError> {
        let mut batch = Vec::new();
        for Entry { term, clock, payload } in entries {
            player.applied = player.applied + 1;
            let position = Position { term, index: player.applied };
            let command = |time, data: Bytes| {
                let span = 0..data.len();
                Command::logged(Logged { position, clock, time }, data, span)
            };
            if !matches!(payload, Payload::Command(_)) {
                self.apply_batch(player, &std::mem::take(&mut batch))?;
            }
            match payload {
                Payload::Command(logged) => batch.push(command(logged.time, logged.data)),
                Payload::Tick(time) => player.machine.on_tick(&command(time, Bytes::new()))?,
                Payload::Membership(members) if members.is_joint() => {}
                Payload::Membership(members) => {
                    player.machine.on_member_change(&Member::all(&members))
                }
            }
        }
        self.apply_batch(player, &batch)?;
        if player.machine.durable_index().is_some() {
            player.machine.stage(player.applied, &[])?;
        }
        self.look_at(player)
    }

    pub(super) fn restore(
        &mut self,
        player: &mut Player,
        meta: &SnapshotMeta,
        mut bytes: &[u8],
    ) -> Result<(), BoxError> {
        player.machine.restore(&mut bytes)?;
        player.applied = meta.position.index;
        if player.machine.durable_index().is_some() {
            player.machine.stage(player.applied, &[])?;
            player.machine.flush()?;
        }
        player.machine.on_member_change(&Member::all(&meta.membership));
        self.look_at(player).map_err(|cause| format!("after a restore, {cause}").into())
    }

    fn apply_batch(
        &mut self,
        player: &mut Player,
        mut commands: &[Command],
    ) -> Result<(), BoxError> {
        while !commands.is_empty() {
            let mut replies = Vec::new();
            apply_some(&mut *player.machine, commands, &mut replies)?;
            for (command, reply) in commands.iter().zip(&replies) {
                let index = command.index();
                let (first, expected) =
                    self.replies.entry(index).or_insert((player.node, reply.clone()));
                compare(Some(reply), Some(expected)).map_err(|difference| {
                    format!("the command at index {index} gave {difference} as on node {first}")
                })?;
            }
            commands = &commands[replies.len()..];
        }
        Ok(())
    }

    /// Compares the player's state with that of the first machine which was seen at the same index.
    pub(super) fn look_at(&mut self, player: &mut Player) -> Result<(), BoxError> {
        let Player { node, machine, applied } = player;
        let hash = |view: crate::api::Snapshot| {
            let mut bytes = Vec::new();
            view.write_to(&mut bytes).map(|()| xxh3_128(&bytes))
        };
        let seen = Sighting {
            answers: self.queries.iter().map(|query| machine.query(query).ok()).collect(),
            digest: machine.digest()?.map(hash).transpose()?,
            wake: machine.next_wake(),
        };
        let (first, expected) = match self.sightings.entry(*applied) {
            Place::Occupied(place) => place.into_mut(),
            Place::Vacant(place) => {
                place.insert((*node, seen));
                return Ok(());
            }
        };
        let differs = |what: String| format!("at index {applied} {what} as on node {first}").into();
        for (at, (answer, expected)) in seen.answers.iter().zip(&expected.answers).enumerate() {
            compare(answer.as_ref(), expected.as_ref())
                .map_err(|it| -> BoxError { differs(format!("queries[{at}] gave {it}")) })?;
        }
        if seen.wake != expected.wake {
            return Err(differs(format!(
                "the next wake is {:?}, not {:?}",
                seen.wake, expected.wake
            )));
        }
        if seen.digest != expected.digest {
            return Err(differs("the digest is not the same".to_owned()));
        }
        Ok(())
    }
}
