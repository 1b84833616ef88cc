//! The two replicated state machines, and the planner that decides where replicas belong.
//!
//! - [`metadata`] is the state machine of the metadata group. It records nodes, volumes, placements and
//!   users, and publishes them as an immutable view.
//! - [`kv`] is the state machine of every other partition. It holds keys, locks and sequences.
//! - [`planner`] turns the nodes and placements of a view into moves, with pure functions.
//! - [`usage`] carries each replica's size from its state machine to the task that reports it.
//!
//! The library calls the state machines on its apply threads, where they may block on the store. This
//! layer imports only `store` and `base`. It sends nothing over the network and proposes no command:
//! the layers above do that.

pub(crate) mod kv;
pub(crate) mod metadata;
pub(crate) mod planner;
pub(crate) mod usage;
