//! TLS on the connection engine.

use std::assert_matches;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::channel::mpsc::{self, UnboundedReceiver, UnboundedSender};
use futures::future::{LocalBoxFuture, try_join};
use futures::{AsyncReadExt, AsyncWriteExt, StreamExt};
use futures_rustls::TlsConnector;
use futures_rustls::client::TlsStream;
use handbell::EventLoop;
use handbell::net::{TcpStream, UnixStream};
use handbell::tcp::rustls::{self, ClientConfig, ServerConfig};
use handbell::tcp::*;

use crate::lifecycle_model::{Io, Security, check_random_programs};
use crate::support::{MIB, Result, generate_pattern, run_test, run_test_on};
use crate::tls_config::create_self_signed;

const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

struct Echo;

impl Handler for Echo {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        conn.send(input.split())
    }
}

#[derive(Debug)]
enum Event {
    Connected(Connection),
    Closed(CloseCause),
}

/// Echoes, and reports its connection's events.
#[derive(Clone)]
struct Spy(UnboundedSender<Event>);

impl Handler for Spy {
    fn on_connect(&mut self, conn: &Connection) -> io::Result<()> {
        let _ = self.0.unbounded_send(Event::Connected(conn.clone()));
        Ok(())
    }

    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        Echo.on_message(conn, input)
    }

    fn on_close(&mut self, _: &Connection, cause: CloseCause) {
        let _ = self.0.unbounded_send(Event::Closed(cause));
    }
}

fn create_spy_factory() -> (impl FnMut() -> Spy, UnboundedReceiver<Event>) {
    let (sender, events) = mpsc::unbounded();
    (move || Spy(sender.clone()), events)
}

struct Tls(Arc<ServerConfig>, Arc<ClientConfig>);

impl Tls {
    fn new() -> Self {
        let (server, client) = create_self_signed("localhost").unwrap();
        Self(server, client)
    }

    fn bind(&self) -> ServerBuilder {
        self.configure(TcpServer::bind("127.0.0.1:0").unwrap())
    }

    async fn connect_to(&self, addr: SocketAddr) -> io::Result<TlsStream<TcpStream>> {
        let socket = TcpStream::connect(addr).await?;
        TlsConnector::from(Arc::clone(&self.1))
            .connect("localhost".try_into().unwrap(), socket)
            .await
    }
}

impl Security for Tls {
    fn configure(&self, builder: ServerBuilder) -> ServerBuilder {
        builder.tls(Arc::clone(&self.0))
    }

    fn connect(&self, socket: Box<dyn Io>) -> LocalBoxFuture<'_, io::Result<Box<dyn Io>>> {
        let connect = TlsConnector::from(Arc::clone(&self.1))
            .connect("localhost".try_into().unwrap(), socket);
        Box::pin(async { Ok(Box::new(connect.await?) as _) })
    }
}

/// Sends `data`, half-closes, and expects its echo and a clean EOF.
async fn assert_echoes(io: impl Io, data: &[u8]) -> io::Result<()> {
    let ((reader, mut writer), mut received) = (io.split(), Vec::new());
    let write = async {
        writer.write_all(data).await?;
        writer.close().await
    };
    // `read_to_end` is slow in a debug build.
    try_join(write, futures::io::copy(reader, &mut received)).await?;
    assert!(received == data, "received {} of {} bytes", received.len(), data.len());
    Ok(())
}

#[test]
fn lifecycle_model_holds_over_tls() {
    check_random_programs(&Tls::new(), 150);
}

#[test]
fn one_handler_serves_all_three_transports() -> Result {
    run_test(async |_| {
        let (configs, data) = (Tls::new(), generate_pattern(1, 8 * MIB));
        let path =
            std::env::temp_dir().join(format!("handbell-{}-transports.sock", std::process::id()));
        let server_config = Arc::clone(&configs.0);

        let tcp = TcpServer::bind("127.0.0.1:0")?.serve(|| Echo)?;
        let unix = UnixServer::bind(&path)?.serve(|| Echo)?;
        let tls = TcpServer::bind("127.0.0.1:0")?.tls(server_config).serve(|| Echo)?;

        assert_echoes(TcpStream::connect(tcp.local_addr()).await?, &data).await?;
        assert_echoes(UnixStream::connect(&path).await?, &data).await?;
        assert_echoes(configs.connect_to(tls.local_addr()).await?, &data).await?;
        for server in [tcp, unix, tls] {
            server.shutdown(LONG_TIMEOUT).await?;
        }
        Ok(())
    })
}

#[test]
fn client_and_server_negotiate_and_close_cleanly() -> Result {
    run_test(async |_| {
        let Tls(server_config, client_config) = Tls::new();
        let (mut server_config, mut client_config) =
            ((*server_config).clone(), (*client_config).clone());
        server_config.alpn_protocols = vec![b"echo".into()];
        client_config.alpn_protocols = vec![b"other".into(), b"echo".into()];
        let ((server_factory, mut server_events), (client_factory, client_events)) =
            (create_spy_factory(), create_spy_factory());
        let server =
            TcpServer::bind("127.0.0.1:0")?.tls(server_config.into()).serve(server_factory)?;
        let builder = TcpClient::builder(server.local_addr());
        let client =
            builder.tls(client_config.into(), "localhost".try_into()?).connect(client_factory);

        let client_info = client.connected().await?.tls_info().unwrap();
        assert_eq!(client_info.peer_certificates.len(), 1);
        let Some(Event::Connected(conn)) = server_events.next().await else {
            panic!("expected on_connect")
        };
        let info = conn.tls_info().unwrap();
        assert_eq!(
            (info.alpn_protocol.as_deref(), info.server_name.as_deref()),
            (Some(&b"echo"[..]), Some("localhost"))
        );

        client.shutdown(LONG_TIMEOUT).await?;
        assert_matches!(server_events.next().await, Some(Event::Closed(CloseCause::PeerClosed)));
        assert_matches!(
            client_events.skip(1).next().await,
            Some(Event::Closed(CloseCause::Closed))
        );
        Ok(())
    })
}

#[test]
fn files_and_shared_bytes_are_encrypted_in_order() -> Result {
    run_test(async |_| {
        let (tls, data) = (Tls::new(), Bytes::from(generate_pattern(2, 5 * MIB)));
        let path = std::env::temp_dir().join(format!("handbell-{}-tls-file", std::process::id()));
        std::fs::write(&path, &data)?;
        let (file, shared) = (Arc::new(std::fs::File::open(&path)?), data.clone());
        std::fs::remove_file(path)?;
        let server = tls.bind().serve_async(move |stream| {
            let conn = stream.connection();
            let result = conn.send("head").and(conn.send_file(Arc::clone(&file), ..));
            std::future::ready(result.and(
                shared.chunks(1000).try_for_each(|chunk| conn.send_bytes(shared.slice_ref(chunk))),
            ))
        })?;
        let mut received = Vec::new();
        futures::io::copy(tls.connect_to(server.local_addr()).await?, &mut received).await?;
        assert!(received == [b"head", &data[..], &data[..]].concat());
        Ok(())
    })
}

#[test]
fn failed_and_slow_handshakes_have_a_cause_and_harm_no_other_connection() -> Result {
    run_test_on(EventLoop::builder().virtual_time(true).build()?, async |event_loop| {
        let (tls, (factory, mut events), hold) =
            (Tls::new(), create_spy_factory(), event_loop.hold_clock());
        let server = tls.bind().serve(factory)?;
        let healthy = tls.connect_to(server.local_addr()).await?;
        assert_matches!(events.next().await, Some(Event::Connected(_)));

        let mut plaintext = TcpStream::connect(server.local_addr()).await?;
        plaintext.write_all(b"GET / HTTP/1.1\r\n\r\n").await?;
        assert_matches!(events.next().await, Some(Event::Closed(CloseCause::HandshakeFailed(error))) if error.get_ref().unwrap().is::<rustls::Error>());
        drop(TcpStream::connect(server.local_addr()).await?);
        assert_matches!(events.next().await, Some(Event::Closed(CloseCause::HandshakeFailed(error))) if error.kind() == ErrorKind::UnexpectedEof);

        let (_silent, start) =
            (TcpStream::connect(server.local_addr()).await?, handbell::time::now());
        drop(hold);
        assert_matches!(events.next().await, Some(Event::Closed(CloseCause::HandshakeTimeout(_))));
        assert_eq!(handbell::time::now() - start, Duration::from_secs(10));
        Ok(assert_echoes(healthy, b"ping").await?)
    })
}

#[test]
fn untrusted_certificate_fails_connected_and_is_reported_by_serve_async() -> Result {
    run_test(async |event_loop| {
        let (sender, mut failures) = mpsc::unbounded();
        event_loop.on_failure(move |_, failure| _ = sender.unbounded_send(failure.to_string()));
        let server = Tls::new().bind().serve_async(async |_| panic!("the handshake must fail"))?;
        let client = TcpClient::builder(server.local_addr())
            .tls(Tls::new().1, "localhost".try_into()?)
            .on_failed_attempt(|attempt| assert_eq!(attempt.retry_in, None))
            .connect(|| Echo);
        let error = client.connected().await.unwrap_err();
        assert!(error.to_string().contains("invalid peer certificate"), "{error}");
        let failure = failures.next().await.unwrap();
        assert!(failure.contains("the TLS handshake failed: received fatal alert"), "{failure}");
        Ok(())
    })
}

#[test]
fn panic_in_a_certificate_resolver_fails_only_that_handshake() -> Result {
    #[derive(Debug)]
    struct Panicking;
    impl rustls::server::ResolvesServerCert for Panicking {
        fn resolve(
            &self,
            _: rustls::server::ClientHello<'_>,
        ) -> Option<Arc<rustls::sign::CertifiedKey>> {
            panic!("test panic")
        }
    }
    run_test(async |_| {
        let (mut tls, (factory, mut events)) = (Tls::new(), create_spy_factory());
        Arc::make_mut(&mut tls.0).cert_resolver = Arc::new(Panicking);
        let server = tls.bind().serve(factory)?;
        for _ in 0..2 {
            assert!(tls.connect_to(server.local_addr()).await.is_err());
            assert_matches!(
                events.next().await,
                Some(Event::Closed(CloseCause::HandshakeFailed(_)))
            );
        }
        Ok(())
    })
}

#[test]
fn eof_without_close_notify_is_not_clean_but_the_reply_arrives() -> Result {
    run_test(async |_| {
        let (tls, (factory, events)) = (Tls::new(), create_spy_factory());
        let (sender, mut errors) = mpsc::unbounded();
        let async_server = tls.bind().serve_async(move |mut stream| {
            let sender = sender.clone();
            async move {
                let mut request = Vec::new();
                let _ = sender.unbounded_send(
                    stream.read_to_end(&mut request).await.map_err(|error| error.kind()),
                );
                stream.write_all(&request).await
            }
        })?;
        for server in [&tls.bind().serve(factory)?, &async_server] {
            let (mut peer, mut reply) = (tls.connect_to(server.local_addr()).await?, Vec::new());
            peer.write_all(b"ping").await?;
            peer.flush().await?;
            peer.get_ref().0.shutdown(std::net::Shutdown::Write)?;
            peer.read_to_end(&mut reply).await?;
            assert_eq!(reply, b"ping");
        }
        assert_matches!(events.skip(1).next().await, Some(Event::Closed(CloseCause::Io(error))) if error.kind() == ErrorKind::UnexpectedEof);
        assert_eq!(errors.next().await, Some(Err(ErrorKind::UnexpectedEof)));
        Ok(())
    })
}

#[test]
fn failed_task_sends_no_close_notify() -> Result {
    run_test(async |event_loop| {
        event_loop.on_failure(|_, failure| assert!(failure.to_string().ends_with("test error")));
        let tls = Tls::new();
        let server = tls.bind().serve_async(async |mut stream: Stream| {
            stream.write_all(b"partial").await?;
            Err(io::Error::other("test error"))
        })?;
        let (mut peer, mut received) = (tls.connect_to(server.local_addr()).await?, Vec::new());
        assert_eq!(
            peer.read_to_end(&mut received).await.unwrap_err().kind(),
            ErrorKind::UnexpectedEof
        );
        assert_eq!(received, b"partial");
        Ok(())
    })
}

#[test]
fn panic_in_a_task_that_took_over_the_stream_sends_no_close_notify() -> Result {
    run_test(async |event_loop| {
        event_loop.on_failure(|_, _| {});
        let tls = Tls::new();
        let server = tls.bind().serve_async(async |stream| {
            handbell::spawn(async move {
                let mut stream = stream;
                stream.write_all(b"partial").await.unwrap();
                panic!("the upgraded task failed");
            });
            Ok(())
        })?;
        let (mut peer, mut received) = (tls.connect_to(server.local_addr()).await?, Vec::new());
        let result = peer.read_to_end(&mut received).await;
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::UnexpectedEof));
        assert_eq!(received, b"partial");
        Ok(())
    })
}

#[test]
fn partial_tls_record_counts_toward_the_memory_limit() -> Result {
    run_test(async |_| {
        let (tls, (factory, mut events)) = (Tls::new(), create_spy_factory());
        let server = tls.bind().memory_limit(8 << 10).serve(factory)?;
        let mut peer = tls.connect_to(server.local_addr()).await?;
        assert_matches!(events.next().await, Some(Event::Connected(_)));
        let ((socket, session), mut record) = (peer.get_mut(), Vec::new());
        io::Write::write_all(&mut session.writer(), &[0; 16 << 10])?;
        session.write_tls(&mut record)?;
        socket.write_all(&record[..15 << 10]).await?;
        assert_matches!(events.next().await, Some(Event::Closed(CloseCause::MemoryLimit(_))));
        assert_eq!(server.buffered_bytes(), 0);
        Ok(())
    })
}

#[test]
fn pending_tls_records_count_toward_the_memory_limit_until_they_are_written() -> Result {
    run_test(async |_| {
        let (tls, (sender, mut streams)) = (Tls::new(), mpsc::unbounded());
        let server = tls.bind().serve_async(move |stream| {
            std::future::ready(sender.unbounded_send(stream).map_err(|_| ErrorKind::Other.into()))
        })?;
        let mut peer = tls.connect_to(server.local_addr()).await?;
        let stream = streams.next().await.unwrap();
        // Each send is one record, which rustls accepts whole, so the output queue stays empty.
        let (conn, mut record, mut record_count) = (stream.connection(), [0; 16 << 10], 0);
        while conn.queued_bytes() == 0 {
            conn.send(record)?;
            record_count += 1;
            handbell::task::yield_now().await;
        }
        handbell::task::yield_now().await;
        assert!(server.buffered_bytes() as u64 >= conn.queued_bytes() / 2);
        for _ in 0..record_count {
            peer.read_exact(&mut record).await?;
        }
        conn.drained().await?;
        assert_eq!(server.buffered_bytes(), 0);
        Ok(())
    })
}

#[test]
fn error_from_connected_keeps_the_rustls_error_as_a_source() -> Result {
    run_test(async |event_loop| {
        event_loop.on_failure(|_, _| {});
        let server = Tls::new().bind().serve(|| Echo)?;
        let builder = TcpClient::builder(server.local_addr());
        let client = builder.tls(Tls::new().1, "localhost".try_into()?).connect(|| Echo);
        let error = client.connected().await.unwrap_err();
        let first: &dyn std::error::Error = &error;
        let mut errors = std::iter::successors(Some(first), |error| error.source())
            .filter_map(|error| error.downcast_ref::<io::Error>()?.get_ref());
        assert!(errors.any(|inner| inner.is::<rustls::Error>()), "{error:?}");
        Ok(())
    })
}

#[test]
fn task_that_fails_after_an_eof_without_close_notify_sends_none() -> Result {
    run_test(async |_| {
        let tls = Tls::new();
        let server = tls.bind().serve_async(async |mut stream| {
            stream.write_all(b"partial").await?;
            stream.read_exact(&mut [0]).await
        })?;
        let (mut peer, mut received) = (tls.connect_to(server.local_addr()).await?, Vec::new());
        peer.get_mut().0.close().await?;
        let result = peer.read_to_end(&mut received).await;
        assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::UnexpectedEof));
        assert_eq!(received, b"partial");
        Ok(())
    })
}

#[test]
fn shutdown_answers_the_first_request_of_a_client_in_its_handshake() -> Result {
    run_test_on(EventLoop::builder().virtual_time(true).build()?, async |event_loop| {
        let (tls, hold) = (Tls::new(), event_loop.hold_clock());
        let server = tls.bind().serve(|| Echo)?;
        let socket = TcpStream::connect(server.local_addr()).await?;
        socket.set_nodelay(true)?;
        let shutdown = handbell::spawn(server.shutdown(LONG_TIMEOUT));
        let (mut peer, mut reply) = (tls.connect(Box::new(socket)).await?, Vec::new());
        peer.flush().await?;
        drop(hold);
        handbell::time::sleep(Duration::from_millis(300)).await;
        peer.write_all(b"ping").await?;
        peer.flush().await?;
        peer.read_to_end(&mut reply).await?;
        assert_eq!(reply, b"ping");
        drop(peer);
        Ok(shutdown.await??)
    })
}
