//! The bytes of a partition's snapshot, written and read one record at a time.
//!
//! After the version come the records in order of key: the table's number and the key as one field,
//! then the value, each led by its length (`u32`, little-endian). An empty key ends them. The
//! partition's id is left out, so a snapshot fits any partition. The library adds the checksum.

use std::io::{self, BufReader, BufWriter, Read, Write};

use raftstore::{Bytes, MAX_BYTES};

use super::table::FIRST_STATE_TABLE;
use crate::base::format::{self, Format, FormatError, versioned};

struct Records;

versioned!(Records, "snapshot", 1);

pub(crate) struct Writer<'a>(BufWriter<&'a mut dyn Write>);

impl<'a> Writer<'a> {
    pub(crate) fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        let mut out = BufWriter::new(out);
        out.write_all(&[Records::VERSION])?;
        Ok(Self(out))
    }

    pub(crate) fn record(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.field(key)?;
        self.field(value)
    }

    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.field(&[])?;
        self.0.flush()
    }

    fn field(&mut self, bytes: &[u8]) -> io::Result<()> {
        let length = u32::try_from(bytes.len()).expect("a record came in one command");
        self.0.write_all(&length.to_le_bytes())?;
        self.0.write_all(bytes)
    }
}

pub(crate) struct Reader<'a>(BufReader<&'a mut dyn Read>);

impl<'a> Reader<'a> {
    pub(crate) fn new(input: &'a mut dyn Read) -> io::Result<Self> {
        let mut version = [0];
        input.read_exact(&mut version)?;
        format::check_version::<Records>(version[0])?;
        Ok(Self(BufReader::new(input)))
    }

    pub(crate) fn next_record(&mut self) -> io::Result<Option<(Vec<u8>, Bytes)>> {
        let key = self.field()?;
        match key.first() {
            None => Ok(None),
            Some(FIRST_STATE_TABLE..) => Ok(Some((key, self.field()?.into()))),
            Some(table) => {
                Err(FormatError::malformed::<Records>(format!("table {table} is not state")).into())
            }
        }
    }

    fn field(&mut self) -> io::Result<Vec<u8>> {
        let mut length = [0; 4];
        self.0.read_exact(&mut length)?;
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_BYTES {
            return Err(FormatError::malformed::<Records>(format!(
                "a field claims {length} bytes"
            ))
            .into());
        }
        // Memory is taken as the bytes come, not on the word of the length.
        let mut bytes = Vec::with_capacity(length.min(4096));
        match self.0.by_ref().take(length as u64).read_to_end(&mut bytes)? == length {
            true => Ok(bytes),
            false => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_the_stores_snapshot() {
        let mut sample = Vec::new();
        let mut writer = Writer::new(&mut sample).unwrap();
        writer.record(&[FIRST_STATE_TABLE, b'a'], b"value").unwrap();
        writer.record(&[FIRST_STATE_TABLE, b'b'], b"").unwrap();
        writer.finish().unwrap();
        fuzz::Fuzzer::new("the store's snapshot", [sample]).run(|mut bytes| {
            let mut reader = Reader::new(&mut bytes)?;
            while reader.next_record()?.is_some() {}
            io::Result::Ok(())
        });
    }
}
