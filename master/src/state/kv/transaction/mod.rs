//! Transactions: work that happens on several partitions at one instant, or on none. An atomic batch that
//! spans partitions is one, and so is the instant of a backup.
//!
//! This is two-phase commit, with every step in a partition's log:
//!
//! 1. Each partition *prepares* its part. It tries the work out, and then *holds* all that the work reads or
//!    writes. The first partition, the *decider*, prepares before the others.
//! 2. The decider *commits*, which is the decision. The others then commit too. Only a commit changes keys.
//! 3. Once all have committed, the decider *forgets* the transaction.
//!
//! Each attempt has an id of its own, and is prepared only once on each partition. So if the decider has no
//! record of an id that another partition still holds, it never will commit it. That lets any node settle a
//! transaction whose coordinator has gone.
//!
//! Of two transactions that conflict, the older one waits and the younger one starts again, with the age that
//! it had. So none waits in a circle, and each is the oldest in the end.
//!
//! | file | job |
//! |---|---|
//! | [`protocol`] | The steps, and the answers to them |
//! | [`coordinator`] | Takes a transaction through its steps, by way of a [`Courier`] |
//! | [`chore`] | Settles a transaction that is overdue or was given up |
//! | [`place`] | Lets a plain write wait in turn |
//! | [`table`], [`footprint`] | The transactions that a partition has records of, and what each holds |
//!
//! A partition's side of each step is in `machine/participant.rs`. Nothing here does I/O, so
//! `tests/transactions.rs` can run it all under seeded faults.

mod chore;
mod coordinator;
mod footprint;
mod place;
mod protocol;
mod table;

pub(crate) use chore::Chore;
pub(super) use coordinator::on_each;
pub(crate) use coordinator::{Courier, Failure, Part, Transaction, Verdict};
pub(super) use footprint::{Access, Footprint};
pub(crate) use place::Place;
pub(crate) use protocol::{Age, Proposal, Standing, Step, TransactionId, Work};
pub(crate) use table::Dues;
pub(super) use table::{Record, State, Transactions, Turn};
