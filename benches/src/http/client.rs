//! A client of the master's key routes on one kept connection.
//!
//! It shares the cores with the nodes, so it does the least that it can: one write, and then reads
//! until the answer's `Content-Length` has come.

use std::io::Write;

use anyhow::{Context, Result, bail, ensure};
use bench_harness::KeyClient;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const MAX_HEADERS: usize = 16;

pub(super) struct HttpClient {
    stream: TcpStream,
    volume: String,
    /// The headers that every request has, each with its line's end.
    headers: String,
    buffer: Vec<u8>,
}

impl HttpClient {
    pub(super) async fn connect(address: &str, volume: &str, bearer: Option<&str>) -> Result<Self> {
        let stream = TcpStream::connect(address).await;
        let stream = stream.with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        let mut headers = format!("Host: {address}\r\n");
        headers.extend(bearer.map(|bearer| format!("Authorization: {bearer}\r\n")));
        Ok(Self { stream, volume: volume.to_owned(), headers, buffer: Vec::with_capacity(1024) })
    }

    /// The answer's body, or `None` if the node was too busy or had no leader.
    async fn exchange(&mut self, method: &str, key: &str, body: &[u8]) -> Result<Option<&[u8]>> {
        let Self { stream, volume, headers, buffer } = self;
        buffer.clear();
        write!(buffer, "{method} /v1/volumes/{volume}/keys/{key} HTTP/1.1\r\n{headers}")?;
        write!(buffer, "Content-Length: {}\r\n\r\n", body.len())?;
        buffer.extend_from_slice(body);
        stream.write_all(buffer).await?;
        buffer.clear();
        let (status, body_start) = loop {
            ensure!(stream.read_buf(buffer).await? > 0, "the node closed the connection");
            if let Some(answer) = whole_answer(buffer)? {
                break answer;
            }
        };
        match (status, &buffer[body_start..]) {
            (200, body) => Ok(Some(body)),
            (429 | 503 | 504, _) => Ok(None),
            (_, body) => bail!("{method} of {key} got {status}: {}", body.escape_ascii()),
        }
    }
}

/// The status and where the body starts, once all of it is there.
fn whole_answer(bytes: &[u8]) -> Result<Option<(u16, usize)>> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut head = httparse::Response::new(&mut headers);
    let httparse::Status::Complete(body_start) = head.parse(bytes)? else {
        return Ok(None);
    };
    let length = head.headers.iter().find(|it| it.name.eq_ignore_ascii_case("content-length"));
    let length: usize =
        str::from_utf8(length.context("the answer has no length")?.value)?.parse()?;
    Ok(head.code.filter(|_| bytes.len() - body_start >= length).map(|status| (status, body_start)))
}

impl KeyClient for HttpClient {
    async fn put(&mut self, key: &str, value: &[u8]) -> Result<bool> {
        Ok(self.exchange("PUT", key, value).await?.is_some())
    }

    async fn get(&mut self, key: &str) -> Result<Option<&[u8]>> {
        self.exchange("GET", key, &[]).await
    }
}
