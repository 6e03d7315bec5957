//! `EMFILE` at every call that creates an fd.

use std::fs::File;
use std::io;
use std::process::{Command, Stdio};

use futures::{AsyncReadExt, FutureExt};
use handbell::net::{TcpListener, TcpStream, UdpSocket, UnixDatagram, UnixListener, UnixStream};
use handbell::signal::{self, Signal, Signals};
use handbell::tcp::{Buffer, Connection, Connector, Handler, TcpClient, TcpServer};
use handbell::{EventLoop, process};
use handbell::{EventLoopPool, EventLoopThread};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit};

use super::{run_test, wait_until};
use crate::common::{count_open_fds, count_threads, run_in_subprocess};

fn exhaust_fds() -> Vec<File> {
    let limit = Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

/// Calls `create` with 0, 1, 2... free fds until it succeeds, so that each of its fd allocations
/// fails once. Every failure must report `EMFILE` and leak no resource.
async fn check_fd_exhaustion<T>(mut create: impl AsyncFnMut() -> io::Result<T>) -> io::Result<()> {
    let count_resources = || {
        let stats = EventLoop::with_current(EventLoop::stats);
        (count_open_fds(), count_threads(), stats.channels, stats.timers, stats.tasks)
    };
    let before = count_resources();
    for free_fd_count in 0..40 {
        let mut open_files = exhaust_fds();
        open_files.truncate(open_files.len() - free_fd_count);
        let result = create().await.map(drop);
        drop(open_files);
        wait_until(|| count_resources() == before).await;
        match result {
            Err(error) if error.to_string().contains(&Errno::MFILE.to_string()) => {}
            result => {
                return result
                    .inspect(|()| assert_ne!(free_fd_count, 0, "succeeded with no free fd"));
            }
        }
    }
    panic!("failed even with 39 free fds");
}

#[test]
fn tcp_and_udp_sockets_report_emfile() {
    run_in_subprocess(|| {
        run_test(async {
            check_fd_exhaustion(async || TcpListener::bind("127.0.0.1:0")).await?;
            check_fd_exhaustion(async || UdpSocket::bind("127.0.0.1:0")).await?;
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let addr = listener.local_addr()?;
            check_fd_exhaustion(async || TcpStream::connect(addr).await).await?;
            check_fd_exhaustion(async || TcpStream::connect(&[addr, addr][..]).await).await?;
            check_fd_exhaustion(async || listener.accept().await).await
        });
    });
}

#[test]
fn unix_sockets_report_emfile() {
    run_in_subprocess(|| {
        run_test(async {
            check_fd_exhaustion(async || UnixStream::pair()).await?;
            check_fd_exhaustion(async || UnixDatagram::pair()).await?;
            check_fd_exhaustion(async || UnixDatagram::unbound()).await?;
            let path = std::env::temp_dir().join(format!("handbell-{}-fds", std::process::id()));
            check_fd_exhaustion(async || UnixDatagram::bind(&path)).await?;
            std::fs::remove_file(&path)?;
            check_fd_exhaustion(async || UnixListener::bind(&path)).await?;
            std::fs::remove_file(&path)?;
            let listener = UnixListener::bind(&path)?;
            check_fd_exhaustion(async || UnixStream::connect(&path).await).await?;
            check_fd_exhaustion(async || listener.accept().await).await?;
            std::fs::remove_file(&path)
        });
    });
}

#[test]
fn loop_threads_and_pools_report_emfile() {
    run_in_subprocess(|| {
        run_test(async {
            check_fd_exhaustion(async || EventLoopThread::spawn("worker", |_| Ok(()))).await?;
            check_fd_exhaustion(async || EventLoopPool::builder().threads(3).spawn(|_, _| Ok(())))
                .await
        });
    });
}

#[test]
fn signal_watchers_and_standard_streams_report_emfile() {
    run_in_subprocess(|| {
        run_test(async {
            let watch = |event_loop: &EventLoop| {
                Ok(event_loop.unwatch(event_loop.on_signal(Signal::HUP, |_, _| {})?))
            };
            check_fd_exhaustion(async || EventLoop::with_current(watch)).await?;
            check_fd_exhaustion(async || Signals::new([Signal::USR1, Signal::USR2])).await?;
            check_fd_exhaustion(async || {
                let interrupted = std::pin::pin!(signal::ctrl_c());
                match futures::poll!(interrupted) {
                    std::task::Poll::Ready(result) => result,
                    std::task::Poll::Pending => Ok(()),
                }
            })
            .await?;
            // A standard stream needs an fd only to wait.
            let (reader, _writer) = io::pipe()?;
            rustix::stdio::dup2_stdin(reader)?;
            check_fd_exhaustion(async || {
                handbell::io::stdin().read(&mut [0]).now_or_never().transpose()
            })
            .await
        });
    });
}

#[test]
fn child_processes_report_emfile() {
    run_in_subprocess(|| {
        run_test(async {
            check_fd_exhaustion(async || {
                let mut command = Command::new("echo");
                let output = process::output(command.arg("ping").stdin(Stdio::piped())).await?;
                assert_eq!(output.stdout, b"ping\n");
                Ok(())
            })
            .await?;
            assert_eq!(rustix::process::wait(WaitOptions::NOHANG).err(), Some(Errno::CHILD));
            Ok(())
        });
    });
}

#[test]
fn callback_servers_and_clients_report_emfile() {
    struct NoopHandler;

    impl Handler for NoopHandler {
        fn on_message(&mut self, _: &Connection, _: &mut Buffer) -> io::Result<()> {
            Ok(())
        }
    }

    run_in_subprocess(|| {
        run_test(async {
            let bind = || TcpServer::bind("127.0.0.1:0");
            check_fd_exhaustion(async || bind()?.serve(|| NoopHandler)).await?;
            check_fd_exhaustion(async || bind()?.threads(2).serve(|| NoopHandler)).await?;
            check_fd_exhaustion(async || bind()?.threads(2).reuse_port(true).serve(|| NoopHandler))
                .await?;
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let addr = listener.local_addr()?;
            check_fd_exhaustion(async || Connector::new(addr).max_attempts(1).connect().await)
                .await?;
            check_fd_exhaustion(async || {
                let client = TcpClient::builder(addr).max_attempts(1).on_failed_attempt(|_| {});
                client.connect(|| NoopHandler).connected().await
            })
            .await
        });
    });
}
