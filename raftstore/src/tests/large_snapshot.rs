//! A snapshot that is far larger than the memory that moving it may take.

use std::io::Read;
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use super::world::{MIB, add, retry};
use crate::testkit::Cluster;
use crate::{BoxError, Bytes, Command, Index, MemberType, PartitionConfig, Snapshot, StateMachine};

const SNAPSHOT_MIB: u64 = 1024;

/// Writes a generated stream, and remembers only the length and checksum of one that it reads.
#[derive(Default)]
struct Generated(u64, crc32fast::Hasher);

fn generate(mut sink: impl FnMut(&[u8]) -> std::io::Result<()>) -> std::io::Result<()> {
    let mut block = vec![0; MIB];
    fastrand::Rng::with_seed(1).fill(&mut block);
    (0..SNAPSHOT_MIB).try_for_each(|number| {
        block[..8].copy_from_slice(&number.to_le_bytes());
        sink(&block)
    })
}

impl Generated {
    fn absorb(&mut self, bytes: &[u8]) {
        self.0 += bytes.len() as u64;
        self.1.update(bytes);
    }
}

impl StateMachine for Generated {
    fn apply(&mut self, _: &Command) -> Result<Bytes, BoxError> {
        Ok(Bytes::new())
    }

    fn query(&self, _: &[u8]) -> Result<Bytes, BoxError> {
        Ok(format!("{} bytes, {:08x}", self.0, self.1.clone().finalize()).into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(Snapshot::stream(|out| generate(|block| out.write_all(block))))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        *self = Self::default();
        let mut block = vec![0; MIB];
        loop {
            match snapshot.read(&mut block)? {
                0 => return Ok(()),
                count => self.absorb(&block[..count]),
            }
        }
    }
}

fn memory_kib(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field));
    let value = value.unwrap().trim().trim_end_matches(" kB");
    value.parse().unwrap()
}

/// Memory is measured for the whole process, so this test runs itself again in a process with no other
/// test.
#[test]
#[ignore = "writes 2 GiB"]
fn a_snapshot_of_a_gibibyte_moves_in_under_64_mib_of_memory() {
    const ALONE: &str = "RAFTSTORE_TEST_ALONE";
    if env::var_os(ALONE).is_some() {
        return move_a_snapshot();
    }
    let this_test = thread::current();
    let output = process::Command::new(env::current_exe().unwrap())
        .args([this_test.name().unwrap(), "--exact", "--ignored", "--show-output"])
        .env(ALONE, "1")
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    assert!(output.status.success() && report.contains("1 passed"));
}

#[tokio::main(flavor = "current_thread")]
async fn move_a_snapshot() {
    let configure = |_, config: crate::Config| config.election_timeout(Duration::from_secs(10));
    let mut cluster = Cluster::start_with(2, configure, |_| Ok(Generated::default())).await;
    cluster.bootstrap(1, [1]).await;
    cluster.submit(1, "").await;
    let newcomer = cluster.create_partition(2, PartitionConfig::join(1));
    let (leader, newcomer) = (cluster.partition(1, 1), newcomer.await.unwrap());

    // The peak covers the whole run of the process, which can only overstate the difference.
    let (before, started) = (memory_kib("VmRSS:"), Instant::now());
    leader.truncate(Index(u64::MAX)).await.unwrap();
    retry(|| leader.change_member(&[add(2, MemberType::Active)])).await;
    retry(|| newcomer.read_barrier()).await;
    let extra = (memory_kib("VmHWM:") - before) as f64 / 1024.0;
    println!("{extra:.1} MiB of extra memory, in {:.1?}", started.elapsed());

    let mut expected = Generated::default();
    generate(|block| {
        expected.absorb(block);
        Ok(())
    })
    .unwrap();
    let restored = newcomer.query_local(Bytes::new()).await.unwrap();
    assert_eq!(restored, expected.query(&[]).unwrap());
    assert!(extra < 64.0);
}
