//! The requests, replies, error codes and limits of a Raftstore cluster's HTTP API.
//!
//! The server decodes its requests into these types and encodes its replies from them, its OpenAPI
//! document is generated from them, and `raftstore-client` sends them. So the three cannot drift
//! apart. This crate does no I/O, and depends on no part of the server.
//!
//! The API has two families of routes:
//!
//! - The **data routes** under `/v1/volumes/` serve keys, batches, watches, locks and sequences. Their types
//!   are in [`data`]. They report an error with an HTTP status and an [`ErrorBody`].
//! - The **admin routes** have the paths, parameters and field names of CubeFS's master, so that its
//!   tools work. Each is an [`AdminRoute`] constant in the module for its topic, beside its request
//!   and reply types. They answer in an [`Envelope`], which carries a [`Code`] if they refuse.
//!
//! In a reply, a figure that is not known is null or left out, and is never zero. Some fields exist
//! only because CubeFS's clients need them. Those describe its file system, and are zero or empty.

mod address;
mod errors;
mod names;
mod parameters;
mod route;

pub mod cluster;
pub mod data;
pub mod limits;
pub mod nodes;
pub mod partitions;
pub mod raft;
pub mod rate_limits;
pub mod routing;
pub mod users;
pub mod volumes;

pub use address::{Address, BadAddress};
pub use errors::{Code, Envelope, ErrorBody, ErrorKind};
pub use names::{AccessKey, BadName, NodeName, NodeNumber, SecretKey, UserId, VolumeName, Zone};
pub use route::{AdminRoute, Effect, Input, NoParameters};
