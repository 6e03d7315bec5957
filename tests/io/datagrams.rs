//! UDP and Unix datagram sockets.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::net::{Ipv4Addr, Shutdown};

use handbell::net::{UdpSocket, UnixDatagram};

use crate::{TempDir, assert_waits, has_ipv6, run};

#[test]
fn queued_datagrams_arrive_separately() {
    run(async {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        let mut buf = [0; 8];
        assert_waits(receiver.recv_from(&mut buf)).await;
        let messages = [&b"a"[..], b"", b"ccc"];
        for message in messages {
            sender.send_to(message, ("localhost", receiver.local_addr()?.port())).await?;
        }
        for message in messages {
            assert_eq!(receiver.peek_from(&mut buf).await?, (message.len(), sender.local_addr()?));
            let (len, from) = receiver.recv_from(&mut buf).await?;
            assert_eq!((&buf[..len], from), (message, sender.local_addr()?));
        }
        Ok(())
    });
}

#[test]
fn icmp_refusal_wakes_a_connected_receiver() {
    run(async {
        let (sender, refuser) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        // It keeps its port bound, but accepts datagrams only from itself.
        refuser.connect(refuser.local_addr()?).await?;
        sender.connect(refuser.local_addr()?).await?;
        assert_waits(sender.recv(&mut [0; 8])).await;
        sender.send(b"ping").await?;
        assert_eq!(
            sender.recv(&mut [0; 8]).await.unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        Ok(())
    });
}

#[test]
fn udp_port_is_not_shared_by_default() {
    run(async {
        let first = UdpSocket::bind("127.0.0.1:0")?;
        assert_eq!(UdpSocket::bind(first.local_addr()?).unwrap_err().kind(), ErrorKind::AddrInUse);
        Ok(())
    });
}

#[test]
fn udp_options_are_applied() {
    run(async {
        let socket = UdpSocket::bind("127.0.0.1:0")?;
        socket.set_broadcast(true)?;
        socket.set_multicast_ttl_v4(0)?;
        socket.set_multicast_loop_v4(false)?;
        assert_eq!(
            (socket.broadcast()?, socket.multicast_ttl_v4()?, socket.multicast_loop_v4()?),
            (true, 0, false)
        );

        let (group, interface) = (Ipv4Addr::new(239, 255, 20, 7), Ipv4Addr::LOCALHOST);
        socket.set_multicast_if_v4(&interface)?;
        assert_eq!(rustix::net::sockopt::ip_multicast_if(&socket)?, interface);
        socket.join_multicast_v4(&group, &interface)?;
        socket.leave_multicast_v4(&group, &interface)?;
        assert!(socket.leave_multicast_v4(&group, &interface).is_err());
        Ok(())
    });
}

#[test]
fn unix_datagram_source_address_accepts_a_reply() {
    run(async {
        let directory = TempDir::new("reply");
        let (sender, receiver) = (
            UnixDatagram::bind(directory.0.join("sender"))?,
            UnixDatagram::bind(directory.0.join("receiver"))?,
        );
        sender.connect(directory.0.join("receiver"))?;
        sender.send(b"ping").await?;
        let mut buf = [0; 8];
        let (len, from) = receiver.recv_from(&mut buf).await?;
        receiver.send_to_addr(&buf[..len], &from).await?;
        assert_eq!(sender.recv(&mut buf).await?, 4);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn unix_senders_wait_for_a_full_receiver() {
    use futures::FutureExt;
    run(async {
        let directory = TempDir::new("full");
        let path = directory.0.join("receiver");
        let receiver = UnixDatagram::bind(&path)?;
        // Other sockets fill the queue, so that no event on the sender's own buffer can wake it.
        let fill_queue = || {
            std::iter::from_fn(|| {
                let filler = std::os::unix::net::UnixDatagram::unbound().unwrap();
                filler.set_nonblocking(true).unwrap();
                filler.send_to(b"x", &path).ok()
            })
            .count()
        };
        let (unconnected, connected) = (UnixDatagram::unbound()?, UnixDatagram::unbound()?);
        connected.connect(&path)?;
        for mut send in [
            unconnected.send_to(b"ping", &path).boxed_local(),
            connected.send(b"ping").boxed_local(),
        ] {
            let queued = fill_queue();
            assert_waits(&mut send).await;
            for _ in 0..queued {
                assert_eq!(receiver.recv(&mut [0; 8]).await?, 1);
            }
            send.await?;
            assert_eq!(receiver.recv(&mut [0; 8]).await?, 4);
        }
        Ok(())
    });
}

#[test]
fn udp_works_over_ipv6_and_prefers_its_own_family() {
    run(async {
        if !has_ipv6() {
            return Ok(());
        }
        let (sender, receiver) = (UdpSocket::bind("[::1]:0")?, UdpSocket::bind("[::1]:0")?);
        let ipv4_socket = UdpSocket::bind("127.0.0.1:0")?;
        sender.send_to(b"ping", &[ipv4_socket.local_addr()?, receiver.local_addr()?][..]).await?;
        assert_eq!(receiver.recv_from(&mut [0; 8]).await?, (4, sender.local_addr()?));
        receiver.connect(("::1", sender.local_addr()?.port())).await?;
        receiver.send(b"pong!").await?;
        assert_eq!(sender.recv(&mut [0; 8]).await?, 5);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn ipv6_multicast_options_are_applied() {
    const LOOPBACK: u32 = 1;
    run(async {
        if !has_ipv6() {
            return Ok(());
        }
        let socket = UdpSocket::bind("[::1]:0")?;
        socket.set_multicast_loop_v6(false)?;
        assert!(!socket.multicast_loop_v6()?);
        socket.set_multicast_if_v6(LOOPBACK)?;
        assert_eq!(rustix::net::sockopt::ipv6_multicast_if(&socket)?, LOOPBACK);
        let group = "ff01::2007".parse().unwrap();
        socket.join_multicast_v6(&group, LOOPBACK)?;
        socket.leave_multicast_v6(&group, LOOPBACK)?;
        assert!(socket.leave_multicast_v6(&group, LOOPBACK).is_err());
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn multicast_on_loopback_reaches_a_member() {
    run(async {
        let (group, interface) = (Ipv4Addr::new(239, 255, 20, 8), Ipv4Addr::LOCALHOST);
        let (sender, receiver) = (UdpSocket::bind((interface, 0))?, UdpSocket::bind((group, 0))?);
        sender.set_multicast_if_v4(&interface)?;
        sender.set_multicast_ttl_v4(0)?;
        receiver.join_multicast_v4(&group, &interface)?;
        sender.send_to(b"ping", receiver.local_addr()?).await?;
        assert_eq!(receiver.recv_from(&mut [0; 8]).await?, (4, sender.local_addr()?));
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn broadcast_on_loopback_requires_so_broadcast() {
    run(async {
        let (sender, receiver) =
            (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.255.255.255:0")?);
        let error = sender.send_to(b"ping", receiver.local_addr()?).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
        sender.set_broadcast(true)?;
        sender.send_to(b"ping", receiver.local_addr()?).await?;
        assert_eq!(receiver.recv(&mut [0; 8]).await?, 4);
        Ok(())
    });
}

#[test]
fn try_methods_transfer_datagrams_after_readiness() {
    run(async {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        let mut buf = [0; 8];
        assert_eq!(receiver.try_recv(&mut buf).unwrap_err().kind(), ErrorKind::WouldBlock);
        sender.try_send_to(b"ping", receiver.local_addr()?)?;
        receiver.readable().await?;
        assert_eq!(receiver.try_recv_from(&mut buf)?, (4, sender.local_addr()?));
        sender.connect(receiver.local_addr()?).await?;
        sender.try_send(b"pong!")?;
        assert_eq!(poll_fn(|cx| receiver.poll_recv(cx, &mut buf)).await?, 5);
        Ok(())
    });
}

#[test]
fn poll_methods_transfer_datagrams() {
    run(async {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        let (from, to, mut buf) = (sender.local_addr()?, receiver.local_addr()?, [0; 8]);
        assert_waits(poll_fn(|cx| receiver.poll_recv_from(cx, &mut buf))).await;
        poll_fn(|cx| sender.poll_send_to(cx, b"ping", to)).await?;
        sender.connect(to).await?;
        poll_fn(|cx| sender.poll_send(cx, b"pong!")).await?;
        for len in [4, 5] {
            assert_eq!(poll_fn(|cx| receiver.poll_recv_from(cx, &mut buf)).await?, (len, from));
        }
        Ok(())
    });
}

#[test]
fn shutdown_ends_a_waiting_receive() {
    run(async {
        for how in [Shutdown::Read, Shutdown::Both] {
            let (_sender, receiver) = UnixDatagram::pair()?;
            let mut buf = [0; 8];
            let mut waiting = std::pin::pin!(receiver.recv(&mut buf));
            assert_waits(&mut waiting).await;
            receiver.shutdown(how)?;
            assert_eq!(waiting.await?, 0);
            assert_eq!(receiver.peek(&mut [0; 8]).await?, 0);
            assert_eq!(receiver.try_recv(&mut [0; 8])?, 0);
            let (len, from) = receiver.recv_from(&mut [0; 8]).await?;
            assert!(len == 0 && from.is_unnamed());
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn datagrams_queued_before_a_shutdown_precede_eof() {
    run(async {
        let (sender, receiver) = UnixDatagram::pair()?;
        sender.send(b"ping").await?;
        receiver.shutdown(Shutdown::Read)?;
        assert_eq!([receiver.recv(&mut [0; 8]).await?, receiver.recv(&mut [0; 8]).await?], [4, 0]);
        Ok(())
    });
}

#[test]
fn every_udp_peek_form_leaves_the_datagram_queued() {
    run(async {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        let (source, mut buf) = (sender.local_addr()?, [0; 8]);
        assert_eq!(receiver.try_peek(&mut buf).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_waits(receiver.peek_sender()).await;
        sender.send_to(b"ping", receiver.local_addr()?).await?;
        assert_eq!(receiver.peek_sender().await?, source);
        assert_eq!(receiver.try_peek_sender()?, source);
        assert_eq!(poll_fn(|cx| receiver.poll_peek_sender(cx)).await?, source);
        assert_eq!(receiver.try_peek(&mut buf)?, 4);
        assert_eq!(poll_fn(|cx| receiver.poll_peek(cx, &mut buf)).await?, 4);
        assert_eq!(receiver.try_peek_from(&mut buf)?, (4, source));
        assert_eq!(poll_fn(|cx| receiver.poll_peek_from(cx, &mut buf)).await?, (4, source));
        assert_eq!(receiver.try_recv(&mut buf)?, 4);
        assert_waits(receiver.peek(&mut buf)).await;
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn unix_try_send_to_a_full_queue_does_not_block_other_destinations() {
    run(async {
        let directory = TempDir::new("try-send-to");
        let (full_path, peer_path) = (directory.0.join("full"), directory.0.join("peer"));
        let (full, peer) = (UnixDatagram::bind(&full_path)?, UnixDatagram::bind(&peer_path)?);
        // Other sockets fill the queue, so that the sender's own buffer stays empty.
        while UnixDatagram::unbound()?.try_send_to(b"x", &full_path).is_ok() {}
        let sender = UnixDatagram::unbound()?;
        sender.connect(&peer_path)?;
        assert_waits(sender.readable()).await;
        let error = sender.try_send_to(b"x", &full_path).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
        sender.send(b"ping").await?;
        assert_eq!((peer.recv(&mut [0; 8]).await?, full.recv(&mut [0; 8]).await?), (4, 1));

        let error = sender.try_send_to(b"x", directory.0.join("missing")).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.to_string().contains("missing"), "{error}");
        Ok(())
    });
}

#[test]
fn clearing_o_nonblock_does_not_make_a_receive_block() {
    run(async {
        let (udp, (unix, _peer)) = (UdpSocket::bind("127.0.0.1:0")?, UnixDatagram::pair()?);
        rustix::io::ioctl_fionbio(&udp, false)?;
        rustix::io::ioctl_fionbio(&unix, false)?;
        assert_waits(udp.recv_from(&mut [0; 8])).await;
        assert_waits(unix.recv_from(&mut [0; 8])).await;
        Ok(())
    });
}
