//! Reading and writing TCP and Unix streams.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, try_join};
use handbell::Interest;
use handbell::net::{TcpStream, UnixStream};

use crate::common::run_in_subprocess;
use crate::{assert_waits, connect_tcp_pair, make_pattern, run};

/// Defines tests that run on a TCP pair and then on a Unix pair.
macro_rules! test_tcp_and_unix {
    ($(async fn $name:ident($a:ident, $b:ident) $body:block)*) => {$(
        #[test]
        #[allow(unused_mut)]
        fn $name() {
            run(async {
                let (mut $a, mut $b) = connect_tcp_pair().await?;
                $body
                let (mut $a, mut $b) = UnixStream::pair()?;
                $body
                Ok(())
            });
        }
    )*};
}

test_tcp_and_unix! {
    async fn data_larger_than_the_socket_buffers_is_echoed_after_a_half_close(a, b) {
        let (sent, mut received) = (make_pattern(8 << 20), Vec::new());
        let send = async { (&a).write_all(&sent).await?; (&a).close().await };
        let echo = async { futures::io::copy(&b, &mut &b).await?; (&b).close().await };
        try_join!(send, echo, futures::io::copy(&a, &mut received))?;
        assert!(received == sent);
    }

    async fn data_and_eof_that_arrive_together_are_both_read(a, b) {
        let mut buf = [0; 64];
        assert_waits(b.read(&mut buf)).await;
        a.write_all(b"ping").await?;
        a.close().await?;
        assert_eq!(b.read(&mut buf).await?, 4);
        assert_eq!(b.read(&mut buf).await?, 0);
        assert_eq!(b.read(&mut buf).await?, 0);
    }

    async fn peek_waits_and_does_not_consume_input(a, b) {
        let mut buf = [0; 4];
        assert_waits(b.peek(&mut buf)).await;
        a.write_all(b"ping").await?;
        assert_eq!(b.peek(&mut [0; 64]).await?, 4);
        b.read_exact(&mut buf).await?;
        assert_eq!(&buf, b"ping");
    }

    async fn vectored_calls_fill_each_buffer_in_order(a, b) {
        assert_eq!(a.write_vectored(&[IoSlice::new(b"pi"), IoSlice::new(b""), IoSlice::new(b"ng!")]).await?, 5);
        let (mut head, mut tail) = ([0; 3], [0; 8]);
        assert_eq!(b.read_vectored(&mut [IoSliceMut::new(&mut head), IoSliceMut::new(&mut tail)]).await?, 5);
        assert_eq!((&head, &tail[..2]), (b"pin", &b"g!"[..]));
    }

    async fn more_buffers_than_iov_max_are_all_written(a, b) {
        let sent = make_pattern(3000);
        let mut bufs = vec![IoSlice::new(&[]); 2000];
        bufs.extend(sent.chunks(1).map(IoSlice::new));
        let mut remaining = &mut bufs[..];
        while !remaining.is_empty() {
            let written = a.write_vectored(remaining).await?;
            assert_ne!(written, 0);
            IoSlice::advance_slices(&mut remaining, written);
        }
        let mut received = vec![0; sent.len()];
        b.read_exact(&mut received).await?;
        assert_eq!(received, sent);
    }

    async fn empty_buffers_never_wait(a, b) {
        assert_eq!(a.read(&mut []).await?, 0);
        assert_eq!(b.write(&[]).await?, 0);
    }

    async fn try_methods_work_with_readiness(a, b) {
        assert_eq!(b.try_read(&mut [0; 8]).unwrap_err().kind(), ErrorKind::WouldBlock);
        assert_waits(b.readable()).await;
        a.writable().await?;
        assert_eq!(a.try_write(b"ping")?, 4);
        b.readable().await?;
        assert_eq!(b.try_read(&mut [0; 8])?, 4);
    }

    async fn close_is_idempotent(a, b) {
        a.close().await?;
        b.close().await?;
        assert_eq!(a.read(&mut [0; 8]).await?, 0);
        a.close().await?;
    }

    async fn into_std_keeps_unread_input_and_blocks(a, b) {
        assert_waits(b.readable()).await;
        a.write_all(b"ping").await?;
        let mut b = b.into_std()?;
        assert!(!rustix::fs::fcntl_getfl(&b)?.contains(rustix::fs::OFlags::NONBLOCK));
        let mut buf = [0; 4];
        b.read_exact(&mut buf)?;
        assert_eq!(&buf, b"ping");
    }

    async fn clearing_o_nonblock_does_not_block_the_loop(a, b) {
        rustix::io::ioctl_fionbio(&a, false)?;
        assert_waits(a.peek(&mut [0; 8])).await;
        rustix::io::ioctl_fionbio(&b, false)?;
        assert_waits(b.read(&mut [0; 8])).await;
        assert_waits(a.write_all(&vec![0; 64 << 20])).await;
    }

    async fn ready_returns_only_the_requested_directions_that_are_ready(a, b) {
        let both = Interest::READABLE | Interest::WRITABLE;
        let ready = b.ready(both).await?;
        assert!(ready.is_writable() && !ready.is_readable(), "{ready:?}");
        assert_waits(b.ready(Interest::READABLE)).await;
        a.write_all(b"ping").await?;
        let ready = b.ready(Interest::READABLE).await?;
        assert!(ready.is_readable() && !ready.is_writable(), "{ready:?}");
        let ready = b.ready(both).await?;
        assert!(ready.is_readable() && ready.is_writable(), "{ready:?}");
        assert_eq!(b.ready(Interest::NONE).await.unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    async fn poll_ready_methods_wait_for_their_direction(a, b) {
        assert_waits(poll_fn(|cx| b.poll_read_ready(cx))).await;
        poll_fn(|cx| a.poll_write_ready(cx)).await?;
        a.try_write(b"ping")?;
        poll_fn(|cx| b.poll_read_ready(cx)).await?;
        assert_eq!(poll_fn(|cx| b.poll_peek(cx, &mut [0; 8])).await?, 4);
        assert_eq!(b.try_read(&mut [0; 8])?, 4);
    }

    async fn sockets_are_close_on_exec(a, b) {
        for flags in [rustix::io::fcntl_getfd(&a)?, rustix::io::fcntl_getfd(&b)?] {
            assert!(flags.contains(rustix::io::FdFlags::CLOEXEC));
        }
    }
}

#[test]
fn reset_wakes_the_reader_with_connection_reset() {
    run(async {
        let (mut a, b) = connect_tcp_pair().await?;
        assert_waits(a.readable()).await;
        rustix::net::sockopt::set_socket_linger(&b, Some(Duration::ZERO))?;
        drop(b);
        assert_eq!(a.read(&mut [0; 8]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn input_after_urgent_data_is_read() {
    run(async {
        let (a, mut b) = connect_tcp_pair().await?;
        a.set_nodelay(true)?;
        let mut a = a.into_std()?;
        assert_waits(b.readable()).await;
        a.write_all(b"pi")?;
        rustix::net::send(&a, b"!", rustix::net::SendFlags::OOB)?;
        a.write_all(b"ng")?;
        let (mut buf, mut received) = ([0; 64], Vec::new());
        while received.len() < 4 {
            let read = b.read(&mut buf).await?;
            received.extend_from_slice(&buf[..read]);
        }
        assert_eq!(received, b"ping");
        Ok(())
    });
}

#[test]
fn writes_never_raise_sigpipe() {
    async fn assert_broken_pipe(mut stream: impl AsyncRead + AsyncWrite + Unpin) {
        assert_eq!(stream.write(b"x").await.unwrap_err().kind(), ErrorKind::BrokenPipe);
        assert_eq!(
            stream.write_vectored(&[IoSlice::new(b"x")]).await.unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
    }
    run_in_subprocess(|| {
        // SAFETY: the default action needs no handler.
        unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
        run(async {
            let (tcp, _peer) = connect_tcp_pair().await?;
            tcp.shutdown(Shutdown::Write)?;
            let (unix, _) = UnixStream::pair()?;
            for result in [tcp.try_write(b"x"), unix.try_write(b"x")] {
                assert_eq!(result.unwrap_err().kind(), ErrorKind::BrokenPipe);
            }
            assert_broken_pipe(tcp).await;
            assert_broken_pipe(unix).await;
            Ok(())
        });
    });
}

#[test]
fn tcp_options_read_back() {
    run(async {
        let (a, b): (TcpStream, _) = connect_tcp_pair().await?;
        assert_eq!((a.peer_addr()?, b.peer_addr()?), (b.local_addr()?, a.local_addr()?));
        assert_eq!((a.nodelay()?, a.keepalive()?), (false, None));
        a.set_nodelay(true)?;
        a.set_ttl(7)?;
        assert_eq!((a.nodelay()?, a.ttl()?), (true, 7));
        for (requested, seconds) in
            [(Duration::ZERO, 1), (Duration::from_millis(1500), 2), (Duration::MAX, 32_767)]
        {
            a.set_keepalive(Some(requested))?;
            assert_eq!(a.keepalive()?, Some(Duration::from_secs(seconds)));
        }
        a.set_keepalive(None)?;
        assert_eq!(a.keepalive()?, None);
        io::Result::Ok(())
    });
}

#[test]
fn input_after_ancillary_data_is_read() {
    use std::mem::MaybeUninit;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

    run(async {
        for credentials in [false, true] {
            let (mut reader, mut writer) = UnixStream::pair()?;
            #[cfg(target_os = "linux")]
            rustix::net::sockopt::set_socket_passcred(&reader, credentials)?;
            // Registers the reader first, so that both writes share one edge-triggered event.
            assert_waits(reader.read(&mut [0; 16])).await;

            let (fds, mut space) = ([writer.as_fd()], [MaybeUninit::uninit(); 64]);
            let mut control = SendAncillaryBuffer::new(&mut space);
            assert!(control.push(SendAncillaryMessage::ScmRights(&fds)));
            sendmsg(&writer, &[IoSlice::new(b"with")], &mut control, SendFlags::empty())?;
            writer.write_all(b"after").await?;

            let mut buf = [0; 16];
            assert_eq!(reader.read(&mut buf).await?, 4);
            assert_eq!(reader.read(&mut buf).await?, 5);
        }
        Ok(())
    });
}

#[test]
fn drop_with_zero_linger_resets_the_connection() {
    run(async {
        let (a, mut b) = connect_tcp_pair().await?;
        assert_eq!(a.linger()?, None);
        a.set_linger(Some(Duration::ZERO))?;
        drop(a);
        assert_eq!(b.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
        Ok(())
    });
}

#[test]
fn linger_timeout_is_rounded_up_to_seconds() {
    run(async {
        let (stream, _peer) = connect_tcp_pair().await?;
        stream.set_linger(Some(Duration::from_millis(1500)))?;
        assert_eq!(stream.linger()?, Some(Duration::from_secs(2)));
        let error = stream.set_linger(Some(Duration::MAX)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn queued_seqpacket_messages_are_all_read() {
    use rustix::net::{AddressFamily, SocketAddrUnix, SocketType};

    run(async {
        let open = || rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None);
        let (listener, client) = (open()?, open()?);
        let name = format!("handbell-seqpacket-{}", std::process::id());
        let addr = SocketAddrUnix::new_abstract_name(name.as_bytes())?;
        rustix::net::bind(&listener, &addr)?;
        rustix::net::listen(&listener, 1)?;
        rustix::net::connect(&client, &addr)?;
        let accepted = handbell::net::UnixListener::from_std(listener.into())?.accept().await?.0;
        let client = UnixStream::from_std(client.into())?;
        for (mut writer, mut reader) in [(&client, &accepted), (&accepted, &client)] {
            assert_waits(reader.read(&mut [0; 16])).await;
            for len in 1..=3 {
                writer.write_all(&make_pattern(len)).await?;
            }
            for len in 1..=3 {
                assert_eq!(reader.read(&mut [0; 16]).await?, len);
            }
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn peer_cred_identifies_this_process() {
    use rustix::process::{getegid, geteuid, getpid};
    run(async {
        let credentials = UnixStream::pair()?.0.peer_cred()?;
        assert_eq!(
            (credentials.uid(), credentials.gid(), credentials.pid()),
            (geteuid().as_raw(), getegid().as_raw(), Some(getpid().as_raw_pid()))
        );
        Ok(())
    });
}

#[test]
fn passed_fds_arrive_in_order_and_are_close_on_exec() {
    run(async {
        let (sender, receiver) = UnixStream::pair()?;
        let ((first, mut first_writer), (second, mut second_writer)) = (io::pipe()?, io::pipe()?);
        let (mut buf, mut fds) = ([0; 16], Vec::new());
        assert_waits(receiver.recv_with_fds(&mut buf, &mut fds)).await;
        sender.send_with_fds(b"one", &[first.as_fd(), second.as_fd()]).await?;
        sender.send_with_fds(b"none", &[]).await?;
        assert_eq!((receiver.recv_with_fds(&mut buf, &mut fds).await?, fds.len()), (3, 2));
        assert_eq!((receiver.recv_with_fds(&mut buf, &mut fds).await?, fds.len()), (4, 2));

        first_writer.write_all(&[0])?;
        second_writer.write_all(&[1])?;
        for (index, fd) in fds.iter().enumerate() {
            assert!(rustix::io::fcntl_getfd(fd)?.contains(rustix::io::FdFlags::CLOEXEC));
            rustix::io::read(fd, &mut buf)?;
            assert_eq!(usize::from(buf[0]), index);
        }
        drop(sender);
        assert_eq!(receiver.recv_with_fds(&mut buf, &mut fds).await?, 0);
        Ok(())
    });
}

#[test]
fn fd_passing_rejects_empty_data_and_too_many_fds() {
    run_in_subprocess(|| {
        run(async {
            let (sender, receiver) = UnixStream::pair()?;
            let (fds, mut received) = ([sender.as_fd(); 254], Vec::new());
            let errors = [
                sender.send_with_fds(b"x", &fds).await.unwrap_err(),
                sender.send_with_fds(b"", &fds[..1]).await.unwrap_err(),
                receiver.recv_with_fds(&mut [], &mut received).await.unwrap_err(),
            ];
            assert!(errors.iter().all(|error| error.kind() == ErrorKind::InvalidInput));
            assert!(errors[0].to_string().contains("254"), "{}", errors[0]);
            sender.send_with_fds(b"x", &fds[..253]).await?;
            receiver.recv_with_fds(&mut [0], &mut received).await?;
            assert_eq!(received.len(), 253);
            Ok(())
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn fd_message_stays_queued_until_the_fd_limit_allows_all_its_fds() {
    run_in_subprocess(|| {
        run(async {
            let (sender, receiver) = UnixStream::pair()?;
            sender.send_with_fds(b"x", &[sender.as_fd(); 5]).await?;
            let (fd_count, mut buf, mut fds) = (crate::common::count_open_fds(), [0; 8], vec![]);
            let mut filler_fds = crate::exhaust_fds();
            for free_count in 0..5 {
                let error = receiver.recv_with_fds(&mut buf, &mut fds).await.unwrap_err();
                assert_eq!((error.kind(), fds.len()), (ErrorKind::InvalidData, 0));
                let expected = format!("truncated after {free_count} fds");
                assert!(error.to_string().contains(&expected), "{error}");
                filler_fds.pop();
            }
            let len = receiver.recv_with_fds(&mut buf, &mut fds).await?;
            assert_eq!((&buf[..len], fds.len()), (&b"x"[..], 5));
            assert_waits(receiver.recv_with_fds(&mut buf, &mut fds)).await;
            drop((filler_fds, fds));
            assert_eq!(crate::common::count_open_fds(), fd_count);
            Ok(())
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn fd_message_that_arrives_during_a_receive_is_not_lost_at_the_fd_limit() {
    use std::sync::Barrier;

    const ROUND_COUNT: usize = 1000;
    static BARRIER: Barrier = Barrier::new(2);

    async fn send_messages(sender: std::os::unix::net::UnixStream) -> io::Result<()> {
        let mut sender = UnixStream::from_std(sender)?;
        BARRIER.wait();
        for _ in 0..ROUND_COUNT {
            sender.write_all(b"a").await?;
            BARRIER.wait();
            while let Err(error) = sender.send_with_fds(b"b", &[sender.as_fd()]).await {
                // The fds that other tests have in flight count toward this process's fd limit.
                assert_eq!(error.raw_os_error(), Some(libc::ETOOMANYREFS));
            }
            BARRIER.wait();
            BARRIER.wait();
        }
        Ok(())
    }

    run_in_subprocess(|| {
        run(async {
            let (sender, receiver) = std::os::unix::net::UnixStream::pair()?;
            let thread = std::thread::spawn(|| handbell::block_on(send_messages(sender)));
            let (receiver, mut rng) = (UnixStream::from_std(receiver)?, crate::common::Rng::new(1));
            BARRIER.wait();
            for _ in 0..ROUND_COUNT {
                let (mut filler_fds, mut buf, mut fds) = (crate::exhaust_fds(), [0; 8], Vec::new());
                BARRIER.wait();
                (0..rng.next_in(0..1000)).for_each(|_| std::hint::spin_loop());
                let len = receiver.recv_with_fds(&mut buf, &mut fds).await.unwrap_or(0);
                BARRIER.wait();
                assert_eq!(len as u64 + rustix::io::ioctl_fionread(&receiver)?, 2);
                filler_fds.clear();
                receiver.recv_with_fds(&mut buf[len..], &mut fds).await?;
                assert_eq!((&buf[..2], fds.len()), (&b"ab"[..], 1));
                BARRIER.wait();
            }
            thread.join().unwrap()
        });
    });
}

#[test]
#[cfg(target_os = "linux")]
fn fds_arrive_once_and_with_the_first_byte_of_their_message() {
    run(async {
        let (sender, receiver) = UnixStream::pair()?;
        sender.send_with_fds(b"a", &[]).await?;
        sender.send_with_fds(b"bc", &[sender.as_fd()]).await?;
        for (expected_byte, expected_fd_count) in [(b'a', 0), (b'b', 1), (b'c', 0)] {
            let (mut buf, mut fds) = ([0], Vec::new());
            receiver.recv_with_fds(&mut buf, &mut fds).await?;
            assert_eq!((buf[0], fds.len()), (expected_byte, expected_fd_count));
        }
        Ok(())
    });
}
