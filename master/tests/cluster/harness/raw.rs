//! A request whose answer is read line by line, or not at all.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::{Client, PATIENCE};

/// It speaks HTTP/1.0, so the answer is not in chunks. Dropping it closes the connection.
pub(crate) struct OpenRequest(BufReader<TcpStream>);

impl OpenRequest {
    /// `start` is the method and the path. Each of the `headers` ends its own line.
    pub(crate) fn send(node: &Client, start: &str, headers: &str, body: &str) -> Self {
        let mut stream = TcpStream::connect(&node.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        let length = body.len();
        let request = format!(
            "{start} HTTP/1.0\r\nHost: {}\r\n{headers}Content-Length: {length}\r\n\r\n{body}",
            node.address
        );
        stream.write_all(request.as_bytes()).unwrap();
        Self(BufReader::new(stream))
    }

    /// The lines up to the next empty one, or to the end: first the answer's head, and then its parts.
    pub(crate) fn paragraph(&mut self) -> Vec<String> {
        (&mut self.0).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect()
    }
}
