use raftstore_client::api::VolumeName;
use raftstore_client::api::data::ScanRequest;
use raftstore_client::api::volumes::{self, CreateVolume};
use raftstore_client::{Client, TryStreamExt, WriteOptions};

pub async fn tour(client: &Client) -> Result<(), Box<dyn std::error::Error>> {
    // The owner is `shop`, and the capacity is 10 GiB.
    let name: VolumeName = "fruit".parse()?;
    client.call(volumes::CREATE, &CreateVolume::new(name.clone(), "shop".parse()?, 10)).await?;

    let fruit = client.volume(name);
    let version = fruit.put("colour/fig", "purple", WriteOptions::default()).await?;
    fruit.put("colour/kiwi", "green", WriteOptions::default()).await?;

    let fig = fruit.get("colour/fig").await?.ok_or("the key is missing")?;
    assert_eq!((fig.value, fig.version), ("purple".into(), version));

    let prefix = Some("colour/".into());
    let mut items = fruit.scan(ScanRequest { prefix, ..ScanRequest::default() });
    while let Some(item) = items.try_next().await? {
        println!("{} has version {}", item.key, item.version);
    }
    Ok(())
}
