//! Turns a seed into the plan for one run. Each plan leaves out some kinds of step and favours others,
//! because a run with every fault at once gets too little done to reach the rare paths.

use std::time::Duration;

use consensus::Settings;
use consensus::host::LogSettings;
use fastrand::Rng;

use crate::harness::{Config, Noise, milliseconds};

/// Something that a client, an operator or a fault does to the cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Write,
    /// Several writes to one group at once.
    Burst,
    /// Writes to all groups for a few round trips.
    Stream,
    Retry,
    Read,
    Change,
    Transfer,
    Save,
    Compact,
    Checkpoint,
    Flush,
    FillDisk,
    /// Open a group's replica on every node.
    Place,
    Close,
    Delete,
    Crash,
    /// Crash a node a few actions from now.
    Fuse,
    /// Crash all nodes at once.
    PowerCut,
    Retire,
    Freeze,
    /// Cut a leader off and freeze it, and have it read as soon as it thaws.
    Vanish,
    EndLink,
    Split,
    Block,
    Congest,
    SlowJournal,
    HangJournal,
    SlowApply,
    BlockApply,
    Idle,
}

/// Each step's weight, and the percentage of seeds that use it.
const STEPS: [(Step, usize, u8); 30] = [
    (Step::Write, 100, 100),
    (Step::Burst, 10, 60),
    (Step::Stream, 10, 70),
    (Step::Retry, 20, 80),
    (Step::Read, 50, 80),
    (Step::Change, 20, 60),
    (Step::Transfer, 10, 60),
    (Step::Save, 10, 50),
    (Step::Compact, 30, 70),
    (Step::Checkpoint, 5, 50),
    (Step::Flush, 20, 50),
    (Step::FillDisk, 2, 20),
    (Step::Place, 20, 100),
    (Step::Close, 4, 40),
    (Step::Delete, 1, 10),
    (Step::Crash, 4, 50),
    (Step::Fuse, 6, 50),
    (Step::PowerCut, 1, 30),
    (Step::Retire, 1, 20),
    (Step::Freeze, 3, 40),
    (Step::Vanish, 3, 30),
    (Step::EndLink, 8, 50),
    (Step::Split, 4, 60),
    (Step::Block, 6, 40),
    (Step::Congest, 2, 40),
    (Step::SlowJournal, 3, 40),
    (Step::HangJournal, 2, 40),
    (Step::SlowApply, 3, 40),
    (Step::BlockApply, 3, 40),
    (Step::Idle, 2, 40),
];

/// The cluster, the faults and the steps of one run.
#[derive(Debug)]
pub(super) struct Plan {
    pub(super) config: Config,
    /// `None` if links keep their promises.
    pub(super) noise: Option<Noise>,
    pub(super) snapshot_time: Duration,
    pub(super) snapshot_failures: u8,
    pub(super) bulk_time: Duration,
    /// Each step, as many times as its weight.
    pub(super) steps: Vec<Step>,
    pub(super) length: usize,
    /// The longest pause between two steps.
    pub(super) pause: Duration,
}

impl Plan {
    pub(super) fn new(seed: u64) -> Self {
        // The cluster's own generator starts from the seed itself, so the plan's must differ from it.
        let random = &mut Rng::with_seed(!seed);
        let nodes = pick(random, &[1, 2, 3, 3, 3, 3, 3, 3, 3, 4, 4, 4, 5, 5, 5, 7]);
        let settings = Settings {
            heartbeat: milliseconds(100),
            election_timeout: milliseconds(pick(random, &[400, 400, 1000])),
            append_bytes: pick(random, &[1, 200, 1 << 20]),
            block_bytes: pick(random, &[0, 200, 1 << 20, 1 << 20, 1 << 20]),
            large_bytes: pick(random, &[300, 1 << 20]),
            window_bytes: pick(random, &[300, 2000, 1 << 20, 1 << 20]),
            lane_bytes: pick(random, &[300, 2000, 1 << 20, 1 << 20]),
            forward_bytes: pick(random, &[300, 2000, 1 << 20, 1 << 20]),
            cache_bytes: pick(random, &[0, 2000, 1 << 20]),
            campaigns: pick(random, &[1, 100]),
        };
        let config = Config {
            seed,
            nodes,
            shards: random.usize(1..=3),
            uneven: random.bool(),
            groups: pick(random, &[1, 1, 1, 2, 2, 3, 4, 8]),
            founders: pick(random, &[1, 2, 3, 3, 3, 3, 5, 7]).min(nodes),
            settings,
            log_settings: LogSettings {
                snapshot_after_bytes: pick(random, &[200, 2000, 1 << 30, 1 << 30]),
                total_bytes: pick(random, &[2000, 1 << 30, 1 << 30]),
                retained_bytes: pick(random, &[0, 0, 500]),
                catch_up_bytes: pick(random, &[0, 1000, 100_000]),
                inline_bytes: 0,
            },
            inline_snapshots: random.bool(),
            have_met: random.bool(),
            on_disk: random.bool(),
            has_first_state: random.bool(),
            lease: pick(random, &[None, Some(milliseconds(30)), Some(milliseconds(1500))]),
            apply_queue: pick(random, &[2, 10, 1000]),
            short_syncs: pick(random, &[0, 0, 60]),
            latency: milliseconds(pick(random, &[1, 5, 20])),
            sync_time: milliseconds(pick(random, &[1, 10, 40])),
            turn_time: Duration::from_micros(pick(random, &[0, 500, 10_000])),
        };
        let noise = (random.u8(..3) == 0).then(|| Noise {
            loss: pick(random, &[0, 2, 15, 40]),
            duplication: pick(random, &[0, 2, 15]),
            delay: pick(random, &[0, 2, 15]),
            longest_delay: milliseconds(pick(random, &[20, 300, 2000])),
        });
        let mut steps = Vec::new();
        for (step, weight, percent) in STEPS {
            if random.u8(..100) < percent {
                steps.extend(std::iter::repeat_n(step, weight * pick(random, &[1, 1, 3])));
            }
        }
        Self {
            config,
            noise,
            snapshot_time: milliseconds(pick(random, &[5, 100, 1000])),
            snapshot_failures: pick(random, &[0, 30]),
            bulk_time: milliseconds(pick(random, &[0, 30, 500])),
            steps,
            length: random.usize(100..400),
            pause: milliseconds(pick(random, &[10, 50, 100, 300])),
        }
    }
}

pub(super) fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}
