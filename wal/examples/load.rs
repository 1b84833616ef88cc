//! Measures one log under appends of 150 bytes to random groups.
//!
//! Arguments: groups, appends a second, seconds, and how many entries a group gathers before it
//! compacts them all. The log lives in the folder for temporary files.

use std::error::Error;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use wal::{Batch, GroupId, Index, Options, Wal};

const BATCH_ENTRIES: u32 = 256;
const BATCHES_IN_FLIGHT: usize = 12;

fn main() -> Result<(), Box<dyn Error>> {
    let numbers: Vec<u32> =
        env::args().skip(1).map(|text| text.parse()).collect::<Result<_, _>>()?;
    let [groups @ (1..), rate @ (1..), seconds @ (1..), compact_every @ (1..)] = numbers[..] else {
        return Err("usage: load GROUPS RATE SECONDS COMPACT_EVERY, all above zero".into());
    };
    let folder = tempfile::tempdir()?;
    let wal = Wal::open(folder.path(), Options::default())?;
    let mut lasts = vec![0; groups as usize];
    let mut random = fastrand::Rng::with_seed(1);
    let (done, durable) = mpsc::channel();
    let mut latencies = Vec::new();

    let started = Instant::now();
    let mut sent = 0;
    while started.elapsed().as_secs() < seconds.into() {
        let due = Duration::from_secs(sent as u64) * BATCH_ENTRIES / rate;
        thread::sleep(due.saturating_sub(started.elapsed()));
        if sent - latencies.len() == BATCHES_IN_FLIGHT {
            latencies.push(durable.recv()?);
        }
        let mut batch = Batch::default();
        for _ in 0..BATCH_ENTRIES {
            let group = random.usize(..lasts.len());
            let (id, last) = (GroupId(group as u64), &mut lasts[group]);
            if *last == 0 {
                batch.set_state(id, &[0; 24]);
            } else if *last % u64::from(compact_every) == 0 {
                batch.compact(id, Index(*last));
            }
            *last += 1;
            batch.append(id, Index(*last), &[&[7; 150]]);
        }
        let (done, written) = (done.clone(), Instant::now());
        wal.write(batch, move || done.send(written.elapsed()).unwrap_or_default());
        sent += 1;
    }
    let elapsed = started.elapsed().as_secs_f64();
    let cpu_seconds = cpu_seconds()?;
    wal.close()?;

    latencies.extend(durable.try_iter());
    latencies.sort();
    let appends = sent as f64 * f64::from(BATCH_ENTRIES);
    println!(
        "{:.0} appends/s, {:.2} us of CPU each, durable after {:.1?} (median), {:.1?} (p99), {:.1?} (most)",
        appends / elapsed,
        cpu_seconds * 1e6 / appends,
        latencies[sent / 2],
        latencies[sent * 99 / 100],
        latencies[sent - 1],
    );
    Ok(())
}

/// The time that the live threads of this process have spent running.
fn cpu_seconds() -> Result<f64, Box<dyn Error>> {
    let mut nanoseconds = 0.0;
    for task in fs::read_dir("/proc/self/task")? {
        let figures = fs::read_to_string(task?.path().join("schedstat"))?;
        nanoseconds += figures.split(' ').next().unwrap_or_default().parse::<f64>()?;
    }
    Ok(nanoseconds / 1e9)
}
