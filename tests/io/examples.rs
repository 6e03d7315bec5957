//! The example programs, run against plain `std::net` peers.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Pid, test_kill_process};

use crate::common::{ChildProcess, build_example};
use crate::{TempDir, bind_refusing_addr, make_pattern};

fn read_to_end(mut stream: &TcpStream) -> Vec<u8> {
    let mut all = Vec::new();
    stream.read_to_end(&mut all).unwrap();
    all
}

fn send_and_finish(mut stream: &TcpStream, bytes: &[u8]) {
    stream.write_all(bytes).unwrap();
    stream.shutdown(Shutdown::Write).unwrap();
}

#[test]
fn echo_returns_every_byte_while_another_client_is_silent() {
    let mut server = ChildProcess::spawn(build_example("async_echo").arg("127.0.0.1:0"));
    let addr = server.read_listen_addr();
    let (_silent, client, sent) = (
        TcpStream::connect(addr).unwrap(),
        TcpStream::connect(addr).unwrap(),
        make_pattern(8 << 20),
    );
    thread::scope(|scope| {
        scope.spawn(|| send_and_finish(&client, &sent));
        assert!(read_to_end(&client) == sent);
    });
}

#[test]
fn echo_closes_an_idle_connection() {
    let mut server = ChildProcess::spawn(build_example("async_echo").args(["127.0.0.1:0", "50"]));
    let (addr, start) = (server.read_listen_addr(), Instant::now());
    assert_eq!(read_to_end(&TcpStream::connect(addr).unwrap()), b"");
    assert!(start.elapsed() >= Duration::from_millis(50));
}

#[test]
fn proxy_forwards_a_half_close_from_either_side() {
    let upstream = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut proxy = ChildProcess::spawn(
        build_example("proxy").args(["127.0.0.1:0", &upstream.local_addr().unwrap().to_string()]),
    );
    let (addr, sent) = (proxy.read_listen_addr(), make_pattern(2 << 20));
    for client_first in [true, false] {
        let (client, server) = (TcpStream::connect(addr).unwrap(), upstream.accept().unwrap().0);
        let (first, second) = if client_first { (client, server) } else { (server, client) };
        thread::scope(|scope| {
            scope.spawn(|| send_and_finish(&second, &read_to_end(&second)));
            send_and_finish(&first, &sent);
            assert!(read_to_end(&first) == sent);
        });
    }
}

#[test]
fn proxy_outlives_a_refusing_upstream() {
    let (upstream, _held) = bind_refusing_addr();
    let mut proxy =
        ChildProcess::spawn(build_example("proxy").args(["127.0.0.1:0", &upstream.to_string()]));
    let addr = proxy.read_listen_addr();
    for _ in 0..2 {
        assert_eq!(read_to_end(&TcpStream::connect(addr).unwrap()), b"");
    }
}

#[test]
fn udp_meter_serves_echoes() {
    let mut server = ChildProcess::spawn(build_example("udp_meter").args(["serve", "127.0.0.1:0"]));
    let client = UdpSocket::bind("127.0.0.1:0").unwrap();
    client.send_to(b"ping", server.read_listen_addr()).unwrap();
    let mut buf = [0; 8];
    let len = client.recv(&mut buf).unwrap();
    assert_eq!(&buf[..len], b"ping");
}

#[test]
fn udp_meter_ignores_a_stale_reply() {
    let server = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut meter = ChildProcess::spawn(build_example("udp_meter").args([
        "ping",
        &server.local_addr().unwrap().to_string(),
        "5",
    ]));
    let mut buf = [0; 8];
    for probe in 0..5 {
        let (len, peer) = server.recv_from(&mut buf).unwrap();
        server.send_to(if probe == 2 { &[0; 4] } else { &buf[..len] }, peer).unwrap();
    }
    meter.read_after_prefix("probe 2 was lost");
    assert!(meter.read_after_prefix("5 sent, ").ends_with(" received"));
    assert!(meter.read_after_prefix("min ").contains("median"));
    assert!(meter.child.wait().unwrap().success());
}

#[test]
fn supervisor_restarts_its_child_and_stops_it_on_sigterm() {
    let directory = TempDir::new("supervisor");
    let script = "if [ -e ran ]; then exec sleep 100; else : > ran; exit 3; fi";
    let mut supervisor = ChildProcess::spawn(
        build_example("supervisor").args(["sh", "-c", script]).current_dir(&directory.0),
    );
    assert_eq!(supervisor.read_after_prefix("child ended: "), "exit status: 3");
    let second =
        Pid::from_raw(supervisor.read_after_prefix("started child ").parse().unwrap()).unwrap();
    supervisor.terminate();
    assert!(supervisor.read_after_prefix("child stopped: ").contains("SIGTERM"));
    assert!(supervisor.child.wait().unwrap().success());
    assert!(test_kill_process(second).is_err());
}

#[test]
fn supervisor_kills_a_child_that_ignores_sigterm_on_a_second_signal() {
    let script = "trap 'echo no' TERM; echo ready; for _ in $(seq 1000); do sleep 0.05; done";
    let mut supervisor =
        ChildProcess::spawn(build_example("supervisor").args(["sh", "-c", script]));
    supervisor.read_after_prefix("ready");
    supervisor.terminate();
    supervisor.read_after_prefix("no");
    supervisor.terminate();
    assert!(supervisor.read_after_prefix("child stopped: ").contains("SIGKILL"));
    assert!(supervisor.child.wait().unwrap().success());
}

#[test]
fn rpc_server_replies_in_order_and_rejects_an_oversized_frame() {
    let encode = |payload: &[u8]| [&(payload.len() as u32).to_be_bytes(), payload].concat();
    let (_server, addr) =
        ChildProcess::spawn_server(build_example("rpc_server").arg("127.0.0.1:0"));
    let mut oversized = TcpStream::connect(addr).unwrap();
    oversized.write_all(&u32::MAX.to_be_bytes()).unwrap();
    assert_eq!(read_to_end(&oversized), b"");

    // Slow requests precede fast ones, and there are more than the server pipelines.
    let (mut requests, mut expected) = (Vec::new(), Vec::new());
    for index in 0..100 {
        let mut payload = make_pattern(if index % 25 == 0 { 100_000 } else { index - 1 });
        payload.reverse();
        requests.extend(encode(&payload));
        payload.sort_unstable();
        expected.extend(encode(&payload));
    }
    let client = TcpStream::connect(addr).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| send_and_finish(&client, &requests));
        assert!(read_to_end(&client) == expected);
    });
}

#[test]
fn pty_daemon_refuses_no_client_during_handovers_and_finishes_its_sessions() {
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

    let directory = TempDir::new("pty-daemon");
    // `build_example` waits for the builds of other tests, so it must precede the first watchdog.
    let example = build_example("pty_daemon");
    let create_command = |generation: u32| {
        let mut command = std::process::Command::new(example.get_program());
        let script = format!("read line; test -t 0 && echo {generation}:$line");
        command.current_dir(&directory.0).args(["control", "127.0.0.1:0", "sh", "-c", &script]);
        command
    };
    // Returns the generation of the daemon that served `client`.
    let finish_session = |client: TcpStream| -> u32 {
        (&client).write_all(b"ping\n").unwrap();
        let output = String::from_utf8(read_to_end(&client)).unwrap();
        let generation = output.strip_prefix("ping\r\n").and_then(|s| s.strip_suffix(":ping\r\n"));
        generation.expect(&output).parse().unwrap()
    };
    let (mut daemon, addr) = ChildProcess::spawn_server(&mut create_command(0));
    let connect = || TcpStream::connect(addr).unwrap();
    let stop_requested = AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = std::mem::DropGuard::new((), |()| stop_requested.store(true, SeqCst));
        scope.spawn(|| {
            while !stop_requested.load(SeqCst) {
                finish_session(connect());
            }
        });
        for generation in 1..=3 {
            // Connections are accepted in order, so the second proves that the first was accepted.
            let open_session = connect();
            assert_eq!(finish_session(connect()), generation - 1);
            let (successor, successor_addr) =
                ChildProcess::spawn_server(&mut create_command(generation));
            assert_eq!(successor_addr, addr);
            daemon.read_after_prefix("handed over");
            assert_eq!(finish_session(connect()), generation);
            assert_eq!(finish_session(open_session), generation - 1);
            assert!(daemon.child.wait().unwrap().success());
            daemon = successor;
        }
    });
}
