//! A stream's records: a partition number, a length, and that many bytes of command.

use bytes::{Buf, BufMut};

pub(crate) const HEADER_BYTES: usize = 8;

pub(crate) fn put_header(buffer: &mut impl BufMut, partition: u64, command: &[u8]) {
    let narrow = |number| u32::try_from(number).expect("the benchmark's limits are far lower");
    buffer.put_u32_le(narrow(partition));
    buffer.put_u32_le(narrow(command.len() as u64));
}

/// Counts the whole records of a stream that arrives cut at any points.
#[derive(Default)]
pub(crate) struct Counter {
    header: [u8; HEADER_BYTES],
    /// How much of the current record has been seen.
    seen_bytes: usize,
}

impl Counter {
    pub(crate) fn count(&mut self, mut piece: &[u8], counts: &mut [u64]) {
        while !piece.is_empty() {
            if self.seen_bytes == 0
                && let Some(header) = piece.first_chunk()
            {
                self.header = *header;
            } else if let Some(missing) = self.header.get_mut(self.seen_bytes..) {
                let present = missing.len().min(piece.len());
                missing[..present].copy_from_slice(&piece[..present]);
            }
            // Until the header is whole, the length in it is stale. That is harmless, since the
            // piece then ends within the header, and nothing is counted.
            let mut header = &self.header[..];
            let (partition, length) = (header.get_u32_le(), header.get_u32_le());
            let missing_bytes = HEADER_BYTES + length as usize - self.seen_bytes;
            let Some(rest) = piece.get(missing_bytes..) else {
                self.seen_bytes += piece.len();
                return;
            };
            counts[partition as usize] += 1;
            (piece, self.seen_bytes) = (rest, 0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_counts_once_it_is_whole_wherever_the_stream_is_cut() {
        let mut stream = Vec::new();
        for (partition, length) in [(2, 300), (0, 0), (2, 1), (1, 0), (1, 20)] {
            let command = vec![0xff; length];
            put_header(&mut stream, partition, &command);
            stream.extend(command);
        }
        let (all_but_last, last) = stream.split_at(stream.len() - 1);
        for piece_bytes in 1..stream.len() {
            let (mut counter, mut counts) = (Counter::default(), [0; 3]);
            for piece in all_but_last.chunks(piece_bytes) {
                counter.count(piece, &mut counts);
            }
            assert_eq!(counts, [1, 1, 2]);
            counter.count(last, &mut counts);
            assert_eq!(counts, [1, 2, 2]);
        }
    }
}
