//! Loads etcd over its native gRPC API, for `bench http`.
//!
//! Its arguments are a [`KeyLoad`] as JSON, and an address for each connection. As in etcd's own
//! benchmark, the clients share those. It shares the cores with etcd, so it speaks HTTP/2 directly
//! and has only the fields that it uses.

use anyhow::{Context, Result, ensure};
use bench_harness::{KeyClient, KeyLoad};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use futures_util::stream::{self, LocalBoxStream, StreamExt, TryStreamExt};
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use http::{Request, Uri};
use prost::Message;
use tokio::net::TcpStream;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// gRPC leads a message with whether it is compressed, and its length.
const PREFIX_BYTES: usize = 5;
const WINDOW_BYTES: u32 = 16 << 20;

#[derive(Message)]
struct PutRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    value: Vec<u8>,
}

/// It is linearizable, since `serializable` is not set.
#[derive(Message)]
struct RangeRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
}

#[derive(Message)]
struct RangeResponse {
    #[prost(message, repeated, tag = "2")]
    kvs: Vec<KeyValue>,
}

#[derive(Message)]
struct KeyValue {
    #[prost(string, tag = "1")]
    key: String,
    #[prost(bytes = "vec", tag = "5")]
    value: Vec<u8>,
}

#[derive(Message)]
struct WatchRequest {
    #[prost(message, required, tag = "1")]
    create_request: WatchCreateRequest,
}

#[derive(Message)]
struct WatchCreateRequest {
    #[prost(bytes = "vec", tag = "1")]
    key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    range_end: Vec<u8>,
}

#[derive(Message)]
struct WatchResponse {
    #[prost(bool, tag = "3")]
    created: bool,
    #[prost(message, repeated, tag = "11")]
    events: Vec<Event>,
}

#[derive(Message)]
struct Event {
    #[prost(message, required, tag = "2")]
    kv: KeyValue,
}

/// The replies of a call that streams them.
struct Replies {
    body: RecvStream,
    buffer: BytesMut,
    /// The call would be cancelled without it.
    _requests: SendStream<Bytes>,
}

impl Replies {
    async fn next(&mut self) -> Result<WatchResponse> {
        loop {
            let length =
                self.buffer.get(1..PREFIX_BYTES).map(|mut it| PREFIX_BYTES + it.get_u32() as usize);
            if let Some(length) = length.filter(|&length| length <= self.buffer.len()) {
                return Ok(WatchResponse::decode(&self.buffer.split_to(length)[PREFIX_BYTES..])?);
            }
            let chunk = self.body.data().await.context("the watch has ended")??;
            self.body.flow_control().release_capacity(chunk.len())?;
            self.buffer.extend_from_slice(&chunk);
        }
    }
}

#[derive(Clone)]
struct Client {
    connection: SendRequest<Bytes>,
    watch: Uri,
    put: Uri,
    range: Uri,
    value: Vec<u8>,
}

impl Client {
    async fn connect(address: &str) -> Result<Self> {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        let mut http = h2::client::Builder::new();
        http.initial_window_size(WINDOW_BYTES).initial_connection_window_size(WINDOW_BYTES);
        let (connection, driver) = http.handshake(stream).await?;
        tokio::spawn(driver);
        let method = |name| format!("http://{address}/etcdserverpb.{name}").parse();
        let (put, range, watch) = (method("KV/Put")?, method("KV/Range")?, method("Watch/Watch")?);
        Ok(Self { connection, watch, put, range, value: Vec::new() })
    }

    /// Begins a call with one message, and returns its two directions.
    async fn begin(
        &self,
        uri: &Uri,
        ask: impl Message,
        is_last: bool,
    ) -> Result<(SendStream<Bytes>, RecvStream)> {
        let mut bytes = Vec::with_capacity(PREFIX_BYTES + ask.encoded_len());
        bytes.put_u8(0);
        bytes.put_u32(ask.encoded_len().try_into()?);
        ask.encode(&mut bytes)?;
        let request =
            Request::post(uri).header("content-type", "application/grpc").header("te", "trailers");
        let mut connection = self.connection.clone().ready().await?;
        let (response, mut body) = connection.send_request(request.body(())?, false)?;
        body.send_data(bytes.into(), is_last)?;
        Ok((body, response.await?.into_body()))
    }

    /// The reply, or `None` if its status is an error.
    async fn call<R: Message + Default>(&self, uri: &Uri, ask: impl Message) -> Result<Option<R>> {
        let ((_, mut body), mut bytes) = (self.begin(uri, ask, true).await?, Vec::new());
        while let Some(chunk) = body.data().await.transpose()? {
            body.flow_control().release_capacity(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        let trailers = body.trailers().await?.unwrap_or_default();
        if trailers.get("grpc-status").is_none_or(|status| status != "0") {
            return Ok(None);
        }
        Ok(Some(R::decode(bytes.get(PREFIX_BYTES..).context("the reply is empty")?)?))
    }
}

impl KeyClient for Client {
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<bool> {
        let put = PutRequest { key: key.into(), value: value.into() };
        Ok(self.call::<()>(&self.put, put).await?.is_some())
    }

    async fn get(&mut self, key: &str) -> Result<Option<&[u8]>> {
        let get = RangeRequest { key: key.into() };
        let Some(RangeResponse { mut kvs }) = self.call(&self.range, get).await? else {
            return Ok(None);
        };
        self.value = kvs.pop().with_context(|| format!("{key} is missing"))?.value;
        Ok(Some(&self.value))
    }

    async fn watch(&mut self) -> Result<LocalBoxStream<'static, Result<String>>> {
        // These two bounds stand for all keys.
        let create_request = WatchCreateRequest { key: vec![0], range_end: vec![0] };
        let (_requests, body) =
            self.begin(&self.watch, WatchRequest { create_request }, false).await?;
        let mut replies = Replies { body, buffer: BytesMut::new(), _requests };
        ensure!(replies.next().await?.created, "the watch has not begun");
        let bursts = stream::try_unfold(replies, async |mut replies| {
            let keys = replies.next().await?.events.into_iter().map(|event| Ok(event.kv.key));
            anyhow::Ok(Some((stream::iter(keys), replies)))
        });
        Ok(bursts.try_flatten().boxed_local())
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let load: KeyLoad = serde_json::from_str(&arguments.next().unwrap_or_default())?;
    let report = load.run(async {
        let mut connections = Vec::new();
        for address in arguments.take(load.clients) {
            connections.push(Client::connect(&address).await?);
        }
        ensure!(!connections.is_empty(), "no address was given");
        Ok(connections.into_iter().cycle().take(load.clients).collect())
    })?;
    println!("{}", serde_json::to_string(&report)?);
    Ok(())
}
