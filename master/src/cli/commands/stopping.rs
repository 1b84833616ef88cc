//! `master node safe-to-stop`: asks whether every partition would keep a quorum without a node.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use raftstore_api::nodes::{SAFE_TO_STOP, SafeToStop};
use raftstore_api::{NodeName, NodeNumber};

use super::cluster::{fetch_status, find_node};
use super::connection::Connection;
use super::progress;
use crate::cli::output::{Output, plain};

pub(super) fn run(
    node: &NodeName,
    wait: bool,
    connection: &Connection,
    output: Output,
) -> Result<()> {
    let (spinner, started) = (progress::spinner("asking the nodes".to_owned()), Instant::now());
    let may_wait = || wait && started.elapsed() < connection.timeout;
    let verdict = loop {
        // An unknown node fails the command at once. Any other failure is retried under `--wait`.
        let found = match fetch_status(connection) {
            Ok(status) => ask(find_node(&status, node)?.id, connection),
            Err(error) => Err(error),
        };
        match found {
            Err(reason) if may_wait() => spinner.set_message(plain(&reason.to_string())),
            found => break found?,
        }
        thread::sleep(progress::POLL_INTERVAL);
    };
    drop(spinner);
    output.show(&verdict, |verdict| format!("node {} is safe to stop", verdict.id))
}

fn ask(id: NodeNumber, connection: &Connection) -> Result<SafeToStop> {
    let verdict = connection.call(SAFE_TO_STOP, id.into())?;
    ensure!(verdict.safe, "node {id} is not safe to stop: {}", verdict.reasons.join("; "));
    Ok(verdict)
}
