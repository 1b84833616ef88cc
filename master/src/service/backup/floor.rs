//! Chooses a restored volume's *floor*: the number above which its versions, tokens and ids go on.
//!
//! The cluster that was backed up may have given out more numbers since, and the backup may have been
//! restored into another cluster already. This cluster shares only the wall clock with those, so the
//! floor rises with the time of the restore. The metadata group raises it further, past all numbers
//! that it has recorded itself.

use crate::base::timestamp::Timestamp;
use crate::state::kv::NumberBound;
use crate::state::metadata::ClockLine;

/// How many numbers are skipped whatever the clock says, to clear those given out after the backup.
const MARGIN: u64 = 1 << 32;

/// What is known of a volume's numbers when it is restored.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(crate) struct UsedNumbers {
    /// No number in the backup, or in the epoch that `--past` names, is above this.
    pub(crate) highest: NumberBound,
    /// When the backup was taken.
    pub(crate) time: Timestamp,
}

impl UsedNumbers {
    /// Returns the floor for a restore at `now`. It is always at least [`MARGIN`] above `highest`.
    pub(super) fn floor(self, now: Timestamp) -> NumberBound {
        self.floor_by_clock(now).unwrap_or(self.highest.plus(MARGIN))
    }

    /// Returns the floor that the clock gives, or `None` if the clock is too far behind or ahead to
    /// order this restore after earlier ones.
    pub(crate) fn floor_by_clock(self, now: Timestamp) -> Option<NumberBound> {
        let least = self.highest.plus(MARGIN);
        // A volume whose numbers were above the clock line stays as far above it, so that its floor
        // rises with time too.
        let lead = least.0.saturating_sub(ClockLine::at(self.time).0);
        Some(ClockLine::at(now).plus(lead)).filter(|floor| (least..=ClockLine::END).contains(floor))
    }
}

#[cfg(test)]
mod tests {
    use itertools::iproduct;

    use super::*;

    const YEAR_MS: u64 = 31_557_600_000;

    fn year(year: u64) -> Timestamp {
        Timestamp((year - 1970) * YEAR_MS)
    }

    #[test]
    fn a_later_restore_starts_higher_however_high_the_backup_is() {
        for highest in [0, 1 << 45, 100 << 45].map(NumberBound) {
            let past = UsedNumbers { highest, time: year(2030) };
            let [first, second] = [1000, 2000].map(|ms| past.floor(Timestamp(year(2030).0 + ms)));
            assert_eq!(second, first.plus(2_048_000), "{highest:?}");
        }
    }

    #[test]
    fn wrong_clocks_neither_lower_a_floor_nor_take_more_than_half_of_the_numbers() {
        let clocks = [year(1970), year(2030), year(2090), year(9999), Timestamp(u64::MAX)];
        for (time, now) in iproduct!(clocks, clocks) {
            let mut highest = NumberBound(1 << 45);
            for _ in 0..1000 {
                let floor = UsedNumbers { highest, time }.floor(now);
                assert!(floor >= highest.plus(MARGIN));
                highest = floor;
            }
            assert!(highest <= ClockLine::END.plus(1000 * MARGIN), "{time:?}, {now:?}");
        }
    }
}
