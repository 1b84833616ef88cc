//! The names and keys that users choose. Each is safe in a path, a header and a log.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// It gives the rule, and never repeats the text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct BadName(&'static str);

macro_rules! name {
    ($name:ident, $rule:literal, $is_valid:expr) => {
        #[doc = $rule]
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(try_from = "String")]
        pub(crate) struct $name(String);

        impl $name {
            pub(crate) fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(name: String) -> Result<Self, BadName> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(&name) { Ok(Self(name)) } else { Err(BadName($rule)) }
            }
        }

        impl FromStr for $name {
            type Err = BadName;

            fn from_str(name: &str) -> Result<Self, BadName> {
                name.to_owned().try_into()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.as_str().fmt(formatter)
            }
        }
    };
}

name!(
    VolumeName,
    "a volume's name is 3 to 63 letters, digits, `_`, `.` or `-`, and starts and ends with a letter or digit",
    |name| is_word(name, 3..=63, "_.-") && name.starts_with(is_plain) && name.ends_with(is_plain)
);
name!(Zone, "a zone's name is 1 to 63 letters, digits, `_`, `.` or `-`", |name| {
    is_word(name, 1..=63, "_.-")
});
name!(
    UserId,
    "a user's id is 1 to 21 letters, digits, `_` or `-`, and starts with a letter",
    |name| { is_word(name, 1..=21, "_-") && name.starts_with(|c: char| c.is_ascii_alphabetic()) }
);
name!(AccessKey, "an access key is 16 letters or digits", |key| is_word(key, 16..=16, ""));
name!(SecretKey, "a secret key is 32 letters or digits", |key| is_word(key, 32..=32, ""));

impl Default for Zone {
    fn default() -> Self {
        Self("default".to_owned())
    }
}

impl AccessKey {
    pub(crate) fn random() -> Self {
        Self(SecretKey::random().0.split_off(16))
    }
}

impl SecretKey {
    /// It has 122 bits from the system's generator.
    pub(crate) fn random() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }
}

fn is_plain(c: char) -> bool {
    c.is_ascii_alphanumeric()
}

fn is_word(text: &str, lengths: RangeInclusive<usize>, marks: &str) -> bool {
    lengths.contains(&text.len()) && text.chars().all(|c| is_plain(c) || marks.contains(c))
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
        assert!(["a_1", "team-a"].iter().all(|id| id.parse::<UserId>().is_ok()));
        for name in ["", "1a", "-a", "a:b", &"a".repeat(22)] {
            assert!(name.parse::<UserId>().is_err(), "{name}");
        }
    }

    #[test]
    fn random_keys_fit_their_rules() {
        assert!(AccessKey::random().as_str().parse::<AccessKey>().is_ok());
        assert!(SecretKey::random().as_str().parse::<SecretKey>().is_ok());
    }
}
