use raftstore_client::api::data::{Base64, BatchOperation, BatchRequest, Verb};
use raftstore_client::{Error, LockOptions, Volume};

pub async fn lead(volume: &Volume, work: impl AsyncFn(u64)) -> Result<(), Error> {
    loop {
        let lease = volume.lock("leader", LockOptions::default()).await?;
        tokio::select! {
            () = work(lease.token()) => return lease.release().await,
            () = lease.lost() => {}
        }
    }
}

pub async fn put_as_leader(
    volume: &Volume,
    token: u64,
    key: &str,
    value: &[u8],
) -> Result<(), Error> {
    let (name, token) = (Some("leader".into()), Some(token));
    let (key, value) = (Some(key.into()), Some(Base64(value.into())));
    let ops = vec![
        BatchOperation { op: Verb::CheckLock, name, token, ..Default::default() },
        BatchOperation { op: Verb::Put, key, value, ..Default::default() },
    ];
    volume.batch(&BatchRequest { atomic: true, ops }, None).await.map(drop)
}
