//! What the request types share, so that serde checks a parameter as it parses it.
//!
//! An error states the rule and never repeats the value, which could be a secret.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

/// Defines an enum that is sent as one of a few words.
macro_rules! choice {
    ($(#[$doc:meta])* $name:ident { $($(#[$about:meta])* $variant:ident = $text:tt,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
        #[serde(try_from = "String")]
        pub enum $name {
            $(#[doc = concat!("`", $text, "`")] #[serde(rename = $text)] $(#[$about])* $variant,)+
        }

        impl $name {
            /// The word that is sent.
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl TryFrom<String> for $name {
            type Error = $crate::BadName;

            fn try_from(text: String) -> Result<Self, Self::Error> {
                match text.as_str() {
                    $($text => Ok(Self::$variant),)+
                    _ => Err($crate::BadName(format!("it must be {}", [$($text),+].join(" or ")).into())),
                }
            }
        }
    };
}
pub(crate) use choice;

/// Parses a parameter that must be a whole number from `MIN` to `MAX`.
pub(crate) fn within<'de, D, T, const MIN: u64, const MAX: u64>(input: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<u64>,
{
    let number = u64::deserialize(input).ok().filter(|number| (MIN..=MAX).contains(number));
    let rule = || D::Error::custom(format!("it must be a whole number from {MIN} to {MAX}"));
    number.and_then(|number| number.try_into().ok()).ok_or_else(rule)
}

/// The same as [`within`], for a parameter that may be left out.
pub(crate) fn optional<'de, D, T, const MIN: u64, const MAX: u64>(
    input: D,
) -> Result<Option<T>, D::Error>
where
    D: Deserializer<'de>,
    T: TryFrom<u64>,
{
    within::<D, T, MIN, MAX>(input).map(Some)
}
