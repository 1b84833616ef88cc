//! Tests of the partition clock, and of state machines that ask to be woken by it, on real servers.

use std::io::Read;
use std::time::{Duration, Instant};

use crate::testkit::{Cluster, wait_until};
use crate::{BoxError, Bytes, Command, Index, Snapshot, StateMachine};

const LEASE: Duration = Duration::from_millis(700);

/// A state machine with one lease. Each command takes the lease, and is answered with the partition
/// clock. A query says whether the lease is held.
#[derive(Default)]
struct Lease(Option<Duration>);

impl StateMachine for Lease {
    fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
        self.0 = Some(command.elapsed() + LEASE + Duration::from_millis(1));
        Ok(command.elapsed().as_millis().to_string().into())
    }

    fn next_wake(&self) -> Option<Duration> {
        self.0
    }

    fn on_tick(&mut self, tick: &Command) -> Result<(), BoxError> {
        self.0.take_if(|end| *end <= tick.elapsed());
        Ok(())
    }

    fn query(&self, _: &[u8]) -> Result<Bytes, BoxError> {
        Ok(if self.0.is_some() { "held" } else { "free" }.into())
    }

    fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
        Ok(self.0.map(|end| end.as_millis().to_string()).unwrap_or_default().into_bytes().into())
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
        self.0 = std::io::read_to_string(snapshot)?.parse().ok().map(Duration::from_millis);
        Ok(())
    }
}

async fn take_lease(cluster: &Cluster) -> u64 {
    String::from_utf8(cluster.submit(7, "").await.into()).unwrap().parse().unwrap()
}

async fn await_free(cluster: &Cluster) {
    for (_, replica) in cluster.replicas(7) {
        cluster.leader(7).await;
        let is_free = async || {
            replica.read_barrier().await.is_ok()
                && replica.query_local("".into()).await == Ok("free".into())
        };
        wait_until("the lease ends", is_free).await;
    }
}

#[tokio::test]
async fn a_lease_expires_by_itself_and_never_early_even_if_its_leader_dies() {
    let mut cluster = Cluster::start(3, |_| Ok(Lease::default())).await;
    cluster.bootstrap(7, [1, 2, 3]).await;
    for kills_leader in [false, true] {
        let asked = Instant::now();
        take_lease(&cluster).await;
        if kills_leader {
            cluster.crash(cluster.leader(7).await).await;
        }
        await_free(&cluster).await;
        assert!(asked.elapsed() >= LEASE);
    }
}

#[tokio::test]
async fn the_clock_goes_on_after_a_restart_with_or_without_a_log() {
    let mut cluster = Cluster::start(1, |_| Ok(Lease::default())).await;
    cluster.bootstrap(7, [1]).await;
    for drops_log in [false, true] {
        let before = take_lease(&cluster).await;
        await_free(&cluster).await;
        if drops_log {
            cluster.partition(1, 7).truncate(Index(u64::MAX)).await.unwrap();
        }
        cluster.crash(1).await;
        cluster.restart(1).await;
        assert!(take_lease(&cluster).await > before + LEASE.as_millis() as u64);
    }
}
