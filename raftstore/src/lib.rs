//! A multi-raft node to embed: thousands of durable, replicated partitions in one process.
//!
//! A *partition* is one Raft group, and a *replica* is its copy on one *node*. You write the state
//! machine that each replica runs. The library owns the log, the network and the timers.
//!
//! 1. Implement [`StateMachine`].
//! 2. Start a [`RaftServer`] on each node from a [`Config`], and name its peers with
//!    [`add_node`](RaftServer::add_node).
//! 3. Call [`create_partition`](RaftServer::create_partition) on each node that is to hold a replica.
//!    Make the same calls again after a restart.
//! 4. Send commands and queries through the [`Partition`] handle of any node. The library forwards them
//!    to the leader. If a call fails, its [`Error`] says whether it is safe to retry.
//!
//! [`StoppedNode`] inspects the data folder of a node that is not running, and recovers partitions that
//! have lost their quorum. The feature `testkit` adds tools for testing a state machine.
//!
//! This example runs one partition on a single node:
//!
//! ```
//! use std::io::Read;
//! use raftstore::{BoxError, Bytes, Command, Config, PartitionConfig, RaftServer};
//! use raftstore::{Snapshot, StateMachine};
//!
//! /// Remembers the last command, and replies with the one before.
//! #[derive(Default)]
//! struct Register(Vec<u8>);
//!
//! impl StateMachine for Register {
//!     fn apply(&mut self, command: &Command) -> Result<Bytes, BoxError> {
//!         Ok(std::mem::replace(&mut self.0, command.data().to_vec()).into())
//!     }
//!     fn snapshot(&mut self) -> Result<Snapshot, BoxError> {
//!         Ok(self.0.clone().into())
//!     }
//!     fn restore(&mut self, snapshot: &mut dyn Read) -> Result<(), BoxError> {
//!         self.0.clear();
//!         snapshot.read_to_end(&mut self.0)?;
//!         Ok(())
//!     }
//! }
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), BoxError> {
//! let folder = tempfile::tempdir()?;
//! let server = RaftServer::start(Config::new(1, ([127, 0, 0, 1], 0), folder.path())).await?;
//! let config = PartitionConfig::bootstrap(7, [1]);
//! let partition = server.create_partition(config, Register::default()).await?;
//!
//! partition.submit("first".into()).await?;
//! assert_eq!(partition.submit("second".into()).await?, "first");
//! server.shutdown().await?;
//! # Ok(())
//! # }
//! ```

#![forbid(unsafe_code)]

// A map for contributors. The folders are layers, listed here from the top:
//
//   testkit    a test cluster and a state machine checker, for users' tests
//   server     the handles that users hold; starting, ticking and stopping a node
//   worker     the threads that run Raft, each around one `consensus::host::Host`
//   apply      the thread pools that run state machines
//   node       the state that those threads share, and the inputs that they send to workers
//   transport  QUIC links to peers
//   snapshot   snapshot contents and files
//   identity   which node a data folder belongs to, and which disks it has met
//   format     the bytes on the wire and on disk
//   api        the plain public types and traits
//
// Each layer imports only those below it, and never through the re-exports in this file.
// `master/tests/layers.rs` checks that.
mod api;
mod apply;
mod format;
mod identity;
mod node;
mod server;
mod snapshot;
#[cfg(feature = "testkit")]
pub mod testkit;
#[cfg(test)]
mod tests;
mod transport;
mod worker;

pub use bytes::Bytes;
pub use consensus::{
    Index, MemberChange, MemberType, MembershipError, NodeId, PartitionId, ReplicationMode,
    RequestId, Term,
};

pub use api::{
    Availability, BoxError, Command, Error, Event, Events, FolderError, Lag, MAX_BATCH_COMMANDS,
    MAX_BYTES, Member, MemberStatus, Partition, PartitionConfig, PartitionStatus, PeerStatus,
    Pending, Progress, ReceiptChange, Refusal, RequestOptions, Room, ServerStatus, Snapshot,
    StartError, StateMachine,
};
pub use node::Config;
pub use server::{EntryContent, LogEntry, RaftServer, StoppedNode, StoredReplica};

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding/library.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/getting-started/first-service.md")]
struct Tutorial;
