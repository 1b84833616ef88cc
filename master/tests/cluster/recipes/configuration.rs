use std::collections::BTreeMap;

use raftstore_client::api::data::WatchRequest;
use raftstore_client::{Bytes, Error, Event, TryStreamExt, Volume};

pub async fn follow(
    volume: &Volume,
    prefix: &str,
    mut apply: impl FnMut(&BTreeMap<String, Bytes>),
) -> Result<(), Error> {
    let (prefix, initial) = (Some(prefix.into()), Some(true));
    let mut events = volume.watch(WatchRequest { prefix, initial, ..WatchRequest::default() });
    let mut keys = BTreeMap::new();
    while let Some(event) = events.try_next().await? {
        match event {
            Event::Put { key, value, .. } => _ = keys.insert(key, value),
            Event::Delete { key, .. } => _ = keys.remove(&key),
            Event::Cursor(_) => apply(&keys),
            Event::Synced => {}
        }
    }
    Ok(())
}
