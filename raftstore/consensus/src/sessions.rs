//! Sessions, whose commands apply once, in order and without holes (thesis §6.3).
//!
//! A client numbers the commands of its session, and each replica remembers the last number that it has
//! applied. It applies only the next one. An earlier number is a repeat, and a later one has overtaken a
//! command that was lost, so the client sends both again.
//!
//! Which sessions exist and how far each has come is replicated state, so the limits here are constants.
//! The replies are only a cache. Every replica that applies a command keeps its reply until the client
//! has it, so a new leader can answer a repeat. A replica that has lost a reply says so.
//!
//! A session ends by silence only at a tick, and a new leader's first tick renews them all, since no
//! client could be heard while there was no leader.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;

use crate::{Elapsed, Sequence, SessionId, Term};

/// The most sessions that a partition has at once.
const MAX_SESSIONS: usize = 65_536;
/// The most that a session's cached replies weigh.
const MAX_REPLY_BYTES: usize = 32 << 20;
/// What a cached reply weighs besides its bytes.
const REPLY_OVERHEAD_BYTES: usize = 32;

/// What a replica stores of one session.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionRecord {
    /// The session.
    pub id: SessionId,
    /// How many milliseconds of silence end the session.
    pub timeout_ms: u64,
    /// The term and the partition clock of the entry that last renewed the session.
    pub heard: (Term, Elapsed),
    /// The last command that has been applied.
    pub applied: Sequence,
    /// Replies that the client may lack. They are consecutive, and the last is that to `applied`.
    pub replies: VecDeque<Bytes>,
}

impl SessionRecord {
    /// When a tick is to end the session. The time is rounded up, so that one tick ends many.
    fn expiry(&self) -> Elapsed {
        Elapsed((self.heard.1.0 + self.timeout_ms + 1).next_multiple_of(self.timeout_ms / 8 + 1))
    }
}

/// What to do with a committed command of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Apply the command, and then [`record`](SessionTable::record) its reply.
    Next,
    /// Skip the command: it has been applied.
    Repeat,
    /// Skip the command: one before it is missing.
    Early,
    /// Skip the command: its session has ended.
    Ended,
}

#[derive(Debug)]
struct Session {
    record: SessionRecord,
    /// The last command that has been admitted. A batch is admitted before it is applied, and may be
    /// stored in parts, so the record's own count moves only with each reply.
    admitted: Sequence,
    reply_bytes: usize,
    is_changed: bool,
}

impl Session {
    fn new(record: SessionRecord) -> Self {
        let reply_bytes = record.replies.iter().map(weight).sum();
        Self { admitted: record.applied, record, reply_bytes, is_changed: false }
    }

    fn note_change(&mut self, changed: &mut Vec<SessionId>) {
        if !std::mem::replace(&mut self.is_changed, true) {
            changed.push(self.record.id);
        }
    }

    /// Drops the oldest replies, until at most `count` are left and they are within their limit.
    fn keep_replies(&mut self, count: u64) {
        let replies = &mut self.record.replies;
        while (replies.len() as u64 > count || self.reply_bytes > MAX_REPLY_BYTES)
            && let Some(reply) = replies.pop_front()
        {
            self.reply_bytes -= weight(&reply);
        }
    }

    /// The record, with as many of the newest replies as weigh `bytes`.
    fn record(&self, mut bytes: usize) -> SessionRecord {
        let SessionRecord { id, timeout_ms, heard, applied, ref replies } = self.record;
        let fits = |reply: &&Bytes| bytes.checked_sub(weight(reply)).map(|it| bytes = it).is_some();
        let first = replies.len() - replies.iter().rev().take_while(fits).count();
        let replies = replies.range(first..).cloned().collect();
        SessionRecord { id, timeout_ms, heard, applied, replies }
    }
}

fn weight(reply: &Bytes) -> usize {
    REPLY_OVERHEAD_BYTES + reply.len()
}

/// The sessions of one replica.
#[derive(Debug, Default)]
pub struct SessionTable {
    sessions: BTreeMap<SessionId, Session>,
    /// The sessions that have changed or ended since their records were last taken.
    changed: Vec<SessionId>,
    /// No session expires before this.
    wake: Option<Elapsed>,
}

impl SessionTable {
    /// Whether the table has no session.
    pub fn is_empty(&self) -> bool {
        self.sessions.is_empty()
    }

    /// Starts a session in an entry with this term and clock. Returns false if the table is full.
    pub fn open(&mut self, id: SessionId, timeout_ms: u64, heard: (Term, Elapsed)) -> bool {
        let has_room = self.sessions.len() < MAX_SESSIONS;
        if has_room {
            let (applied, replies) = Default::default();
            self.insert(SessionRecord { id, timeout_ms, heard, applied, replies });
            self.renew(id, heard, applied);
        }
        has_room
    }

    /// Notes that the client is alive, and has the replies up to `answered`. Returns false if the session
    /// has ended.
    pub fn renew(&mut self, id: SessionId, heard: (Term, Elapsed), answered: Sequence) -> bool {
        self.hear(id, heard, answered).is_some()
    }

    /// Renews the session, and decides what to do with its command `sequence`.
    #[inline]
    pub fn admit(
        &mut self,
        id: SessionId,
        heard: (Term, Elapsed),
        answered: Sequence,
        sequence: Sequence,
    ) -> Turn {
        match self.hear(id, heard, answered) {
            None => Turn::Ended,
            Some(session) if sequence <= session.admitted => Turn::Repeat,
            Some(session) if sequence.0 > session.admitted.0 + 1 => Turn::Early,
            Some(session) => {
                session.admitted = sequence;
                Turn::Next
            }
        }
    }

    /// Records the reply to the session's oldest command that was admitted and had none.
    #[inline]
    pub fn record(&mut self, id: SessionId, reply: &Bytes) {
        let session = self.sessions.get_mut(&id).expect("a session ends only between batches");
        session.record.applied.0 += 1;
        session.record.replies.push_back(reply.clone());
        session.reply_bytes += weight(reply);
        session.keep_replies(u64::MAX);
        session.note_change(&mut self.changed);
    }

    /// The reply to a command that has been applied, if this replica still has it.
    pub fn reply(&self, id: SessionId, sequence: Sequence) -> Option<Bytes> {
        let SessionRecord { applied, replies, .. } = &self.sessions.get(&id)?.record;
        replies.iter().nth_back(applied.0.checked_sub(sequence.0)? as usize).cloned()
    }

    /// Ends a session. Returns false if it had ended already.
    pub fn close(&mut self, id: SessionId) -> bool {
        self.sessions.remove(&id).map(|mut it| it.note_change(&mut self.changed)).is_some()
    }

    /// Applies a tick, and returns the sessions that it has ended, in order.
    pub fn tick(&mut self, now: (Term, Elapsed)) -> Vec<SessionId> {
        let mut ended = Vec::new();
        self.sessions.retain(|&id, session| {
            let is_renewed = session.record.heard.0 < now.0;
            let has_ended = !is_renewed && session.record.expiry() <= now.1;
            if is_renewed || has_ended {
                session.record.heard = now;
                session.note_change(&mut self.changed);
            }
            ended.extend(has_ended.then_some(id));
            !has_ended
        });
        self.wake = self.sessions.values().map(|session| session.record.expiry()).min();
        ended
    }

    /// The reading of the partition clock at which a tick is next needed, if there are sessions.
    pub fn next_wake(&self) -> Option<Elapsed> {
        self.wake.filter(|_| !self.is_empty())
    }

    /// Yields each session that has changed since the last call. One that has not ended comes with its
    /// record, which has as many of the newest replies as weigh `reply_bytes`.
    pub fn take_changes(
        &mut self,
        reply_bytes: usize,
    ) -> impl Iterator<Item = (SessionId, Option<SessionRecord>)> {
        let sessions = &mut self.sessions;
        self.changed.drain(..).map(move |id| {
            let record = sessions.get_mut(&id).map(|session| {
                session.is_changed = false;
                session.record(reply_bytes)
            });
            (id, record)
        })
    }

    /// Every session's record, with all its replies.
    pub fn records(&self) -> impl Iterator<Item = &SessionRecord> {
        self.sessions.values().map(|session| &session.record)
    }

    /// Adds a session that was stored.
    pub fn insert(&mut self, record: SessionRecord) {
        self.wake = self.next_wake().into_iter().chain([record.expiry()]).min();
        self.sessions.insert(record.id, Session::new(record));
    }

    #[inline]
    fn hear(
        &mut self,
        id: SessionId,
        heard: (Term, Elapsed),
        answered: Sequence,
    ) -> Option<&mut Session> {
        let session = self.sessions.get_mut(&id)?;
        session.record.heard = heard;
        session.keep_replies(session.record.applied.0.saturating_sub(answered.0));
        session.note_change(&mut self.changed);
        Some(session)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: SessionId = SessionId(5);
    const START: (Term, Elapsed) = (Term(2), Elapsed(100));

    fn opened() -> SessionTable {
        let mut table = SessionTable::default();
        assert!(table.open(ID, 1000, START));
        table
    }

    fn admit(table: &mut SessionTable, sequence: u64) -> Turn {
        table.admit(ID, START, Sequence(0), Sequence(sequence))
    }

    #[test]
    fn only_the_next_command_is_admitted() {
        let mut table = opened();
        let turns = [2, 1, 1, 3, 2, 3].map(|sequence| admit(&mut table, sequence));
        use Turn::{Early, Next, Repeat};
        assert_eq!(turns, [Early, Next, Repeat, Early, Next, Next]);
        assert!(table.close(ID) && !table.close(ID));
        assert_eq!(admit(&mut table, 4), Turn::Ended);
    }

    #[test]
    fn a_record_counts_only_the_commands_that_have_been_applied() {
        let mut table = opened();
        (1..=3).for_each(|sequence| _ = admit(&mut table, sequence));
        table.record(ID, &"one".into());
        table.record(ID, &"two".into());
        let (_, record) = table.take_changes(weight(&"two".into())).next().unwrap();

        let mut reopened = SessionTable::default();
        reopened.insert(record.unwrap());
        assert_eq!([2, 3].map(|it| admit(&mut reopened, it)), [Turn::Repeat, Turn::Next]);
        assert_eq!([1, 2].map(|it| reopened.reply(ID, Sequence(it))), [None, Some("two".into())]);
    }

    #[test]
    fn a_reply_is_kept_until_the_client_has_it() {
        let mut table = opened();
        for (sequence, reply) in [(1, "one"), (2, "two")] {
            admit(&mut table, sequence);
            table.record(ID, &reply.into());
        }
        assert_eq!(table.reply(ID, Sequence(1)), Some("one".into()));
        table.renew(ID, START, Sequence(1));
        assert_eq!([1, 2].map(|it| table.reply(ID, Sequence(it))), [None, Some("two".into())]);
    }

    #[test]
    fn silence_ends_a_session_but_the_time_with_no_leader_does_not_count() {
        let mut table = opened();
        assert_eq!(table.tick((Term(2), Elapsed(1100))), []);
        assert_eq!(table.tick((Term(3), Elapsed(50_000))), []);
        assert_eq!(table.tick((Term(3), Elapsed(51_000))), []);
        assert_eq!(table.tick((Term(3), table.next_wake().unwrap())), [ID]);
        assert_eq!(table.take_changes(0).collect::<Vec<_>>(), [(ID, None)]);
        assert_eq!(table.next_wake(), None);
    }

    #[test]
    fn a_full_table_opens_no_session() {
        let mut table = SessionTable::default();
        let opened = (1..).take_while(|&id| table.open(SessionId(id), 1000, START)).count();
        assert_eq!(opened, MAX_SESSIONS);
    }
}
