//! Plain TCP to the other nodes: one connection each way.
//!
//! Whoever has a frame writes it, with no thread between. That cannot deadlock, because the
//! threads that read never wait for anything else.

use std::io::{BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;

use anyhow::Result;
use bench_harness::REPLICAS;
use parking_lot::Mutex;

use crate::store::Event;
use crate::wire::{Frames, LENGTH_BYTES};

#[derive(Default)]
pub(crate) struct Links([Mutex<Option<TcpStream>>; REPLICAS]);

impl Links {
    pub(crate) fn connect(
        &self,
        node: usize,
        addresses: &[SocketAddr],
        listener: &TcpListener,
        events: &mpsc::Sender<Event>,
    ) -> Result<()> {
        for other in (0..REPLICAS).filter(|other| *other != node) {
            let stream = TcpStream::connect(addresses[other])?;
            stream.set_nodelay(true)?;
            *self.0[other].lock() = Some(stream);
        }
        for stream in listener.incoming().take(REPLICAS - 1) {
            let (mut stream, events) = (BufReader::new(stream?), events.clone());
            crate::spawn("reader", move || {
                // Nodes are killed one by one when a run ends, so a lost link is not an error.
                while let Some(frame) = read_frame(&mut stream) {
                    events.send(Event::Frame(frame.into()))?;
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(crate) fn send(&self, frames: &mut Frames) {
        frames.drain(|node, frame| {
            let mut link = self.0[node].lock();
            link.take_if(|stream| stream.write_all(frame).is_err());
        });
    }
}

fn read_frame(stream: &mut impl Read) -> Option<Vec<u8>> {
    let mut length = [0; LENGTH_BYTES];
    stream.read_exact(&mut length).ok()?;
    let length = u64::from_le_bytes(length);
    let mut frame = Vec::with_capacity(length as usize);
    stream.take(length).read_to_end(&mut frame).ok()?;
    (frame.len() as u64 == length).then_some(frame)
}
