//! Clients that connect repeatedly, and check every byte that the server echoes.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use futures_rustls::TlsConnector;
use handbell::net::TcpStream;
use handbell::task::TaskGroup;
use handbell::time::sleep;

use crate::server::{FAIL, PANIC};
use crate::{MS, audit, tls};

/// Many more would overflow the server's accept queue.
const MAX_OPENING: u32 = 200;

#[derive(Default)]
struct Progress {
    opening: Cell<u32>,
    opened: Cell<u64>,
    checked: Cell<u64>,
    /// Every connection has been open at the same time, so they may begin to close and reconnect.
    churning: Cell<bool>,
    stopping: Cell<bool>,
}

#[derive(Clone)]
struct Endpoint {
    addr: SocketAddr,
    tls: Option<TlsConnector>,
}

/// Parses the line that the server prints.
fn parse_endpoints(line: &str) -> anyhow::Result<Vec<Endpoint>> {
    let (hex, endpoints) = line.split_once(',').context("the endpoints are missing")?;
    let parse_byte = |pair| Ok(u8::from_str_radix(str::from_utf8(pair)?, 16)?);
    let certificate =
        hex.as_bytes().chunks(2).map(parse_byte).collect::<anyhow::Result<Vec<_>>>()?;
    let connector = TlsConnector::from(Arc::new(tls::create_client_config(certificate.into())?));
    let parse_endpoint = |text: &str| {
        let (scheme, addr) = text.split_once(':').context("the scheme is missing")?;
        Ok(Endpoint { addr: addr.parse()?, tls: (scheme == "tls").then(|| connector.clone()) })
    };
    endpoints.split(',').map(parse_endpoint).collect()
}

trait Io: AsyncRead + AsyncWrite + Unpin {}

impl<T: AsyncRead + AsyncWrite + Unpin> Io for T {}

pub async fn run(connections: u32, addrs: &str) -> io::Result<()> {
    let (endpoints, progress) =
        (parse_endpoints(addrs).map_err(io::Error::other)?, Rc::new(Progress::default()));
    let mut clients = TaskGroup::new();
    for (seed, endpoint) in (1..=connections.into()).zip(endpoints.into_iter().cycle()) {
        let mut client = Client { progress: Rc::clone(&progress), rng_state: seed };
        clients.spawn(async move {
            while !client.progress.stopping.get() {
                client.run_connection(&endpoint).await.expect("a connection failed");
            }
        });
    }
    while progress.opened.get() < connections.into() {
        sleep(10 * MS).await;
    }
    progress.churning.set(true);
    println!("ready");

    audit::wait_for_stdin_eof().await?;
    progress.stopping.set(true);
    while let Some(result) = clients.join_next().await {
        result?;
    }
    println!("{} connections, {} bytes checked", progress.opened.get(), progress.checked.get());
    Ok(())
}

struct Client {
    progress: Rc<Progress>,
    rng_state: u64,
}

impl Client {
    fn next_random(&mut self, bound: u32) -> u32 {
        self.rng_state = self.rng_state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.rng_state >> 33) as u32 % bound
    }

    /// Random bytes, none of which is a command to the server.
    fn generate_message(&mut self, len: u32) -> Vec<u8> {
        (0..len).map(|_| self.next_random(FAIL.into()) as u8).collect()
    }

    /// One connection, from its start to a randomly chosen kind of close.
    async fn run_connection(&mut self, endpoint: &Endpoint) -> io::Result<()> {
        let progress = Rc::clone(&self.progress);
        while progress.opening.get() == MAX_OPENING {
            sleep((10 + self.next_random(200)) * MS).await;
        }
        progress.opening.update(|opening| opening + 1);
        if self.next_random(20) == 0 {
            reset(&TcpStream::connect(endpoint.addr).await?)?;
        }
        let socket = TcpStream::connect(endpoint.addr).await?;
        let mut stream: Box<dyn Io> = match &endpoint.tls {
            Some(tls) => Box::new(
                tls.connect("localhost".try_into().expect("it is a valid name"), &socket).await?,
            ),
            None => Box::new(&socket),
        };
        self.exchange(&mut *stream, 1).await?;
        progress.opening.update(|opening| opening - 1);
        progress.opened.update(|opened| opened + 1);

        let mut remaining = self.next_random(10);
        while !progress.churning.get() || remaining > 0 && !progress.stopping.get() {
            sleep(self.next_random(2000) * MS).await;
            let max_len =
                if self.next_random(2000) == 0 { 4 << 20 } else { 1 << self.next_random(13) };
            let len = 1 + self.next_random(max_len);
            self.exchange(&mut *stream, len).await?;
            remaining = remaining.saturating_sub(1);
        }

        let (final_message, mut rest) = (self.generate_message(1000), Vec::new());
        match self.next_random(10) {
            0 => reset(&socket)?,
            1 => stream.write_all(&final_message).await.and_then(|()| reset(&socket))?,
            2 => {
                stream.write_all(&[[FAIL, PANIC][self.next_random(2) as usize]]).await?;
                stream.flush().await?;
                let ended = stream.read_to_end(&mut rest).await;
                assert!(rest.is_empty(), "a failed connection answered: {ended:?}");
            }
            3 | 4 => drop(stream),
            _ => {
                stream.write_all(&final_message).await?;
                stream.close().await?;
                stream.read_to_end(&mut rest).await?;
                self.check(&final_message, &rest);
            }
        }
        Ok(())
    }

    /// Sends a message and reads its echo. Either direction is sometimes slow.
    async fn exchange(&mut self, stream: &mut dyn Io, len: u32) -> io::Result<()> {
        let (sent, mut received) = (self.generate_message(len), vec![0; len as usize]);
        let [write_delay, read_delay] = [(); 2].map(|()| {
            if self.next_random(10) == 0 { self.next_random(50) * MS } else { Duration::ZERO }
        });
        let chunk = |delay: Duration| sent.len().div_ceil(if delay.is_zero() { 1 } else { 5 });
        let (mut reader, mut writer) = stream.split();
        let write = async {
            for chunk in sent.chunks(chunk(write_delay)) {
                writer.write_all(chunk).await?;
                writer.flush().await?;
                sleep(write_delay).await;
            }
            io::Result::Ok(())
        };
        let read = async {
            for chunk in received.chunks_mut(chunk(read_delay)) {
                sleep(read_delay).await;
                reader.read_exact(chunk).await?;
            }
            Ok(())
        };
        futures::try_join!(write, read)?;
        self.check(&sent, &received);
        Ok(())
    }

    fn check(&self, sent: &[u8], received: &[u8]) {
        assert!(sent == received, "the echo of {} bytes differs", sent.len());
        self.progress.checked.update(|checked| checked + sent.len() as u64);
    }
}

/// Makes the close of `stream` a reset.
fn reset(stream: &TcpStream) -> io::Result<()> {
    Ok(rustix::net::sockopt::set_socket_linger(stream, Some(Duration::ZERO))?)
}
