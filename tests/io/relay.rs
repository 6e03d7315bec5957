//! `net::relay`.

use std::io::{self, ErrorKind};
use std::time::Duration;

use futures::future::{Either, select};
use futures::{AsyncReadExt, AsyncWriteExt, join, try_join};
use handbell::net::{
    ConnectOptions, StdStream, StreamSocket, TcpListener, TcpStream, UnixStream, relay,
};
use handbell::task::JoinHandle;

use crate::common::{count_open_fds, run_in_subprocess};
use crate::{assert_waits, connect_tcp_pair, exhaust_fds, make_pattern, run};

#[cfg(target_os = "linux")]
mod splice;

type RelayHandle = JoinHandle<io::Result<(u64, u64)>>;

/// Starts a relay between two TCP connections, and returns their outer sockets.
async fn start_relay() -> io::Result<(TcpStream, TcpStream, RelayHandle)> {
    let ((client, a), (b, server)) = (connect_tcp_pair().await?, connect_tcp_pair().await?);
    Ok((client, server, handbell::spawn(async move { relay(&a, &b).await })))
}

/// Returns a TCP pair whose first socket can receive at most 32 KiB that it has not read, whatever
/// the system's default is.
async fn connect_small_window_pair() -> io::Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let options = ConnectOptions::new().recv_buffer_size(16 << 10);
    let client = TcpStream::connect_with(listener.local_addr()?, options).await?;
    Ok((client, listener.accept().await?.0))
}

async fn send_and_close<T: StdStream>(mut stream: &StreamSocket<T>, data: &[u8]) -> io::Result<()> {
    stream.write_all(data).await?;
    stream.close().await
}

/// Returns the data, and the kind of the error that ended it; `None` for EOF.
async fn read_all<T: StdStream>(stream: &StreamSocket<T>) -> (Vec<u8>, Option<ErrorKind>) {
    let mut data = Vec::new();
    let error = futures::io::copy(stream, &mut data).await.err();
    (data, error.map(|error| error.kind()))
}

/// Writes until the send buffer stays full, and returns the byte count. Later buffers on the path
/// are usually full too, unless an acknowledgement is delayed.
async fn fill_until_blocked<T: StdStream>(mut stream: &StreamSocket<T>) -> io::Result<usize> {
    let (data, mut total, mut timeout_count) = (vec![0; 1 << 20], 0, 0);
    // Each timeout gives the relay at least one iteration, however busy the machine is.
    while timeout_count < 20 {
        match handbell::time::timeout(Duration::from_millis(1), stream.write(&data)).await {
            Ok(len) => (total, timeout_count) = (total + len?, 0),
            Err(_) => timeout_count += 1,
        }
    }
    Ok(total)
}

fn reset_connection(stream: TcpStream) -> io::Result<()> {
    stream.set_linger(Some(Duration::ZERO))
}

/// Checks a request of `len` bytes that ends with a half-close, and a reply that follows it.
async fn assert_relays<A: StdStream, B: StdStream>(
    (client, a): (StreamSocket<A>, StreamSocket<A>),
    (b, server): (StreamSocket<B>, StreamSocket<B>),
    len: usize,
) -> io::Result<()> {
    let (request, reply) = (make_pattern(len), make_pattern(len / 2 + 1));
    let run_client = async {
        send_and_close(&client, &request).await?;
        assert!(read_all(&client).await == (reply.clone(), None));
        Ok(())
    };
    let run_server = async {
        assert!(read_all(&server).await == (request.clone(), None));
        send_and_close(&server, &reply).await
    };
    let (counts, (), ()) = try_join!(relay(&a, &b), run_client, run_server)?;
    assert_eq!(counts, (request.len() as u64, reply.len() as u64));
    Ok(())
}

#[test]
fn data_and_half_close_are_forwarded_between_all_transports() {
    run(async {
        for len in [0, 1, 70_000, 6 << 20] {
            assert_relays(connect_tcp_pair().await?, connect_tcp_pair().await?, len).await?;
            assert_relays(connect_tcp_pair().await?, UnixStream::pair()?, len).await?;
            assert_relays(UnixStream::pair()?, connect_tcp_pair().await?, len).await?;
            assert_relays(UnixStream::pair()?, UnixStream::pair()?, len).await?;
        }
        Ok(())
    });
}

#[test]
fn relay_copies_at_the_fd_limit() {
    run_in_subprocess(|| {
        run(async {
            let (first_pair, second_pair) = (connect_tcp_pair().await?, connect_tcp_pair().await?);
            let _filler_fds = exhaust_fds();
            assert_relays(first_pair, second_pair, 4 << 20).await
        });
    });
}

#[test]
fn reset_is_forwarded_from_either_side_after_its_data() {
    run(async {
        for client_resets in [true, false] {
            let (client, server, handle) = start_relay().await?;
            let (mut failing, other) =
                if client_resets { (client, server) } else { (server, client) };
            failing.write_all(b"partial").await?;
            reset_connection(failing)?;
            assert_eq!(
                read_all(&other).await,
                (b"partial".into(), Some(ErrorKind::ConnectionReset))
            );
            assert_eq!(handle.await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn reset_that_a_write_detects_is_not_forwarded_as_eof() {
    run(async {
        let ((mut client, a), (b, server)) = (connect_tcp_pair().await?, connect_tcp_pair().await?);
        client.write_all(b"request").await?;
        reset_connection(server)?;
        try_join!(a.readable(), b.readable())?;
        // The relay writes to `b` before it reads from it. `a` stays open afterwards.
        let (result, received) = join!(relay(&a, &b), read_all(&client));
        assert_eq!(result.unwrap_err().kind(), ErrorKind::ConnectionReset);
        assert_eq!(received, (Vec::new(), Some(ErrorKind::ConnectionReset)));
        Ok(())
    });
}

#[test]
fn early_reply_to_an_upload_is_delivered() {
    run(async {
        let upload = vec![0; 16 << 20];
        for _ in 0..20 {
            let (client, mut server, handle) = start_relay().await?;
            let run_server = async move {
                server.read_exact(&mut [0; 1000]).await?;
                server.write_all(b"413 Content Too Large").await
            };
            // The upload fails or not, depending on how much the relay discards before the reset.
            let (_, server_result) = join!(send_and_close(&client, &upload), run_server);
            server_result?;
            assert_eq!(read_all(&client).await.0, b"413 Content Too Large");
            assert!(handle.await.unwrap().is_err());
        }
        Ok(())
    });
}

#[test]
fn reset_waits_until_a_slow_receiver_has_the_reply() {
    run(async {
        let ((client, a), (b, server)) = (connect_small_window_pair().await?, UnixStream::pair()?);
        // The reply is at least as large as this buffer, and so exceeds the client's window.
        server.set_send_buffer_size(128 << 10)?;
        a.set_send_buffer_size(4096)?;
        let handle = handbell::spawn(async move { relay(&a, &b).await });
        (&client).write_all(b"unread request").await?;
        server.peek(&mut [0]).await?;
        let reply_len = fill_until_blocked(&server).await?;
        drop(server);
        // The client writes before it reads, so the relay must discard its input.
        (&client).write_all(&vec![0; 16 << 20]).await?;
        assert!(read_all(&client).await.0 == vec![0; reply_len]);
        assert!(handle.await.unwrap().is_err());
        Ok(())
    });
}

/// Returns a client, and the sockets `a` and `b` of its relay. `b` has been reset, and the send queue
/// of `a` holds more than the client can receive without reading.
async fn connect_with_undeliverable_reset() -> io::Result<(TcpStream, TcpStream, TcpStream)> {
    let ((client, a), (b, server)) =
        (connect_small_window_pair().await?, connect_tcp_pair().await?);
    a.set_send_buffer_size(128 << 10)?;
    (&a).write_all(&vec![0; 96 << 10]).await?;
    reset_connection(server)?;
    // This blocks, so that virtual time cannot advance before the reset arrives.
    crate::wait_until(|| b.peer_addr().is_err());
    Ok((client, a, b))
}

#[test]
fn receiver_that_never_reads_is_reset_after_the_drain_timeout() {
    let _watchdog = crate::common::start_watchdog();
    let event_loop = handbell::EventLoop::builder().virtual_time(true).build().unwrap();
    event_loop
        .block_on(async {
            let (client, a, b) = connect_with_undeliverable_reset().await?;
            let start = handbell::time::now();
            assert_eq!(relay(&a, &b).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert!(handbell::time::now() - start >= Duration::from_secs(30));
            assert_eq!(read_all(&client).await.1, Some(ErrorKind::ConnectionReset));
            io::Result::Ok(())
        })
        .unwrap();
}

#[test]
fn reset_after_a_half_close_ends_the_relay() {
    run(async {
        let (mut client, server, handle) = start_relay().await?;
        client.close().await?;
        assert_eq!(read_all(&server).await, (Vec::new(), None));
        reset_connection(client)?;
        assert!(handle.await.unwrap().is_err());
        crate::wait_until(|| server.peer_addr().is_err());
        Ok(())
    });
}

#[test]
fn blocked_direction_does_not_delay_the_other() {
    run(async {
        let (mut client, mut server, _handle) = start_relay().await?;
        let len = fill_until_blocked(&client).await?;
        server.write_all(b"ping").await?;
        client.read_exact(&mut [0; 4]).await?;
        client.close().await?;
        assert_eq!(read_all(&server).await.0.len(), len);
        Ok(())
    });
}

#[test]
fn saturated_direction_does_not_starve_the_other() {
    use std::io::{Read, Write};
    run(async {
        let (client, server, _handle) = start_relay().await?;
        let (mut uploader, mut sink) = (client.into_std()?, server.into_std()?);
        let client = TcpStream::from_std(uploader.try_clone()?)?;
        let server = TcpStream::from_std(sink.try_clone()?)?;
        uploader.set_nonblocking(false)?;
        sink.set_nonblocking(false)?;
        let upload = std::thread::spawn(move || while uploader.write_all(&[0; 1 << 16]).is_ok() {});
        let discard =
            std::thread::spawn(move || while let Ok(1..) = sink.read(&mut [0; 1 << 16]) {});
        for _ in 0..20 {
            (&server).write_all(b"ping").await?;
            (&client).read_exact(&mut [0; 4]).await?;
        }
        client.shutdown(std::net::Shutdown::Both)?;
        server.shutdown(std::net::Shutdown::Both)?;
        upload.join().and(discard.join()).unwrap();
        Ok(())
    });
}

#[test]
fn input_after_urgent_data_is_forwarded() {
    run(async {
        let (mut client, mut server, _handle) = start_relay().await?;
        client.set_nodelay(true)?;
        // A large read makes the next one use `splice`.
        let mut data = vec![0; 40 << 10];
        client.write_all(&data).await?;
        server.read_exact(&mut data).await?;
        rustix::net::send(&client, b"!", rustix::net::SendFlags::OOB)?;
        send_and_close(&client, b"after").await?;
        assert_eq!(read_all(&server).await, (b"after".into(), None));
        Ok(())
    });
}

#[test]
fn cancelling_a_blocked_relay_resets_the_destination() {
    run(async {
        let ((client, a), (b, server)) = (connect_tcp_pair().await?, connect_tcp_pair().await?);
        let fill_relay = async {
            while rustix::io::ioctl_fionread(&a)? == 0 {
                fill_until_blocked(&client).await?;
            }
            io::Result::Ok(())
        };
        // The relay is not polled again after `a` is seen to have unread input.
        match select(Box::pin(fill_relay), Box::pin(relay(&a, &b))).await {
            Either::Left((result, _)) => result?,
            Either::Right((result, _)) => panic!("the relay ended with {result:?}"),
        }
        drop(b);
        assert_eq!(read_all(&server).await.1, Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
fn cancelling_resets_the_destination_only_if_input_is_undelivered() {
    run(async {
        for (input, expected) in [(&b""[..], None), (b"unread", Some(ErrorKind::ConnectionReset))] {
            let ((mut client, a), (b, server)) =
                (connect_tcp_pair().await?, connect_tcp_pair().await?);
            let mut future = Box::pin(relay(&a, &b));
            assert_waits(&mut future).await;
            client.write_all(input).await?;
            if !input.is_empty() {
                a.peek(&mut [0]).await?;
            }
            drop(future);
            drop(b);
            assert_eq!(read_all(&server).await, (Vec::new(), expected));
        }
        Ok(())
    });
}

#[test]
fn proxy_example_forwards_an_early_reply_and_then_a_reset() {
    use std::io::{Read, Write};

    use crate::common::{ChildProcess, build_example, start_watchdog};

    let upstream = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let upstream_addr = upstream.local_addr().unwrap().to_string();
    let (_proxy, addr) =
        ChildProcess::spawn_server(build_example("proxy").args(["127.0.0.1:0", &upstream_addr]));
    let _watchdog = start_watchdog();
    for _ in 0..20 {
        let mut client = std::net::TcpStream::connect(addr).unwrap();
        let mut server = upstream.accept().unwrap().0;
        server.set_nodelay(true).unwrap();
        client.write_all(&[0; 4096]).unwrap();
        server.read_exact(&mut [0; 1]).unwrap();
        server.write_all(b"reply").unwrap();
        // Closing with unread input resets the connection.
        drop(server);
        let mut reply = Vec::new();
        let error = client.read_to_end(&mut reply).unwrap_err();
        assert_eq!((&reply[..], error.kind()), (&b"reply"[..], ErrorKind::ConnectionReset));
    }
}

/// The reset races with `splice` in both directions, so either call may be the one to detect it.
#[test]
fn reset_during_a_bulk_transfer_is_never_forwarded_as_eof() {
    use std::io::Read;
    run(async {
        let (mut rng, data) = (crate::common::Rng::new(14), vec![0; 1 << 20]);
        for _ in 0..50 {
            let (client, server, handle) = start_relay().await?;
            let (mut server, len) = (server.into_std()?, rng.next_in(1..2 << 20));
            let server_thread = std::thread::spawn(move || {
                server.read_exact(&mut vec![0; len])?;
                io::Result::Ok(rustix::net::sockopt::set_socket_linger(
                    &server,
                    Some(Duration::ZERO),
                )?)
            });
            let upload = async {
                loop {
                    if let Err(error) = (&client).write_all(&data).await {
                        break error.kind();
                    }
                }
            };
            let (write_error, (_, read_error)) = join!(upload, read_all(&client));
            // The first call after the reset consumes it. After a FIN, both would miss it.
            let errors = [Some(write_error), read_error];
            assert!(errors.contains(&Some(ErrorKind::ConnectionReset)), "{errors:?}");
            assert_eq!(handle.await.unwrap().unwrap_err().kind(), ErrorKind::ConnectionReset);
            server_thread.join().unwrap()?;
        }
        Ok(())
    });
}

#[test]
fn cancelling_while_a_reset_waits_for_its_data_does_not_forward_eof() {
    run(async {
        let (client, a, b) = connect_with_undeliverable_reset().await?;
        assert_waits(relay(&a, &b)).await;
        drop(a);
        assert_eq!(read_all(&client).await.1, Some(ErrorKind::ConnectionReset));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn seqpacket_message_larger_than_the_relay_buffer_is_not_truncated() {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};
    let create_pair = || {
        let (first, second) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        io::Result::Ok((UnixStream::from_std(first.into())?, UnixStream::from_std(second.into())?))
    };
    run(async {
        let ((client, a), (b, server)) = (create_pair()?, connect_tcp_pair().await?);
        let message = make_pattern(100_000);
        client.set_send_buffer_size(2 * message.len())?;
        send_and_close(&client, &message).await?;
        send_and_close(&server, b"").await?;
        let (counts, received) = join!(relay(&a, &b), read_all(&server));
        assert_eq!(counts?, (100_000, 0));
        assert!(received == (message, None));
        Ok(())
    });
}
