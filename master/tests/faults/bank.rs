//! A bank whose accounts lie in many partitions. Its total must be zero for every reader and in every backup,
//! and each transfer must be applied once if it was acknowledged, and never if it was refused.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use fastrand::Rng;
use itertools::Itertools;
use raftstore_api::data::{BatchOperation, BatchRequest, CommonParameters, Verb};
use raftstore_client::Error;

use crate::harness::{Client, block_on, command, wait_for};
use crate::network::{HOSTS, Host, address};
use crate::requests::{Caller, TIMEOUT_MS};

pub(crate) const VOLUME: &str = "bank";
const ACCOUNTS: usize = 12;
const MAX_PAUSE_MS: u64 = 200;
const BACKUP_INTERVAL: Duration = Duration::from_secs(5);
/// How many of the backups are restored and checked, spread over the run.
const CHECKED_BACKUPS: usize = 20;

/// What one teller has seen. Each of its transfers also adds one to a key of that teller.
#[derive(Debug, Default)]
struct Till {
    acknowledged: i64,
    unknown: i64,
    audits: u64,
}

pub(crate) struct Bank {
    is_over: Arc<AtomicBool>,
    tellers: Vec<JoinHandle<Till>>,
    archivist: Option<JoinHandle<Vec<PathBuf>>>,
}

impl Bank {
    pub(crate) fn open(rng: &mut Rng, folder: PathBuf) -> Self {
        Client::new(address(HOSTS[0])).create_volume(VOLUME, 6);
        let is_over = Arc::new(AtomicBool::new(false));
        let tellers = HOSTS.map(|host| {
            let (is_over, rng) = (Arc::clone(&is_over), rng.fork());
            thread::spawn(move || tell(host, rng, &is_over))
        });
        let ends = Arc::clone(&is_over);
        let archivist = Some(thread::spawn(move || take_backups(&folder, &ends)));
        Self { is_over, tellers: tellers.into(), archivist }
    }

    /// Stops the load, and checks the bank and its backups. The cluster must be up.
    pub(crate) fn close(mut self) {
        self.is_over.store(true, Relaxed);
        let tills = self.tellers.drain(..).map(|teller| teller.join().unwrap()).collect_vec();
        let backups = self.archivist.take().unwrap().join().unwrap();
        let caller = Caller::new(HOSTS[0]);
        let books = |volume: &str| wait_for("an audit", || audit(&caller, volume));
        let counts = books(VOLUME);
        for (host, Till { acknowledged, unknown, .. }) in HOSTS.into_iter().zip(&tills) {
            let applied = counts[&host];
            assert!(
                (*acknowledged..=acknowledged + unknown).contains(&applied),
                "{applied} of {tills:?}"
            );
        }
        let checked = backups.iter().step_by(backups.len().div_ceil(CHECKED_BACKUPS)).collect_vec();
        for (number, file) in checked.iter().enumerate() {
            let restore =
                format!("restore --from {} --volume {VOLUME} --as copy-{number}", file.display());
            command(&address(HOSTS[0]), &restore).text();
            books(&format!("copy-{number}"));
        }
        let sum = |of: fn(&Till) -> i64| tills.iter().map(of).sum::<i64>();
        let (transfers, audits) = (sum(|it| it.acknowledged), sum(|it| it.audits as i64));
        assert!(transfers > 0 && audits > 0);
        println!(
            "bank: {transfers} transfers and {} unknown; the total held in {audits} audits, and in the {} backups that were checked, of {}",
            sum(|it| it.unknown),
            checked.len(),
            backups.len()
        );
    }
}

impl Drop for Bank {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

fn tell(host: Host, mut rng: Rng, is_over: &AtomicBool) -> Till {
    let (caller, mut till) = (Caller::new(host), Till::default());
    while !is_over.load(Relaxed) {
        thread::sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS)));
        if rng.u8(..3) == 0 {
            if let Some(counts) = audit(&caller, VOLUME) {
                assert!(counts[&host] >= till.acknowledged, "an audit misses a transfer");
                till.audits += 1;
            }
            continue;
        }
        let ([from, to], amount) =
            ([(); 2].map(|()| account(rng.usize(..ACCOUNTS))), rng.i64(1..100));
        let add = |(key, by)| BatchOperation {
            op: Verb::Increment,
            key: Some(key),
            by: Some(by),
            ..Default::default()
        };
        let ops = [(from, -amount), (to, amount), (format!("till-{host}"), 1)].map(add).into();
        match atomically(&caller, VOLUME, ops, rng.bool().then(|| rng.u128(..).to_string())) {
            Ok(_) => till.acknowledged += 1,
            Err(Error::OutcomeUnknown(_)) => till.unknown += 1,
            Err(Error::Unavailable(_)) => {}
            Err(error) => panic!("a transfer got {error:?}"),
        }
    }
    till
}

fn account(number: usize) -> String {
    format!("account-{number}")
}

/// Checks the total at one instant, and returns each teller's count of transfers then.
fn audit(caller: &Caller, volume: &str) -> Option<BTreeMap<Host, i64>> {
    let keys = (0..ACCOUNTS).map(account).chain(HOSTS.map(|host| format!("till-{host}")));
    let gets = keys.map(|key| BatchOperation { key: Some(key), ..Default::default() });
    let numbers = match atomically(caller, volume, gets.collect(), None) {
        Err(Error::Unavailable(_) | Error::OutcomeUnknown(_)) => return None,
        numbers => numbers.unwrap(),
    };
    let (balances, counts) = numbers.split_at(ACCOUNTS);
    assert_eq!(balances.iter().sum::<i64>(), 0, "the accounts of {volume} hold {balances:?}");
    Some(HOSTS.into_iter().zip(counts.iter().copied()).collect())
}

/// Runs an atomic batch, and returns the number that each operation gives. An absent key is 0.
fn atomically(
    caller: &Caller,
    volume: &str,
    ops: Vec<BatchOperation>,
    key: Option<String>,
) -> Result<Vec<i64>, Error> {
    let common = CommonParameters { timeout_ms: Some(TIMEOUT_MS), consistency: None };
    let volume = caller.client.volume(volume.parse().unwrap()).direct().with(common);
    let results = block_on(volume.batch(&BatchRequest { atomic: true, ops }, key))?;
    let values = results.into_iter().map(|result| result.value.map_or(b"0".into(), |it| it.0));
    Ok(values.map(|text| String::from_utf8(text).unwrap().parse().unwrap()).collect())
}

/// Tries a backup now and then, and returns the files of those that succeeded. There is at least one.
fn take_backups(folder: &Path, is_over: &AtomicBool) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for (number, host) in HOSTS.into_iter().cycle().enumerate() {
        if is_over.load(Relaxed) && (!files.is_empty() || number > 20) {
            break;
        }
        thread::sleep(BACKUP_INTERVAL);
        let file = folder.join(format!("{number}.backup"));
        let backup = format!("backup --out {} --volume {VOLUME} --timeout 8s", file.display());
        files.extend((command(&address(host), &backup).code == Some(0)).then_some(file));
    }
    assert!(!files.is_empty(), "no backup has succeeded");
    files
}
