//! Checks that an on-disk state machine's store belongs to the replica that opens it.
//!
//! The store of another partition, or of another node's replica, would pass for this replica's state if
//! its index happened to lie within the log. So the library keeps an *owner mark* among the machine's
//! receipts, which names the partition and the node's disk. It checks the mark before it uses or
//! destroys the store.

use consensus::RequestId;

use super::Runner;
use crate::api::{BoxError, ReceiptChange};
use crate::format::stored::{self, Owner, Records};
use crate::node::replica::Replica;

/// The request id that the mark is stored under. Users' request ids are counters or random, so in
/// practice they are never this one.
const MARK_ID: RequestId = RequestId(*b"\xffraftstore owner");

fn owner(replica: &Replica) -> Owner {
    Owner { partition: replica.id, disk: replica.node.identity.disk() }
}

/// The change that stores this replica's mark among the receipts.
pub(super) fn owner_mark(replica: &Replica) -> ReceiptChange {
    ReceiptChange::Put(MARK_ID, stored::encode_owner(owner(replica)).into())
}

impl Runner {
    /// Loads the library's records from a store that holds data, and refuses a store that belongs to
    /// another replica. A store of format version 1 has no mark, and gets one with its next stage.
    pub(super) fn load_receipts(&mut self, replica: &Replica) -> Result<(), BoxError> {
        let mut records = Records::default();
        for bytes in self.machine.receipts()? {
            match records.add(&bytes)? {
                None => {}
                Some(found) if found == owner(replica) => self.is_marked = true,
                Some(Owner { partition, .. }) => {
                    let whose =
                        if partition == replica.id { "another data folder's" } else { "the" };
                    let holds = format!("{whose} replica of partition {partition}");
                    return Err(format!("the state machine holds the store of {holds}").into());
                }
            }
        }
        self.load_records(records);
        Ok(())
    }

    /// Drops the library's records and, for an on-disk machine, all that it has stored.
    pub(super) fn destroy(&mut self) -> Result<(), BoxError> {
        (self.extras, self.is_marked) = (None, false);
        if self.on_disk { self.machine.destroy() } else { Ok(()) }
    }
}
