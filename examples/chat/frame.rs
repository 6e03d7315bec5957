//! A message on the wire: its length as four big-endian bytes, and then its text.

use std::io::{self, ErrorKind};

use handbell::tcp::{Buffer, Bytes};

pub const HEADER_BYTES: usize = 4;
const MAX_MESSAGE_BYTES: usize = 64 << 10;

pub fn encode(text: &[u8]) -> io::Result<Vec<u8>> {
    let length = check_length(text.len())? as u32;
    Ok([&length.to_be_bytes(), text].concat())
}

/// Takes the first frame, with its header, if all of it has arrived.
pub fn take(input: &mut Buffer) -> io::Result<Option<Bytes>> {
    let Some(&header) = input.first_chunk() else { return Ok(None) };
    let size = HEADER_BYTES + check_length(u32::from_be_bytes(header) as usize)?;
    Ok((input.len() >= size).then(|| input.split_to(size).freeze()))
}

fn check_length(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        let message =
            format!("a message of {length} bytes exceeds the limit of {MAX_MESSAGE_BYTES}");
        return Err(io::Error::new(ErrorKind::InvalidData, message));
    }
    Ok(length)
}
