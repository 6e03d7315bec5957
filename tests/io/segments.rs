//! Segmented UDP: `send_segments_to` and `recv_batch`.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use handbell::net::{RecvBatch, UdpSocket};

use crate::common::Rng;
use crate::{assert_waits, has_ipv6, make_pattern, run};

/// Returns a sender, a receiver with GRO enabled, and the receiver's address.
fn bind_pair(addr: &str) -> io::Result<(UdpSocket, UdpSocket, SocketAddr)> {
    let (sender, receiver) = (UdpSocket::bind(addr)?, UdpSocket::bind(addr)?);
    // Each test queues all the datagrams of a send before it receives one.
    receiver.set_recv_buffer_size(256 << 10)?;
    let error = receiver.try_recv_batch(&mut RecvBatch::new()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    let addr = receiver.local_addr()?;
    Ok((sender, receiver, addr))
}

/// `SO_NO_CHECK` makes the kernel refuse segmentation offload.
#[cfg(target_os = "linux")]
fn disable_gso(socket: &UdpSocket) {
    const SO_NO_CHECK: libc::c_int = 11;
    let (fd, value) = (std::os::fd::AsRawFd::as_raw_fd(socket), 1 as libc::c_int);
    // SAFETY: the kernel reads the four bytes of `value`.
    let result = unsafe {
        libc::setsockopt(fd, libc::SOL_SOCKET, SO_NO_CHECK, (&raw const value).cast(), 4)
    };
    assert_eq!(result, 0);
}

/// Checks the datagrams of one `send_segments_to`, and returns the number of batches.
async fn assert_transfers(
    (sender, receiver, addr): &(UdpSocket, UdpSocket, SocketAddr),
    len: usize,
    segment_size: usize,
) -> io::Result<usize> {
    let (data, mut batch, mut batch_count) = (make_pattern(len), RecvBatch::new(), 0);
    sender.send_segments_to(&data, segment_size, addr).await?;
    let mut expected = data.chunks(segment_size);
    while expected.len() > 0 {
        assert_eq!(receiver.recv_batch(&mut batch).await?, batch.iter().len());
        for (datagram, source) in batch.iter() {
            assert!(Some(datagram) == expected.next(), "len={len} segment_size={segment_size}");
            assert_eq!(source, sender.local_addr()?);
        }
        batch_count += 1;
    }
    assert_eq!(receiver.try_recv_batch(&mut batch).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(batch.is_empty());
    Ok(batch_count)
}

const SIZES: [(usize, usize); 8] = [
    (0, 1200),
    (5, usize::MAX),
    (130, 1),
    (38_400, 1200),
    (70_001, 1200),
    (65_508, 32_754),
    (65_507, 65_507),
    (65_510, 65_507),
];

#[test]
#[cfg(target_os = "linux")]
fn datagrams_are_the_same_with_and_without_offload() {
    run(async {
        let sockets = bind_pair("127.0.0.1:0")?;
        for expected_batch_count in [1, 32] {
            assert_eq!(assert_transfers(&sockets, 32 * 1200, 1200).await?, expected_batch_count);
            for (len, segment_size) in SIZES {
                assert_transfers(&sockets, len, segment_size).await?;
            }
            disable_gso(&sockets.0);
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn segments_are_transferred_over_ipv6() {
    run(async {
        if has_ipv6() {
            let sockets = bind_pair("[::1]:0")?;
            for (len, segment_size) in SIZES.into_iter().chain([(65_527, 65_527)]) {
                assert_transfers(&sockets, len, segment_size).await?;
            }
        }
        Ok(())
    });
}

#[test]
fn invalid_segment_size_is_an_error_that_names_the_value() {
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        let data = make_pattern(70_000);
        for segment_size in [0, 65_508, usize::MAX] {
            for error in [
                sender.send_segments_to(&data, segment_size, addr).await.unwrap_err(),
                sender.try_send_segments_to(&data, segment_size, addr).unwrap_err(),
            ] {
                assert_eq!(error.kind(), ErrorKind::InvalidInput);
                assert!(error.to_string().ends_with(&format!("got {segment_size}")), "{error}");
            }
        }
        assert_waits(receiver.recv_batch(&mut RecvBatch::new())).await;
        Ok(())
    });
}

#[test]
fn boundaries_survive_a_random_mix_of_batched_and_plain_calls() {
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        let (mut rng, mut expected) = (Rng::new(17), VecDeque::<Vec<u8>>::new());
        let (mut batch, mut buf, source) = (RecvBatch::new(), [0; 64], sender.local_addr()?);
        for _ in 0..5000 {
            if expected.len() < 8 {
                let data = rng.generate_vec(0..200, |rng| rng.next_u64() as u8);
                if rng.next_bool() {
                    let segment_size = rng.next_in(10..80);
                    assert_eq!(sender.try_send_segments_to(&data, segment_size, addr)?, data.len());
                    expected.extend(data.chunks(segment_size).map(Vec::from));
                } else {
                    sender.send_to(&data, addr).await?;
                    expected.push_back(data);
                }
            }
            let Some(first) = expected.front() else { continue };
            // A plain receive truncates one datagram, and must not affect the next.
            let first = first[..first.len().min(buf.len())].to_vec();
            receiver.readable().await?;
            let len = match rng.next_in(0..5) {
                0 => {
                    receiver.recv_batch(&mut batch).await?;
                    for received in batch.iter() {
                        assert_eq!(received, (&expected.pop_front().unwrap()[..], source));
                    }
                    continue;
                }
                1 => {
                    assert_eq!(receiver.peek_from(&mut buf).await?, (first.len(), source));
                    assert_eq!(buf[..first.len()], first);
                    continue;
                }
                2 => receiver.recv(&mut buf).await?,
                3 => receiver.try_recv(&mut buf)?,
                _ => receiver.recv_from(&mut buf).await?.0,
            };
            assert_eq!(buf[..len], first);
            expected.pop_front();
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn icmp_error_between_coalesced_datagrams_loses_none() {
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        receiver.connect(sender.local_addr()?).await?;
        sender.send_segments_to(b"ab", 1, addr).await?;
        // The sender keeps its port, but refuses datagrams from other sockets.
        sender.connect(sender.local_addr()?).await?;
        let mut buf = [0; 8];
        assert_eq!((receiver.recv(&mut buf).await?, buf[0]), (1, b'a'));
        receiver.send(b"ping").await?;
        let mut fds = [rustix::event::PollFd::new(&receiver, rustix::event::PollFlags::ERR)];
        rustix::event::poll(&mut fds, None)?;
        assert_eq!(receiver.recv(&mut buf).await.unwrap_err().kind(), ErrorKind::ConnectionRefused);
        assert_eq!((receiver.recv(&mut buf).await?, buf[0]), (1, b'b'));
        assert_waits(receiver.recv(&mut buf)).await;
        Ok(())
    });
}

#[test]
fn from_std_detects_gro_on_a_duplicate() {
    use std::os::fd::AsFd;
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        let duplicate = UdpSocket::from_std(receiver.as_fd().try_clone_to_owned()?.into())?;
        sender.send_segments_to(b"aabb", 2, addr).await?;
        assert_eq!(duplicate.recv(&mut [0; 8]).await?, 2);
        Ok(())
    });
}

#[test]
fn into_std_keeps_queued_datagrams_and_disables_gro() {
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        for datagram in ["", "a", "", "bcd"] {
            sender.send_to(datagram.as_bytes(), addr).await?;
        }
        receiver.peek(&mut []).await?;
        let (receiver, mut buf) = (receiver.into_std()?, [0; 8]);
        sender.send_segments_to(b"eeff", 2, addr).await?;
        for expected in ["", "a", "", "bcd", "ee", "ff"] {
            assert_eq!(receiver.peek(&mut buf)?, expected.len());
            let len = receiver.recv(&mut buf)?;
            assert_eq!(&buf[..len], expected.as_bytes());
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn into_std_returns_the_socket_while_coalesced_datagrams_are_queued() {
    run(async {
        let (sender, mut receiver, addr) = bind_pair("127.0.0.1:0")?;
        sender.send_to(b"a", addr).await?;
        sender.send_segments_to(b"bbccdd", 2, addr).await?;
        sender.send_to(b"e", addr).await?;
        let mut buf = [0; 8];
        for expected in ["a", "bb", "cc", "dd"] {
            receiver.peek(&mut buf).await?;
            let error = receiver.into_std().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ResourceBusy);
            receiver = error.downcast::<handbell::net::CoalescedDatagramsError>()?.into_socket()?;
            let len = receiver.recv(&mut buf).await?;
            assert_eq!(&buf[..len], expected.as_bytes());
        }
        assert_eq!((receiver.into_std()?.recv(&mut buf)?, buf[0]), (1, b'e'));
        Ok(())
    });
}

#[test]
fn callback_receives_every_datagram_with_batched_and_plain_calls() {
    use std::rc::Rc;

    use futures::StreamExt;

    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        let (receiver, (queue, datagrams)) =
            (Rc::new(receiver), futures::channel::mpsc::unbounded());
        let (mut batch, mut call_count) = (RecvBatch::new(), 0);
        let id = receiver.watch(move |_, socket| {
            call_count += 1;
            // Each of the first calls takes one datagram, so the rest must trigger another call.
            if call_count <= 3 {
                let mut buf = [0; 64];
                let len = socket.try_recv(&mut buf)?;
                return queue.unbounded_send(buf[..len].to_vec()).map_err(io::Error::other);
            }
            loop {
                socket.try_recv_batch(&mut batch)?;
                batch
                    .iter()
                    .for_each(|(datagram, _)| queue.unbounded_send(datagram.into()).unwrap());
            }
        })?;
        let (data, mut datagrams) = (make_pattern(1000), datagrams);
        for _ in 0..2 {
            sender.send_segments_to(&data, 10, addr).await?;
            let received: Vec<_> = datagrams.by_ref().take(100).collect().await;
            assert!(received.iter().eq(data.chunks(10)));
        }

        assert!(handbell::EventLoop::with_current(|event_loop| event_loop.unwatch(id)));
        assert_eq!(Rc::strong_count(&receiver), 1);
        sender.send_to(b"ping", addr).await?;
        assert_eq!(receiver.recv(&mut [0; 8]).await?, 4);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn callback_survives_an_icmp_error() {
    run(async {
        let (sender, receiver, addr) = bind_pair("127.0.0.1:0")?;
        receiver.connect(sender.local_addr()?).await?;
        // The sender keeps its port, but refuses datagrams from other sockets.
        sender.connect(sender.local_addr()?).await?;
        receiver.send(b"ping").await?;
        let mut fds = [rustix::event::PollFd::new(&receiver, rustix::event::PollFlags::ERR)];
        rustix::event::poll(&mut fds, None)?;
        sender.send_to(b"pong", addr).await?;

        let (queue, mut lengths) = handbell::sync::mpsc::unbounded_channel();
        std::rc::Rc::new(receiver).watch(move |_, socket| {
            queue.send(socket.try_recv(&mut [0; 8])?).map_err(io::Error::other)
        })?;
        assert_eq!(lengths.recv().await, Some(4));
        Ok(())
    });
}
