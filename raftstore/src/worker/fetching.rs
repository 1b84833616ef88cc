//! Reads entries that have left memory, on a blocking thread and many groups at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use consensus::host::Update;
use consensus::{Entry, Fetch, PartitionId, WorkerId};
use wal::{ReadError, Wal};

use crate::api::Error;
use crate::apply::Pool;
use crate::format::{entry, group};
use crate::node::Node;
use crate::node::input::{Control, Fetched, Input, Read, Report, Wanted};
use crate::node::replica::Replica;

const MAX_JOBS: usize = 2;
const FETCHES_PER_JOB: usize = 256;
/// A job ends when it has read this much.
const JOB_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Fetches {
    for_followers: VecDeque<Wanted>,
    for_apply: VecDeque<Wanted>,
    /// Those that the system had no descriptor or memory for, until the next tick.
    postponed: Vec<Wanted>,
    jobs: usize,
    /// One job may read for apply although the pool is behind, since stuck machines may be why.
    allowance: bool,
}

impl Fetches {
    pub(super) fn tick(&mut self) {
        self.allowance = true;
        for (replica, fetch) in std::mem::take(&mut self.postponed) {
            self.queue(&fetch).push_back((replica, fetch));
        }
    }

    pub(super) fn push(&mut self, replica: Arc<Replica>, fetch: Fetch) {
        self.queue(&fetch).push_back((replica, fetch));
    }

    /// Starts as many jobs as may run. Each answers `worker` with a [`Fetched`].
    pub(super) fn start(&mut self, node: &Arc<Node>, worker: WorkerId, pool: &Pool) {
        while self.jobs < MAX_JOBS && !(self.for_followers.is_empty() && self.for_apply.is_empty())
        {
            let mailbox = node.peers.mailboxes.get(worker).expect("each worker has a mailbox");
            let may_apply = !pool.is_behind() || std::mem::take(&mut self.allowance);
            let Self { for_followers, for_apply, .. } = self;
            let mut job: VecDeque<_> =
                for_followers.drain(..for_followers.len().min(FETCHES_PER_JOB / 2)).collect();
            if may_apply {
                job.extend(for_apply.drain(..for_apply.len().min(FETCHES_PER_JOB / 2)));
            }
            if job.is_empty() {
                return;
            }
            self.jobs += 1;
            let (owner, sender) = (Arc::clone(node), mailbox.sender.clone());
            node.runtime.spawn_blocking(move || {
                let (mut done, mut bytes) = (Vec::new(), 0);
                while bytes < JOB_BYTES
                    && let Some((replica, fetch)) = job.pop_front()
                {
                    let entries =
                        read(&owner.wal, replica.id, fetch, owner.config.consensus().append_bytes);
                    bytes += entries.iter().flatten().flatten().map(Entry::weight).sum::<usize>();
                    done.push(((replica, fetch), entries));
                }
                // A worker that has stopped wants no entries.
                _ = sender.send(Input::Control(Control::Fetched(Fetched { done, undone: job })));
            });
        }
    }

    /// A job has ended. Returns what there is to report to each replica.
    pub(super) fn finish(
        &mut self,
        Fetched { done, undone }: Fetched,
    ) -> Vec<(Arc<Replica>, Report)> {
        self.jobs -= 1;
        for (replica, fetch) in undone.into_iter().rev() {
            self.queue(&fetch).push_front((replica, fetch));
        }
        let mut reports = Vec::new();
        for ((replica, fetch), entries) in done {
            match entries {
                Ok(Some(entries)) => {
                    reports.push((replica, Report::Update(Update::Fetched(fetch, entries))))
                }
                Ok(None) if replica.is_running() => self.postponed.push((replica, fetch)),
                Ok(None) => {}
                Err(error) => reports.push((replica, Report::Failed(error))),
            }
        }
        reports
    }

    fn queue(&mut self, fetch: &Fetch) -> &mut VecDeque<Wanted> {
        if fetch.follower.is_some() { &mut self.for_followers } else { &mut self.for_apply }
    }
}

fn read(wal: &Wal, id: PartitionId, fetch: Fetch, max_bytes: usize) -> Read {
    match wal.read(group(id), wal::Index(fetch.from.0), wal::Index(fetch.through.0), max_bytes) {
        Ok(entries) => entries
            .into_iter()
            .map(entry::decode)
            .collect::<Result<_, _>>()
            .map(Some)
            .map_err(Error::failed),
        Err(ReadError::Unavailable) => Ok(Some(Vec::new())),
        Err(ReadError::Damaged(error)) if error.is_shortage() => Ok(None),
        Err(error) => Err(Error::failed(error)),
    }
}
