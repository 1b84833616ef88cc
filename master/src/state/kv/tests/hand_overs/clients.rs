//! The load of the simulation. A client routes by the table that it was given, however old that is by now.

use fastrand::Rng;
use raftstore::RequestId;
use uuid::Uuid;

use super::post::{Content, Post};
use super::*;

/// Each of these letters starts a key, a lock, a sequence, an account, and the marks of batches.
pub(super) const LETTERS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

const HOUR: Duration = Duration::from_secs(3600);

pub(super) fn owner(table: &RouteTable, name: &str) -> (PartitionId, Region) {
    let slot = table.layout.slot_of(name, table.partitions.len() as u32);
    (table.partitions[slot as usize], table.region(slot))
}

/// A random command on one name.
pub(super) fn plain(random: &mut Rng, table: &RouteTable) -> Content {
    let (name, owner_name) =
        (LETTERS[random.usize(..LETTERS.len())], ["ann", "bob"][random.usize(..2)]);
    let (value, one) =
        (random.u64(..).to_le_bytes(), |it| Action::Batch(batch(Mode::Separate, vec![it])));
    let action = match random.u8(..10) {
        0..3 => one(Operation::put(name, Condition::Always, &value, random.bool().then_some(HOUR))),
        3 => one(Operation::Touch(name, Condition::Always, HOUR)),
        4..6 => one(Operation::Delete(name, Condition::Always)),
        6 => Action::Acquire { name, owner: owner_name, lease: HOUR },
        7 => Action::Release { name, owner: owner_name },
        _ => Action::Advance { name, count: 1 },
    };
    Content::Command(owner(table, name).0, Write::encode(action), None)
}

/// A batch with an idempotency key, which adds 1 to a mark of its own under each of two letters.
#[derive(Clone, Debug)]
pub(super) struct Marking {
    pub(super) number: usize,
    pub(super) marks: [String; 2],
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// It is a single put's kind of command, and sets only the first mark.
    Single,
    Separate,
    Atomic,
}

impl Marking {
    pub(super) fn random(random: &mut Rng, number: usize) -> Self {
        let marks = [0, 1]
            .map(|side| format!("{}/{number}/{side}", LETTERS[random.usize(..LETTERS.len())]));
        Self {
            number,
            marks,
            kind: [Kind::Single, Kind::Separate, Kind::Atomic][random.usize(..3)],
        }
    }

    /// Sends the batch once, and returns the outcomes that it gets.
    pub(super) async fn send(
        &self,
        post: &Post,
        table: &RouteTable,
        random: Uuid,
    ) -> [Option<Outcome>; 2] {
        let id = RequestId::from(self.number as u128);
        let (request, mut outcomes) = (Some(KeyedRequest { id, hash: id.0 }), [None, None]);
        let mut shares = self.shares(table);
        if self.kind == Kind::Atomic && shares.len() > 1 {
            let parts =
                shares.into_iter().map(|(partition, it)| Part { partition, work: Work::Batch(it) });
            let (age, patience) = (Age { began: Timestamp(0), random }, Duration::ZERO);
            let transaction = Transaction { age, parts: parts.collect(), request, patience };
            let Ok(Verdict::Committed(_, parts)) = transaction.run(post).await else {
                return outcomes;
            };
            return [0, 1].map(|place| Some(parts[place][0].clone()));
        }
        while let Some((partition, share)) = shares.pop() {
            let places = share.places.clone();
            let action = if self.kind == Kind::Single {
                Action::Batch(share.batch)
            } else {
                Action::Share(share, request)
            };
            match post.mail(Content::Command(partition, Write::encode(action), Some(id))).await {
                Ok(Reply::Outcomes(got)) => {
                    places.iter().zip(got).for_each(|(&at, it)| outcomes[at as usize] = Some(it))
                }
                Ok(Reply::WrongRoute | Reply::Blocked) | Err(_) => {}
                Ok(other) => panic!("{self:?} got {other:?}"),
            }
        }
        outcomes
    }

    fn shares(&self, table: &RouteTable) -> Vec<(PartitionId, Share<'_>)> {
        let mode = if self.kind == Kind::Atomic { Mode::Atomic } else { Mode::Separate };
        let mut shares = Vec::<(PartitionId, Share)>::new();
        for (mark, place) in self.marks.iter().zip(0..if self.kind == Kind::Single { 1 } else { 2 })
        {
            let (partition, region) = owner(table, mark);
            if shares.last().is_none_or(|(last, _)| *last != partition) {
                shares.push((
                    partition,
                    Share { region, places: vec![], batch: batch(mode, vec![]) },
                ));
            }
            let (_, share) = shares.last_mut().unwrap();
            share.places.push(place);
            share.batch.operations.push(Operation::Increment(mark, Condition::Always, 1));
        }
        shares
    }
}
