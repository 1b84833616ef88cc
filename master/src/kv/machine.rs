//! The state machine of a volume's partition: its keys, in the store.
//!
//! It acts only on keys that it owns, so a request that was routed by an old map changes nothing.

use std::io::{self, Read};

use raftstore::{
    BoxError, Bytes, Command, Index, Member, NodeId, ReceiptChange, Snapshot, StateMachine,
};
use serde::{Deserialize, Serialize};

use super::{Description, Query, Reply, RouteEpoch, Share, Version, VersionEpoch, Write};
use crate::format::{self, Format};
use crate::store::{Space, Table};

/// What is stored under a key.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct Record<'a> {
    version: Version,
    #[serde(with = "serde_bytes")]
    value: &'a [u8],
}

impl Format for Record<'_> {
    const NAME: &'static str = "record of a key";
    const VERSION: u8 = 1;
}

pub(crate) struct KeyValueFsm {
    space: Space,
    share: Share,
    route_epoch: RouteEpoch,
    version_epoch: VersionEpoch,
    /// This node and the members. Only a leader is asked for it.
    description: Description,
}

impl KeyValueFsm {
    /// Commands depend on `share` and `version_epoch`, so every replica must be given those that the
    /// partition was born with.
    pub(crate) fn new(
        space: Space,
        share: Share,
        version_epoch: VersionEpoch,
        node: NodeId,
        members: Vec<NodeId>,
    ) -> Self {
        let description = Description { leader: node, members };
        Self { space, share, route_epoch: RouteEpoch::FIRST, version_epoch, description }
    }

    fn owns(&self, epoch: RouteEpoch, key: &str) -> bool {
        epoch == self.route_epoch && self.share.owns(key)
    }

    fn write(&mut self, write: Write, index: Index) -> io::Result<Reply<'static>> {
        Ok(match write {
            Write::Put { epoch, key, .. } | Write::Delete { epoch, key }
                if !self.owns(epoch, key) =>
            {
                Reply::WrongRoute
            }
            Write::Put { key, value, .. } => match Version::new(self.version_epoch, index) {
                Some(version) => {
                    self.space.put(
                        Table::Keys,
                        key.as_bytes(),
                        format::encode(&Record { version, value }),
                    );
                    Reply::Written(version)
                }
                None => Reply::OutOfVersions,
            },
            Write::Delete { key, .. } => match self.space.get(Table::Keys, key.as_bytes())? {
                Some(_) => {
                    self.space.remove(Table::Keys, key.as_bytes());
                    Reply::Deleted
                }
                None => Reply::NoKey,
            },
        })
    }
}

impl StateMachine for KeyValueFsm {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        let reply = self.write(format::decode(command.data())?, command.index())?;
        Ok(format::encode(&reply).into())
    }

    fn query(&self, query: &[u8]) -> Result<Bytes, BoxError> {
        let stored;
        let reply = match format::decode(query)? {
            Query::Describe => Reply::Described(self.description.clone()),
            Query::Get { epoch, key } if !self.owns(epoch, key) => Reply::WrongRoute,
            Query::Get { key, .. } => {
                stored = self.space.get(Table::Keys, key.as_bytes())?;
                let record: Option<Record> = stored.as_deref().map(format::decode).transpose()?;
                record.map_or(Reply::NoKey, |record| Reply::Found(record.version, record.value))
            }
        };
        Ok(format::encode(&reply).into())
    }

    fn on_member_change(&mut self, members: &[Member]) {
        self.description.members = members.iter().map(|member| member.node).collect();
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.space.freeze())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.space.restore(snapshot)?;
        metrics::counter!("master_snapshots_restored_total", "machine" => "keys").increment(1);
        Ok(())
    }

    fn durable_index(&self) -> Option<Index> {
        Some(self.space.durable_index())
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        Ok(self.space.stage(index, receipts)?)
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        Ok(self.space.values(Table::Receipts)?)
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        Ok(self.space.flush()?)
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        Ok(self.space.destroy()?)
    }
}

#[cfg(test)]
mod tests {
    use raftstore::PartitionId;

    use super::*;
    use crate::kv::hash_slot;
    use crate::store::Store;

    #[test]
    fn the_record_is_pinned() {
        format::assert_pinned(Record { version: Version(9), value: b"vv" }, b"\x01\x09\x02vv");
    }

    #[test]
    fn a_key_of_another_partition_or_epoch_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let space = Space::open(&Store::open(folder.path()).unwrap(), PartitionId(2)).unwrap();
        let share = Share::Hash { slot: hash_slot("mine", 1000), slots: 1000 };
        let mut machine =
            KeyValueFsm::new(space, share, VersionEpoch(1), NodeId(1), vec![NodeId(1)]);

        let put = Write::Put { epoch: RouteEpoch::FIRST, key: "mine", value: b"kept" };
        assert_eq!(machine.write(put, Index(4)).unwrap(), Reply::Written(Version((1 << 45) + 4)));
        for (epoch, key) in [(RouteEpoch::FIRST, "theirs"), (RouteEpoch(2), "mine")] {
            for write in [Write::Put { epoch, key, value: b"" }, Write::Delete { epoch, key }] {
                assert_eq!(machine.write(write, Index(5)).unwrap(), Reply::WrongRoute);
            }
            let reply = machine.query(&format::encode(&Query::Get { epoch, key })).unwrap();
            assert_eq!(format::decode::<Reply>(&reply).unwrap(), Reply::WrongRoute);
        }
        let kept = format::encode(&Record { version: Version((1 << 45) + 4), value: b"kept" });
        assert_eq!(machine.space.values(Table::Keys).unwrap(), [kept]);
    }
}
