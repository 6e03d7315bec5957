//! `Channel::callbacks`: one handler for each kind of event.

use std::io::{self, Read, Write};
use std::net::{Shutdown, UdpSocket};
use std::os::fd::AsFd;

use handbell::{Channel, EventLoop};

use crate::support::*;

/// Returns a handler that appends `name` to `log`.
fn record_call<T: AsFd>(
    log: Log<&'static str>,
    name: &'static str,
) -> impl FnMut(&EventLoop, &Channel<T>) -> io::Result<()> + use<T> {
    move |_, _| {
        log.push(name);
        Ok(())
    }
}

#[test]
fn read_runs_before_write() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let log = Log::new();
    let callbacks = Channel::new(socket).unwrap().callbacks();
    callbacks
        .on_write(record_call(log, "write"))
        .on_read(record_call(log, "read"))
        .watch()
        .unwrap();
    event_loop.run_iterations(2);
    assert_eq!(log.take(), ["read", "write", "read", "write"]);
}

#[test]
fn watch_starts_with_the_interests_that_have_handlers() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_socket_pair();
    let log = Log::new();
    Channel::new(socket).unwrap().callbacks().on_read(record_call(log, "read")).watch().unwrap();
    let interest = event_loop.dump().channels[0].interest;
    assert!(interest.is_readable() && !interest.is_writable());
    assert!(event_loop.run_for(ms(10)) <= 5);
    assert_eq!(log.len(), 0);
}

#[test]
fn handlers_run_in_the_order_close_error_read_write() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_tcp_pair();
    reset_connection(peer);
    assert!(is_readable_within(&socket, HOUR));
    let log = Log::new();
    let callbacks = Channel::new(socket).unwrap().callbacks();
    let callbacks = callbacks.on_write(record_call(log, "write")).on_read(record_call(log, "read"));
    callbacks
        .on_error(record_call(log, "error"))
        .on_close(record_call(log, "close"))
        .watch()
        .unwrap();
    event_loop.run_iterations(1);
    assert_eq!(log.take(), ["close", "error", "read", "write"]);
}

#[test]
fn close_waits_until_no_input_remains() {
    let event_loop = create_real_loop();
    let (reader, mut writer) = io::pipe().unwrap();
    let (socket, mut peer) = create_socket_pair();
    writer.write_all(b"abc").unwrap();
    peer.write_all(b"abc").unwrap();
    drop((writer, peer));
    for fd in [std::os::fd::OwnedFd::from(reader), socket.into()] {
        let log = Log::new();
        let callbacks = Channel::new(fd).unwrap().callbacks().on_read(move |_, fd| {
            let mut byte = [0];
            fd.try_read(&mut byte)?;
            log.push(byte[0]);
            Ok(())
        });
        let callbacks = callbacks.on_close(move |_, fd| {
            log.push(b'.');
            fd.close();
            Ok(())
        });
        callbacks.watch().unwrap();
        event_loop.run_iterations(8);
        assert_eq!(log.take(), b"abc.");
        event_loop.assert_clean();
    }
}

#[test]
fn hangup_without_a_handler_removes_the_channel_after_its_data() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    peer.write_all(b"abc").unwrap();
    drop(peer);
    let total = leak_cell(0);
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(move |_, socket| {
        total.set(total.get() + socket.try_read(&mut [0])?);
        Ok(())
    });
    callbacks.watch().unwrap();
    event_loop.run_iterations(8);
    assert_eq!(total.get(), 3);
    event_loop.assert_clean();
}

#[test]
fn reset_without_handlers_does_not_hide_unread_data() {
    let event_loop = create_real_loop();
    let _failures = event_loop.collect_failures();
    let (mut socket, mut peer) = create_socket_pair();
    peer.write_all(b"abc").unwrap();
    // Closing a socket with unread input causes `ECONNRESET` on its peer.
    socket.write_all(b"unread").unwrap();
    drop(peer);
    let total = leak_cell(0);
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(move |_, socket| {
        total.set(total.get() + socket.try_read(&mut [0])?);
        Ok(())
    });
    callbacks.watch().unwrap();
    event_loop.run_iterations(8);
    assert_eq!(total.get(), 3);
    event_loop.assert_clean();
}

#[test]
fn error_without_a_handler_removes_the_channel() {
    let event_loop = create_real_loop();
    let _failures = event_loop.collect_failures();
    let writer = io::pipe().unwrap().1;
    Channel::new(writer).unwrap().callbacks().on_write(|_, _| Ok(())).watch().unwrap();
    event_loop.run_iterations(3);
    event_loop.assert_clean();
}

#[test]
fn handled_error_keeps_the_channel_registered() {
    let event_loop = create_real_loop();
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(peer.local_addr().unwrap()).unwrap();
    // A socket connected to another address refuses the datagram but keeps its port bound.
    peer.connect(peer.local_addr().unwrap()).unwrap();
    socket.send(b"ping").unwrap();
    let address = socket.local_addr().unwrap();
    let log = Log::new();
    let callbacks = Channel::new(socket).unwrap().callbacks().on_error(move |_, socket| {
        log.push(socket.get_ref().take_error()?.map(|error| error.kind()));
        Ok(())
    });
    let callbacks = callbacks.on_read(move |_, socket| {
        socket.try_read(&mut [0])?;
        log.push(None);
        Ok(())
    });
    callbacks.watch().unwrap();
    event_loop.run_until(|| log.len() == 1);
    peer.connect(address).unwrap();
    peer.send(b"x").unwrap();
    event_loop.run_until(|| log.len() == 2);
    assert_eq!(log.take(), [Some(io::ErrorKind::ConnectionRefused), None]);
}

#[test]
fn half_close_leaves_the_channel_open_for_the_reply() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    peer.shutdown(Shutdown::Write).unwrap();
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(|_, socket| {
        assert_eq!(socket.try_read(&mut [0])?, 0);
        socket.disable_reading()?;
        socket.enable_writing()
    });
    let callbacks = callbacks.on_write(|_, socket| {
        socket.try_write(b"bye")?;
        socket.close();
        Ok(())
    });
    let id = callbacks.watch().unwrap();
    event_loop.set_interest(id, handbell::Interest::READABLE).unwrap();
    event_loop.run_iterations(3);
    let mut reply = String::new();
    peer.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "bye");
}

#[test]
fn channel_closed_by_one_handler_skips_the_remaining_handlers() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(|_, socket| {
        socket.close();
        Ok(())
    });
    callbacks.on_write(|_, _| panic!("closed")).watch().unwrap();
    event_loop.run_iterations(2);
    event_loop.assert_clean();
}

#[test]
fn writing_disabled_by_the_read_handler_skips_the_write_handler() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let callbacks = Channel::new(socket).unwrap().callbacks();
    let callbacks = callbacks.on_read(|_, socket| socket.disable_writing());
    callbacks.on_write(|_, _| panic!("disabled")).watch().unwrap();
    event_loop.run_iterations(2);
}

#[test]
fn would_block_in_the_read_handler_does_not_skip_the_write_handler() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let log = Log::new();
    let callbacks = Channel::new(socket).unwrap().callbacks().on_read(|_, socket| {
        socket.try_read(&mut [0])?;
        socket.try_read(&mut [0]).map(drop)
    });
    callbacks.on_write(record_call(log, "write")).watch().unwrap();
    event_loop.run_iterations(1);
    assert_eq!(log.take(), ["write"]);
}

#[test]
fn close_handler_without_other_handlers_runs_on_hangup() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_socket_pair();
    let log = Log::new();
    Channel::new(socket).unwrap().callbacks().on_close(record_call(log, "close")).watch().unwrap();
    event_loop.run_iterations(2);
    assert_eq!(log.len(), 0);
    drop(peer);
    event_loop.run_iterations(1);
    assert_eq!(log.take(), ["close"]);
}

#[test]
fn awaited_channel_can_be_converted_to_callbacks() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let channel = Channel::new(socket).unwrap();
    event_loop.block_on(channel.readable()).unwrap();
    let log = Log::new();
    let id = channel.id();
    assert_eq!(channel.callbacks().on_read(record_call(log, "read")).watch().unwrap(), id);
    event_loop.run_iterations(3);
    assert_eq!(log.len(), 3);
}

#[test]
fn eof_on_a_file_or_terminal_runs_the_close_handler() {
    let (mut master, tty) = open_pty();
    master.write_all(b"ping\n\x04").unwrap();
    let null = std::fs::File::open("/dev/null").unwrap();
    for (input, expected) in [(create_temp_file(b"ping\n"), 5), (null, 0), (tty, 5)] {
        let event_loop = create_real_loop();
        let (read, closed) = (leak_cell(0), leak_cell(0));
        Channel::new(input)
            .unwrap()
            .callbacks()
            .on_read(move |_, input| input.try_read(&mut [0; 2]).map(|n| read.set(read.get() + n)))
            .on_close(move |_, input| {
                increment(closed);
                input.close();
                Ok(())
            })
            .watch()
            .unwrap();
        event_loop.run_until(|| closed.get() > 0);
        assert_eq!((read.get(), closed.get()), (expected, 1));
        event_loop.assert_clean();
    }
}

#[test]
fn empty_datagram_is_not_eof() {
    let event_loop = create_real_loop();
    let (socket, peer) = std::os::unix::net::UnixDatagram::pair().unwrap();
    peer.send(b"").unwrap();
    let log = Log::new();
    Channel::new(socket)
        .unwrap()
        .callbacks()
        .on_read(move |_, socket| socket.try_read(&mut [0]).map(|_| log.push("read")))
        .on_close(record_call(log, "close"))
        .watch()
        .unwrap();
    event_loop.run_iterations(3);
    assert_eq!(log.take(), ["read"]);
}
