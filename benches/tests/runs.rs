//! Each benchmark runs to its end, which includes its check that the replicas agree. Nothing here
//! depends on how fast it was.

use std::path::Path;
use std::process::{Command, Output};

use serde_json::Value;

fn bench(arguments: &str) -> Output {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bench"));
    let output = command.args(arguments.split(' ')).current_dir(&folder).output().unwrap();
    assert_eq!(folder.path().read_dir().unwrap().count(), 0, "the nodes' data is deleted");
    output
}

fn rows(arguments: &str) -> Vec<Value> {
    let output = bench(&format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect()
}

#[test]
fn throughput_prints_a_line_for_each_run_and_their_ratio_and_draws_them() {
    let chart = tempfile::NamedTempFile::new().unwrap();
    let path = chart.path().display();
    let rows = rows(&format!(
        "throughput --only raftstore,floor --partitions 10 --seconds 2 --outstanding 30 --skew 1 --chart {path}"
    ));
    let [ours, floor, ratio] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!((&ours["system"], &floor["system"]), (&"raftstore".into(), &"floor".into()));
    assert_eq!(ours["partitions"], 10);
    assert!(ours["p50_ms"].as_f64().unwrap() <= ours["p99_ms"].as_f64().unwrap());
    assert!(ours["cpu_us_per_op"].as_f64().unwrap() > 0.0);
    assert_eq!(ratio["raftstore_ops_per_sec"], ours["ops_per_sec"]);
    assert_eq!(ratio["its_ops_per_sec"], floor["ops_per_sec"]);
    assert!(std::fs::read_to_string(chart.path()).unwrap().contains("floor"));
}

#[test]
fn failover_ends_when_every_partition_has_taken_a_write() {
    let rows = rows("failover --partitions 30");
    assert_eq!(rows[0]["partitions"], 30);
    assert!(rows[0]["writable_sec"].is_number());
}

#[test]
fn threads_and_descriptors_do_not_grow_with_partitions() {
    for row in rows("idle --partitions 2000 --seconds 1") {
        for resource in ["threads", "descriptors"] {
            assert!(row[resource].as_u64().unwrap() < 200, "{row}");
        }
    }
}

#[test]
fn a_value_out_of_range_is_named() {
    let output = bench("throughput --partitions 0");
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("--partitions"));
}

/// Cargo gives a test only its own package's binaries. `cargo test --workspace` builds this one too.
#[test]
#[ignore = "it needs the master's binary"]
fn http_fills_a_volume_and_then_puts_and_gets_with_each_number_of_clients() {
    let master = Path::new(env!("CARGO_BIN_EXE_bench")).with_file_name("master");
    let master = master.display();
    let rows = rows(&format!(
        "http --master {master} --partitions 3 --keys 500 --clients 4,1 --seconds 1"
    ));
    let runs: Vec<_> =
        rows.iter().map(|row| format!("{} {}", row["operation"], row["clients"])).collect();
    assert_eq!(runs, [r#""fill" 256"#, r#""put" 4"#, r#""get" 4"#, r#""put" 1"#, r#""get" 1"#]);
    assert!(rows.iter().all(|row| row["max_ms"].as_f64() > Some(0.0)), "{rows:?}");
}

#[test]
#[ignore = "it needs the master's binary"]
fn grow_measures_each_step_and_charts_them() {
    let master = Path::new(env!("CARGO_BIN_EXE_bench")).with_file_name("master");
    let chart = tempfile::NamedTempFile::new().unwrap();
    let (master, path) = (master.display(), chart.path().display());
    let rows = rows(&format!("grow --master {master} --keys 5000 --step 2000 --chart {path}"));
    assert_eq!(rows.iter().map(|row| &row["keys"]).collect::<Vec<_>>(), [2000, 4000, 5000]);
    assert!(rows.iter().all(|row| row["peak_rss_mib"].as_f64() > Some(1.0)), "{rows:?}");
    assert!(std::fs::read_to_string(chart.path()).unwrap().contains("Peak memory"));
}
