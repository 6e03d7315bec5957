//! Random programs against one rule: the peer receives exactly the accepted bytes, in order, and the
//! handler receives the peer's.

use std::sync::Arc;

use futures::FutureExt;
use rustix::net::{SendFlags, send, sockopt};

use crate::common::{Rng, check_random_cases};
use crate::support::*;

const MAX_LEN: usize = 600_000;

#[derive(Clone, Debug)]
enum Step {
    /// By which method, from where in the pattern, and how much.
    Send(u8, usize, usize),
    PeerWrites(usize),
    /// One byte of urgent data, at which a read stops short.
    PeerSendsUrgent,
    PeerReads(usize),
    Pause,
    Resume,
    Yield,
    Shutdown,
    Close,
    RemoteClose,
    Abort,
}

fn generate_size(rng: &mut Rng) -> usize {
    let limit = [300, 20_000, MAX_LEN][rng.choose_weighted(&[3, 2, 1])];
    rng.next_in(0..limit)
}

fn generate_step(rng: &mut Rng) -> Step {
    match rng.choose_weighted(&[60, 20, 2, 20, 8, 8, 30, 3]) {
        0 => Step::Send(rng.next_in(0..6) as u8, rng.next_in(0..251), generate_size(rng)),
        1 => Step::PeerWrites(generate_size(rng)),
        2 => Step::PeerSendsUrgent,
        3 => Step::PeerReads(generate_size(rng)),
        4 => Step::Pause,
        5 => Step::Resume,
        6 => Step::Yield,
        _ => rng.choose(&[Step::Shutdown, Step::Close, Step::RemoteClose, Step::Abort]),
    }
}

async fn check(steps: Vec<Step>, chunk_len: usize) -> io::Result<()> {
    let delivered = Rc::new(RefCell::new(Vec::new()));
    let offered = Rc::new(Cell::new(0));
    let (sink, count) = (Rc::clone(&delivered), Rc::clone(&offered));
    let mut fixture =
        Fixture::with(bind_loopback().high_water_mark(100_000), move |conn, input| {
            assert!(!conn.is_paused());
            count.set(sink.borrow().len() + input.len());
            sink.borrow_mut()
                .extend_from_slice(&input.split_to(input.len() - input.len() % chunk_len));
            Ok(())
        });
    let (reported, (conn, mut peer)) = (collect_failures(), fixture.connect().await);
    // A small buffer makes for partial writes.
    set_send_buffer_size(&conn, 100_000)?;
    conn.with_socket(|fd| Ok(sockopt::set_socket_oobinline(fd, true)?))?;
    let data = Bytes::from(generate_pattern(MAX_LEN + 251));
    let file = Arc::new(create_temp_file(&data));
    let (mut accepted, mut received, mut peer_sent) = (Vec::new(), Vec::new(), Vec::new());
    let (mut open, mut listening, mut aborted) = (true, true, false);

    for step in steps {
        open &= !matches!(step, Step::Shutdown | Step::Close | Step::RemoteClose | Step::Abort);
        listening &= !matches!(step, Step::Close | Step::RemoteClose | Step::Abort);
        match step {
            Step::Send(how, from, size) => {
                let (bytes, range) =
                    (data.slice(from..from + size), from as u64..(from + size) as u64);
                let result = match how {
                    0 => conn.send(&bytes),
                    1 => conn.send_bytes(bytes.clone()),
                    2 => conn.send_file(Arc::clone(&file), range),
                    3 => conn.remote().send(&bytes),
                    4 => conn.remote().send_bytes(bytes.clone()),
                    _ => conn.remote().send_file(Arc::clone(&file), range),
                };
                assert_eq!(result.is_ok(), open);
                accepted.extend_from_slice(if open { &bytes } else { &[] });
            }
            Step::PeerWrites(size) => {
                let written = peer.write(&data[..size]).now_or_never().and_then(Result::ok);
                peer_sent.extend_from_slice(&data[..written.unwrap_or(0)]);
            }
            Step::PeerSendsUrgent => {
                peer_sent.extend(send(&peer, b"!", SendFlags::OOB).map(|_| b'!'));
            }
            Step::PeerReads(size) => {
                let mut buf = vec![0; size];
                let read = peer.read(&mut buf).now_or_never().and_then(Result::ok);
                received.extend_from_slice(&buf[..read.unwrap_or(0)]);
            }
            Step::Pause => conn.pause_reading(),
            Step::Resume => conn.resume_reading(),
            Step::Yield => yield_now().await,
            Step::Shutdown => conn.shutdown(),
            Step::Close => conn.close(),
            Step::RemoteClose => conn.remote().close(),
            Step::Abort => {
                conn.abort();
                aborted = true;
            }
        }
    }

    conn.resume_reading();
    // All input must come before its end does, whose event would hide one that was missed.
    let mut buf = vec![0; 1 << 16];
    while listening && offered.get() < peer_sent.len() {
        let read = peer.read(&mut buf).now_or_never().and_then(Result::ok);
        received.extend_from_slice(&buf[..read.unwrap_or(0)]);
        yield_now().await;
    }
    let _ = peer.close().await;
    let end = peer.read_to_end(&mut received).await;
    let cause = conn.wait_for_cause().await;
    if aborted {
        assert!(accepted.starts_with(&received));
    } else {
        assert!(end.is_ok() && cause.is_clean(), "{end:?}, {cause}");
        assert!(received == accepted, "{} of {} bytes", received.len(), accepted.len());
    }
    if listening {
        assert!([delivered.take(), conn.record.input.take()].concat() == peer_sent);
    } else {
        assert!(peer_sent.starts_with(&delivered.borrow()));
    }
    assert!(reported.borrow().is_empty(), "{reported:?}");
    Ok(())
}

#[test]
fn peer_receives_exactly_the_accepted_bytes_in_order() {
    let generate = |rng: &mut Rng| {
        let frame_sizes = rng.choose(&[1..2, 2..100, 100..200_000]);
        (rng.next_in(frame_sizes), rng.generate_vec(0..80, generate_step))
    };
    check_random_cases(200, generate, |&frame_size, steps| {
        run_test(check(steps.to_vec(), frame_size))
    });
}
