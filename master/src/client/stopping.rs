//! `master node safe-to-stop`.

use std::thread;
use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::admin::{Call, Data};
use super::cluster::Status;
use super::connection::Connection;
use super::output::Output;
use super::progress;
use crate::admin::NodeName;
use crate::metadata::NodeNumber;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Verdict {
    #[serde(rename = "ID")]
    id: NodeNumber,
    safe: bool,
    reasons: Vec<String>,
}

pub(super) fn run(
    node: &NodeName,
    wait: bool,
    connection: &Connection,
    output: Output,
) -> Result<()> {
    let (spinner, started) = (progress::spinner("asking the nodes".to_owned()), Instant::now());
    let may_wait = || wait && started.elapsed() < connection.timeout;
    let verdict = loop {
        // A node that the cluster does not have is no reason to wait.
        let found = match Status::fetch(connection) {
            Ok(status) => ask(status.view.node(node)?.id, connection),
            Err(error) => Err(error),
        };
        match found {
            Err(reason) if may_wait() => spinner.set_message(super::plain(&reason.to_string())),
            found => break found?,
        }
        thread::sleep(progress::POLL_INTERVAL);
    };
    drop(spinner);
    output.show(&verdict, |verdict| format!("node {} is safe to stop", verdict.id))
}

fn ask(id: NodeNumber, connection: &Connection) -> Result<Data<Verdict>> {
    let verdict = Call::read("/dataNode/safeToStop").with("id", id).send(connection)?;
    let Verdict { safe, reasons, .. } = &verdict.view;
    ensure!(*safe, "node {id} is not safe to stop: {}", reasons.join("; "));
    Ok(verdict)
}
