//! The commands.

use std::rc::Rc;
use std::time::Duration;

use crate::resp::Reply;
use crate::store::Store;

const NOT_AN_INTEGER: Reply<'_> = Reply::Error("value is not an integer or out of range");

/// Executes a command, and adds its reply to `out`.
pub fn run(store: &Rc<Store>, name: &[u8], args: &[&[u8]], out: &mut Vec<u8>) {
    let known = ["GET", "SET", "INCR", "DEL", "PING", "ECHO"];
    let Some(name) = known.into_iter().find(|known| name.eq_ignore_ascii_case(known.as_bytes()))
    else {
        return Reply::Error("unknown command").write(out);
    };
    let reply = match (name, args) {
        ("PING", []) => Reply::Status("PONG"),
        ("PING" | "ECHO", [text]) => Reply::Bulk(Some(text)),
        ("GET", [key]) => return Reply::Bulk(store.get(key).as_deref()).write(out),
        ("SET", [key, value, options @ ..]) => match parse_ttl(options) {
            Ok(ttl) => {
                store.set(key, value, ttl);
                Reply::Status("OK")
            }
            Err(reply) => reply,
        },
        ("DEL", [_, ..]) => {
            Reply::Integer(args.iter().filter(|key| store.remove(key)).count() as i64)
        }
        ("INCR", [key]) => increment(store, key).map_or(NOT_AN_INTEGER, Reply::Integer),
        _ => Reply::Error("wrong number of arguments"),
    };
    reply.write(out);
}

fn parse_ttl(options: &[&[u8]]) -> Result<Option<Duration>, Reply<'static>> {
    let (unit, count): (fn(u64) -> Duration, _) = match options {
        [] => return Ok(None),
        [unit, count] if unit.eq_ignore_ascii_case(b"EX") => (Duration::from_secs, count),
        [unit, count] if unit.eq_ignore_ascii_case(b"PX") => (Duration::from_millis, count),
        _ => return Err(Reply::Error("syntax error")),
    };
    match parse_integer(count).ok_or(NOT_AN_INTEGER)? {
        count @ 1.. => Ok(Some(unit(count as u64))),
        _ => Err(Reply::Error("invalid expire time in 'set' command")),
    }
}

fn increment(store: &Store, key: &[u8]) -> Option<i64> {
    let sum = store.get(key).map_or(Some(0), |value| parse_integer(&value))?.checked_add(1)?;
    store.update(key, sum.to_string().as_bytes());
    Some(sum)
}

fn parse_integer(text: &[u8]) -> Option<i64> {
    str::from_utf8(text).ok()?.parse().ok()
}
