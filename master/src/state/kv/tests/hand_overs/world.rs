//! The partitions and the metadata of the simulation, with a model of what the names must hold.

use std::collections::BTreeSet;

use raftstore::{Bytes, Error, RequestId};

use super::super::super::memory::Memory;
use super::clients::{LETTERS, owner};
use super::post::Content;
use super::watcher::Writes;
use super::*;
use crate::state::metadata::HandOver;

/// What the metadata has of the volume.
#[derive(Clone)]
pub(super) struct Metadata {
    pub(super) table: RouteTable,
    pub(super) hand_overs: Vec<HandOver>,
}

impl Metadata {
    pub(super) fn partitions(&self) -> BTreeSet<PartitionId> {
        self.table
            .partitions
            .iter()
            .copied()
            .chain(self.hand_overs.iter().map(HandOver::spare))
            .collect()
    }
}

/// What one of the [`LETTERS`] names.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Held {
    key: Option<(Version, Bytes)>,
    expires: bool,
    lock: Option<(String, Version)>,
}

pub(super) struct World {
    pub(super) scheme: Scheme,
    pub(super) metadata: Metadata,
    pub(super) machines: BTreeMap<PartitionId, KeyValueFsm>,
    pub(super) model: BTreeMap<&'static str, Held>,
    /// The last id of each sequence, and the highest version or token under each name.
    numbers: BTreeMap<String, (u64, u64)>,
    /// Counts entries, and gives ids that only grow.
    pub(super) clock: u64,
    /// The values that each name's key has had, with `None` for a deletion.
    pub(super) writes: Writes,
    has_recovered: bool,
}

/// The volume starts with the partitions 0 and 1.
fn first_layout(scheme: Scheme) -> Layout {
    if scheme == Scheme::Hash { Layout::Hash } else { Layout::Range(vec!["d".into()]) }
}

pub(super) fn open(scheme: Scheme, partition: PartitionId) -> KeyValueFsm {
    let first_region =
        (partition.0 < 2).then(|| first_layout(scheme).region(partition.0 as u32, 2));
    let place = ReplicaSpec {
        node: NodeId(1),
        partition,
        scheme,
        first_region,
        version_epoch: VersionEpoch(0),
    };
    KeyValueFsm::open(Box::new(Memory::new(Box::new(drop))), place, Default::default()).unwrap()
}

impl World {
    pub(super) fn new(scheme: Scheme) -> Self {
        let partitions = vec![PartitionId(0), PartitionId(1)];
        let machines = partitions.iter().map(|&id| (id, open(scheme, id))).collect();
        let metadata = Metadata {
            table: RouteTable { layout: first_layout(scheme), partitions },
            hand_overs: vec![],
        };
        let model = LETTERS.map(|name| (name, Held::default())).into();
        Self {
            scheme,
            metadata,
            machines,
            model,
            numbers: BTreeMap::new(),
            clock: 2,
            writes: Writes::new(),
            has_recovered: false,
        }
    }

    pub(super) fn ask(&self, partition: PartitionId, query: &Query) -> Reply {
        format::decode(&self.machines[&partition].query(&format::encode(query)).unwrap()).unwrap()
    }

    pub(super) fn snapshot(&self, partition: PartitionId) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.machines[&partition].frozen().write_to(&mut bytes).unwrap();
        bytes
    }

    pub(super) fn reopen(&mut self, partition: PartitionId, snapshot: &[u8]) {
        let mut machine = open(self.scheme, partition);
        machine.restore(&mut &snapshot[..]).unwrap();
        self.machines.insert(partition, machine);
    }

    /// Deletes the partitions that the metadata has no more.
    pub(super) fn prune(&mut self) {
        let known = self.metadata.partitions();
        self.machines.retain(|id, _| known.contains(id));
    }

    pub(super) fn deliver(&mut self, content: Content) -> Result<Reply, Error> {
        match content {
            Content::Command(to, ..) | Content::Query(to, _)
                if !self.machines.contains_key(&to) =>
            {
                Err(Error::Removed)
            }
            Content::Query(to, query) => Ok(self.ask(to, &format::decode(&query).unwrap())),
            Content::Command(to, command, id) => Ok(self.apply(to, command, id)),
            Content::Route(id) => {
                let Metadata { table, hand_overs } = &mut self.metadata;
                let found =
                    hand_overs.iter_mut().find(|it| it.transfer.id == id).ok_or(Error::Removed)?;
                if !std::mem::replace(&mut found.is_routed, true) {
                    *table = table.after(&found.transfer).unwrap();
                }
                Ok(Reply::Done)
            }
        }
    }

    fn apply(&mut self, to: PartitionId, data: Bytes, id: Option<RequestId>) -> Reply {
        self.clock += 1;
        // Each partition's clock has an offset of its own.
        let elapsed = Duration::from_millis(self.clock) + Duration::from_secs(to.0 % 7 * 1000);
        let mut command = Command::new(Index(self.clock), SystemTime::UNIX_EPOCH, data.clone())
            .with_elapsed(elapsed);
        command = id.map_or(command.clone(), |id| command.with_request_id(id));
        let reply = self.machines.get_mut(&to).unwrap().apply(&command).unwrap();
        let reply = format::decode(&reply).unwrap();
        self.learn(&format::decode::<Write>(&data).unwrap().action, &reply);
        reply
    }

    /// Updates the model by a command on one of its names, and checks that the numbers of that name grow.
    fn learn(&mut self, action: &Action, reply: &Reply) {
        let name = action.name().or_else(|| action.operations().first()?.key()).unwrap_or_default();
        let Some(held) = self.model.get_mut(name) else { return };
        let (last_id, highest) = self.numbers.entry(name.to_owned()).or_default();
        let mut note = |Version(number)| {
            assert!(std::mem::replace(highest, number) < number, "{name} repeats a number")
        };
        match (action.operations(), reply) {
            (
                [put @ (Operation::Put(_, _, value) | Operation::PutExpiring(_, _, value, _))],
                Reply::Outcomes(outcomes),
            ) => {
                let Outcome::Written(version) = outcomes[0] else { panic!("{outcomes:?}") };
                note(version);
                held.key = Some((version, Bytes::copy_from_slice(value)));
                held.expires = matches!(put, Operation::PutExpiring(..));
                self.writes
                    .entry(name.to_owned())
                    .or_default()
                    .push(Some(Bytes::copy_from_slice(value)));
            }
            ([Operation::Touch(..)], Reply::Outcomes(_)) => held.expires = held.key.is_some(),
            (_, Reply::Outcomes(_)) => {
                held.expires = false;
                held.key
                    .take()
                    .into_iter()
                    .for_each(|_| self.writes.entry(name.to_owned()).or_default().push(None));
            }
            (_, Reply::Held(Holder { owner, token, .. })) => {
                let old = held.lock.replace((owner.clone(), *token));
                old.is_none_or(|(_, old)| old != *token).then(|| note(*token));
            }
            (_, Reply::Done) => held.lock = None,
            (_, &Reply::Advanced(id)) => {
                let last = std::mem::replace(last_id, id);
                assert!(
                    id == last + 1 || (self.has_recovered && id > last),
                    "sequence {name} gives {id} after {last}"
                );
            }
            _ => {}
        }
    }

    /// What a partition says that a name holds, unless it does not serve that name.
    pub(super) fn served(&self, partition: PartitionId, name: &str) -> Option<Held> {
        let get = batch(Mode::Atomic, vec![Operation::Get(name, Condition::Always)]);
        let Reply::Outcomes(mut got) = self.ask(partition, &Query::Batch(get)) else { return None };
        let check = |left: Duration| {
            assert!((3500..=3600).contains(&left.as_secs()), "an hour has {left:?} left")
        };
        let (key, left) = match got.pop() {
            Some(Outcome::Found(version, value)) => (Some((version, value)), None),
            Some(Outcome::FoundExpiring(version, value, left)) => {
                (Some((version, value)), Some(left))
            }
            _ => (None, None),
        };
        let holder = if let Reply::Held(it) = self.ask(partition, &Query::Lock(name)) {
            Some(it)
        } else {
            None
        };
        holder.iter().map(|it| it.left).chain(left).for_each(check);
        Some(Held { key, expires: left.is_some(), lock: holder.map(|it| (it.owner, it.token)) })
    }

    /// Checks that no name is served twice, or with anything but its last write.
    pub(super) fn check_names(&self) {
        for (name, expected) in &self.model {
            let served = self.machines.keys().filter_map(|&id| self.served(id, name)).collect_vec();
            assert!(served.len() <= 1, "{name} has two owners");
            assert!(
                served.iter().all(|it| it == expected),
                "{name} is {served:?}, and not {expected:?}"
            );
        }
    }

    /// Checks that scans by the routes find just the model's keys, unless a partition refuses.
    pub(super) fn check_scan(&self) {
        let (span, direction, mut found) = (Span::new(None, None), Direction::Forward, Vec::new());
        let scan = Scan {
            span,
            direction,
            listing: Listing::Keys,
            max_items: 999,
            max_weight: u32::MAX,
            horizon: None,
        };
        for (slot, &id) in (0..).zip(&self.metadata.table.partitions) {
            let Reply::Page(page) =
                self.ask(id, &Query::Scan(self.metadata.table.region(slot), scan.clone()))
            else {
                return;
            };
            found.extend(page.items.into_iter().map(|item| item.key).filter(|key| key.len() == 1));
        }
        let expected =
            self.model.iter().filter(|(_, held)| held.key.is_some()).map(|(name, _)| *name);
        assert_eq!(found.iter().sorted().collect_vec(), expected.collect_vec(), "a scan");
    }

    /// What the owner by the routes says that a name holds.
    pub(super) fn routed(&self, name: &str) -> Held {
        self.served(owner(&self.metadata.table, name).0, name)
            .unwrap_or_else(|| panic!("nobody serves {name}"))
    }

    /// The number in a key, where an absent one is 0.
    pub(super) fn count(&self, key: &str) -> u8 {
        self.routed(key).key.map_or(0, |(_, digits)| digits[0] - b'0')
    }

    /// Takes what is there now as the truth.
    pub(super) fn accept_losses(&mut self) {
        (self.model, self.has_recovered) =
            (LETTERS.map(|name| (name, self.routed(name))).into(), true);
    }
}
