//! A volume's name, by CubeFS's rule. It is safe in a path, a header and a log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct VolumeName(String);

#[derive(Debug, thiserror::Error)]
#[error(
    "a volume's name is 3 to 63 letters, digits, `_`, `.` or `-`, and starts and ends with a letter or digit"
)]
pub(crate) struct BadVolumeName;

impl VolumeName {
    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for VolumeName {
    type Err = BadVolumeName;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let is_plain = |c: char| c.is_ascii_alphanumeric();
        let is_valid = (3..=63).contains(&name.len())
            && name.starts_with(is_plain)
            && name.ends_with(is_plain)
            && name.chars().all(|c| is_plain(c) || "_.-".contains(c));
        if is_valid { Ok(Self(name.to_owned())) } else { Err(BadVolumeName) }
    }
}

impl fmt::Display for VolumeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_fit_the_rule_parse() {
        for name in ["abc", "0_.-Z", &"a".repeat(63)] {
            assert!(name.parse::<VolumeName>().is_ok(), "{name}");
        }
        for name in ["", "ab", "-ab", "ab.", "a b", "a/b", "aéb", &"a".repeat(64)] {
            assert!(name.parse::<VolumeName>().is_err(), "{name}");
        }
    }
}
