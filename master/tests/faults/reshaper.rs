//! Splits and merges the partitions of every volume at random, all through a run.

use std::collections::BTreeMap;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use raftstore_api::partitions::{MERGE, RANGES, SPLIT, SplitPartition, WhichPartition};

use crate::harness::{Client, block_on, wait_until, which_volume};
use crate::network::{HOSTS, address};
use crate::requests::Caller;

const PAUSE: Duration = Duration::from_millis(400);
/// A volume is kept at about this many partitions.
const PARTITIONS: usize = 6;

pub(crate) struct Reshaper {
    volumes: Vec<&'static str>,
    running: Sender<()>,
    thread: JoinHandle<Counts>,
}

/// How many of each have been seen to change a volume's routes.
#[derive(Debug, Default)]
struct Counts {
    splits: usize,
    merges: usize,
}

impl Reshaper {
    pub(crate) fn start(mut rng: Rng, volumes: Vec<&'static str>) -> Self {
        let ((running, stopped), names) = (mpsc::channel(), volumes.clone());
        let thread = thread::spawn(move || {
            let (callers, mut seen) = (HOSTS.map(Caller::new), BTreeMap::<&str, Vec<u64>>::new());
            while stopped.recv_timeout(PAUSE) == Err(RecvTimeoutError::Timeout) {
                let (client, name) =
                    (&callers[rng.usize(..callers.len())].client, names[rng.usize(..names.len())]);
                let Ok(volume) = block_on(client.call(RANGES, &which_volume(name))) else {
                    continue;
                };
                let ids: Vec<_> = volume.ranges.iter().map(|range| range.id).collect();
                let id = ids[rng.usize(..ids.len())];
                // Either may well be refused.
                _ = match rng.usize(1..2 * PARTITIONS) < ids.len() {
                    true => block_on(client.call(MERGE, &WhichPartition { id, name: None })),
                    false => block_on(client.call(SPLIT, &SplitPartition { id, key: None })),
                };
                seen.entry(name).or_default().extend(ids);
            }
            count(seen)
        });
        Self { volumes, running, thread }
    }

    /// Stops, and waits for the last hand-overs to end. The cluster must be up.
    pub(crate) fn finish(self) {
        drop(self.running);
        let (counts, node) = (self.thread.join().unwrap(), Client::new(address(HOSTS[0])));
        for name in self.volumes {
            wait_until("the hand-overs to end", || {
                node.call(RANGES, which_volume(name)).hand_overs.is_empty()
            });
        }
        println!("hand-overs: {} splits and {} merges", counts.splits, counts.merges);
    }
}

/// Works the counts out from the ids that each volume has had.
fn count(seen: BTreeMap<&str, Vec<u64>>) -> Counts {
    let mut counts = Counts::default();
    for (name, mut ids) in seen {
        let now = Client::new(address(HOSTS[0])).call(RANGES, which_volume(name)).ranges;
        ids.extend(now.iter().map(|range| range.id));
        ids.sort_unstable();
        ids.dedup();
        counts.splits += ids.len().saturating_sub(PARTITIONS);
        counts.merges += ids.len() - now.len();
    }
    counts
}
