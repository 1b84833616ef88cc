//! The load on a key-value service. The master and etcd differ only in their [`KeyClient`].
//!
//! Each client has one request out at a time. A value starts with its key, so every read is checked.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::TryStreamExt;
use futures_util::future::try_join;
use futures_util::stream::LocalBoxStream;
use hdrhistogram::Histogram;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinSet, LocalSet};

use crate::load::{cpu_time, latency_histogram};

/// The length of every key.
pub const KEY_BYTES: usize = 12;
/// The run fails if no request succeeds for this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// One client of a service. An `Err` ends the run.
#[expect(async_fn_in_trait, reason = "the futures never leave their thread")]
pub trait KeyClient: 'static {
    /// Writes durably. It gives `false` if the service answered that it could not.
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<bool>;

    /// Reads linearizably a key that exists. It gives `None` if the service answered that it could not.
    async fn get(&mut self, key: &str) -> Result<Option<&[u8]>>;

    /// Watches all keys, and returns once that has begun. The stream has the key of each later put.
    async fn watch(&mut self) -> Result<LocalBoxStream<'static, Result<String>>>;
}

/// What the clients do.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Puts each key until that succeeds, however long that takes.
    Fill,
    /// Puts keys chosen uniformly at random.
    Put,
    /// Gets keys chosen uniformly at random.
    Get,
    /// Like `Put`, but a latency ends when a watch reports the put. It takes one client.
    Event,
}

/// One run.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeyLoad {
    /// Which requests the clients make.
    pub work: Work,
    /// How many clients ask at once.
    pub clients: usize,
    /// How many keys there are, below 10^8.
    pub keys: u32,
    /// The length of each value: at least [`KEY_BYTES`].
    pub value_bytes: usize,
    /// How long new requests are started for.
    pub duration: Duration,
}

/// What the clients saw.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct KeyReport {
    /// Requests that succeeded.
    pub done: u64,
    /// Requests that the service refused.
    pub refused: u64,
    /// From the first request to the last answer.
    pub elapsed: Duration,
    /// The median latency.
    pub p50: Duration,
    /// The 99th percentile.
    pub p99: Duration,
    /// The longest latency.
    pub max: Duration,
    /// The CPU time of the clients' process.
    pub cpu: Duration,
}

struct Run {
    load: KeyLoad,
    end: Instant,
    filled: Cell<u32>,
    refused: Cell<u64>,
    latencies: RefCell<Histogram<u64>>,
}

impl KeyLoad {
    /// Runs the load on this thread, with the clients that `connect` makes.
    pub fn run<C: KeyClient>(
        self,
        connect: impl Future<Output = Result<Vec<C>>>,
    ) -> Result<KeyReport> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        LocalSet::new().block_on(&runtime, async { self.measure(connect.await?).await })
    }

    async fn measure(self, clients: Vec<impl KeyClient>) -> Result<KeyReport> {
        let (started, cpu_before) = (Instant::now(), cpu_time());
        let (filled, refused, latencies) = (Cell::new(0), Cell::new(0), latency_histogram().into());
        let run =
            Rc::new(Run { load: self, end: started + self.duration, filled, refused, latencies });
        let mut tasks = JoinSet::new();
        for client in clients {
            match self.work {
                Work::Event => tasks.spawn_local(Rc::clone(&run).time_events(client)),
                _ => tasks.spawn_local(Rc::clone(&run).drive(client)),
            };
        }
        let mut answers = 0;
        while !tasks.is_empty() {
            if let Ok(Some(ended)) = tokio::time::timeout(PATIENCE, tasks.join_next()).await {
                ended??;
            } else {
                let before = std::mem::replace(&mut answers, run.latencies.borrow().len());
                ensure!(answers > before, "no request has succeeded for {PATIENCE:?}");
            }
        }
        let latencies = run.latencies.borrow();
        let [p50, p99, max] =
            [0.5, 0.99, 1.0].map(|it| Duration::from_micros(latencies.value_at_quantile(it)));
        let (done, refused, elapsed) = (latencies.len(), run.refused.get(), started.elapsed());
        Ok(KeyReport { done, refused, elapsed, p50, p99, max, cpu: cpu_time() - cpu_before })
    }
}

impl Run {
    fn next_key(&self, random: &mut fastrand::Rng) -> Option<String> {
        let number = match self.load.work {
            Work::Fill => Some(self.filled.replace(self.filled.get() + 1)),
            _ => (Instant::now() < self.end).then(|| random.u32(..self.load.keys)),
        };
        number.filter(|&number| number < self.load.keys).map(|number| format!("key-{number:08}"))
    }

    async fn time_events(self: Rc<Self>, mut client: impl KeyClient) -> Result<()> {
        let (mut random, mut value) = (fastrand::Rng::new(), vec![0; self.load.value_bytes]);
        let mut events = client.watch().await?;
        while let Some(key) = self.next_key(&mut random) {
            value[..KEY_BYTES].copy_from_slice(key.as_bytes());
            let started = Instant::now();
            let event = async { Ok((events.try_next().await?, started.elapsed())) };
            let (_, (seen, latency)) = try_join(client.put(&key, &value), event).await?;
            ensure!(seen.as_ref() == Some(&key), "the put of {key} was reported as {seen:?}");
            self.latencies.borrow_mut().record(latency.as_micros() as u64)?;
        }
        Ok(())
    }

    async fn drive(self: Rc<Self>, mut client: impl KeyClient) -> Result<()> {
        let (mut random, mut value) = (fastrand::Rng::new(), vec![0; self.load.value_bytes]);
        let mut unfilled = None;
        while let Some(key) = unfilled.take().or_else(|| self.next_key(&mut random)) {
            let started = Instant::now();
            let is_done = if self.load.work == Work::Get {
                let found = client.get(&key).await?;
                let is_right =
                    |it: &[u8]| it.len() == value.len() && it.starts_with(key.as_bytes());
                ensure!(found.is_none_or(is_right), "{key} has a value that was not written to it");
                found.is_some()
            } else {
                value[..KEY_BYTES].copy_from_slice(key.as_bytes());
                random.fill(&mut value[KEY_BYTES..]);
                client.put(&key, &value).await?
            };
            if is_done {
                self.latencies.borrow_mut().record(started.elapsed().as_micros() as u64)?;
            } else {
                unfilled = (self.load.work == Work::Fill).then_some(key);
                self.refused.set(self.refused.get() + 1);
            }
        }
        Ok(())
    }
}
