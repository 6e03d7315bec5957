//! Counts of allocations and of heap bytes. The peers are plain sockets, which allocate nothing.

use std::io::{Read, Write};

use crate::common::{get_live_bytes, run_in_subprocess, start_watchdog};
use crate::support::*;

/// A server on this thread, with peers that alternate with its loop.
pub struct SteppedServer {
    pub event_loop: EventLoop,
    _server: TcpServer,
    pub peers: Vec<std::net::TcpStream>,
}

impl SteppedServer {
    pub fn new<H: Handler>(count: usize, factory: impl FnMut() -> H + 'static) -> Self {
        Self::start(count, |builder| builder.serve(factory))
    }

    pub fn start(count: usize, serve: impl FnOnce(ServerBuilder) -> io::Result<TcpServer>) -> Self {
        let event_loop = EventLoop::new().unwrap();
        let (server, mut peers) = (serve(bind_loopback()).unwrap(), Vec::with_capacity(count));
        for n in 1..=count {
            let peer = std::net::TcpStream::connect(server.local_addr()).unwrap();
            peer.set_nonblocking(true).unwrap();
            peers.push(peer);
            while server.connection_count() < n {
                event_loop.turn(None).unwrap();
            }
        }
        Self { event_loop, _server: server, peers }
    }

    /// Every peer sends `request`, and then every peer reads a reply of the same size.
    pub fn run_round(&self, request: &[u8]) {
        let run_iteration = |error: io::Error| {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            self.event_loop.turn(Some(Duration::ZERO)).map(|()| 0).unwrap()
        };
        for mut peer in &self.peers {
            let mut rest = request;
            while !rest.is_empty() {
                rest = &rest[peer.write(rest).unwrap_or_else(run_iteration)..];
            }
        }
        let mut buf = [0; 1 << 16];
        for mut peer in &self.peers {
            let mut remaining = request.len();
            while remaining > 0 {
                remaining -= peer.read(&mut buf).unwrap_or_else(run_iteration);
            }
        }
    }
}

/// Replies to each 64 bytes with a send of its own.
pub struct Pipelined;

impl Handler for Pipelined {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        while input.len() >= 64 {
            conn.send(input.split_to(64))?;
        }
        Ok(())
    }
}

#[test]
// mio allocates there for each change of registration.
#[cfg(not(mio_unsupported_force_poll_poll))]
fn steady_traffic_allocates_nothing() {
    fn check<H: Handler>(size: usize, factory: fn() -> H) {
        let (stepped, request) = (SteppedServer::new(20, factory), generate_pattern(size));
        (0..3).for_each(|_| stepped.run_round(&request));
        assert_eq!(
            crate::common::count_allocations(|| (0..50).for_each(|_| stepped.run_round(&request))),
            0,
            "{size} bytes"
        );
    }
    let _watchdog = start_watchdog();
    [1, 64, 1000, 5000, 16 << 10].into_iter().for_each(|size| check(size, || Echo));
    check(16 * 64, || Pipelined);
}

pub fn raise_fd_limit(count: usize) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = Rlimit { current: Some(2 * count as u64 + 128), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn one_more_idle_connection_costs_at_most_256_bytes() {
    /// What malloc adds to an allocation, on average.
    const OVERHEAD: isize = 16;
    fn measure_cost(count: usize) -> isize {
        let (bytes, mut stepped) = (get_live_bytes(), None);
        let allocations =
            crate::common::count_allocations(|| stepped = Some(SteppedServer::new(count, || Echo)));
        let peers = size_of_val(&stepped.as_ref().unwrap().peers[..]) as isize;
        get_live_bytes() - bytes - peers + OVERHEAD * allocations as isize
    }
    run_in_subprocess(|| {
        raise_fd_limit(2048);
        let each = (measure_cost(2040) - measure_cost(1016)) / 1024;
        assert!((100..=256).contains(&each), "{each} bytes");
    });
}

#[test]
fn connections_that_have_closed_are_freed_while_another_stays() {
    run_test(async {
        let server = bind_loopback().serve(|| Echo)?;
        let persistent = TcpStream::connect(server.local_addr()).await?;
        let churn = async |count| {
            for _ in 0..count {
                assert_echoes(&TcpStream::connect(server.local_addr()).await.unwrap()).await;
                wait_until(|| server.connection_count() == 1).await;
            }
            get_live_bytes()
        };
        let (before, after) = (churn(10).await, churn(300).await);
        assert!(after - before < 4096, "{} bytes", after - before);
        assert_echoes(&persistent).await;
        Ok(())
    });
}

#[test]
fn idle_connection_costs_under_512_bytes_before_and_after_a_burst() {
    const COUNT: usize = 2000;
    // On poll(2), mio keeps on the heap the registration and the event that epoll keeps in the kernel.
    const POLLER: isize = if cfg!(mio_unsupported_force_poll_poll) { 128 } else { 0 };
    run_in_subprocess(|| {
        raise_fd_limit(COUNT);
        let (burst, before) = (generate_pattern(100_032), get_live_bytes());
        let stepped = SteppedServer::new(COUNT, || Pipelined);
        let each = || (get_live_bytes() - before) / COUNT as isize;
        assert!(each() < 384, "{} bytes at first", each());
        stepped.run_round(&burst[..64]);
        stepped.run_round(&burst[..8192]);
        let some = SteppedServer {
            peers: stepped.peers.iter().take(50).map(|peer| peer.try_clone().unwrap()).collect(),
            ..stepped
        };
        some.run_round(&burst);
        assert!(each() < 512 + POLLER, "{} bytes after a burst", each());
    });
}

#[test]
fn retained_slices_retain_only_their_own_message() {
    struct SliceRetainer(Vec<Buffer>);
    impl Handler for SliceRetainer {
        fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
            conn.send(&input)?;
            self.0.push(input.split().split_to(4));
            Ok(())
        }
    }
    let _watchdog = start_watchdog();
    for size in [20, 1100, 3000, 17_000, 33_000] {
        let (stepped, request) = (
            SteppedServer::new(10, || SliceRetainer(Vec::with_capacity(200))),
            generate_pattern(size),
        );
        let before = get_live_bytes();
        (0..100).for_each(|_| stepped.run_round(&request));
        let each = (get_live_bytes() - before) as usize / 1000;
        assert!(each < size + 200, "{each} bytes for a slice of a message of {size}");
    }
}

#[test]
fn few_unconsumed_bytes_after_a_large_message_hold_little() {
    run_test(async {
        let mut fixture = Fixture::new(|conn, input| {
            if input.len() < FLOOD_BYTES + 3 {
                return Ok(());
            }
            input.advance(FLOOD_BYTES);
            conn.send("ok")
        });
        let ((_conn, mut peer), request) =
            (fixture.connect().await, generate_pattern(FLOOD_BYTES + 3));
        let before = get_live_bytes();
        peer.write_all(&request).await?;
        assert_receives(&peer, "ok").await;
        assert!(get_live_bytes() - before < 256 << 10, "{} bytes", get_live_bytes() - before);
        Ok(())
    });
}

#[test]
fn queue_frees_memory_as_it_drains() {
    run_test(async {
        let mut fixture = Fixture::new(ignore_input);
        let ((conn, peer), data) = (fixture.connect().await, generate_pattern(FLOOD_BYTES));
        let before = get_live_bytes();
        data.chunks(1000).try_for_each(|chunk| conn.send(chunk))?;
        assert!(get_live_bytes() - before < 3 * FLOOD_BYTES as isize / 2);
        assert_receives(&peer, &data).await;
        assert!(get_live_bytes() - before < 300 << 10, "{} bytes", get_live_bytes() - before);
        Ok(())
    });
}

/// Replies to each 64 bytes with a write and a flush of its own.
#[cfg(not(mio_unsupported_force_poll_poll))]
pub async fn reply_to_each_request(mut stream: Stream) -> io::Result<()> {
    let mut request = [0; 64];
    while stream.read_exact(&mut request).await.is_ok() {
        stream.write_all(&request).await?;
        stream.flush().await?;
    }
    Ok(())
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn stream_allocates_nothing_in_steady_traffic_and_holds_under_1024_bytes_when_idle() {
    const COUNT: usize = 1000;
    run_in_subprocess(|| {
        raise_fd_limit(COUNT);
        let request = generate_pattern(16 * 64);
        let measure_heap = |count| {
            let before = get_live_bytes();
            let stepped =
                SteppedServer::start(count, |builder| builder.serve_async(reply_to_each_request));
            stepped.run_round(&request);
            (get_live_bytes() - before, stepped)
        };
        // The difference excludes the loop's own buffers.
        let half_bytes = measure_heap(COUNT / 2).0;
        let (bytes, mut stepped) = measure_heap(COUNT);
        let bytes_each = (bytes - half_bytes) / (COUNT / 2) as isize;
        assert!(bytes_each < 1024, "{bytes_each} bytes");

        let _idle = stepped.peers.split_off(20);
        (0..3).for_each(|_| stepped.run_round(&request));
        assert_eq!(
            crate::common::count_allocations(|| (0..50).for_each(|_| stepped.run_round(&request))),
            0
        );
    });
}

#[test]
fn streams_that_leave_input_unconsumed_hold_few_read_buffers() {
    run_test(async {
        let server = bind_loopback().serve_async(async |mut stream: Stream| {
            stream.read_exact(&mut [0]).await?;
            stream.write_all(b"ok").await?;
            std::future::pending().await
        })?;
        let (heap_before, mut peers) = (get_live_bytes(), Vec::new());
        for _ in 0..100 {
            let mut peer = TcpStream::connect(server.local_addr()).await?;
            peer.write_all(&[0; 3000]).await?;
            assert_receives(&peer, "ok").await;
            peers.push(peer);
        }
        // A read buffer for each would be 6.5 MB.
        assert!(get_live_bytes() - heap_before < 2 << 20, "{}", get_live_bytes() - heap_before);
        assert!(server.buffered_bytes() >= 100 * 2999);
        Ok(())
    });
}
