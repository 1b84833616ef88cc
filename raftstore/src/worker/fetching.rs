//! Reads entries back from the log when they have left memory, for a follower that lags or for a state
//! machine that has fallen behind.
//!
//! A worker must not block, so it gathers the reads of many groups into a job for a blocking thread.
//! The result comes back through the worker's mailbox.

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

/// The most jobs that one worker has running at once.
const MAX_JOBS: usize = 2;
/// The most reads in one job. Up to half are for followers, and up to half for state machines.
const FETCHES_PER_JOB: usize = 256;
/// A job ends once it has read this many bytes, and hands back the reads that are left.
const JOB_BYTES: usize = 4 << 20;

/// The reads that wait for a job, and the count of running jobs.
#[derive(Default)]
pub(super) struct Fetches {
    for_followers: VecDeque<Wanted>,
    for_apply: VecDeque<Wanted>,
    /// Reads that failed because the system was short of descriptors or memory. The next tick queues
    /// them again.
    postponed: Vec<Wanted>,
    jobs: usize,
    /// Lets one job in each tick read for state machines even though the apply pool is behind. The pool
    /// may be behind only because of stuck machines, and those must not starve the others.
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

    /// Takes the result of a job that has ended, and queues the reads that it did not get to. Returns
    /// what there is to report about each replica.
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

/// Reads and decodes the entries of one fetch, up to about `max_bytes`. This blocks on the disk.
fn read(wal: &Wal, id: PartitionId, fetch: Fetch, max_bytes: usize) -> Read {
    match wal.read(group(id), wal::Index(fetch.from.0), wal::Index(fetch.through.0), max_bytes) {
        Ok(entries) => entries
            .into_iter()
            .map(entry::decode)
            .collect::<Result<_, _>>()
            .map(Some)
            .map_err(Error::failed),
        Err(ReadError::Unavailable) => Ok(Some(Vec::new())),
        Err(ReadError::Damaged(error)) if error.is_out_of_resources() => Ok(None),
        Err(error) => Err(Error::failed(error)),
    }
}
