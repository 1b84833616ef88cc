//! What the library keeps beside a state machine. Most replicas need none of it, so a runner makes its
//! [`Extras`] only when something goes in.

use std::collections::BTreeMap;

use consensus::{Elapsed, Index, RequestTable, SessionTable};

use crate::api::{Error, ReceiptChange, StateMachine};
use crate::format::stored::{self, Records};
use crate::node::request::Responder;

/// How much of a session's newest replies an on-disk machine stores with each stage.
const STAGED_REPLY_BYTES: usize = 4 << 10;

/// The library's part of the replicated state, and those who wait for the replica.
#[derive(Default)]
pub(super) struct Extras {
    pub(super) requests: RequestTable,
    pub(super) sessions: SessionTable,
    pub(super) waiters: Waiters,
}

impl Extras {
    /// The replicated state, for a snapshot.
    pub(super) fn records(&self) -> Records {
        let receipts = self.requests.receipts().cloned().collect();
        Records { receipts, sessions: self.sessions.records().cloned().collect() }
    }

    /// Replaces the replicated state.
    pub(super) fn load(&mut self, Records { receipts, sessions }: Records) {
        (self.requests, self.sessions) = (receipts.into_iter().collect(), SessionTable::default());
        sessions.into_iter().for_each(|session| self.sessions.insert(session));
    }

    /// When a tick is next needed, to drop receipts or to end sessions.
    pub(super) fn next_wake(&self) -> Option<Elapsed> {
        self.requests.next_wake().into_iter().chain(self.sessions.next_wake()).min()
    }

    /// Takes the changes to the sessions. An on-disk machine is to store them, and gives its list.
    #[inline]
    pub(super) fn take_session_changes(&mut self, stored: Option<&mut Vec<ReceiptChange>>) {
        let Some(stored) = stored else {
            return self.sessions.take_changes(0).for_each(drop);
        };
        stored.extend(self.sessions.take_changes(STAGED_REPLY_BYTES).map(|(id, record)| {
            let key = stored::session_key(id);
            let put = |record| ReceiptChange::Put(key, stored::encode_session(&record).into());
            record.map_or(ReceiptChange::Delete(key), put)
        }));
    }
}

/// The callers that wait for the replica to apply an index.
#[derive(Default)]
pub(super) struct Waiters {
    by_index: BTreeMap<Index, Vec<Responder>>,
    /// How many more callers may come before those who have given up are swept out.
    until_sweep: usize,
}

impl Waiters {
    pub(super) fn insert(&mut self, index: Index, responder: Responder) {
        if self.until_sweep == 0 {
            self.by_index.retain(|_, waiting| {
                waiting.retain(|responder| !responder.is_abandoned());
                self.until_sweep += waiting.len();
                !waiting.is_empty()
            });
        } else {
            self.until_sweep -= 1;
        }
        self.by_index.entry(index).or_default().push(responder);
    }

    /// Answers those who wait for `applied` or an earlier index.
    #[inline]
    pub(super) fn release(&mut self, applied: Index, machine: &dyn StateMachine) {
        while let Some(first) = self.by_index.first_entry().filter(|it| *it.key() <= applied) {
            first.remove().into_iter().for_each(|responder| responder.show(applied, machine));
        }
    }

    /// Tells all that the replica has ended.
    pub(super) fn dismiss(&mut self, reason: &Error) {
        let waiting = std::mem::take(&mut self.by_index).into_values().flatten();
        waiting.for_each(|responder| responder.respond(Err(reason.clone())));
    }
}
