//! Servers on bare mio, with one shared buffer, and one read and one write per event.
//!
//! They assume that a message fits in the buffer and that a reply fits in the socket.

use std::{
    io::{self, ErrorKind::WouldBlock, Read, Write},
    os::fd::AsRawFd,
};

use mio::{
    Events, Interest, Poll, Token,
    event::Source,
    net::{TcpListener, TcpStream, UdpSocket, UnixListener},
};

use super::{SMALL_BUFFER_SIZE, SUBSCRIBER_COUNT, bind_tcp, bind_udp, bind_unix};

const LISTENER: Token = Token(usize::MAX);

fn create_poll(source: &mut impl Source) -> (Poll, Events) {
    let poll = Poll::new().unwrap();
    poll.registry().register(source, LISTENER, Interest::READABLE).unwrap();
    (poll, Events::with_capacity(1024))
}

pub(super) fn ignore_would_block<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == WouldBlock => None,
        result => Some(result.unwrap()),
    }
}

fn serve_echo<L, S, A>(mut listener: L, accept: impl Fn(&L) -> io::Result<(S, A)>)
where
    L: Source,
    S: Source + Read + Write + AsRawFd,
{
    let (mut poll, mut events) = create_poll(&mut listener);
    let mut streams_by_fd: Vec<Option<S>> = Vec::new();
    let mut buffer = vec![0; 64 * 1024];
    loop {
        poll.poll(&mut events, None).unwrap();
        for event in &events {
            if event.token() == LISTENER {
                while let Some((mut stream, _)) = ignore_would_block(accept(&listener)) {
                    let fd = stream.as_raw_fd() as usize;
                    poll.registry().register(&mut stream, Token(fd), Interest::READABLE).unwrap();
                    streams_by_fd.resize_with(streams_by_fd.len().max(fd + 1), || None);
                    streams_by_fd[fd] = Some(stream);
                }
                continue;
            }
            let slot = &mut streams_by_fd[event.token().0];
            let stream = slot.as_mut().unwrap();
            match ignore_would_block(stream.read(&mut buffer)) {
                Some(0) => *slot = None,
                Some(len) => stream.write_all(&buffer[..len]).unwrap(),
                None => {}
            }
        }
    }
}

pub fn serve_tcp_echo() {
    let listener = bind_tcp();
    listener.set_nonblocking(true).unwrap();
    serve_echo(TcpListener::from_std(listener), TcpListener::accept);
}

pub fn serve_unix_echo() {
    let listener = bind_unix();
    listener.set_nonblocking(true).unwrap();
    serve_echo(UnixListener::from_std(listener), UnixListener::accept);
}

pub fn serve_udp_echo() {
    let socket = bind_udp();
    socket.set_nonblocking(true).unwrap();
    let mut socket = UdpSocket::from_std(socket);
    let (mut poll, mut events) = create_poll(&mut socket);
    let mut buffer = [0; SMALL_BUFFER_SIZE];
    loop {
        poll.poll(&mut events, None).unwrap();
        while let Some((len, source)) = ignore_would_block(socket.recv_from(&mut buffer)) {
            socket.send_to(&buffer[..len], source).unwrap();
        }
    }
}

pub fn serve_broadcast() {
    let listener = bind_tcp();
    let mut clients = listener.incoming().map(|stream| {
        let stream = stream.unwrap();
        stream.set_nonblocking(true).unwrap();
        TcpStream::from_std(stream)
    });
    let subscribers: Vec<_> = clients.by_ref().take(SUBSCRIBER_COUNT).collect();
    let mut publisher = clients.next().unwrap();
    let (mut poll, mut events) = create_poll(&mut publisher);
    let mut buffer = [0; SMALL_BUFFER_SIZE];
    loop {
        poll.poll(&mut events, None).unwrap();
        if let Some(len) = ignore_would_block(publisher.read(&mut buffer)) {
            subscribers
                .iter()
                .for_each(|mut subscriber| subscriber.write_all(&buffer[..len]).unwrap());
        }
    }
}
