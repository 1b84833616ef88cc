//! The calls on sequences, and those that look at locks. [`Volume::lock`] takes one.

use std::ops::Range;

use bytes::Bytes;
use http::Method;
use raftstore_api::Effect;
use raftstore_api::ErrorKind::NoKey;
use raftstore_api::data::{Ids, LastId, ListLocks, Lock, LockPage, NamedLock, SequenceRequest};

use super::many::paged;
use super::{Volume, parse, path, with_body};
use crate::error::unless;
use crate::router::Target;
use crate::{Error, Stream};

impl Volume {
    /// Takes `count` ids that the sequence has never given out before.
    pub async fn next_ids(&self, sequence: &str, count: u32) -> Result<Range<u64>, Error> {
        let head = self.head(
            Method::POST,
            &path("sequences", sequence),
            &SequenceRequest { count: Some(count) },
        )?;
        let request = with_body(self.once(head, None), Bytes::new())?;
        let reply = self.send(&self.target(sequence), Effect::Change, &request).await?;
        parse(Effect::Change, &reply).map(|Ids { first, count }| first..first + u64::from(count))
    }

    /// The last id that a sequence has given out, if any.
    pub async fn last_id(&self, sequence: &str) -> Result<Option<u64>, Error> {
        let head = self.head(Method::GET, &path("sequences", sequence), &())?;
        Ok(unless(&[NoKey], self.fetch(&self.target(sequence), head).await)?
            .map(|LastId { last }| last))
    }

    /// Who holds a lock, if anyone does.
    pub async fn holder(&self, lock: &str) -> Result<Option<Lock>, Error> {
        let head = self.head(Method::GET, &path("locks", lock), &())?;
        unless(&[NoKey], self.fetch(&self.target(lock), head).await)
    }

    /// Lists the locks that are held, and whose names start with `prefix`.
    pub fn locks(&self, prefix: &str) -> Stream<NamedLock> {
        let (volume, prefix) = (self.clone(), Some(prefix.to_owned()));
        paged(None, move |cursor| {
            let (volume, list) =
                (volume.clone(), ListLocks { prefix: prefix.clone(), limit: None, cursor });
            async move {
                let head = volume.head(Method::GET, "/locks", &list)?;
                volume
                    .fetch(&Target::Any, head)
                    .await
                    .map(|LockPage { items, cursor }| (items, cursor))
            }
        })
    }
}
