//! The example programs, run against plain `std::net` peers.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};

use crate::common::{ChildProcess, build_example};
use crate::support::{Duration, SocketAddr, generate_pattern};

/// Sends `request`, half-closes, and returns the whole reply.
fn send_request(addr: SocketAddr, request: impl AsRef<[u8]>) -> Vec<u8> {
    let (mut peer, mut reply) = (TcpStream::connect(addr).unwrap(), Vec::new());
    peer.write_all(request.as_ref()).unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    peer.read_to_end(&mut reply).unwrap();
    reply
}

fn send_text_request(addr: SocketAddr, request: impl AsRef<[u8]>) -> String {
    String::from_utf8(send_request(addr, request)).unwrap().replace("\r\n", " ")
}

#[test]
fn echo_serves_until_it_is_interrupted() {
    let (mut server, addr) =
        ChildProcess::spawn_server(build_example("echo").args(["127.0.0.1:0", "2"]));
    assert_eq!(send_request(addr, "ping"), b"ping");
    kill_process(Pid::from_child(&server.child), Signal::INT).unwrap();
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn chat_relays_frames_and_its_client_reconnects() {
    let (mut server, addr) =
        ChildProcess::spawn_server(build_example("chat").args(["server", "127.0.0.1:0"]));
    let mut client = ChildProcess::spawn(build_example("chat").args(["client", &addr.to_string()]));
    assert!(server.read_line().ends_with("has joined"));
    assert_eq!(send_request(addr, b"\0\0\0\x04ping\xff\xff\xff\xff"), b"\0\0\0\x04ping");
    assert_eq!(client.read_line(), "ping");

    // A mock server, which closes the first connection.
    let mock_server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = ChildProcess::spawn(
        build_example("chat").args(["client", &mock_server.local_addr().unwrap().to_string()]),
    );
    drop(mock_server.accept().unwrap());
    let (mut second, mut delivered) = (mock_server.accept().unwrap().0, Vec::new());
    client.child.stdin.take().unwrap().write_all(b"pong\n").unwrap();
    second.read_to_end(&mut delivered).unwrap();
    assert_eq!(delivered, b"\0\0\0\x04pong");
    drop(second);
    assert!(client.child.wait().unwrap().success());
}

#[test]
fn file_server_answers_in_order_and_stays_inside_its_directory() {
    let dir = std::env::temp_dir().join(format!("handbell-{}-files", std::process::id()));
    let (root, large) = (dir.join("root"), generate_pattern(10 << 20));
    fs::create_dir_all(&root).unwrap();
    fs::write(root.join("large"), &large).unwrap();
    fs::write(root.join("small"), "ping").unwrap();
    fs::write(dir.join("outside"), "private").unwrap();
    std::os::unix::fs::symlink("../outside", root.join("link")).unwrap();
    let (_server, addr) =
        ChildProcess::spawn_server(build_example("file_server").arg(&root).arg("127.0.0.1:0"));

    assert!(
        send_request(addr, "large\nsmall\r\n")
            == [b"OK 10485760\n", &large[..], b"OK 4\nping"].concat()
    );
    let refused = format!("../outside\nlink\n{}\n.\nmissing\n", dir.join("outside").display());
    assert_eq!(send_text_request(addr, refused), "ERROR no such file\n".repeat(5));
    // A path that leaves the root and returns would reveal which directories exist outside.
    let indirect_paths = format!("../root/small\n{}\n", root.join("small").display());
    assert_eq!(send_text_request(addr, indirect_paths), "ERROR no such file\n".repeat(2));
    assert_eq!(send_text_request(addr, [b'a'; 5000]), "ERROR the path is too long\n");
    fs::remove_dir_all(dir).unwrap();
}

#[test]
#[cfg(target_os = "linux")]
fn file_server_does_not_report_a_generated_file_as_empty() {
    let (_server, addr) = ChildProcess::spawn_server(
        build_example("file_server").args(["/proc/self", "127.0.0.1:0"]),
    );
    assert_eq!(send_text_request(addr, "status\n"), "ERROR the size of the file is unknown\n");
}

#[test]
fn kv_sets_increments_deletes_and_expires() {
    let (_server, addr) = ChildProcess::spawn_server(build_example("kv").arg("127.0.0.1:0"));
    let send_request = |request: &str| send_text_request(addr, request);
    assert_eq!(
        send_request("PING\r\n*3\r\n$3\r\nset\r\n$1\r\na\r\n$3\r\nx\ny\r\nGET a\r\n"),
        "+PONG +OK $3 x\ny "
    );
    assert_eq!(send_request("incr n\nincr n\ndel a n b\nget a\n"), ":1 :2 :2 $-1 ");

    assert_eq!(
        send_request("set kept 1 px 20\nset kept 2\nset long 1 ex 9223372036854775807\n"),
        "+OK +OK +OK "
    );
    // If the server stalls between the two commands, the key expires before `incr`.
    assert!((0..20).any(|_| send_request("set brief 1 px 40\nincr brief\n") == "+OK :2 "));
    while send_request("get brief\n") != "$-1 " {
        thread::sleep(Duration::from_millis(5));
    }
    assert_eq!(send_request("get kept\nget long\n"), "$1 2 $1 1 ");
}

#[test]
fn kv_answers_bad_requests_with_errors() {
    let (_server, addr) = ChildProcess::spawn_server(build_example("kv").arg("127.0.0.1:0"));
    send_request(addr, "set word x\nset most 9223372036854775807\n");
    for wrong in
        ["unknown", "get", "set a b c", "set a b ex 0", "set a b px x", "incr word", "incr most"]
    {
        let reply = send_text_request(addr, format!("{wrong}\nping\n"));
        assert!(reply.starts_with("-ERR ") && reply.ends_with(" +PONG "), "{wrong}: {reply}");
    }
    let oversized = format!("*1\r\n$20000000\r\n{}", "x".repeat(20_000_000));
    let long = "x".repeat(5000);
    for malformed in [
        "*x\r\n",
        "*-1\r\n",
        "*99999999999999999999\r\n",
        "*1\r\n:1\r\n",
        "*1\r\n$1\r\nabc",
        &oversized,
        &format!("*1\r\n${:0>4000}\r\nPING\r\n", 4),
        &long,
    ] {
        let reply = send_text_request(addr, format!("ping\n{malformed}"));
        assert!(reply.starts_with("+PONG -ERR Protocol error: "), "{reply}");
    }
}

#[test]
fn kv_serves_a_pipeline_whose_replies_are_larger_than_the_output_limit() {
    let (_server, addr) = ChildProcess::spawn_server(build_example("kv").arg("127.0.0.1:0"));
    let value = format!("$1000000\r\n{}\r\n", "x".repeat(1_000_000));
    let request = format!("*3\r\n$3\r\nset\r\n$1\r\na\r\n{value}{}", "get a\n".repeat(100));
    assert!(send_request(addr, request) == format!("+OK\r\n{}", value.repeat(100)).as_bytes());
}

#[test]
fn kv_expires_a_key_in_the_middle_of_a_pipeline() {
    let (_server, addr) = ChildProcess::spawn_server(build_example("kv").arg("127.0.0.1:0"));
    // These fit in one read, so no timer can fire between them.
    let slow_commands = format!("del{}\n", " x".repeat(2000)).repeat(15);
    let reply = send_text_request(addr, format!("set k v px 1\n{slow_commands}get k\n"));
    assert!(reply.ends_with(":0 $-1 "), "{reply}");
}
