//! A *directive*: the label of an entry that the library itself acts on when it applies the entry.
//!
//! | kind (1 byte) | then two numbers of 6 bytes and one of 3, little-endian, with 0 for those unused |
//! |---|---|
//! | 1, open a session | its timeout in milliseconds |
//! | 2, a session's command | the session, the command's sequence number, and how far that is past the last one answered |
//! | 3, renew a session | the session, and the last command answered |
//! | 4, close a session | the session |
//! | 5, verify | |

use consensus::{Label, LabelKind, Sequence, SessionId};

use super::archive::{Format, FormatError, formats};

formats! {
    Directive = "directive", version 5;
}

/// What the library is to do at an entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Directive {
    /// Start a session, whose id is the entry's index.
    Open {
        timeout_ms: u64,
    },
    /// Apply the entry's data if it is the session's next command. The client has the replies up to
    /// `answered`, which is at most [`MAX_UNANSWERED`](Self::MAX_UNANSWERED) before `sequence`.
    Command {
        session: SessionId,
        sequence: Sequence,
        answered: Sequence,
    },
    Renew {
        session: SessionId,
        answered: Sequence,
    },
    Close {
        session: SessionId,
    },
    /// Freeze the state, so that its digest can be compared with those of the other replicas.
    Verify,
}

impl Directive {
    pub(crate) const MAX_UNANSWERED: usize = (1 << 24) - 1;

    #[inline]
    pub(crate) fn encode(self) -> Label {
        let (kind, first, second, third) = match self {
            Self::Open { timeout_ms } => (1, timeout_ms, 0, 0),
            Self::Command { session, sequence, answered } => {
                (2, session.0, sequence.0, sequence.0 - answered.0)
            }
            Self::Renew { session, answered } => (3, session.0, answered.0, 0),
            Self::Close { session } => (4, session.0, 0, 0),
            Self::Verify => (5, 0, 0, 0),
        };
        let [first, second, third] = [first, second, third].map(u128::from);
        let bytes = (kind | first << 8 | second << 56 | third << 104).to_le_bytes();
        Label { kind: LabelKind::Directive, bytes }
    }

    #[inline]
    pub(crate) fn decode(bytes: [u8; Label::BYTES]) -> Result<Self, FormatError> {
        let field = |shift: u32| (u128::from_le_bytes(bytes) >> shift) as u64 & ((1 << 48) - 1);
        let (session, sequence) = (SessionId(field(8)), Sequence(field(56)));
        Ok(match bytes[0] {
            1 => Self::Open { timeout_ms: field(8) },
            2 => {
                let answered = Sequence(sequence.0.saturating_sub(field(104)));
                Self::Command { session, sequence, answered }
            }
            3 => Self::Renew { session, answered: sequence },
            4 => Self::Close { session },
            5 => Self::Verify,
            found => {
                let (format, known) = (Self::NAME, Self::VERSION);
                return Err(FormatError::UnknownVersion { format, found, known });
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bytes_are_pinned() {
        let (session, sequence, answered) = (SessionId(0x0102), Sequence(9), Sequence(6));
        for (directive, bytes) in [
            (Directive::Open { timeout_ms: 258 }, [1, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            (
                Directive::Command { session, sequence, answered },
                [2, 2, 1, 0, 0, 0, 0, 9, 0, 0, 0, 0, 0, 3, 0, 0],
            ),
            (
                Directive::Renew { session, answered },
                [3, 2, 1, 0, 0, 0, 0, 6, 0, 0, 0, 0, 0, 0, 0, 0],
            ),
            (Directive::Close { session }, [4, 2, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
            (Directive::Verify, [5, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ] {
            assert_eq!(directive.encode().bytes, bytes);
            assert_eq!(Directive::decode(bytes), Ok(directive));
        }
        assert!(matches!(Directive::decode([6; 16]), Err(FormatError::UnknownVersion { .. })));
    }
}
