//! The names and keys that users choose. Each is safe in a path, a header and a log.

use std::borrow::Cow;
use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

use crate::Address;

/// Text that is not a valid name. The message states the rule, and never repeats the text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadName(pub(crate) Cow<'static, str>);

macro_rules! name {
    ($name:ident, $rule:literal, $is_valid:expr) => {
        #[doc = $rule]
        #[derive(
            Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema,
        )]
        #[serde(try_from = "String")]
        pub struct $name(String);

        impl $name {
            /// The name as text.
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl TryFrom<String> for $name {
            type Error = BadName;

            fn try_from(name: String) -> Result<Self, BadName> {
                let is_valid: fn(&str) -> bool = $is_valid;
                if is_valid(&name) { Ok(Self(name)) } else { Err(BadName($rule.into())) }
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
    /// Makes a new key from the system's random generator.
    pub fn random() -> Self {
        Self(SecretKey::random().0.split_off(16))
    }
}

impl SecretKey {
    /// Makes a new key with 122 bits from the system's random generator.
    pub fn random() -> Self {
        Self(uuid::Uuid::new_v4().simple().to_string())
    }
}

/// A node as its operator knows it, by its `--id`. The number outlives the node's disks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, ToSchema)]
pub struct NodeNumber(u64);

impl NodeNumber {
    /// The highest number that a node may have.
    pub const MAX: u64 = 999_999_999;
    const RULE: BadName = BadName(Cow::Borrowed("a node's id is from 1 to 999999999"));

    /// The number in a node's Raft id. The id's higher digits count the node's earlier disks.
    pub fn in_raft_id(id: u64) -> Self {
        Self(id % (Self::MAX + 1))
    }

    /// The number as an integer.
    pub fn get(self) -> u64 {
        self.0
    }
}

impl TryFrom<u64> for NodeNumber {
    type Error = BadName;

    fn try_from(number: u64) -> Result<Self, BadName> {
        if (1..=Self::MAX).contains(&number) { Ok(Self(number)) } else { Err(Self::RULE) }
    }
}

impl<'de> Deserialize<'de> for NodeNumber {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        u64::deserialize(input)
            .map_err(|_| Self::RULE)
            .and_then(Self::try_from)
            .map_err(D::Error::custom)
    }
}

impl FromStr for NodeNumber {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        text.parse::<u64>().map_err(|_| Self::RULE)?.try_into()
    }
}

impl fmt::Display for NodeNumber {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// How an operator points at a node.
#[derive(Clone, Debug)]
pub enum NodeName {
    /// By its `--id`.
    Number(NodeNumber),
    /// By the address that it advertises.
    Address(Address),
}

impl FromStr for NodeName {
    type Err = BadName;

    fn from_str(text: &str) -> Result<Self, BadName> {
        if let Ok(number) = text.parse::<u64>() {
            return number.try_into().map(Self::Number);
        }
        text.parse()
            .map(Self::Address)
            .map_err(|_| BadName("it is neither a node's id nor its host:port".into()))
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
