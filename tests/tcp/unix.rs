//! Servers and clients on Unix sockets.

use std::path::PathBuf;

use handbell::net::UnixStream;

use crate::support::*;

fn make_socket_path(name: &str) -> PathBuf {
    std::env::temp_dir().join(format!("handbell-{}-{name}.sock", std::process::id()))
}

#[test]
fn one_handler_serves_a_unix_client_with_addresses_and_credentials() {
    run_test(async {
        let path = make_socket_path("echo");
        let mut fixture = Fixture::with(UnixServer::bind(&path)?.keepalive(SECOND), echo);
        assert_eq!(fixture.server.unix_addr().unwrap().as_pathname(), Some(&*path));
        let (factory, mut new_connections) = create_spy_factory(ignore_input);
        let client = UnixClient::connect(&path, factory);
        client.connected().await?.send("ping")?;
        let (client_side, server_side) =
            (new_connections.next().await, fixture.new_connections.next().await);
        client_side.wait_for_call("message").await;
        assert_eq!(*client_side.record.input.borrow(), b"ping");

        assert_eq!(client_side.unix_peer_addr().unwrap().as_pathname(), Some(&*path));
        assert!(server_side.is_unix() && server_side.unix_peer_addr().is_none());
        assert_eq!(server_side.peer_addr().to_string(), "0.0.0.0:0");
        assert_eq!(server_side.peer_cred()?.uid(), rustix::process::geteuid().as_raw());
        server_side.set_nodelay(true)?;

        client.shutdown(LONG_TIMEOUT).await?;
        assert_matches!(server_side.wait_for_cause().await, CloseCause::PeerClosed);
        fixture.server.shutdown(LONG_TIMEOUT).await?;
        assert!(!path.exists());
        Ok(())
    });
}

#[test]
fn threads_serve_a_unix_socket_with_and_without_a_dispatcher() {
    run_test(async {
        let path = make_socket_path("threads");
        for reuse_port in [false, true] {
            let server =
                UnixServer::bind(&path)?.threads(2).reuse_port(reuse_port).serve(|| Echo)?;
            for _ in 0..4 {
                let (mut peer, mut reply) = (UnixStream::connect(&path).await?, Vec::new());
                peer.write_all(b"ping").await?;
                peer.close().await?;
                peer.read_to_end(&mut reply).await?;
                assert_eq!(reply, b"ping");
            }
            server.shutdown(LONG_TIMEOUT).await?;
        }
        Ok(())
    });
}

#[test]
fn bind_names_a_stale_socket_file_and_disturbs_no_live_server() {
    run_test(async {
        let path = make_socket_path("stale");
        let listener = std::os::unix::net::UnixListener::bind(&path)?;
        let error = UnixServer::bind(&path).unwrap_err();
        assert!(
            error.kind() == ErrorKind::AddrInUse && !error.to_string().contains("stale socket"),
            "{error}"
        );
        listener.set_nonblocking(true)?;
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);

        drop(listener);
        // A child that another test is spawning can hold the listener until it calls exec.
        let get_message = || UnixServer::bind(&path).unwrap_err().to_string();
        wait_until(|| get_message().contains("stale socket file")).await;
        assert!(get_message().contains(path.to_str().unwrap()));
        std::fs::remove_file(path)
    });
}

#[test]
fn server_leaves_a_socket_file_that_has_been_replaced() {
    run_test(async {
        let path = make_socket_path("replaced");
        let old = UnixServer::bind(&path)?.serve(|| Echo)?;
        std::fs::remove_file(&path)?;
        let new = UnixServer::bind(&path)?;
        drop(old);
        assert!(path.exists());
        drop(new);
        assert!(!path.exists());
        Ok(())
    });
}

#[test]
fn client_retries_a_missing_path_but_not_an_invalid_one() {
    run_on_virtual_time(async {
        let (path, _reported) = (make_socket_path("late"), collect_failures());
        let client = UnixClient::connect(&path, || Echo);
        sleep(SECOND * 10).await;
        let _server = UnixServer::bind(&path)?.serve(|| Echo)?;
        client.connected().await?;
        let invalid = UnixClient::connect("x".repeat(200), || Echo);
        assert_eq!(invalid.connected().await.unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn input_after_ancillary_data_is_delivered() {
    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
    run_test(async {
        let (socket, mut peer) = std::os::unix::net::UnixStream::pair()?;
        let (mut space, fds) =
            ([std::mem::MaybeUninit::uninit(); 64], [std::os::fd::AsFd::as_fd(&peer)]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
        sendmsg(&peer, &[io::IoSlice::new(b"ping")], &mut control, SendFlags::empty())?;
        io::Write::write_all(&mut peer, b"pong")?;
        let _conn = Connection::from_std_unix(socket, Echo)?;
        UnixStream::from_std(peer)?.read_exact(&mut [0; 8]).await
    });
}
