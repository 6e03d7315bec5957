//! Callback-based servers.

use std::{
    cell::RefCell,
    future::pending,
    io::{self, Read, Write},
};

use calloop::{Interest, Mode, PostAction, generic::Generic};
use handbell::tcp::{Buffer, Connection, Handler, TcpServer};

use super::{
    LOOPBACK, SMALL_MESSAGE_SIZE, SUBSCRIBER_COUNT, baseline::ignore_would_block, bind_tcp,
    print_address,
};
use crate::runtime::{
    Runtime,
    handbell::{Config, Defaults, Handbell},
};

pub(super) struct Echo;

impl Handler for Echo {
    fn on_message(&mut self, connection: &Connection, input: &mut Buffer) -> io::Result<()> {
        connection.send(input.split())
    }
}

struct PipelinedEcho;

impl Handler for PipelinedEcho {
    fn on_message(&mut self, connection: &Connection, input: &mut Buffer) -> io::Result<()> {
        input.chunks(SMALL_MESSAGE_SIZE).try_for_each(|request| connection.send(request))?;
        input.clear();
        Ok(())
    }
}

thread_local! {
    static CLIENTS: RefCell<Vec<Connection>> = const { RefCell::new(Vec::new()) };
}

struct Broadcast;

impl Handler for Broadcast {
    fn on_connect(&mut self, connection: &Connection) -> io::Result<()> {
        CLIENTS.with_borrow_mut(|clients| clients.push(connection.clone()));
        Ok(())
    }

    fn on_message(&mut self, _: &Connection, input: &mut Buffer) -> io::Result<()> {
        let message = input.split().freeze();
        CLIENTS.with_borrow(|clients| {
            clients[..SUBSCRIBER_COUNT]
                .iter()
                .try_for_each(|connection| connection.send_bytes(message.clone()))
        })
    }
}

pub(super) fn run_server<C: Config>(start: impl FnOnce() -> io::Result<TcpServer>) {
    Handbell::<C>::block_on(async {
        let server = start().unwrap();
        print_address(server.local_addr());
        pending().await
    })
}

pub fn serve_echo<C: Config>() {
    run_server::<C>(|| TcpServer::bind(LOOPBACK)?.serve(|| Echo));
}

pub fn serve_echo_on_two_threads() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.threads(2).serve(|| Echo));
}

pub fn serve_pipelined() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.serve(|| PipelinedEcho));
}

pub fn serve_broadcast() {
    run_server::<Defaults>(|| TcpServer::bind(LOOPBACK)?.serve(|| Broadcast));
}

/// calloop has no connection layer, so this server has no output queue, like the baseline.
pub fn serve_calloop_echo() {
    let mut event_loop = calloop::EventLoop::<Vec<u8>>::try_new().unwrap();
    let listener = bind_tcp();
    listener.set_nonblocking(true).unwrap();
    let source =
        Generic::new(mio::net::TcpListener::from_std(listener), Interest::READ, Mode::Level);
    let handle = event_loop.handle();
    event_loop
        .handle()
        .insert_source(source, move |_, listener, _| {
            while let Some((stream, _)) = ignore_would_block(listener.accept()) {
                let source = Generic::new(stream, Interest::READ, Mode::Level);
                handle
                    .insert_source(source, |_, stream, buffer| echo_once(stream, buffer))
                    .unwrap();
            }
            Ok(PostAction::Continue)
        })
        .unwrap();
    event_loop.run(None, &mut vec![0; 64 * 1024], |_| {}).unwrap();
}

fn echo_once(mut stream: &mio::net::TcpStream, buffer: &mut [u8]) -> io::Result<PostAction> {
    match stream.read(buffer)? {
        0 => Ok(PostAction::Remove),
        len => stream.write_all(&buffer[..len]).map(|()| PostAction::Continue),
    }
}
