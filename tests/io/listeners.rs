//! Binding and accepting.

use std::io::{ErrorKind, Read, Write};
use std::time::{Duration, Instant};

use futures::{AsyncReadExt, AsyncWriteExt, StreamExt, try_join};
use handbell::EventLoopThread;
use handbell::net::{BindOptions, TcpListener, TcpStream, UnixListener, UnixStream};

use crate::common::run_in_subprocess;
use crate::{TempDir, assert_waits, connect_tcp_pair, exhaust_fds, has_ipv6, run};

#[test]
fn accept_returns_the_peer_address_in_both_families() {
    run(async {
        for addr in ["127.0.0.1:0", "[::1]:0"] {
            let listener = match TcpListener::bind(addr) {
                Err(error)
                    if error.kind() == ErrorKind::AddrNotAvailable && addr.starts_with('[') =>
                {
                    continue;
                }
                listener => listener?,
            };
            assert_waits(listener.accept()).await;
            let ((_, peer), client) =
                try_join!(listener.accept(), TcpStream::connect(listener.local_addr()?))?;
            assert_eq!(peer, client.local_addr()?);
        }
        Ok(())
    });
}

#[test]
fn address_in_use_error_names_the_address() {
    run(async {
        let first = TcpListener::bind("127.0.0.1:0")?;
        let error = TcpListener::bind(first.local_addr()?).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
        assert!(error.to_string().contains(&first.local_addr()?.to_string()), "{error}");

        let second = TcpListener::bind(&[first.local_addr()?, ([127, 0, 0, 1], 0).into()][..])?;
        assert_ne!(second.local_addr()?, first.local_addr()?);
        Ok(())
    });
}

#[test]
fn bind_options_are_applied() {
    use rustix::net::sockopt::socket_reuseaddr;
    run(async {
        assert!(socket_reuseaddr(TcpListener::bind("127.0.0.1:0")?)?);
        assert!(!socket_reuseaddr(TcpListener::bind_with(
            "127.0.0.1:0",
            BindOptions::new().reuse_address(false)
        )?)?);
        let shared = BindOptions::new().reuse_port(true);
        let first = TcpListener::bind_with("127.0.0.1:0", shared)?;
        assert_eq!(
            TcpListener::bind_with(first.local_addr()?, shared)?.local_addr()?,
            first.local_addr()?
        );
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn default_backlog_holds_a_burst() {
    run(async {
        let somaxconn: usize =
            std::fs::read_to_string("/proc/sys/net/core/somaxconn")?.trim().parse().unwrap();
        let burst = somaxconn.min(300);
        let listener = TcpListener::bind("127.0.0.1:0")?;
        for _ in 0..burst {
            TcpStream::connect(listener.local_addr()?).await?;
        }
        assert_eq!(
            listener
                .incoming()
                .take(burst)
                .filter(|stream| std::future::ready(stream.is_ok()))
                .count()
                .await,
            burst
        );
        Ok(())
    });
}

#[test]
fn two_tasks_accept_from_one_listener() {
    run(async {
        let listener =
            std::rc::Rc::new(TcpListener::from_std(std::net::TcpListener::bind("127.0.0.1:0")?)?);
        let tasks = [listener.clone(), listener.clone()]
            .map(|listener| handbell::spawn(async move { listener.accept().await }));
        handbell::task::yield_now().await;
        let _clients = try_join!(
            TcpStream::connect(listener.local_addr()?),
            TcpStream::connect(listener.local_addr()?)
        )?;
        for task in tasks {
            task.await.unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn accepted_socket_moves_to_another_loop() {
    run(async {
        let worker = EventLoopThread::spawn("worker", |_| Ok(()))?;
        let (mut client, server) = connect_tcp_pair().await?;
        assert_waits(server.readable()).await;
        let server = server.into_std()?;
        let serve = move |event_loop: &handbell::EventLoop| {
            let server = TcpStream::from_std(server).unwrap();
            event_loop
                .spawn(async move { futures::io::copy(&server, &mut &server).await.unwrap() });
        };
        worker.remote().run_in_loop(serve).unwrap();
        client.write_all(b"ping").await?;
        client.close().await?;
        let mut received = Vec::new();
        client.read_to_end(&mut received).await?;
        assert_eq!(received, b"ping");
        worker.stop()
    });
}

#[test]
fn fd_exhaustion_neither_spins_nor_loses_clients() {
    run_in_subprocess(|| {
        run(async {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let (mut old_client, mut old_server) = connect_tcp_pair().await?;
            let mut queued_clients = [0, 1, 2]
                .map(|_| std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap());
            let filler_fds = exhaust_fds();

            let start = Instant::now();
            let mut incoming = listener.incoming();
            let errors = [
                listener.accept().await.err(),
                incoming.next().await.unwrap().err(),
                listener.accept().await.err(),
            ];
            assert_eq!(errors.map(|error| error?.raw_os_error()), [Some(libc::EMFILE); 3]);
            assert!(start.elapsed() >= Duration::from_millis(200));

            old_client.write_all(b"ping").await?;
            old_server.read_exact(&mut [0; 4]).await?;

            drop(filler_fds);
            for client in &mut queued_clients {
                listener.accept().await?.0.into_std()?.write_all(b"!")?;
                client.read_exact(&mut [0])?;
            }
            Ok(())
        });
    });
}

#[test]
fn unix_listener_accepts_and_names_its_path_in_errors() {
    run(async {
        let directory = TempDir::new("listen");
        let path = directory.0.join("socket");
        let missing = UnixStream::connect(&path).await.unwrap_err();
        let listener = UnixListener::bind(&path)?;
        let in_use = UnixListener::bind(&path).unwrap_err();

        let mut client = UnixStream::connect(&path).await?;
        assert_eq!(client.peer_addr()?.as_pathname(), Some(&*path));
        listener.incoming().next().await.unwrap()?.write_all(b"ping").await?;
        client.read_exact(&mut [0; 4]).await?;

        for (error, kind) in [(missing, ErrorKind::NotFound), (in_use, ErrorKind::AddrInUse)] {
            assert_eq!(error.kind(), kind);
            assert!(error.to_string().contains(path.to_str().unwrap()), "{error}");
        }
        assert_eq!(
            UnixListener::bind(directory.0.join("x".repeat(200))).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn unix_connect_waits_for_backlog_capacity() {
    use std::os::linux::net::SocketAddrExt;
    run(async {
        let addr = std::os::unix::net::SocketAddr::from_abstract_name(format!(
            "handbell-{}",
            std::process::id()
        ))?;
        let listener = UnixListener::bind_addr(&addr)?;
        rustix::net::listen(&listener, 0)?;
        let _first = UnixStream::connect_addr(&addr).await?;
        let mut second = std::pin::pin!(UnixStream::connect_addr(&addr));
        assert_waits(&mut second).await;
        listener.accept().await?;
        second.await.map(drop)
    });
}

#[test]
fn accept_backoff_uses_one_timer_for_any_number_of_polls() {
    run_in_subprocess(|| {
        let event_loop = handbell::EventLoop::builder().virtual_time(true).build().unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let _client = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let _filler_fds = exhaust_fds();
        event_loop.block_on(listener.accept()).unwrap_err();
        let mut cx = std::task::Context::from_waker(std::task::Waker::noop());
        assert!((0..100).all(|_| listener.poll_accept(&mut cx).is_pending()));
        assert_eq!(event_loop.stats().timers, 1);
        drop(listener);
        assert_eq!(event_loop.stats().timers, 0);
    });
}

#[test]
fn only_v6_decides_whether_an_ipv6_listener_accepts_ipv4_peers() {
    run(async {
        if !has_ipv6() {
            return Ok(());
        }
        let only_v6 = |enabled| BindOptions::new().only_v6(enabled);
        for enabled in [false, true] {
            let listener = TcpListener::bind_with("[::ffff:127.0.0.1]:0", only_v6(enabled));
            assert_eq!(listener.is_err(), enabled);
            if let Ok(listener) = listener {
                let client =
                    TcpStream::connect(("127.0.0.1", listener.local_addr()?.port())).await?;
                assert_eq!(
                    listener.accept().await?.1.ip().to_canonical(),
                    client.local_addr()?.ip()
                );
            }
        }
        // The option is ignored for an IPv4 socket.
        TcpListener::bind_with("127.0.0.1:0", only_v6(true)).map(drop)
    });
}

#[test]
fn into_std_on_a_duplicate_does_not_make_accept_block() {
    run(async {
        let original = std::net::TcpListener::bind("127.0.0.1:0")?;
        let listener = TcpListener::from_std(original.try_clone()?)?;
        let _blocking = TcpListener::from_std(original)?.into_std()?;
        assert_waits(listener.accept()).await;
        try_join!(listener.accept(), TcpStream::connect(listener.local_addr()?))?;

        let directory = TempDir::new("duplicate");
        let original = std::os::unix::net::UnixListener::bind(directory.0.join("socket"))?;
        let listener = UnixListener::from_std(original.try_clone()?)?;
        let _blocking = UnixListener::from_std(original)?.into_std()?;
        assert_waits(listener.accept()).await;
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn unix_accept_returns_abstract_and_maximum_length_addresses() {
    use std::os::linux::net::SocketAddrExt;

    use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

    run(async {
        let directory = TempDir::new("peer");
        let listener_path = directory.0.join("socket");
        let listener = UnixListener::bind(&listener_path)?;
        let accept_from = async |addr: SocketAddrUnix| {
            let client = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None)?;
            rustix::net::bind(&client, &addr)?;
            rustix::net::connect(&client, &SocketAddrUnix::new(&listener_path)?)?;
            listener.accept().await.map(|(_, peer)| peer)
        };

        let name = format!("handbell-peer-{}", std::process::id());
        let peer = accept_from(SocketAddrUnix::new_abstract_name(name.as_bytes())?).await?;
        assert_eq!(peer.as_abstract_name(), Some(name.as_bytes()));

        let path = directory.0.join("x".repeat(107 - directory.0.as_os_str().len()));
        assert_eq!(path.as_os_str().len(), 108);
        assert_eq!(accept_from(SocketAddrUnix::new(&path)?).await?.as_pathname(), Some(&*path));
        Ok(())
    });
}
