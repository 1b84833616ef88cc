//! Starts and kills the node processes of a run, and sends them orders over their standard input.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bench_harness::{LoadReport, NodeStatus, Order, REPLICAS, Setup, placement};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::TempDir;

use crate::options::Options;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(120);

/// A system that can be measured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Contender {
    Raftstore,
    Floor,
    Peer(PathBuf),
}

impl Contender {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Raftstore => "raftstore",
            Self::Floor => "floor",
            Self::Peer(_) => "peer",
        }
    }

    fn command(&self) -> Result<Command> {
        let (program, argument) = match self {
            Self::Raftstore => (std::env::current_exe()?, Some("node")),
            Self::Floor => (std::env::current_exe()?, Some("floor-node")),
            Self::Peer(program) => (program.clone(), None),
        };
        let mut command = Command::new(program);
        command.args(argument);
        Ok(command)
    }
}

/// One node's process. It is killed when this is dropped, and exits by itself if `bench` dies.
pub(crate) struct Process {
    child: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
    pub(crate) setup: Setup,
}

impl Process {
    fn start(contender: &Contender, setup: Setup) -> Result<Self> {
        let mut command = contender.command()?;
        let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut child =
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?;
        let (input, output) = child.stdin.take().zip(child.stdout.take()).expect("both are piped");
        let mut process = Self { child, input, output: BufReader::new(output), setup };
        process.send(&process.setup.clone())?;
        process.setup.listen = process.receive()?;
        Ok(process)
    }

    pub(crate) fn id(&self) -> u32 {
        self.child.id()
    }

    pub(crate) fn send(&mut self, line: &impl Serialize) -> Result<()> {
        let sent = writeln!(self.input, "{}", serde_json::to_string(line)?);
        sent.with_context(|| format!("node {} has stopped", self.setup.node))
    }

    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        let mut line = String::new();
        self.output.read_line(&mut line)?;
        serde_json::from_str(&line)
            .with_context(|| format!("node {} did not answer", self.setup.node))
    }

    pub(crate) fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.send(order)?;
        self.receive()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `kill` and `wait` fail only if the process has gone already.
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

pub(crate) struct Cluster {
    /// The nodes that are running.
    pub(crate) nodes: Vec<Process>,
    contender: Contender,
    partitions: u64,
    addresses: Vec<SocketAddr>,
    _folder: TempDir,
}

impl Cluster {
    /// Starts the processes, with no partitions yet.
    pub(crate) fn start(contender: &Contender, options: &Options, partitions: u64) -> Result<Self> {
        ensure!(
            options.nodes == REPLICAS || *contender == Contender::Raftstore,
            "the {} runs only on {REPLICAS} nodes",
            contender.name()
        );
        let folder = TempDir::with_prefix_in("bench-data-", &options.data_dir)?;
        let setup = |node: usize| Setup {
            node,
            nodes: options.nodes,
            listen: ([127, 0, 0, 1], 0).into(),
            folder: folder.path().join(node.to_string()),
            partitions,
            snapshot_bytes: options.snapshot_bytes,
            sessions: options.sessions,
        };
        let nodes = (0..options.nodes)
            .map(|node| Process::start(contender, setup(node)))
            .collect::<Result<Vec<_>>>()?;
        let addresses = nodes.iter().map(|node| node.setup.listen).collect();
        Ok(Self { nodes, contender: contender.clone(), partitions, addresses, _folder: folder })
    }

    /// Opens every partition, and waits until every replica has a leader.
    pub(crate) fn open(&mut self) -> Result<()> {
        self.ask_all::<()>(&Order::Open(self.addresses.clone()))?;
        wait_for("every partition to have a leader", || {
            let status = self.status()?;
            Ok(status.leading == self.partitions && status.leaderless == 0)
        })
    }

    /// Kills every node, and starts them again at once with their data and no partitions open.
    pub(crate) fn restart(&mut self) -> Result<()> {
        self.nodes.iter_mut().try_for_each(|node| node.child.kill())?;
        let setups: Vec<_> = self.nodes.drain(..).map(|node| node.setup.clone()).collect();
        let contender = &self.contender;
        self.nodes = std::thread::scope(|scope| {
            let start = |setup| scope.spawn(move || Process::start(contender, setup));
            let starts: Vec<_> = setups.into_iter().map(start).collect();
            starts
                .into_iter()
                .map(|start| start.join().expect("it returns its errors"))
                .collect::<Result<_>>()
        })?;
        Ok(())
    }

    /// Kills the first node, which leads its share of the partitions. Returns the setup that revives it.
    pub(crate) fn kill_first(&mut self) -> Setup {
        self.nodes.remove(0).setup.clone()
    }

    /// Starts a node that was killed, and opens its partitions.
    pub(crate) fn revive(&self, setup: Setup) -> Result<Process> {
        let mut process = Process::start(&self.contender, setup)?;
        process.ask::<()>(&Order::Open(self.addresses.clone()))?;
        Ok(process)
    }

    pub(crate) fn send_all(&mut self, order: &Order) -> Result<()> {
        self.nodes.iter_mut().try_for_each(|node| node.send(order))
    }

    pub(crate) fn receive_all<T: DeserializeOwned>(&mut self) -> Result<Vec<T>> {
        self.nodes.iter_mut().map(Process::receive).collect()
    }

    pub(crate) fn ask_all<T: DeserializeOwned>(&mut self, order: &Order) -> Result<Vec<T>> {
        self.send_all(order)?;
        self.receive_all()
    }

    /// Adds up the statuses of the running nodes.
    pub(crate) fn status(&mut self) -> Result<NodeStatus> {
        Ok(self.ask_all::<NodeStatus>(&Order::NodeStatus)?.iter().fold(
            NodeStatus::default(),
            |all, one| NodeStatus {
                leading: all.leading + one.leading,
                leaderless: all.leaderless + one.leaderless,
                leader_changes: all.leader_changes + one.leader_changes,
            },
        ))
    }

    /// Waits until each partition has acknowledged one write.
    pub(crate) fn write_to_each(&mut self) -> Result<()> {
        let mut written = vec![false; self.partitions as usize];
        wait_for("every partition to take a write", || {
            for partition in self.ask_all::<Vec<usize>>(&Order::WriteNew)?.concat() {
                written[partition] = true;
            }
            let is_done = !written.contains(&false);
            if !is_done {
                // Each round makes the nodes go over all their partitions. The pause grows with the
                // number of partitions, so that polling does not crowd out the nodes' own work.
                std::thread::sleep(Duration::from_micros(written.len() as u64 / 4));
            }
            Ok(is_done)
        })
    }

    /// Waits until all replicas of each partition have applied the same number of commands. That
    /// number must be `before` plus the commands acknowledged since, plus at most those whose
    /// outcome is unknown.
    pub(crate) fn check_counts(&mut self, before: &[u64], reports: &[LoadReport]) -> Result<()> {
        let sum = |partition, field: fn(&LoadReport) -> &Vec<u64>| -> u64 {
            reports.iter().filter_map(|report| field(report).get(partition)).sum::<u64>()
        };
        let mut problem = String::new();
        let agreed = wait_for("the replicas to agree with what was acknowledged", || {
            let counts: Vec<Vec<u64>> = self.ask_all(&Order::Counts)?;
            for (partition, before) in before.iter().enumerate() {
                let least = before + sum(partition, |report| &report.acknowledged);
                let expected = least..=least + sum(partition, |report| &report.unknown);
                let holders = placement(partition as u64, self.addresses.len());
                let held = self.nodes.iter().zip(&counts);
                let held = held.filter(|(process, _)| holders.contains(&process.setup.node));
                let found: Vec<_> = held.map(|(_, counts)| counts[partition]).collect();
                if found.iter().any(|count| *count != found[0] || !expected.contains(count)) {
                    problem = format!(
                        "partition {partition} should have applied {expected:?} commands, and has {found:?}"
                    );
                    return Ok(false);
                }
            }
            Ok(true)
        });
        agreed.context(problem)
    }
}

fn wait_for(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !condition()? {
        if started.elapsed() > PATIENCE {
            bail!("waited {PATIENCE:?} for {what}");
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(())
}
