//! This test cuts the power of all nodes at once, in the middle of each kind of work on their disks.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use super::witness::{Size, Witness};
use super::*;
use crate::data::Volume;
use crate::harness::{Disk, StopOnDrop};

/// The limits are so small that the store flushes and merges, and logs are compacted, all the time.
const FLAGS: [&str; 4] = ["--compact-after", "1048576", "--cache-bytes", "33554432"];
/// How long a moment is watched for, before it is brought about again.
const WATCH_TIME: Duration = Duration::from_secs(10);
const ATTEMPTS: usize = 20;
/// The pauses after a small and a large value leave the nodes time for their other work.
const PAUSES: [Duration; 2] = [Duration::from_millis(10), Duration::from_millis(300)];

/// What some node is seen doing, just before the cut.
#[derive(Clone, Copy, Debug)]
enum Moment {
    WritingTheJournal,
    FlushingTheMetadata,
    WritingATable,
    Checkpointing,
    WritingASnapshot,
    InstallingASnapshot,
}

const MOMENTS: [Moment; 6] = [
    Moment::WritingTheJournal,
    Moment::FlushingTheMetadata,
    Moment::WritingATable,
    Moment::Checkpointing,
    Moment::WritingASnapshot,
    Moment::InstallingASnapshot,
];

#[test]
#[ignore = "it needs root"]
fn all_nodes_lose_power_at_once_and_nothing_acknowledged_is_lost() {
    let cuts = env::var("POWER_CUTS").map_or(MOMENTS.len(), |cuts| cuts.parse().unwrap());
    let disks = [(); 3].map(|()| Disk::new(2048));
    let mut cluster = Cluster::start_on(3, (1..).zip(&disks), &FLAGS);
    let (nodes, started) = (cluster.nodes(), Instant::now());
    // The disk volume has partitions 2 to 4.
    let witnesses = [("disk", "dpCount=3"), ("memory", "dpCount=2&engine=memory")]
        .map(|(name, settings)| Witness::new(Volume::create(&nodes[0], name, settings)));

    for (cut, moment) in (1..=cuts).zip(MOMENTS.into_iter().cycle()) {
        let traffic = Traffic { witnesses: &witnesses, paused: false.into(), over: false.into() };
        thread::scope(|scope| {
            let _running = traffic.start(scope, &nodes[..2]);
            assert!((0..ATTEMPTS).any(|_| moment.await_once(&mut cluster, &traffic)), "{moment:?}");
            // The delay is up to 64 ms, so that cuts fall in every step of the work and just after.
            thread::sleep(Duration::from_micros(fastrand::u64(..1 << fastrand::u8(..=16))));
            // The processes are killed first, so that none answers a request after the cut.
            (1..=3).for_each(|id| cluster.process(id).kill());
            disks.iter().for_each(Disk::cut_power);
        });
        cluster.kill(1..=3);
        thread::scope(|scope| {
            disks.iter().for_each(|disk| _ = scope.spawn(|| disk.restore_power()))
        });
        cluster.restart(1..=3);
        witnesses.iter().for_each(|witness| witness.check(&nodes));
        assert_nothing_failed(&mut cluster);
        let [small, large] = [Size::Small, Size::Large].map(|size| traffic.acknowledged(size));
        let seconds = started.elapsed().as_secs();
        println!("cut {cut}, {moment:?}, at {seconds} s: all {small} + {large} writes are kept");
    }
}

impl Moment {
    /// Brings the moment about, and says whether it has come.
    fn await_once(self, cluster: &mut Cluster, traffic: &Traffic) -> bool {
        traffic.paused.store(false, SeqCst);
        if let Self::InstallingASnapshot = self {
            cluster.kill([3]);
            traffic.wait_for_more();
        }
        traffic.wait_for_more();
        assert_nothing_failed(cluster);
        match self {
            // A checkpoint comes after 128 MiB of writes under load, but after two seconds in a lull.
            Self::Checkpointing => traffic.paused.store(true, SeqCst),
            Self::InstallingASnapshot => cluster.launch(3),
            _ => {}
        }
        let processes = [1, 2, 3].map(|id| cluster.process(id).id());
        let is_busy_with = |name| processes.iter().any(|&process| waits_on(process, name));
        let snapshots = cluster.data_folder(3).join("raft/snapshots");
        let has_come = || match self {
            Self::WritingTheJournal => is_busy_with("/journal-"),
            Self::FlushingTheMetadata => is_busy_with("/store/cluster"),
            Self::WritingATable => is_busy_with("/store/volumes"),
            Self::Checkpointing => is_busy_with("/segments") || is_busy_with("/checkpoint-"),
            Self::WritingASnapshot => is_busy_with("/snapshots"),
            // A follower has a snapshot of a partition on disk only while it is installing that.
            Self::InstallingASnapshot => {
                ["2-", "3-", "4-"].iter().any(|prefix| !files(&snapshots, prefix).is_empty())
            }
        };
        let started = Instant::now();
        while !has_come() {
            if started.elapsed() > WATCH_TIME {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }
}

/// Whether a thread of the process is asleep in a call on a file with `name` in its path.
fn waits_on(process: u32, name: &str) -> bool {
    let file_of = |thread: &PathBuf| {
        let call = fs::read_to_string(thread.join("syscall")).ok()?;
        let first_argument = call.split(' ').nth(1)?.strip_prefix("0x")?;
        let descriptor = u16::from_str_radix(first_argument, 16).ok()?;
        fs::read_link(format!("/proc/{process}/fd/{descriptor}")).ok()
    };
    let threads = files(Path::new(&format!("/proc/{process}/task")), "");
    threads.iter().filter_map(file_of).any(|file| file.to_string_lossy().contains(name))
}

/// Writers of both sizes to each volume.
struct Traffic<'a> {
    witnesses: &'a [Witness],
    paused: AtomicBool,
    over: AtomicBool,
}

impl Traffic<'_> {
    fn start<'s>(
        &'s self,
        scope: &'s thread::Scope<'s, '_>,
        nodes: &'s [Client],
    ) -> StopOnDrop<'s> {
        for witness in self.witnesses {
            let sizes = [Size::Small, Size::Small, Size::Small, Size::Large];
            for (size, node) in sizes.into_iter().zip(nodes.iter().cycle()) {
                scope.spawn(move || {
                    while !self.over.load(SeqCst) {
                        if !self.paused.load(SeqCst) {
                            witness.write(node, size);
                        }
                        thread::sleep(PAUSES[size as usize]);
                    }
                });
            }
        }
        // The metadata is flushed only when it changes.
        scope.spawn(|| {
            while !self.over.load(SeqCst) {
                if !self.paused.load(SeqCst) {
                    nodes[0].try_send("POST", "/cluster/freeze?enable=false", &[], &[]);
                }
                thread::sleep(PAUSES[1]);
            }
        });
        StopOnDrop(&self.over)
    }

    fn acknowledged(&self, size: Size) -> u64 {
        self.witnesses.iter().map(|witness| witness.acknowledged(size)).sum()
    }

    fn wait_for_more(&self) {
        let wanted = self.witnesses.iter().flat_map(|witness| {
            [(Size::Small, 20), (Size::Large, 1)]
                .map(|(size, more)| (witness, size, witness.acknowledged(size) + more))
        });
        for (witness, size, target) in wanted.collect::<Vec<_>>() {
            wait_until("more writes", || witness.acknowledged(size) >= target);
        }
    }
}
