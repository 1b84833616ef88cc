//! Holds a reply back until the metadata has reserved the numbers in it.
//!
//! The numbers are versions, lock tokens and sequence ids. No client may see one above its volume's
//! recorded *ceiling*, because the next volume of the same name starts just above that.
//!
//! Only a volume that has a [`Numbering`] reserves numbers. Its ceiling is raised in the background
//! long before it is reached, so a request rarely waits, even while the metadata group is down.

use std::sync::Arc;

use raftstore::RequestOptions;

use super::{Call, RouteError};
use crate::base::deadline::Deadline;
use crate::base::format;
use crate::base::timestamp::Timestamp;
use crate::state::kv::{ChangePage, NumberBound, Outcome, Reply};
use crate::state::metadata::{Change, ClockLine, FIRST_RESERVATION, Numbering};

/// The most numbers that are reserved ahead.
const MAX_RESERVATION: u64 = 1 << 32;
/// The ceiling is raised once less than `1 / LOW_SHARE` of a reservation is left.
const LOW_SHARE: u64 = 8;

impl Call<'_> {
    /// Resolves once no later volume of this name can give out a number that is in the reply. It waits
    /// for the metadata group only if the reply is above the ceiling.
    pub(super) async fn reserve_numbers(&self, reply: &Reply) -> Result<(), RouteError> {
        let Some(highest) = self.volume.own_floor.and_then(|_| highest_number(reply)) else {
            return Ok(());
        };
        let view = self.router.metadata.view();
        let numbering = view.numbering(&self.volume).ok_or(RouteError::Withheld)?;
        let wanted = self.reservation(numbering, highest);
        if highest.plus(wanted / LOW_SHARE) <= numbering.ceiling {
            return Ok(());
        }
        let change =
            Change::ReserveNumbers { volume: self.volume.id, ceiling: highest.plus(wanted) };
        if highest > numbering.ceiling {
            let outcome =
                Box::pin(self.router.metadata.change(&change, self.options.deadline)).await;
            return outcome.ok().and_then(Result::ok).ok_or(RouteError::Withheld);
        }
        if let Ok(turn) = Arc::clone(&self.router.reserving).try_acquire_owned() {
            let options = RequestOptions::new().timeout(Deadline::standard().leader_wait());
            let group = self.router.metadata.partition();
            let pending = group.submit_with(format::encode(&change).into(), options);
            // If this fails, a later request tries again.
            tokio::spawn(async move { drop((Deadline::standard().limit(pending).await, turn)) });
        }
        Ok(())
    }

    /// How many numbers to reserve ahead. It grows with the volume's use and age, but more slowly
    /// than the [`ClockLine`], so that the next restore of the name still starts on that line.
    fn reservation(&self, numbering: &Numbering, highest: NumberBound) -> u64 {
        let used = highest.0.saturating_sub(numbering.floor.0);
        let age_ms = Timestamp::now().since(self.volume.created).as_millis() as u64;
        used.max(age_ms.saturating_mul(ClockLine::SLOPE / 2))
            .clamp(FIRST_RESERVATION, MAX_RESERVATION)
    }
}

/// The highest version, token or id that the reply would show a client.
fn highest_number(reply: &Reply) -> Option<NumberBound> {
    let of_outcome = |outcome: &Outcome| match outcome {
        Outcome::Found(version, _)
        | Outcome::FoundExpiring(version, ..)
        | Outcome::Written(version)
        | Outcome::Incremented(version, _) => Some(version.0),
        Outcome::Unmet(version) => version.map(|version| version.0),
        Outcome::Deleted
        | Outcome::NoKey
        | Outcome::RangeDeleted { .. }
        | Outcome::OverAllowance
        | Outcome::Exhausted
        | Outcome::Checked
        | Outcome::NotEmpty
        | Outcome::LockLost
        | Outcome::NotANumber
        | Outcome::Overflow => None,
    };
    let number = match reply {
        Reply::Outcomes(outcomes) => outcomes.iter().filter_map(of_outcome).max(),
        Reply::Aborted(_, outcome) => of_outcome(outcome),
        Reply::Page(page) => page.items.iter().map(|item| item.version.0).max(),
        Reply::Held(holder) => Some(holder.token.0),
        // The reply names only the first id, so `Call::act` reserves the rest.
        Reply::Advanced(first) => Some(*first),
        Reply::LastId(last) => *last,
        Reply::Position(version) | Reply::Changes(ChangePage { through: version, .. }) => {
            Some(version.0)
        }
        Reply::Described(_)
        | Reply::WrongRoute
        | Reply::Exhausted
        | Reply::NotHeld
        | Reply::Done
        | Reply::Exported(..)
        | Reply::OutOfOrder
        | Reply::IdReused
        | Reply::TooManyIds
        | Reply::Blocked
        | Reply::ScanBlocked(_)
        | Reply::Transaction(_)
        | Reply::Chores(_)
        | Reply::Slowed
        | Reply::HandOver(_)
        | Reply::LastTransfer(_)
        | Reply::Parcel(_)
        | Reply::Samples(..)
        | Reply::IsMeasured(_)
        | Reply::Queued(_)
        | Reply::QueueFull
        | Reply::WrongToken
        | Reply::IsTurn(_)
        | Reply::NoHistory => None,
    };
    number.map(NumberBound)
}
