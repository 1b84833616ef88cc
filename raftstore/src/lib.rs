//! A multi-raft node to embed: thousands of durable, replicated partitions in one process.
//!
//! Implement [`StateMachine`], start a [`RaftServer`] on each node, and create partitions. The
//! library owns the log, the network and the timers.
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

// The folders are layers. From the top they are testkit, server, worker, apply, node, transport,
// snapshot, identity, format and api. Each imports only those after it, and never imports through
// the re-exports below. `master/tests/layers.rs` checks that.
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
