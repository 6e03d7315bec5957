//! RESP, the wire format of Redis.

const MAX_LINE_BYTES: usize = 4 << 10;
/// An unfinished request is parsed again after each read, so its headers must be short.
const MAX_HEADER_BYTES: usize = 32;
const MAX_ARGUMENTS: usize = 1024;
const MAX_REQUEST_BYTES: usize = 16 << 20;

/// `Ok(None)` means that more input is needed.
type Parsed<T> = Result<Option<T>, &'static str>;

/// Stores the arguments of the first request in `arguments`, and returns the input that follows it.
pub fn parse<'a>(input: &'a [u8], arguments: &mut Vec<&'a [u8]>) -> Parsed<&'a [u8]> {
    arguments.clear();
    let Some((first, mut rest)) = split_line(input)? else { return Ok(None) };
    let Some(count) = first.strip_prefix(b"*") else {
        // The inline form, for interactive use.
        arguments
            .extend(first.split(u8::is_ascii_whitespace).filter(|argument| !argument.is_empty()));
        return Ok(Some(rest));
    };
    let count = parse_length(count)
        .filter(|&count| count <= MAX_ARGUMENTS)
        .ok_or("invalid multibulk length")?;
    let mut remaining_bytes = MAX_REQUEST_BYTES;
    for _ in 0..count {
        let Some((header, body)) = split_line(rest)? else { return Ok(None) };
        let size = parse_length(header.strip_prefix(b"$").ok_or("expected '$'")?)
            .filter(|_| rest.len() - body.len() <= MAX_HEADER_BYTES)
            .ok_or("invalid bulk length")?;
        remaining_bytes =
            remaining_bytes.checked_sub(size).ok_or("the request is larger than 16 MiB")?;
        let Some((argument, after)) = body.split_at_checked(size + 2) else { return Ok(None) };
        arguments.push(argument.strip_suffix(b"\r\n").ok_or("expected CRLF after a bulk string")?);
        rest = after;
    }
    Ok(Some(rest))
}

fn split_line(input: &[u8]) -> Parsed<(&[u8], &[u8])> {
    match input.iter().take(MAX_LINE_BYTES).position(|&byte| byte == b'\n') {
        Some(end) => Ok(Some((input[..end].trim_ascii_end(), &input[end + 1..]))),
        None if input.len() >= MAX_LINE_BYTES => Err("the line is longer than 4 KiB"),
        None => Ok(None),
    }
}

fn parse_length(digits: &[u8]) -> Option<usize> {
    let add = |sum: usize, &digit: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)? as usize)
    };
    digits.iter().try_fold(0, add).filter(|_| !digits.is_empty())
}

pub enum Reply<'a> {
    Status(&'a str),
    Error(&'a str),
    Integer(i64),
    Bulk(Option<&'a [u8]>),
}

impl Reply<'_> {
    pub fn write(self, out: &mut Vec<u8>) {
        match self {
            Self::Status(text) => write_line(out, "+", text.as_bytes()),
            Self::Error(text) => write_line(out, "-ERR ", text.as_bytes()),
            Self::Integer(number) => write_line(out, ":", number.to_string().as_bytes()),
            Self::Bulk(None) => write_line(out, "$", b"-1"),
            Self::Bulk(Some(value)) => {
                out.push(b'$');
                write_length(out, value.len());
                write_line(out, "\r\n", value);
            }
        }
    }
}

#[inline]
fn write_line(out: &mut Vec<u8>, prefix: &str, text: &[u8]) {
    out.extend_from_slice(prefix.as_bytes());
    out.extend_from_slice(text);
    out.extend_from_slice(b"\r\n");
}

/// `write!` would cost as much as the rest of a `GET`.
fn write_length(out: &mut Vec<u8>, length: usize) {
    if length >= 10 {
        write_length(out, length / 10);
    }
    out.push(b'0' + (length % 10) as u8);
}
