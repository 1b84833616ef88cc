//! Reads entries that have left memory, on a blocking thread and many groups at a time.

use std::collections::VecDeque;
use std::sync::Arc;

use consensus::{Entry, Fetch};
use wal::{ReadError, Wal};

use super::{Ending, Worker};
use crate::format::entry;
use crate::node::group;
use crate::replica::Replica;
use crate::{Error, PartitionId};

const MAX_JOBS: usize = 2;
const FETCHES_PER_JOB: usize = 256;
/// A job ends when it has read this much.
const JOB_BYTES: usize = 4 << 20;

type Wanted = (Arc<Replica>, Fetch);
/// The entries; none if they have left the log, and `None` if they cannot be read just now.
type Read = Result<Option<Vec<Entry>>, Error>;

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

    fn queue(&mut self, fetch: &Fetch) -> &mut VecDeque<Wanted> {
        if fetch.follower.is_some() { &mut self.for_followers } else { &mut self.for_apply }
    }
}

impl Worker {
    pub(super) fn queue_fetch(&mut self, id: PartitionId, fetch: Fetch) {
        if let Some(hosted) = self.hosted.get(&id) {
            self.fetches.queue(&fetch).push_back((Arc::clone(&hosted.replica), fetch));
        }
    }

    pub(super) fn start_fetches(&mut self) {
        while self.fetches.jobs < MAX_JOBS {
            let may_apply =
                !self.mailbox().pool.is_behind() || std::mem::take(&mut self.fetches.allowance);
            let Fetches { for_followers, for_apply, jobs, .. } = &mut self.fetches;
            let mut job: VecDeque<_> =
                for_followers.drain(..for_followers.len().min(FETCHES_PER_JOB / 2)).collect();
            if may_apply {
                job.extend(for_apply.drain(..for_apply.len().min(FETCHES_PER_JOB / 2)));
            }
            if job.is_empty() {
                return;
            }
            *jobs += 1;
            let (node, lane) = (Arc::clone(&self.node), self.lane);
            self.node.runtime.spawn_blocking(move || {
                let (mut done, mut bytes) = (Vec::new(), 0);
                while bytes < JOB_BYTES
                    && let Some((replica, fetch)) = job.pop_front()
                {
                    let entries =
                        read(&node.wal, replica.id, fetch, node.config.consensus().append_bytes);
                    bytes += entries.iter().flatten().flatten().map(Entry::weight).sum::<usize>();
                    done.push(((replica, fetch), entries));
                }
                node.peers.mailboxes.lane(lane).run(move |worker| worker.on_fetched(done, job));
            });
        }
    }

    fn on_fetched(&mut self, done: Vec<(Wanted, Read)>, undone: VecDeque<Wanted>) {
        self.fetches.jobs -= 1;
        for (replica, fetch) in undone.into_iter().rev() {
            self.fetches.queue(&fetch).push_front((replica, fetch));
        }
        for ((replica, fetch), entries) in done {
            match entries {
                _ if !self.hosts(&replica) => {}
                Ok(Some(entries)) => self.shard.fetched(replica.id, fetch, entries),
                Ok(None) => self.fetches.postponed.push((replica, fetch)),
                Err(error) => self.close(replica.id, Ending::Fail(error), None),
            }
        }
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
