//! Hand-overs: one partition, the *giver*, passes the upper part of its region to another, the *taker*. In a
//! split the taker is new. In a merge it is the neighbour below, and gets the whole region.
//!
//! 1. The metadata records the hand-over, under an id that is higher than all before it.
//! 2. The taker *opens*. The region is copied through its log while the giver serves it, and then the changes
//!    made meanwhile, in rounds until few are left.
//! 3. The giver *freezes* the region, and no longer serves it. The last changes are copied.
//! 4. The taker *activates* the region, and serves it.
//! 5. The metadata commits the new route. The giver *sweeps* the region's records away.
//!
//! Only the driver that opened the taker copies. If it fails, any driver can *settle* the hand-over: it is
//! finished if the taker has activated, and otherwise called off. The taker's log puts those two in order.
//!
//! | file | job |
//! |---|---|
//! | [`protocol`] | The steps, and the answers to them |
//! | [`ownership`] | A partition's record of what it owns, and the rules by which steps change that |
//! | [`copy`], [`parcel`] | Read the region and its changes from the giver, and store them in the taker |
//! | [`driver`] | Takes a hand-over through its steps, by way of a [`Crew`] |
//! | [`rebuild`] | Makes the partitions agree again after a recovery has rolled some back |
//! | [`names`], [`split_point`](mod@split_point) | Walk a partition bit by bit, to sweep it or to find where to split it |
//!
//! A partition's side of each step is in `machine/party.rs`. Nothing here does I/O, so `tests/hand_overs`
//! can run it all under seeded faults.

mod copy;
mod driver;
mod names;
mod ownership;
mod parcel;
mod protocol;
mod rebuild;
mod split_point;

pub(super) use copy::Tracked;
pub(crate) use driver::{Crew, Driver, Setback};
pub(crate) use names::Cursor;
pub(super) use names::sweep;
pub(super) use ownership::Ownership;
pub(super) use parcel::{Change, Clocks, Taker};
pub(crate) use protocol::{Baton, HandOverId, Reading, Standing, Step, Tenure, Transfer};
pub(crate) use rebuild::{Candidate, Rebuild};
pub(super) use split_point::sample;
pub(crate) use split_point::{Goal, Sample, split_point};
