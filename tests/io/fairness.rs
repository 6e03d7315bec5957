//! Operations that complete immediately, mostly with an error, must still yield in a retry loop.

use std::net::SocketAddr;
use std::process::Command;

use futures::{AsyncReadExt, AsyncWriteExt};
use handbell::net::{TcpStream, UdpSocket, UnixStream};
use handbell::{EventLoopPool, EventLoopThread, process};

use crate::common::run_in_subprocess;
use crate::{bind_refusing_addr, exhaust_fds, run};

const NO_ADDRS: &[SocketAddr] = &[];

async fn assert_yields<T>(name: &str, mut attempt: impl AsyncFnMut() -> T) {
    let other_task = handbell::spawn(async {});
    for _ in 0..200 {
        attempt().await;
    }
    assert!(other_task.is_finished(), "{name} never yields");
}

#[test]
fn connect_at_the_fd_limit_yields() {
    run_in_subprocess(|| {
        run(async {
            let ((addr, _socket), _filler_fds) = (bind_refusing_addr(), exhaust_fds());
            assert_yields("connect", async || TcpStream::connect(addr).await.unwrap_err()).await;
            Ok(())
        });
    });
}

#[test]
fn socket_calls_that_complete_immediately_yield() {
    run(async {
        let (udp, (mut stream, _peer)) = (UdpSocket::bind("127.0.0.1:0")?, UnixStream::pair()?);
        assert_yields("TCP connect", async || TcpStream::connect(NO_ADDRS).await).await;
        assert_yields("UDP connect", async || udp.connect(NO_ADDRS).await).await;
        assert_yields("send_to", async || udp.send_to(b"", NO_ADDRS).await).await;
        assert_yields("an empty read", async || stream.read(&mut []).await).await;
        assert_yields("an empty write", async || stream.write(&[]).await).await;
        Ok(())
    });
}

#[test]
fn waiting_for_a_finished_child_or_thread_yields() {
    run(async {
        let mut child = process::spawn(&mut Command::new("true"))?;
        child.wait().await?;
        assert_yields("wait", async || child.wait().await).await;
        let mut invalid_command = Command::new("\0");
        assert_yields("output", async || process::output(&mut invalid_command).await).await;

        let mut thread = EventLoopThread::spawn("worker", |_| Ok(()))?;
        thread.remote().quit();
        thread.finished().await;
        assert_yields("finished", async || thread.finished().await).await;

        let mut pool = EventLoopPool::builder().threads(1).spawn(|_, _| Ok(()))?;
        pool.next_loop().quit();
        pool.any_finished().await;
        assert_yields("any_finished", async || pool.any_finished().await).await;
        Ok(())
    });
}
