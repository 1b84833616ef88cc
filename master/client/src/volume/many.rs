//! The calls on many keys: scans, batches and the deletion of ranges.

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{Method, Request};
use raftstore_api::Effect;
use raftstore_api::data::{
    BatchOperation, BatchParameters, BatchRequest, BatchResult, BatchResults, ScanItem, ScanPage,
    ScanRequest, Verb,
};

use super::{Volume, parse, with_json};
use crate::error::judge_result;
use crate::retry::{may_pass, setback};
use crate::{Error, Reply, Stream};

impl Volume {
    /// Reads one page of keys in byte order. The page's cursor asks for the next.
    pub async fn scan_page(&self, scan: &ScanRequest) -> Result<ScanPage, Error> {
        let target =
            self.target(scan.prefix.as_deref().or(scan.start.as_deref()).unwrap_or_default());
        self.fetch(&target, self.head(Method::GET, "/keys", scan)?).await
    }

    /// Reads keys in byte order, a page at a time. The request's `limit` is the size of a page.
    pub fn scan(&self, scan: ScanRequest) -> Stream<ScanItem> {
        let volume = self.clone();
        paged(scan.cursor.clone(), move |cursor| {
            let (volume, scan) = (volume.clone(), ScanRequest { cursor, ..scan.clone() });
            async move { volume.scan_page(&scan).await.map(|page| (page.items, page.cursor)) }
        })
    }

    /// Runs a batch, and returns a result for each operation. Unless the batch is atomic, each can fail by
    /// itself. Give an `idempotency_key` only to repeat the batch yourself.
    pub async fn batch(
        &self,
        batch: &BatchRequest,
        idempotency_key: Option<String>,
    ) -> Result<Vec<BatchResult>, Error> {
        let is_read =
            batch.ops.iter().all(|it| matches!(it.op, Verb::Get | Verb::Check | Verb::CheckLock));
        let effect = if is_read { Effect::Read } else { Effect::Change };
        let target =
            self.target(batch.ops.iter().find_map(|it| it.key.as_deref()).unwrap_or_default());
        let (request, mut retry) =
            (self.batch_request(batch, effect, idempotency_key)?, self.retry());
        let failure =
            |result: &BatchResult| result.error.and_then(|_| judge_result(result.clone()).err());
        let mut all: Option<Vec<BatchResult>> = None;
        loop {
            let reply = self.attempt(&target, effect, &request).await;
            let error = match reply.and_then(|reply| results(effect, &reply, batch.ops.len())) {
                Err(error) => error,
                Ok(mut latest) => {
                    let earlier = all.take().into_iter().flatten().zip(&mut latest);
                    earlier
                        .filter(|(old, _)| !failure(old).is_some_and(|it| may_pass(&it)))
                        .for_each(|(old, new)| *new = old);
                    match setback(all.insert(latest).iter().filter_map(failure)) {
                        Some(error) if !self.is_direct => error,
                        _ => break,
                    }
                }
            };
            match retry.after(error).await {
                Err(error) if all.is_none() => return Err(error),
                Err(_) => break,
                Ok(()) => {}
            }
        }
        // A result that says "not applied" speaks only for its own try.
        let conclude = |result| match failure(&result).map(|error| retry.conclude(error)) {
            Some(Error::OutcomeUnknown(why)) => unknown(why),
            _ => result,
        };
        Ok(all.into_iter().flatten().map(conclude).collect())
    }

    /// Deletes the keys from `start` up to, and not including, `end`. Returns how many there were.
    pub async fn delete_range(&self, start: &str, end: Option<&str>) -> Result<u64, Error> {
        let (start, end) = (Some(start.to_owned()), end.map(str::to_owned));
        let delete =
            BatchOperation { op: Verb::DeleteRange, start, end, ..BatchOperation::default() };
        Ok(self.operate(delete).await?.deleted.unwrap_or_default())
    }

    /// Deletes the keys that start with `prefix`. Returns how many there were.
    pub async fn delete_prefix(&self, prefix: &str) -> Result<u64, Error> {
        // In UTF-8, the order of the bytes is that of the characters.
        let mut kept = prefix.trim_end_matches(char::MAX).chars();
        let next = kept.next_back().and_then(|last| (last..=char::MAX).nth(1));
        self.delete_range(prefix, next.map(|next| format!("{}{next}", kept.as_str())).as_deref())
            .await
    }

    pub(crate) fn batch_request(
        &self,
        batch: &BatchRequest,
        effect: Effect,
        idempotency_key: Option<String>,
    ) -> Result<Request<Bytes>, Error> {
        let is_write = effect == Effect::Change;
        let unique_key = (is_write && !self.is_direct && idempotency_key.is_none()).then_some(true);
        let head = self.head(Method::POST, "/batch", &BatchParameters { unique_key })?;
        with_json(if is_write { self.once(head, idempotency_key) } else { head }, batch)
    }
}

/// Reads the results of a batch of `count` operations.
pub(crate) fn results(
    effect: Effect,
    reply: &Reply,
    count: usize,
) -> Result<Vec<BatchResult>, Error> {
    let BatchResults { results } = parse(effect, reply)?;
    let wrong = || Error::in_doubt(effect, "the answer has the wrong number of results".to_owned());
    Some(results).filter(|results| results.len() == count).ok_or_else(wrong)
}

/// The result of an operation that may or may not have been applied.
fn unknown(why: String) -> BatchResult {
    let error = raftstore_api::ErrorKind::OutcomeUnknown;
    BatchResult {
        status: error.status().as_u16(),
        error: Some(error),
        message: Some(why),
        ..BatchResult::default()
    }
}

/// Streams the items of pages. `read` is given a page's cursor, and returns its items and the next cursor.
pub(super) fn paged<T, F>(
    first: Option<String>,
    read: impl Fn(Option<String>) -> F + Send + 'static,
) -> Stream<T>
where
    T: Send + 'static,
    F: Future<Output = Result<(Vec<T>, Option<String>), Error>> + Send + 'static,
{
    let pages = stream::try_unfold(Some(first), move |cursor| {
        let page = cursor.map(&read);
        async {
            let Some(page) = page else { return Ok::<_, Error>(None) };
            let (items, next) = page.await?;
            Ok(Some((stream::iter(items).map(Ok), next.map(Some))))
        }
    });
    pages.try_flatten().boxed()
}
