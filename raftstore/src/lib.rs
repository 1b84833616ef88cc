//! A multi-raft node to embed: thousands of durable, replicated partitions in one process.
//!
//! A *partition* is one Raft group, and a *replica* is its copy on one *node*. You write the state
//! machine that each replica runs. The library owns the log, the network and the timers.
//!
//! 1. Implement [`StateMachine`]. With the feature `serde`, `TypedMachine` does that for you.
//! 2. Start a [`RaftServer`] on each node from a [`Config`], which names any other node as its
//!    [seed](Config::seeds).
//! 3. Give each server a factory of state machines with [`host`](RaftServer::host), after each start.
//! 4. [Found](RaftServer::found) partitions from any one node.
//! 5. Send commands and queries through the [`Partition`] handle that any node can
//!    [locate](RaftServer::locate). The library forwards them to the leader. If a call fails, its
//!    [`Error`] says whether it is safe to retry. A [`Session`] retries by itself.
//!
//! [`StoppedNode`] inspects the data folder of a node that is not running, and recovers partitions that
//! have lost their quorum. The feature `testkit` adds tools for testing a state machine.
//!
//! This example runs one partition on a single node:
//!
//! ```
//! use std::io::Read;
//! use raftstore::{BoxError, Bytes, Command, Config, RaftServer};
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
//! server.host(|_| Ok(Register::default())).await?;
//! let partition = server.found(7, [1]).await?;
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
//   testkit    a test cluster, a simulation and a state machine checker, for users' tests
//   typed      state machines and handles that use serde types in place of bytes
//   server     the handles that users hold; starting and stopping a node; hosting, founding and verifying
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
#[cfg(feature = "serde")]
mod typed;
mod worker;

pub use bytes::Bytes;
pub use consensus::{
    Index, MemberChange, MemberType, MembershipError, NodeId, PartitionId, ReplicationMode,
    RequestId, SessionId, Term,
};

pub use api::{
    Availability, BoxError, Command, Consistency, Error, Event, Events, FolderError, IntoMachine,
    Lag, MAX_BATCH_COMMANDS, MAX_BYTES, Member, MemberStatus, Partition, PartitionConfig,
    PartitionStatus, PeerStatus, Pending, Progress, ReceiptChange, Refusal, RequestOptions, Room,
    ServerStatus, Session, Snapshot, StartError, StateMachine, Verification,
};
pub use node::Config;
pub use server::{EntryContent, LogEntry, RaftServer, StoppedNode, StoredReplica};
#[cfg(feature = "serde")]
pub use typed::{Typed, TypedMachine, TypedSession};

#[cfg(doctest)]
#[doc = include_str!("../../docs/embedding/library.md")]
struct Guide;

#[cfg(doctest)]
#[doc = include_str!("../../docs/getting-started/first-service.md")]
struct Tutorial;
