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

mod apply;
mod archive;
mod budget;
mod config;
mod error;
mod event;
mod format;
mod handle;
mod identity;
mod lifetime;
mod machine;
mod monitor;
mod node;
mod partition;
mod peers;
mod registry;
mod replica;
mod request;
mod room;
mod series;
mod server;
mod snapshot;
mod status;
mod stopped;
#[cfg(feature = "testkit")]
pub mod testkit;
#[cfg(test)]
mod tests;
mod ticker;
mod transport;
mod worker;

pub use bytes::Bytes;
pub use consensus::{
    Index, MemberChange, MemberType, MembershipError, NodeId, PartitionId, ReplicationMode,
    RequestId, Term,
};

pub use config::{Config, PartitionConfig};
pub use error::{BoxError, Error, FolderError, StartError};
pub use event::{Event, Events};
pub use machine::{Command, ReceiptChange, Snapshot, StateMachine};
pub use partition::{MAX_BYTES, Partition, Pending, RequestOptions};
pub use room::Room;
pub use server::RaftServer;
pub use status::{
    Availability, Lag, Member, MemberStatus, PartitionStatus, PeerStatus, Progress, ServerStatus,
};
pub use stopped::{EntryContent, LogEntry, StoppedNode, StoredReplica};
pub use transport::Refusal;

#[cfg(doctest)]
#[doc = include_str!("../../docs/library.md")]
struct Guide;
