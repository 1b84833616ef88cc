use std::time::Duration;

use raftstore_client::{Condition, Error, Volume};

pub async fn announce(volume: &Volume, address: &str) -> Result<(), Error> {
    let (key, ttl) = (format!("services/web/{address}"), Duration::from_secs(10));
    loop {
        let lease = volume.put_leased(&key, "", ttl, Condition::Always).await?;
        lease.lost().await;
    }
}
