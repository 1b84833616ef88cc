//! Runs a partition's [share](Share) of a batch, and answers a repeat from the outcomes that were kept.

use std::io;

use raftstore::Command;

use super::KeyValueFsm;
use crate::base::format;
use crate::state::kv::kept_outcomes::KeptOutcomes;
use crate::state::kv::{Answer, KeyedRequest, Mode, Refusal, Reply, Share, VersionEpoch};

impl KeyValueFsm {
    /// Carries out those of a keyed share's operations that have no outcome yet.
    pub(super) fn run_once(
        &mut self,
        share: Share,
        request: KeyedRequest,
        entry: &Command,
        epoch: VersionEpoch,
    ) -> io::Result<Reply> {
        let (scheme, is_atomic) = (self.place.scheme, share.batch.mode == Mode::Atomic);
        let mut kept = match self.kept_outcomes(request, entry)? {
            Err(refusal) => return Ok(refusal),
            Ok(Some(kept)) if is_atomic => {
                return Ok(atomic_reply(&share, kept.answer(scheme, &share)));
            }
            Ok(kept) => kept.unwrap_or_default(),
        };
        let (rest, passes) = kept.remainder(scheme, &share);
        if !rest.places.is_empty() {
            let region = Some(&share.region);
            match self.change_keys(rest.batch.clone(), (region, &passes), entry, epoch)? {
                Reply::Outcomes(outcomes) => kept.record(scheme, &rest, &outcomes),
                Reply::Aborted(at, outcome) => {
                    let refusal = Refusal { place: rest.places[at as usize], outcome };
                    kept.refusal = Some(refusal);
                }
                other => unreachable!("a batch does not end with {other:?}"),
            }
            self.kept.keep_outcomes(&mut *self.storage, request, entry, &kept)?;
        }
        Ok(match is_atomic {
            true => atomic_reply(&share, kept.answer(scheme, &share)),
            false => Reply::Outcomes(kept.outcomes(scheme, &share)),
        })
    }

    /// What has been kept of a request. The error is the reply for one that must not be carried out.
    pub(super) fn kept_outcomes(
        &self,
        KeyedRequest { id, hash }: KeyedRequest,
        entry: &Command,
    ) -> io::Result<Result<Option<KeptOutcomes>, Reply>> {
        Ok(match self.kept.answer(&*self.storage, (id, &hash), entry)? {
            Ok(kept) => Ok(kept.as_deref().map(format::decode).transpose()?),
            Err(refusal) => Err(refusal),
        })
    }
}

fn atomic_reply(share: &Share, answer: Option<Answer>) -> Reply {
    match answer {
        Some(Answer::Done(outcomes)) => Reply::Outcomes(outcomes),
        Some(Answer::Refused(Refusal { place, outcome })) => {
            Reply::Aborted(share.places.partition_point(|&earlier| earlier < place) as u32, outcome)
        }
        None => Reply::Blocked,
    }
}
