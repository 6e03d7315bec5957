//! Runs this package's examples as programs.

use crate::common::{build_example, start_watchdog};
use crate::support::Result;

#[test]
fn wss_echo_prints_each_echoed_message() -> Result {
    let mut command = build_example("wss_echo");
    let _watchdog = start_watchdog();
    let output = command.args(["ping", "pong"]).output()?;
    assert!(output.status.success(), "{output:?}");
    assert_eq!(output.stdout, b"received ping\nreceived pong\n");
    Ok(())
}

#[test]
fn http_server_serves_fetch_and_finishes_a_request_after_ctrl_c() -> Result {
    use std::process::Stdio;

    use futures::io::BufReader;
    use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
    use handbell::net::TcpStream;
    use handbell::process;
    use handbell::signal::Signal;

    let [mut server, mut second, mut fetch] =
        ["http_server", "http_server", "fetch"].map(build_example);
    crate::support::run_test(async |_| {
        let mut server =
            process::spawn(server.arg("127.0.0.1:0").stdout(Stdio::piped()))?.kill_on_drop(true);
        let mut line = String::new();
        BufReader::new(server.stdout.take().unwrap()).read_line(&mut line).await?;
        let addr = line.trim().strip_prefix("listening on ").ok_or("the server did not start")?;

        let second_output = process::output(second.arg(addr)).await?;
        assert!(String::from_utf8(second_output.stderr)?.contains(&format!("cannot bind {addr}")));

        let urls = ["hello/you", "missing"].map(|path| format!("http://{addr}/{path}"));
        let output = process::output(fetch.args(&urls).env("no_proxy", "*")).await?;
        assert!(output.status.success(), "{output:?}");
        let stdout = String::from_utf8(output.stdout)?;
        assert!(stdout.contains("/hello/you: status 200, 12 bytes\n"), "{stdout}");
        assert!(stdout.contains("/missing: status 404, 0 bytes\n"), "{stdout}");

        // hyper starts a pipelined request in the same poll that sends the previous response.
        let mut stream = TcpStream::connect(addr).await?;
        stream.write_all(b"GET / HTTP/1.1\r\n\r\nGET /sleep/100 HTTP/1.1\r\n\r\n").await?;
        stream.peek(&mut [0]).await?;
        server.signal(Signal::INT)?;
        let mut replies = String::new();
        stream.read_to_string(&mut replies).await?;
        assert_eq!(replies.matches("200 OK").count(), 2, "{replies}");
        drop(stream);
        assert!(server.wait().await?.success());
        Ok(())
    })
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn embed_in_tokio_returns_task_results_to_tokio() {
    let stdout = crate::common::read_stdout(&mut build_example("embed_in_tokio"));
    let replies: Vec<_> = stdout.lines().filter(|line| line.starts_with("tokio")).collect();
    assert_eq!(
        replies,
        ["tokio got 1 squared = 1", "tokio got 2 squared = 4", "tokio got 3 squared = 9"]
    );
    assert!(stdout.contains("handbell timer"), "{stdout}");
}

#[test]
fn quic_echoes_8_mib_without_a_tokio_runtime() {
    let stdout = crate::common::read_stdout(&mut build_example("quic"));
    assert_eq!(stdout, "echoed 8388608 bytes\n");
}
