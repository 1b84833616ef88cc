use std::time::Duration;

use raftstore_client::api::ErrorKind::PreconditionFailed;
use raftstore_client::api::data::WatchRequest;
use raftstore_client::{Bytes, Condition, Error, Event, TryStreamExt, Volume, WriteOptions};

pub async fn push(volume: &Volume, job: Bytes) -> Result<(), Error> {
    let id = volume.next_ids("jobs", 1).await?.start;
    volume.put(&format!("queue/jobs/{id:016}"), job, WriteOptions::default()).await.map(drop)
}

pub async fn work(volume: &Volume, run: impl AsyncFn(Bytes)) -> Result<(), Error> {
    let (prefix, initial) = (Some("queue/".into()), Some(true));
    let mut events = volume.watch(WatchRequest { prefix, initial, ..WatchRequest::default() });
    while let Some(event) = events.try_next().await? {
        // A job is offered when it is new, and again when a claim on it ends.
        let offered = match &event {
            Event::Put { key, .. } => key.strip_prefix("queue/jobs/"),
            Event::Delete { key, .. } => key.strip_prefix("queue/claims/"),
            _ => None,
        };
        let Some(id) = offered else { continue };
        let (job, claim) = (format!("queue/jobs/{id}"), format!("queue/claims/{id}"));
        if volume.get(&job).await?.is_none() {
            continue;
        }
        let claim =
            match volume.put_leased(&claim, "", Duration::from_secs(10), Condition::Absent).await {
                Err(error) if error.kind() == Some(PreconditionFailed) => continue,
                claim => claim?,
            };
        // Another worker may have finished the job just before the claim.
        if let Some(found) = volume.get(&job).await? {
            run(found.value).await;
            volume.delete(&job, WriteOptions::default()).await?;
        }
        claim.release().await?;
    }
    Ok(())
}
