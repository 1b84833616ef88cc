//! `check_machine` passes sound state machines, and names the flaw of each unsound one.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::ledger::{Kind, Ledger, Probe};
use crate::testkit::{Flaw, check_machine};
use crate::{BoxError, Bytes, Command, Index, ReceiptChange, Snapshot, StateMachine};

/// A way in which [`Toggles`] breaks the state machine's contract.
#[derive(Clone, Copy, PartialEq)]
enum Defect {
    None,
    Fails,
    CountsGlobally,
    SkipsReplies,
    RepliesAfterTheBatch,
    LosesState,
    MergesOnRestore,
    SharesItsView,
}

/// A state machine that holds a set of bytes. Each command adds or removes one byte.
struct Toggles(Arc<Mutex<BTreeSet<u8>>>, Defect);

impl StateMachine for Toggles {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        let (mut set, byte) = (self.0.lock(), command.data()[0]);
        if !set.remove(&byte) {
            set.insert(byte);
        }
        match self.1 {
            Defect::Fails => Err("no".into()),
            Defect::CountsGlobally => Ok(CALLS.fetch_add(1, Relaxed).to_string().into()),
            _ => Ok(set.len().to_string().into()),
        }
    }

    fn apply_batch(&mut self, batch: &[Command], replies: &mut Vec<Bytes>) -> Result<(), BoxError> {
        for command in batch {
            replies.push(self.apply(command)?);
        }
        match self.1 {
            Defect::SkipsReplies => replies.truncate(1),
            Defect::RepliesAfterTheBatch => replies.fill(self.0.lock().len().to_string().into()),
            _ => {}
        }
        Ok(())
    }

    fn query(&self, _: &[u8]) -> Result<Bytes, BoxError> {
        Ok(self.0.lock().iter().copied().collect())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        let (set, bytes) = (Arc::clone(&self.0), self.query(&[])?);
        Ok(match self.1 {
            Defect::LosesState => bytes.slice(..bytes.len().min(2)).into(),
            Defect::SharesItsView => {
                Snapshot::stream(move |out| out.write_all(&Vec::from_iter(set.lock().clone())))
            }
            _ => bytes.into(),
        })
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        let (mut set, mut bytes) = (self.0.lock(), Vec::new());
        if self.1 != Defect::MergesOnRestore {
            set.clear();
        }
        snapshot.read_to_end(&mut bytes)?;
        set.extend(bytes);
        Ok(())
    }
}

#[test]
fn each_flaw_of_a_machine_in_memory_is_named() {
    let check = |defect| {
        let open = |_: &Path| Ok(Toggles(Arc::default(), defect));
        check_machine(open, &[b"a", b"b", b"c", b"a", b"d"], &[b""])
    };
    check(Defect::None).unwrap();
    assert!(matches!(check(Defect::Fails), Err(Flaw::Failed(_))));
    assert!(matches!(check(Defect::CountsGlobally), Err(Flaw::NotDeterministic(_))));
    for defect in [Defect::SkipsReplies, Defect::RepliesAfterTheBatch] {
        assert!(matches!(check(defect), Err(Flaw::DependsOnBatches(_))));
    }
    assert!(matches!(check(Defect::MergesOnRestore), Err(Flaw::BadRoundTrip(_))));
    assert!(matches!(check(Defect::SharesItsView), Err(Flaw::NotFrozen(_))));
    assert_eq!(
        check(Defect::LosesState).unwrap_err().to_string(),
        "the state machine does not survive a snapshot and a restore: after 3 commands, \
         queries[0] gave b\"ab\", not b\"abc\""
    );
}

/// A way in which [`DefectiveLedger`] breaks the contract of an on-disk state machine.
#[derive(Clone, Copy, PartialEq)]
enum StorageDefect {
    None,
    KeepsOldReceipts,
    StoresDataEarly,
    IgnoresDestroy,
}

/// A ledger on disk that breaks one rule of storage.
struct DefectiveLedger(Ledger, Arc<Probe>, StorageDefect);

impl StateMachine for DefectiveLedger {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        if self.2 == StorageDefect::StoresDataEarly {
            self.1.record().stored.numbers.push(0);
        }
        self.0.apply(command)
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        self.0.snapshot()
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.0.restore(snapshot)
    }

    fn durable_index(&self) -> Option<Index> {
        self.0.durable_index()
    }

    fn stage(&mut self, index: Index, receipts: &[ReceiptChange]) -> Result<(), BoxError> {
        let mut receipts = receipts.to_vec();
        if self.2 == StorageDefect::KeepsOldReceipts {
            receipts.retain(|change| matches!(change, ReceiptChange::Put(..)));
        }
        self.0.stage(index, &receipts)
    }

    fn receipts(&mut self) -> Result<Vec<Bytes>, BoxError> {
        self.0.receipts()
    }

    fn flush(&mut self) -> Result<(), BoxError> {
        self.0.flush()
    }

    fn destroy(&mut self) -> Result<(), BoxError> {
        match self.2 {
            StorageDefect::IgnoresDestroy => self.0.flush(),
            _ => self.0.destroy(),
        }
    }
}

#[test]
fn each_flaw_of_a_machine_on_disk_is_named() {
    let check = |defect, commands: &[&[u8]]| {
        let disks = Mutex::new(BTreeMap::<_, Arc<Probe>>::new());
        let open = |folder: &Path| {
            let probe = Arc::clone(disks.lock().entry(folder.to_owned()).or_default());
            let ledger = Ledger::open(Kind::OnDisk, 0, Arc::clone(&probe));
            Ok(DefectiveLedger(ledger, probe, defect))
        };
        check_machine(open, commands, &[])
    };
    let commands = [&b"12345678"[..]; 5];
    check(StorageDefect::None, &commands).unwrap();
    check(StorageDefect::None, &[]).unwrap();
    for defect in [
        StorageDefect::KeepsOldReceipts,
        StorageDefect::StoresDataEarly,
        StorageDefect::IgnoresDestroy,
    ] {
        let checked = check(defect, &commands);
        assert!(matches!(checked, Err(Flaw::BadStorage(_))), "{checked:?}");
    }
}
