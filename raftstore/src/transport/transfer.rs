//! Moves a snapshot file to a peer, on a low-priority stream of its own.
//!
//! The sender writes the header's length (`u32`, little-endian), the header and the file as it is
//! on disk; the link's wire version covers this layout. A sender that gives up looks like one that
//! finished, so the receiver trusts only the file's own checksums and end mark. It confirms by
//! closing its half of the stream with the code `CONFIRMED`, and any other ending is a refusal.

use std::fs::File;
use std::io;
use std::num::NonZeroU32;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use governor::clock::Clock;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use quinn::{ReadError, RecvStream, SendStream, VarInt, WriteError};
use tokio::runtime::Handle;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use super::Link;
use crate::snapshot::Checker;
use crate::snapshot::file::{PartialFile, damaged};

const MAX_HEADER_BYTES: usize = 64 << 10;
/// The most that the sender reads from the file and sends in one step.
const MAX_PIECE_KIB: u32 = 256;
/// A transfer fails if it makes no progress for this long.
const STALL_LIMIT: Duration = Duration::from_secs(30);
const CONFIRMED: VarInt = VarInt::from_u32(1);

/// The bandwidth that all of a node's outgoing snapshots share.
#[derive(Debug)]
pub(crate) struct RateLimit {
    /// The rate limiter, which counts KiB. Its mutex is fair, so transfers take turns and none of them
    /// looks stalled.
    limiter: Mutex<DefaultDirectRateLimiter>,
    piece_bytes: usize,
}

impl RateLimit {
    /// Makes a limit. The rate is rounded down to whole KiB a second, and is at least 1 KiB a second.
    pub(crate) fn new(bytes_per_second: u64) -> Self {
        // The limiter counts in nanoseconds, so it can tell no higher rates apart.
        let rate = (bytes_per_second >> 10).min(1_000_000_000) as u32;
        let burst = at_least_one(rate / 16);
        let quota = Quota::per_second(at_least_one(rate)).allow_burst(burst);
        Self {
            limiter: Mutex::new(RateLimiter::direct(quota)),
            piece_bytes: (burst.get().min(MAX_PIECE_KIB) as usize) << 10,
        }
    }

    /// Waits until the rate allows `piece` to be sent.
    async fn admit(&self, piece: &[u8]) {
        let cost = at_least_one(piece.len().div_ceil(1024) as u32);
        let limiter = self.limiter.lock().await;
        while let Err(later) = limiter.check_n(cost).expect("a piece fits in a burst") {
            tokio::time::sleep(later.wait_time_from(limiter.clock().now())).await;
        }
    }
}

fn at_least_one(number: u32) -> NonZeroU32 {
    NonZeroU32::new(number).unwrap_or(NonZeroU32::MIN)
}

/// Sends the whole of `file`, and succeeds once the receiver has confirmed it. A link carries only
/// a few snapshots at once; waiting for a turn does not count as a stall.
pub(crate) async fn send(
    link: &Link,
    header: Bytes,
    file: File,
    limit: &RateLimit,
) -> io::Result<()> {
    let mut file = OffThread::new(file);
    check_header_length(header.len())?;
    let (mut stream, mut answer) = link.open_snapshot_stream().await?;
    let length = (header.len() as u32).to_le_bytes();
    write(&mut stream, [&length[..], &header].concat().into()).await?;

    let piece_bytes = limit.piece_bytes;
    let mut offset = 0;
    loop {
        let read = file.run(move |file| {
            let mut piece = vec![0; piece_bytes];
            let length = file.read_at(&mut piece, offset)?;
            piece.truncate(length);
            Ok(piece)
        });
        let piece = read.await?;
        if piece.is_empty() {
            break;
        }
        offset += piece.len() as u64;
        limit.admit(&piece).await;
        write(&mut stream, piece.into()).await?;
    }
    stream.finish()?;
    match within(STALL_LIMIT, answer.read_chunk(1, true)).await? {
        Err(ReadError::Reset(CONFIRMED)) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Err(refused()),
    }
}

async fn write(stream: &mut SendStream, bytes: Bytes) -> io::Result<()> {
    match within(STALL_LIMIT, stream.write_chunk(bytes)).await? {
        Err(WriteError::Stopped(_)) => Err(refused()),
        written => Ok(written?),
    }
}

/// A snapshot that a peer offers. Dropping it refuses it.
#[derive(Debug)]
pub(crate) struct IncomingSnapshot {
    answer: SendStream,
    stream: RecvStream,
    header: Option<Bytes>,
    received: bool,
    stall_limit: Duration,
}

impl IncomingSnapshot {
    pub(crate) fn new(answer: SendStream, stream: RecvStream) -> Self {
        Self { answer, stream, header: None, received: false, stall_limit: STALL_LIMIT }
    }

    /// Reads the header that the sender put before the file. Later calls return the same bytes.
    pub(crate) async fn header(&mut self) -> io::Result<Bytes> {
        if let Some(header) = &self.header {
            return Ok(header.clone());
        }
        let mut length = [0; 4];
        self.read_exact(&mut length).await?;
        let length = u32::from_le_bytes(length) as usize;
        check_header_length(length)?;
        let mut header = vec![0; length];
        self.read_exact(&mut header).await?;
        Ok(self.header.insert(header.into()).clone())
    }

    /// Verifies the snapshot and makes it durable at `path`. If that fails, or is cancelled,
    /// no partial file is left.
    pub(crate) async fn receive(&mut self, path: impl AsRef<Path>) -> io::Result<()> {
        self.header().await?;
        let path = path.as_ref();
        let owned_path = path.to_owned();
        let create = move || PartialFile::create(&owned_path).map(OffThread::new);
        let mut partial = spawn_blocking(create).await??;
        let copied = self.copy_into(&mut partial, path).await;
        partial.consume(|partial| copied.and_then(|()| partial.publish())).await?;
        self.received = true;
        Ok(())
    }

    /// Tells the sender that the snapshot has arrived. Unless `receive` succeeded, this refuses it.
    pub(crate) fn confirm(mut self) {
        if self.received {
            // This fails only if the sender has gone, and then there is nobody to tell.
            let _ = self.answer.reset(CONFIRMED);
        }
    }

    /// Copies the stream into `partial`, and verifies each chunk before it is written.
    async fn copy_into(
        &mut self,
        partial: &mut OffThread<PartialFile>,
        path: &Path,
    ) -> io::Result<()> {
        let mut checker = Checker::new();
        // The few bytes between payloads wait here for the next payload, to save trips to the blocking
        // pool.
        let mut unwritten = Vec::new();
        while let Some(wanted) = checker.wanted() {
            let start = unwritten.len();
            self.read_up_to(wanted, &mut unwritten).await?;
            let verified = checker.check(&unwritten[start..]);
            let payload = verified.map_err(|damage| damaged(path, damage))?;
            if payload.is_some() || checker.wanted().is_none() {
                let append = partial.run(|partial| partial.append(&unwritten).map(|()| unwritten));
                unwritten = append.await?;
                unwritten.clear();
            }
        }
        Ok(())
    }

    /// Adds `wanted` bytes from the stream to `bytes`, or fewer if the stream ends.
    async fn read_up_to(&mut self, mut wanted: usize, bytes: &mut Vec<u8>) -> io::Result<()> {
        bytes.reserve_exact(wanted);
        while wanted > 0 {
            let read = within(self.stall_limit, self.stream.read_chunk(wanted, true));
            let Some(chunk) = read.await?? else { break };
            wanted -= chunk.bytes.len();
            bytes.extend_from_slice(&chunk.bytes);
        }
        Ok(())
    }

    async fn read_exact(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        within(self.stall_limit, self.stream.read_exact(buffer))
            .await?
            .map_err(|error| io::Error::other(format!("no snapshot header came: {error}")))
    }
}

/// Holds a file that is used only on the blocking pool. It is dropped there too, since freeing a
/// large file's blocks takes long.
struct OffThread<T: Send + 'static> {
    value: Option<T>,
    runtime: Handle,
}

impl<T: Send + 'static> OffThread<T> {
    fn new(value: T) -> Self {
        Self { value: Some(value), runtime: Handle::current() }
    }

    /// Runs `work` on the value on the blocking pool, and keeps the value.
    async fn run<R: Send + 'static>(
        &mut self,
        work: impl FnOnce(&mut T) -> io::Result<R> + Send + 'static,
    ) -> io::Result<R> {
        let runtime = self.runtime.clone();
        let lend = move |mut value| {
            let result = work(&mut value);
            let value = Some(value);
            Ok((result, Self { value, runtime }))
        };
        let (result, returned) = self.consume(lend).await?;
        *self = returned;
        result
    }

    /// Gives the value to `work` on the blocking pool. Later calls fail.
    async fn consume<R: Send + 'static>(
        &mut self,
        work: impl FnOnce(T) -> io::Result<R> + Send + 'static,
    ) -> io::Result<R> {
        let value = self.value.take().ok_or(io::ErrorKind::BrokenPipe)?;
        self.runtime.spawn_blocking(|| work(value)).await?
    }
}

impl<T: Send + 'static> Drop for OffThread<T> {
    fn drop(&mut self) {
        if let Some(value) = self.value.take() {
            self.runtime.spawn_blocking(|| drop(value));
        }
    }
}

async fn within<T>(limit: Duration, step: impl Future<Output = T>) -> io::Result<T> {
    tokio::time::timeout(limit, step).await.map_err(|_| {
        let message = format!("the snapshot transfer made no progress for {limit:?}");
        io::Error::new(io::ErrorKind::TimedOut, message)
    })
}

fn check_header_length(length: usize) -> io::Result<()> {
    if length > MAX_HEADER_BYTES {
        let message = format!("a snapshot header of {length} bytes is over {MAX_HEADER_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(())
}

fn refused() -> io::Error {
    io::Error::new(io::ErrorKind::ConnectionRefused, "the receiver did not take the snapshot")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::PathBuf;
    use std::pin::pin;
    use std::task::{Context, Waker};

    use tempfile::TempDir;
    use tokio::task::JoinHandle;

    use super::*;
    use crate::snapshot::file::tests::write_snapshot;
    use crate::transport::Channel;
    use crate::transport::harness::Pair;

    /// Two linked nodes, with a snapshot file to send from the first to the second.
    struct Fixture {
        pair: Pair,
        source: PathBuf,
        target: PathBuf,
        folders: [TempDir; 2],
    }

    impl Fixture {
        async fn new(data_bytes: usize) -> Self {
            let folders = [(); 2].map(|()| tempfile::tempdir().unwrap());
            let [source, target] = [0, 1].map(|side| folders[side].path().join("snapshot"));
            write_snapshot(&source, data_bytes);
            Self { pair: Pair::linked().await, source, target, folders }
        }

        async fn offer(&mut self, rate: u64) -> (JoinHandle<io::Result<()>>, IncomingSnapshot) {
            let link = self.pair.low_link.clone();
            let file = File::open(&self.source).unwrap();
            let sender = tokio::spawn(async move {
                send(&link, "header".into(), file, &RateLimit::new(rate)).await
            });
            let mut incoming = self.pair.high.snapshot().await;
            assert_eq!(incoming.header().await.unwrap(), "header");
            (sender, incoming)
        }

        async fn failure(&self, incoming: &mut IncomingSnapshot) -> io::Error {
            let error = incoming.receive(&self.target).await.unwrap_err();
            assert_eq!(fs::read_dir(self.folders[1].path()).unwrap().count(), 0);
            error
        }
    }

    #[tokio::test]
    async fn a_snapshot_arrives_whole_and_the_sender_waits_for_confirmation() {
        let mut fixture = Fixture::new(9 << 20).await;
        let (sender, mut incoming) = fixture.offer(u64::MAX).await;
        incoming.receive(&fixture.target).await.unwrap();
        assert!(fs::read(&fixture.target).unwrap() == fs::read(&fixture.source).unwrap());
        assert!(!sender.is_finished());
        incoming.confirm();
        sender.await.unwrap().unwrap();
    }

    #[tokio::test]
    async fn a_snapshot_dropped_at_any_stage_fails_its_sender_and_frees_its_stream() {
        for (data_bytes, rounds) in [(10, 20), (9 << 20, 2)] {
            let mut fixture = Fixture::new(data_bytes).await;
            for round in 0..rounds {
                let (sender, mut incoming) = fixture.offer(u64::MAX).await;
                if round % 2 == 1 {
                    incoming.receive(&fixture.target).await.unwrap();
                }
                drop(incoming);
                let error = sender.await.unwrap().unwrap_err();
                assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused, "{error}");
            }
        }
    }

    #[tokio::test]
    async fn a_damaged_snapshot_is_neither_kept_nor_confirmed() {
        let mut fixture = Fixture::new(3 << 20).await;
        let source = File::options().write(true).open(&fixture.source).unwrap();
        source.write_all_at(&[255], 2 << 20).unwrap();
        let (sender, mut incoming) = fixture.offer(u64::MAX).await;
        let error = fixture.failure(&mut incoming).await;
        assert!(error.to_string().contains("damaged"), "{error}");
        incoming.confirm();
        assert!(sender.await.unwrap().is_err());
    }

    #[tokio::test]
    async fn a_sender_that_gives_up_leaves_no_file() {
        let mut fixture = Fixture::new(9 << 20).await;
        let (sender, mut incoming) = fixture.offer(u64::MAX).await;
        sender.abort();
        let error = fixture.failure(&mut incoming).await;
        assert!(error.to_string().contains("cut short"), "{error}");
    }

    #[tokio::test]
    async fn a_link_that_ends_fails_both_sides() {
        let mut fixture = Fixture::new(9 << 20).await;
        let (sender, mut incoming) = fixture.offer(u64::MAX).await;
        fixture.pair.low_link.end("test");
        assert!(sender.await.unwrap().is_err());
        fixture.failure(&mut incoming).await;
    }

    #[tokio::test]
    async fn a_stalled_transfer_times_out() {
        let mut fixture = Fixture::new(1 << 20).await;
        let (_sender, mut incoming) = fixture.offer(1024).await;
        incoming.stall_limit = Duration::from_millis(20);
        let error = fixture.failure(&mut incoming).await;
        assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn unread_snapshots_do_not_hold_up_frames() {
        let mut fixture = Fixture::new(9 << 20).await;
        let mut unread = Vec::new();
        for _ in 0..6 {
            unread.push(fixture.offer(u64::MAX).await);
        }
        for channel in [Channel::Log(0), Channel::Requests(0), Channel::Urgent] {
            fixture.pair.low_link.send(channel, vec![1; 4 << 20].into());
            assert_eq!(fixture.pair.high.frame().await.0.len(), 4 << 20);
        }
        assert!(unread.iter().all(|(sender, _)| !sender.is_finished()));
    }

    #[tokio::test]
    async fn the_rate_limit_holds_back_what_exceeds_it() {
        let limit = RateLimit::new(1024);
        let mut context = Context::from_waker(Waker::noop());
        let admitted = (0..100)
            .filter(|_| pin!(limit.admit(&[0; 1024])).poll(&mut context).is_ready())
            .count();
        assert!((1..50).contains(&admitted), "{admitted}");
    }
}
