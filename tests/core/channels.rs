//! Fd callbacks: `watch`, `watch_raw`, interest and removal.

use std::io::{self, ErrorKind, Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::rc::Rc;
use std::time::Instant;

use handbell::{Channel, ChannelId, Interest};

use crate::support::*;

/// Watches a readable socket with a callback that counts its calls and never reads.
fn watch_with_call_counter(
    event_loop: &TestLoop,
    interest: Interest,
) -> (ChannelId, impl Fn() -> u32 + use<>) {
    let (socket, peer) = create_readable_pair();
    let calls = leak_cell(0);
    let id = event_loop.watch(socket, interest, move |_, _| {
        let _open = &peer;
        increment(calls);
        Ok(())
    });
    (id.unwrap(), || calls.get())
}

#[test]
fn callback_runs_each_iteration_while_the_fd_stays_ready() {
    let event_loop = create_real_loop();
    let (_, calls) = watch_with_call_counter(&event_loop, Interest::READABLE);
    event_loop.run_iterations(5);
    assert_eq!(calls(), 5);
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn edge_triggered_callback_runs_once_for_each_arrival() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_readable_pair();
    let calls = Log::new();
    event_loop
        .watch(socket, Interest::READABLE.edge(), move |_, _| {
            calls.push(());
            Ok(())
        })
        .unwrap();
    event_loop.run_iterations(5);
    assert_eq!(calls.len(), 1);
    peer.write_all(b"y").unwrap();
    event_loop.run_iterations(5);
    assert_eq!(calls.len(), 2);
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn channel_switches_between_edge_and_level_triggering() {
    let event_loop = create_real_loop();
    let (id, calls) = watch_with_call_counter(&event_loop, Interest::READABLE.edge());
    event_loop.run_iterations(3);
    event_loop.set_interest(id, Interest::READABLE).unwrap();
    event_loop.run_iterations(3);
    assert_eq!(calls(), 4);
    event_loop.set_interest(id, Interest::READABLE.edge()).unwrap();
    event_loop.run_iterations(3);
    assert!(calls() <= 5);
}

#[test]
fn three_datagrams_cause_three_calls() {
    let event_loop = create_real_loop();
    let (socket, peer) = UnixDatagram::pair().unwrap();
    for datagram in [b"a", b"b", b"c"] {
        peer.send(datagram).unwrap();
    }
    let calls = Log::new();
    event_loop
        .watch(socket, Interest::READABLE, move |_, socket| {
            let mut buf = [0; 8];
            calls.push(
                socket
                    .try_io(Interest::READABLE, |socket| socket.recv(&mut buf))
                    .ok()
                    .map(|_| buf[0]),
            );
            Ok(())
        })
        .unwrap();
    event_loop.run_iterations(6);
    assert_eq!(calls.take(), b"abc".map(Some));
}

#[test]
fn data_that_arrives_while_reading_is_paused_is_delivered_on_resume() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_readable_pair();
    let received = Log::new();
    let id = event_loop.watch(socket, Interest::READABLE, move |_, socket| {
        let mut buf = [0; 8];
        let n = socket.try_read(&mut buf)?;
        received.push(buf[..n].to_vec());
        socket.disable_reading()
    });
    event_loop.run_iterations(1);
    peer.write_all(b"later").unwrap();
    event_loop.run_iterations(3);
    assert_eq!(received.take_single(), b"x");
    event_loop.set_interest(id.unwrap(), Interest::READABLE).unwrap();
    event_loop.run_iterations(1);
    assert_eq!(received.take_single(), b"later");
}

#[test]
fn data_and_fin_before_the_first_poll_yield_all_data_then_eof() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_tcp_pair();
    peer.write_all(b"0123456789").unwrap();
    drop(peer);
    let sizes = Log::new();
    event_loop
        .watch(socket, Interest::READABLE, move |event_loop, socket| {
            let n = socket.try_read(&mut [0; 4])?;
            sizes.push(n);
            if n == 0 {
                socket.close();
                event_loop.quit();
            }
            Ok(())
        })
        .unwrap();
    event_loop.run().unwrap();
    assert_eq!(sizes.take(), [4, 4, 2, 0]);
    event_loop.assert_clean();
}

#[test]
fn reset_with_no_interest_does_not_spin_and_is_reported_when_interest_returns() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_tcp_pair();
    let observed = Log::new();
    let id = event_loop.watch(socket, Interest::READABLE, move |_, socket| {
        observed.push(socket.try_read(&mut [0]).map_err(|error| error.kind()));
        socket.close();
        Ok(())
    });
    let id = id.unwrap();
    event_loop.set_interest(id, Interest::NONE).unwrap();
    reset_connection(peer);
    assert!(event_loop.run_for(ms(100)) <= 5);
    assert_eq!(observed.len(), 0);
    event_loop.set_interest(id, Interest::READABLE).unwrap();
    event_loop.run_until(|| observed.len() > 0);
    assert_eq!(observed.take_single(), Err(ErrorKind::ConnectionReset));
}

#[test]
fn half_closed_peer_does_not_call_a_blocked_writer() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_socket_pair();
    socket.set_nonblocking(true).unwrap();
    write_until_full(&socket);
    event_loop.watch(socket, Interest::WRITABLE, |_, _| panic!("the send buffer is full")).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    assert!(event_loop.run_for(ms(20)) <= 5);
}

#[test]
fn dropped_channel_causes_no_wake_up_through_a_duplicate_fd() {
    let event_loop = create_real_loop();
    let (watched, mut peer) = create_socket_pair();
    let (owned, mut other_peer) = create_socket_pair();
    let _duplicates = (watched.try_clone().unwrap(), owned.try_clone().unwrap());
    let id = event_loop.watch(watched, Interest::READABLE, |_, _| panic!("removed")).unwrap();
    let owned = Channel::new(owned).unwrap();
    assert!(
        event_loop
            .block_on(async { futures::poll!(std::pin::pin!(owned.readable())) })
            .is_pending()
    );
    assert!(event_loop.unwatch(id));
    drop(owned);
    event_loop.run_iterations(2);
    peer.write_all(b"x").unwrap();
    other_peer.write_all(b"x").unwrap();
    let start = Instant::now();
    event_loop.turn(Some(ms(30))).unwrap();
    assert!(start.elapsed() >= ms(30));
    assert_eq!(event_loop.stats().events, 0);
}

#[test]
fn unwatch_closes_the_fd_and_drops_the_callback_immediately() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    let token = Rc::new(());
    let token_clone = token.clone();
    let id = event_loop
        .watch(socket, Interest::READABLE, move |_, _| panic!("{token_clone:?}"))
        .unwrap();
    assert!(event_loop.unwatch(id));
    assert_eq!(Rc::strong_count(&token), 1);
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    event_loop.assert_clean();
}

#[test]
fn interest_removed_in_the_same_batch_is_not_dispatched() {
    let event_loop = create_real_loop();
    let ids = leak_cell(None::<[ChannelId; 2]>);
    let calls = leak_cell(0);
    let pairs = [create_readable_pair(), create_readable_pair()];
    ids.set(Some(pairs.each_ref().map(|(socket, _)| {
        event_loop
            .watch(socket.try_clone().unwrap(), Interest::READABLE, move |event_loop, _| {
                increment(calls);
                ids.get()
                    .unwrap()
                    .into_iter()
                    .try_for_each(|id| event_loop.set_interest(id, Interest::NONE))
            })
            .unwrap()
    })));
    event_loop.run_iterations(3);
    assert_eq!(calls.get(), 1);
}

#[test]
fn callback_switches_its_own_interest() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let observed = Log::new();
    event_loop
        .watch(socket, Interest::WRITABLE, move |_, socket| {
            let ready = socket.ready();
            observed.push((ready.is_readable(), ready.is_writable()));
            match observed.len() {
                1 => socket.enable_reading(),
                2 => socket.disable_writing(),
                3 => socket.enable_writing().and_then(|()| socket.disable_reading()),
                _ => socket.set_interest(Interest::NONE),
            }
        })
        .unwrap();
    event_loop.run_iterations(8);
    assert_eq!(observed.take(), [(false, true), (true, true), (true, false), (false, true)]);
}

#[test]
fn polled_at_is_the_time_at_which_the_poll_returned() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let times = Log::new();
    event_loop
        .watch(socket, Interest::READABLE, move |_, socket| {
            times.push((socket.ready().polled_at(), Instant::now()));
            Ok(())
        })
        .unwrap();
    let before = Instant::now();
    event_loop.run_iterations(1);
    let (polled, called) = times.take_single();
    assert!(before <= polled && polled <= called);
}

#[test]
#[cfg(target_os = "linux")]
fn urgent_data_is_a_priority_event() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_tcp_pair();
    let observed = Log::new();
    event_loop
        .watch(socket, Interest::PRIORITY, move |_, socket| {
            observed.push(socket.ready());
            socket.close();
            Ok(())
        })
        .unwrap();
    rustix::net::send(&peer, b"!", rustix::net::SendFlags::OOB).unwrap();
    event_loop.run_until(|| observed.len() > 0);
    let ready = observed.take_single();
    assert!(ready.is_priority() && !ready.is_readable() && !ready.is_closed());
}

#[test]
fn watch_makes_the_fd_nonblocking() {
    let event_loop = create_real_loop();
    let socket = Rc::new(create_socket_pair().0);
    event_loop.watch(socket.clone(), Interest::READABLE, |_, _| Ok(())).unwrap();
    assert!(is_nonblocking(&socket));
}

#[test]
fn watch_raw_neither_closes_the_fd_nor_changes_its_flags() {
    let event_loop = create_real_loop();
    let (mut socket, mut peer) = create_readable_pair();
    let received = Log::new();
    // SAFETY: `near` outlives the watch.
    let id = unsafe {
        event_loop.watch_raw(socket.as_raw_fd(), Interest::READABLE, move |_, socket| {
            received.push(socket.try_read(&mut [0; 8])?);
            Ok(())
        })
    };
    event_loop.run_iterations(2);
    assert_eq!(received.take_single(), 1);
    assert!(!is_nonblocking(&socket));
    assert!(event_loop.unwatch(id.unwrap()));
    peer.write_all(b"y").unwrap();
    assert_eq!(socket.read(&mut [0]).unwrap(), 1);
}

#[test]
fn fd_that_is_not_open_is_rejected() {
    let event_loop = create_real_loop();
    for fd in [-1, RawFd::MIN, RawFd::MAX] {
        for interest in [Interest::READABLE, Interest::NONE] {
            // SAFETY: no fd has these numbers, so nothing is watched.
            let error = unsafe { event_loop.watch_raw(fd, interest, |_, _| Ok(())) }.unwrap_err();
            assert!(error.to_string().contains("fd") || error.raw_os_error() == Some(libc::EBADF));
        }
    }
    event_loop.assert_clean();
}

#[test]
fn second_watch_of_one_fd_is_rejected_and_the_first_survives() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let socket = Rc::new(socket);
    let calls = Log::new();
    let first = event_loop.watch(socket.clone(), Interest::NONE, move |_, _| {
        calls.push(());
        Ok(())
    });
    let first = first.unwrap();
    for interest in [Interest::NONE, Interest::READABLE] {
        event_loop.set_interest(first, interest).unwrap();
        let second =
            event_loop.watch(socket.clone(), Interest::WRITABLE, |_, _| panic!("rejected"));
        assert_eq!(second.unwrap_err().kind(), ErrorKind::AlreadyExists);
        assert_eq!(Channel::new(socket.clone()).unwrap_err().kind(), ErrorKind::AlreadyExists);
    }
    event_loop.run_iterations(2);
    assert_eq!(calls.len(), 2);
    assert!(is_nonblocking(&socket));
}

#[test]
fn stale_channel_id_does_nothing() {
    let event_loop = create_real_loop();
    let (stale, _) = watch_with_call_counter(&event_loop, Interest::READABLE);
    assert!(event_loop.unwatch(stale));
    let (fresh, calls) = watch_with_call_counter(&event_loop, Interest::READABLE);
    assert_ne!(stale, fresh);
    assert!(!event_loop.unwatch(stale));
    let _ = event_loop.set_interest(stale, Interest::NONE);
    event_loop.name_channel(stale, "stale");
    event_loop.run_iterations(1);
    assert_eq!(calls(), 1);
    assert_eq!(event_loop.dump().channels[0].name, None);
}

#[test]
fn channel_id_of_another_loop_does_nothing() {
    let (foreign, _) = watch_with_call_counter(&create_real_loop(), Interest::READABLE);
    let event_loop = create_real_loop();
    let (_, calls) = watch_with_call_counter(&event_loop, Interest::READABLE);
    assert!(!event_loop.unwatch(foreign));
    let _ = event_loop.set_interest(foreign, Interest::NONE);
    event_loop.run_iterations(1);
    assert_eq!(calls(), 1);
}

#[test]
fn into_inner_frees_the_fd_to_be_watched_again() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let channel = Channel::new(socket).unwrap();
    event_loop.block_on(channel.readable()).unwrap();
    let socket = channel.into_inner();
    event_loop.assert_clean();
    let channel = Channel::new(socket).unwrap();
    assert_eq!(
        event_loop.block_on(channel.read_with(|mut socket| socket.read(&mut [0]))).unwrap(),
        1
    );
}

#[test]
fn interests_combine() {
    let both = Interest::READABLE | Interest::WRITABLE;
    assert!(both.is_readable() && both.is_writable());
    assert!(!both.is_priority() && !both.is_edge() && !both.is_none());
    assert!(both.edge().is_edge() && both.edge().is_readable());
    assert!((both | Interest::PRIORITY).is_priority());
    assert!(Interest::NONE.is_none() && Interest::NONE.edge().is_none());
    assert_eq!(Interest::NONE | both, both);
}

#[test]
fn hangup_of_a_pipe_reaches_reader_and_writer() {
    let event_loop = create_real_loop();
    let results = Log::new();
    event_loop
        .watch(io::pipe().unwrap().0, Interest::READABLE, move |_, reader| {
            assert!(reader.ready().is_closed());
            results.push(reader.try_read(&mut [0]).map_err(|error| error.kind()));
            reader.close();
            Ok(())
        })
        .unwrap();
    event_loop.run_iterations(2);
    let (reader, writer) = io::pipe().unwrap();
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    write_until_full(&writer);
    drop(reader);
    event_loop
        .watch(writer, Interest::WRITABLE, move |_, writer| {
            results.push(writer.try_write(b"x").map_err(|error| error.kind()));
            writer.close();
            Ok(())
        })
        .unwrap();
    event_loop.run_iterations(2);
    assert_eq!(results.take(), [Ok(0), Err(ErrorKind::BrokenPipe)]);
}
