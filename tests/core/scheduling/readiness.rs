//! Readiness agrees with what the operation itself would do.

use std::io::{self, ErrorKind, Read, Write};
use std::net::UdpSocket;
use std::os::unix::net::UnixDatagram;

use futures::FutureExt;
use handbell::Channel;
use handbell::time::timeout;

use super::*;

#[test]
fn writable_unix_stream_accepts_writes_until_one_would_block() {
    let (plain, _plain_peer) = create_socket_pair();
    plain.set_nonblocking(true).unwrap();
    let capacity = std::iter::from_fn(|| (&plain).write(&[0; 1024]).ok()).count();

    let event_loop = create_virtual_loop();
    let (socket, _peer) = create_socket_pair();
    let socket = Channel::new(socket).unwrap();
    event_loop.block_on(async {
        for write_count in 0..=capacity {
            let ready = timeout(HOUR, socket.writable()).await;
            assert!(ready.is_ok(), "blocked after {write_count} of {capacity} writes");
            let expected =
                if write_count < capacity { Ok(1024) } else { Err(ErrorKind::WouldBlock) };
            assert_eq!(socket.try_write(&[0; 1024]).map_err(|error| error.kind()), expected);
        }
        assert!(timeout(HOUR, socket.writable()).await.is_err());
    });
}

#[test]
fn short_read_of_a_datagram_or_a_terminal_line_does_not_hide_the_next() {
    let event_loop = create_real_loop();
    let (socket, peer) = UnixDatagram::pair().unwrap();
    (0..3).for_each(|_| _ = peer.send(b"ab\n").unwrap());
    let (mut master, tty) = open_pty();
    master.write_all(b"ab\nab\nab\n").unwrap();
    for fd in [std::os::fd::OwnedFd::from(socket), tty.into()] {
        let channel = Channel::new(fd).unwrap();
        for _ in 0..3 {
            event_loop.block_on(channel.readable()).unwrap();
            assert_eq!(channel.try_read(&mut [0; 64]).unwrap(), 3);
        }
    }
}

#[test]
fn is_readable_is_set_at_eof_because_a_read_would_not_block() {
    let event_loop = create_real_loop();
    let observed = Log::new();
    for fd in [std::os::fd::OwnedFd::from(io::pipe().unwrap().0), create_socket_pair().0.into()] {
        let id = event_loop.watch(fd, Interest::READABLE, move |_, fd| {
            observed.push((fd.ready().is_readable(), fd.try_read(&mut [0])?));
            fd.close();
            Ok(())
        });
        id.unwrap();
    }
    event_loop.run_until(|| observed.len() == 2);
    assert_eq!(observed.take(), [(true, 0); 2]);
}

#[test]
fn udp_socket_with_only_a_read_handler_survives_an_icmp_refusal() {
    let event_loop = create_real_loop();
    let [socket, peer] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let addr = socket.local_addr().unwrap();
    socket.connect(peer.local_addr().unwrap()).unwrap();
    // A socket connected to another address refuses the datagram but keeps its port bound.
    peer.connect(peer.local_addr().unwrap()).unwrap();
    socket.send(b"ping").unwrap();
    assert!(is_readable_within(&socket, HOUR));
    let received = Log::new();
    let callbacks =
        Channel::new(socket).unwrap().callbacks().on_read(move |_, socket| {
            match socket.try_read(&mut [0; 64]) {
                Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(()),
                result => result.map(|len| received.push(len)),
            }
        });
    callbacks.watch().unwrap();
    event_loop.run_iterations(3);
    assert_eq!(event_loop.stats().channels, 1);
    peer.connect(addr).unwrap();
    peer.send(b"pong").unwrap();
    event_loop.run_until(|| received.len() > 0);
    assert_eq!(received.take(), [4]);
}

#[test]
fn close_handler_runs_after_the_input_that_follows_an_urgent_byte() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_tcp_pair();
    peer.write_all(b"before,").unwrap();
    rustix::net::send(&peer, b"!", rustix::net::SendFlags::OOB).unwrap();
    peer.write_all(b"after").unwrap();
    drop(peer);
    // With both directions shut down, the poller reports a hangup while input is still unread.
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    let received = Log::new();
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(move |_, socket| {
        let mut buffer = [0; 64];
        socket.try_read(&mut buffer).map(|len| received.push(buffer[..len].to_vec()))
    });
    let callbacks = callbacks.on_close(|event_loop, socket| {
        socket.close();
        event_loop.quit();
        Ok(())
    });
    callbacks.watch().unwrap();
    event_loop.run().unwrap();
    assert_eq!(String::from_utf8(received.take().concat()).unwrap(), "before,after");
}

#[test]
fn regular_file_watched_for_priority_events_lets_the_loop_sleep() {
    let event_loop = create_real_loop();
    let file = create_temp_file(b"x");
    event_loop.watch(file, Interest::PRIORITY, |_, _| panic!("no priority event")).unwrap();
    let iteration_count = event_loop.run_for(ms(200));
    assert!(iteration_count <= 5, "{iteration_count} iterations");
}

#[test]
fn pty_master_reads_eof_after_the_slave_closes() {
    let event_loop = create_real_loop();
    let (master, mut tty) = open_pty();
    tty.write_all(b"output").unwrap();
    drop(tty);
    let total = leak_cell(0);
    let id = event_loop.watch(master, Interest::READABLE, move |event_loop, master| {
        match master.try_read(&mut [0; 64])? {
            0 => event_loop.quit(),
            len => total.set(total.get() + len),
        }
        Ok(())
    });
    id.unwrap();
    event_loop.run().unwrap();
    assert_eq!(total.get(), 6);
}

#[test]
#[cfg(feature = "net")]
fn watching_a_handbell_socket_works_or_the_error_names_the_conversion() {
    let event_loop = create_real_loop();
    let socket = handbell::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let (addr, received) = (socket.local_addr().unwrap(), Log::new());
    let result = event_loop.watch(socket, Interest::READABLE, move |_, socket| {
        socket.try_read(&mut [0; 64]).map(|len| received.push(len))
    });
    if let Err(error) = result {
        return assert!(error.to_string().contains("into_std"), "{error}");
    }
    UdpSocket::bind("127.0.0.1:0").unwrap().send_to(b"ping", addr).unwrap();
    event_loop.run_until(|| received.len() > 0);
    assert_eq!(received.take(), [4]);
}

#[test]
fn read_is_attempted_after_a_cancelled_wait_was_satisfied() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    let socket = Channel::new(socket).unwrap();
    assert!(socket.readable().now_or_never().is_none());
    peer.write_all(b"x").unwrap();
    event_loop.run_iterations(1);
    let read = socket.read_with(|mut socket| socket.read(&mut [0])).now_or_never();
    assert_eq!(read.expect("the read waited").unwrap(), 1);
}
