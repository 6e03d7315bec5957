//! libcurl's multi-socket interface, through the `fetch` example's glue.

#[path = "../examples/fetch/client.rs"]
mod client;
#[path = "../examples/fetch/glue.rs"]
mod glue;

use std::cell::RefCell;
use std::io::{self, Cursor, Read};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{BorrowedFd, RawFd};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use client::Client;
use curl::easy::{Easy, List};
use futures::channel::mpsc;
use futures::future::{Either, select, try_join_all};
use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, StreamExt};
use handbell::EventLoop;
use handbell::net::{TcpListener, TcpStream};
use rustix::net::{AddressFamily, SocketType};

use crate::common::run_in_subprocess;
use crate::support::{MIB, Result, generate_pattern, run_test};

/// Starts a server that calls `respond` with each request's numeric path and its connection.
fn start_server(
    respond: impl AsyncFn(u8, &mut BufReader<TcpStream>) -> io::Result<()> + 'static,
) -> Result<SocketAddr> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    // With a small window, an upload blocks on a full buffer many times.
    rustix::net::sockopt::set_socket_recv_buffer_size(&listener, 128 << 10)?;
    let addr = listener.local_addr()?;
    handbell::spawn(async move {
        let serve_one = async |stream: io::Result<TcpStream>| {
            let mut stream = BufReader::new(stream?);
            let mut head = String::new();
            while stream.read_line(&mut head).await? > 2 {}
            let path = head.split([' ', '/']).nth(2).expect("the request has no path");
            respond(path.parse().expect("the path is not a number"), &mut stream).await
        };
        listener
            .incoming()
            .for_each_concurrent(None, async |stream| serve_one(stream).await.unwrap())
            .await;
    });
    Ok(addr)
}

fn format_ok_header(len: usize) -> Vec<u8> {
    format!("HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {len}\r\n\r\n").into()
}

async fn send_response(stream: &mut BufReader<TcpStream>, body: &[u8]) -> io::Result<()> {
    stream.write_all(&format_ok_header(body.len())).await?;
    stream.write_all(body).await
}

fn create_request(addr: SocketAddr, path: u8) -> Result<Easy> {
    let mut easy = Easy::new();
    easy.url(&format!("http://{addr}/{path}"))?;
    easy.noproxy("*")?;
    Ok(easy)
}

async fn fetch_body(client: &Client, mut easy: Easy) -> Result<Vec<u8>> {
    let body = Arc::new(Mutex::new(Vec::new()));
    let sink = Arc::clone(&body);
    easy.write_function(move |data| {
        sink.lock().unwrap().extend_from_slice(data);
        Ok(data.len())
    })?;
    assert_eq!(client.perform(easy).await?.response_code()?, 200);
    Ok(std::mem::take(&mut body.lock().unwrap()))
}

/// Returns the fds that libcurl has registered. They are the only channels with callbacks.
fn list_curl_fds() -> Vec<RawFd> {
    let channels = EventLoop::with_current(EventLoop::dump).channels;
    channels.iter().filter(|channel| channel.watched).map(|channel| channel.fd).collect()
}

/// Returns libcurl's fd for the other end of `stream`.
fn find_peer_fd(stream: &TcpStream) -> io::Result<RawFd> {
    let peer = Ok(stream.peer_addr()?.into());
    // SAFETY: a watched fd is open, and libcurl does not run during this call.
    let is_peer = |&fd: &_| rustix::net::getsockname(unsafe { BorrowedFd::borrow_raw(fd) }) == peer;
    Ok(list_curl_fds().into_iter().find(is_peer).expect("libcurl has not registered the fd"))
}

#[test]
fn six_concurrent_downloads_arrive_intact() -> Result {
    run_test(async |_| {
        // No response is sent until all six requests have arrived.
        let barrier = tokio::sync::Barrier::new(6);
        let addr = start_server(async move |n, stream| {
            if barrier.wait().await.is_leader() {
                assert!(list_curl_fds().len() >= 6);
            }
            send_response(stream, &generate_pattern(n, 8 * MIB)).await
        })?;
        let client = Client::new()?;
        let download = async |n| fetch_body(&client, create_request(addr, n)?).await;
        for (n, body) in (0..).zip(try_join_all((0..6).map(download)).await?) {
            assert!(body == generate_pattern(n, 8 * MIB), "download {n} differs");
        }
        drop(client);
        assert_eq!(list_curl_fds().len(), 0);
        Ok(())
    })
}

#[test]
fn six_concurrent_uploads_arrive_intact() -> Result {
    run_test(async |_| {
        let barrier = tokio::sync::Barrier::new(6);
        let addr = start_server(async move |n, stream| {
            barrier.wait().await;
            let mut body = vec![0; 4 * MIB];
            stream.read_exact(&mut body).await?;
            send_response(
                stream,
                if body == generate_pattern(n, 4 * MIB) { b"intact" } else { b"differs" },
            )
            .await
        })?;
        let client = Client::new()?;
        let upload = async |n| {
            let (mut easy, mut headers) = (create_request(addr, n)?, List::new());
            headers.append("Expect:")?;
            easy.http_headers(headers)?;
            easy.upload(true)?;
            easy.in_filesize(4 * MIB as u64)?;
            let mut source = Cursor::new(generate_pattern(n, 4 * MIB));
            easy.read_function(move |buf| Ok(source.read(buf).unwrap()))?;
            fetch_body(&client, easy).await
        };
        assert_eq!(try_join_all((0..6).map(upload)).await?, [b"intact"; 6]);
        Ok(())
    })
}

#[test]
fn redirects_that_close_the_connection_reuse_its_fd_number() {
    // In a subprocess, no other test can take the fd number between the close and the open.
    run_in_subprocess(|| {
        run_test(async |_| {
            let fds = Rc::new(RefCell::new(Vec::new()));
            let recorded_fds = Rc::clone(&fds);
            let addr = start_server(async move |n, stream| {
                recorded_fds.borrow_mut().push(find_peer_fd(stream.get_ref())?);
                let Some(next) = n.checked_sub(1) else { return send_response(stream, b"arrived").await };
                let head = format!("HTTP/1.1 302 Found\r\nLocation: /{next}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
                stream.write_all(head.as_bytes()).await
            })?;
            let (client, mut easy) = (Client::new()?, create_request(addr, 20)?);
            easy.follow_location(true)?;
            assert_eq!(fetch_body(&client, easy).await?, b"arrived");
            let fds = fds.take();
            assert_eq!(fds.len(), 21);
            assert!(fds.windows(2).any(|pair| pair[0] == pair[1]), "no fd was reused: {fds:?}");
            drop(client);
            assert_eq!(list_curl_fds().len(), 0);
            Ok(())
        })
        .unwrap();
    });
}

#[test]
fn dropped_transfer_closes_its_connection_and_leaves_the_client_usable() -> Result {
    run_test(async |_| {
        let (eof_sender, mut eof_receiver) = mpsc::unbounded();
        let addr = start_server(async move |n, stream| {
            if n == 1 {
                return send_response(stream, b"whole").await;
            }
            let fd = find_peer_fd(stream.get_ref())?;
            stream.write_all(&format_ok_header(2 * MIB)).await?;
            stream.write_all(&generate_pattern(0, MIB)).await?;
            eof_sender.unbounded_send((fd, stream.read(&mut [0]).await?)).unwrap();
            Ok(())
        })?;
        let (client, mut easy) = (Client::new()?, create_request(addr, 0)?);
        let (progress, chunks) = mpsc::unbounded();
        let mut received = 0;
        easy.write_function(move |data| {
            received += data.len();
            progress.unbounded_send(received).unwrap();
            Ok(data.len())
        })?;
        let half_received = Box::pin(chunks.any(async |received| received == MIB));
        let Either::Right((true, transfer)) =
            select(Box::pin(client.perform(easy)), half_received).await
        else {
            panic!("the transfer ended early");
        };
        drop(transfer);
        let (fd, read) = eof_receiver.next().await.unwrap();
        assert_eq!(read, 0);
        assert!(!list_curl_fds().contains(&fd));
        assert_eq!(fetch_body(&client, create_request(addr, 1)?).await?, b"whole");
        Ok(())
    })
}

#[test]
fn refused_connection_is_an_error() -> Result {
    run_test(async |_| {
        // Bound but not listening: the port stays reserved and refuses connections.
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None)?;
        rustix::net::bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, 0)))?;
        let addr = rustix::net::getsockname(&socket)?.try_into()?;
        let client = Client::new()?;
        let error = client.perform(create_request(addr, 0)?).await.unwrap_err();
        assert!(error.downcast::<curl::Error>()?.is_couldnt_connect());
        drop(client);
        assert_eq!(list_curl_fds().len(), 0);
        Ok(())
    })
}

#[test]
fn request_to_an_unresponsive_server_times_out() -> Result {
    run_test(async |_| {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let mut easy = create_request(listener.local_addr()?, 0)?;
        easy.timeout(Duration::from_millis(30))?;
        let error = Client::new()?.perform(easy).await.unwrap_err();
        assert!(error.downcast::<curl::Error>()?.is_operation_timedout());
        Ok(())
    })
}
