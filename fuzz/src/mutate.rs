//! Changes to an input, aimed at what parsers get wrong: lengths, counts, offsets and tags.

use fastrand::Rng;

/// Inputs do not grow past this.
const MAX_BYTES: usize = 64 << 10;

/// Makes one change, which may borrow from `other`.
pub(crate) fn mutate(input: &mut Vec<u8>, other: &[u8], rng: &mut Rng) {
    let at = position(input.len(), rng);
    let rest = input.len() - at;
    let (replaced, bytes) = match rng.u8(..16) {
        0 | 1 if rest > 0 => (1, vec![input[at] ^ (1 << rng.u8(..8))]),
        2 | 3 if rest > 0 => (1, vec![input[at].wrapping_add_signed(rng.i8(-4..=4))]),
        4 | 5 => (1, vec![rng.u8(..)]),
        6..=8 => {
            let width = 1 << rng.u8(..4);
            (width, number(rng).to_le_bytes()[..width].to_vec())
        }
        9..=11 => (leb128_length(&input[at..]), leb128(number(rng))),
        12 => (rng.usize(1..=16), Vec::new()),
        13 => (rest, Vec::new()),
        _ => {
            let piece = &other[position(other.len(), rng)..];
            let piece = &piece[..rng.usize(..=piece.len().min(64))];
            (if rng.bool() { piece.len() } else { 0 }, piece.to_vec())
        }
    };
    input.splice(at..at + replaced.min(rest), bytes);
    input.truncate(MAX_BYTES);
}

/// Picks an offset from 0 to `length` inclusive. Offsets near either end are favoured, to hit headers
/// and trailers.
fn position(length: usize, rng: &mut Rng) -> usize {
    let near = rng.usize(..=length.min(48));
    match rng.u8(..4) {
        0 => near,
        1 => length - near,
        _ => rng.usize(..=length),
    }
}

/// Picks a number that is small, close to a power of two, or close to `u64::MAX`.
fn number(rng: &mut Rng) -> u64 {
    let landmark: u64 = if rng.u8(..3) == 0 { 0 } else { 1 << rng.u8(..64) };
    landmark.wrapping_add_signed(rng.i64(-2..=2))
}

fn leb128(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn leb128_length(bytes: &[u8]) -> usize {
    1 + bytes.iter().take(9).take_while(|&&byte| byte >= 0x80).count()
}
