//! Resolving and connecting.

use std::error::Error;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use handbell::net::{BindOptions, ConnectOptions, TcpListener, TcpStream, lookup_host};

use crate::common::{count_open_fds, count_threads, run_in_subprocess};
use crate::{assert_waits, bind_refusing_addr, exhaust_fds, run};

/// Returns an address that drops SYNs because its backlog is full, and the sockets that keep it so.
#[cfg(target_os = "linux")]
async fn bind_unresponsive() -> io::Result<(SocketAddr, impl Sized)> {
    let listener = TcpListener::bind_with("127.0.0.1:0", BindOptions::new().backlog(0))?;
    let addr = listener.local_addr()?;
    let filler = TcpStream::connect(addr).await?;
    // The connection enters the accept queue shortly after `connect` completes.
    rustix::event::poll(
        &mut [rustix::event::PollFd::new(&listener, rustix::event::PollFlags::IN)],
        None,
    )?;
    Ok((addr, (listener, filler)))
}

#[test]
#[cfg(target_os = "linux")]
fn every_form_of_literal_address_connects_without_a_thread() {
    run_in_subprocess(|| {
        handbell::block_on(async {
            let before = count_threads();
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let addr = listener.local_addr()?;
            let (ip, port, text) = (Ipv4Addr::LOCALHOST, addr.port(), addr.to_string());
            let streams = [
                TcpStream::connect(addr).await?,
                TcpStream::connect(SocketAddrV4::new(ip, port)).await?,
                TcpStream::connect(&[addr][..]).await?,
                TcpStream::connect((ip, port)).await?,
                TcpStream::connect((IpAddr::V4(ip), port)).await?,
                TcpStream::connect(("127.0.0.1", port)).await?,
                TcpStream::connect((ip.to_string(), port)).await?,
                TcpStream::connect(text.as_str()).await?,
                TcpStream::connect(&text).await?,
                TcpStream::connect(text).await?,
            ];
            assert!(streams.iter().all(|stream| stream.peer_addr().unwrap() == addr));
            assert_eq!(count_threads(), before);
            io::Result::Ok(())
        })
        .unwrap();
    });
}

#[test]
fn host_name_is_resolved() {
    run(async {
        let listener = TcpListener::bind("localhost:0")?;
        let addr = listener.local_addr()?;
        assert_eq!(TcpStream::connect(("localhost", addr.port())).await?.peer_addr()?, addr);
        assert_eq!(
            TcpStream::connect(format!("localhost:{}", addr.port())).await?.peer_addr()?,
            addr
        );
        Ok(())
    });
}

#[test]
fn error_names_an_invalid_address() {
    run(async {
        // A name with an empty label cannot be encoded in a DNS query, so none is sent.
        for (addr, kind) in [
            ("localhost", ErrorKind::InvalidInput),
            ("localhost:http0", ErrorKind::InvalidInput),
            ("no..name:80", ErrorKind::NotFound),
        ] {
            let error = TcpStream::connect(addr).await.unwrap_err();
            assert_eq!(error.kind(), kind, "{error}");
            assert!(error.to_string().contains(addr), "{error}");
        }
        let empty: &[SocketAddr] = &[];
        assert_eq!(TcpStream::connect(empty).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

#[test]
fn connection_refused_error_names_each_address() {
    run(async {
        let ((first, _socket), (second, _second_socket)) =
            (bind_refusing_addr(), bind_refusing_addr());
        for addrs in [&[first][..], &[first, second]] {
            let error = TcpStream::connect(addrs).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
            assert!(
                addrs.iter().all(|addr| error.to_string().contains(&addr.to_string())),
                "{error}"
            );
        }
        let error = TcpStream::connect(first).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused);
        assert!(error.to_string().contains(&first.to_string()), "{error}");
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn refusing_and_unresponsive_addresses_are_skipped() {
    run(async {
        let ((refusing, _socket), (unresponsive, _second_socket)) =
            (bind_refusing_addr(), bind_unresponsive().await?);
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let reachable = listener.local_addr()?;
        assert_eq!(
            TcpStream::connect(&[refusing, unresponsive, reachable][..]).await?.peer_addr()?,
            reachable
        );
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn dropping_a_connect_closes_its_socket() {
    run_in_subprocess(|| {
        run(async {
            let (unresponsive, _socket) = bind_unresponsive().await?;
            let before = count_open_fds();
            assert_waits(TcpStream::connect(unresponsive)).await;
            assert_waits(TcpStream::connect(&[unresponsive, unresponsive][..])).await;
            assert_eq!(count_open_fds(), before);
            Ok(())
        });
    });
}

/// Returns the first OS error code in the `source` chain of `error`.
fn find_os_code(error: &io::Error) -> Option<i32> {
    std::iter::successors(error.source(), |&error| error.source())
        .find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error())
}

#[test]
fn errors_with_context_keep_the_os_error_as_their_source() {
    run_in_subprocess(|| {
        run(async {
            let listener = TcpListener::bind("127.0.0.1:0")?;
            let (addr, (refusing, _socket)) = (listener.local_addr()?, bind_refusing_addr());
            let directory = crate::TempDir::new("source");
            let missing_path = directory.0.join("missing");
            let mut missing_program = std::process::Command::new(&missing_path);
            let mut cases = vec![
                (TcpListener::bind(addr).unwrap_err(), libc::EADDRINUSE),
                (TcpStream::connect(&[refusing; 2][..]).await.unwrap_err(), libc::ECONNREFUSED),
                (
                    handbell::net::UnixStream::connect(&missing_path).await.unwrap_err(),
                    libc::ENOENT,
                ),
                (handbell::process::spawn(&mut missing_program).unwrap_err(), libc::ENOENT),
            ];
            let filler_fds = exhaust_fds();
            cases.push((TcpStream::connect(addr).await.unwrap_err(), libc::EMFILE));
            drop(filler_fds);
            for (error, code) in cases {
                assert_eq!(find_os_code(&error), Some(code), "{error}");
                assert_eq!(error.kind(), io::Error::from_raw_os_error(code).kind());
            }
            Ok(())
        });
    });
}

#[test]
fn lookup_host_resolves_names_and_literals() {
    run(async {
        let addrs = Vec::from_iter(lookup_host("localhost:80").await?);
        assert!(addrs.contains(&([127, 0, 0, 1], 80).into()), "{addrs:?}");
        assert!(lookup_host(("::1", 7)).await?.eq(["[::1]:7".parse().unwrap()]));
        assert_eq!(lookup_host("localhost").await.unwrap_err().kind(), ErrorKind::InvalidInput);
        Ok(())
    });
}

/// Replaces the C library's function in this test binary. It simulates resolver errors for the
/// names below, and delegates all others.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[unsafe(no_mangle)]
unsafe extern "C" fn getaddrinfo(
    node: *const libc::c_char,
    service: *const libc::c_char,
    hints: *const libc::addrinfo,
    result: *mut *mut libc::addrinfo,
) -> libc::c_int {
    type GetAddrInfo = unsafe extern "C" fn(
        *const libc::c_char,
        *const libc::c_char,
        *const libc::addrinfo,
        *mut *mut libc::addrinfo,
    ) -> libc::c_int;
    // SAFETY: std passes a C string as `node`, and the next definition has the same signature.
    unsafe {
        match std::ffi::CStr::from_ptr(node).to_bytes() {
            b"servfail..invalid" => libc::EAI_AGAIN,
            b"nxdomain..invalid" => libc::EAI_NONAME,
            _ => {
                let symbol = libc::dlsym(libc::RTLD_NEXT, c"getaddrinfo".as_ptr());
                let next = std::mem::transmute::<*mut libc::c_void, GetAddrInfo>(symbol);
                next(node, service, hints, result)
            }
        }
    }
}

#[test]
#[cfg(all(target_os = "linux", target_env = "gnu"))]
fn temporary_resolver_failure_is_not_reported_as_not_found() {
    run(async {
        for (host, kind) in [
            ("servfail..invalid:80", ErrorKind::ResourceBusy),
            ("nxdomain..invalid:80", ErrorKind::NotFound),
        ] {
            assert_eq!(lookup_host(host).await.unwrap_err().kind(), kind);
            assert_eq!(TcpStream::connect(host).await.unwrap_err().kind(), kind);
            assert_eq!(TcpListener::bind(host).unwrap_err().kind(), kind);
        }
        Ok(())
    });
}

#[test]
#[cfg(target_os = "linux")]
fn connect_with_binds_the_source_address_and_applies_options() {
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let (source_ip, idle) = (Ipv4Addr::new(127, 0, 0, 2), std::time::Duration::from_secs(7));
        let options = ConnectOptions::new()
            .local_addr((source_ip, 0))
            .nodelay(true)
            .keepalive(Some(idle))
            .recv_buffer_size(20_000)
            .send_buffer_size(30_000);
        let addrs = ["[::1]:1".parse().unwrap(), listener.local_addr()?];
        let stream = TcpStream::connect_with(&addrs[..], options).await?;
        assert_eq!(listener.accept().await?.1.ip(), source_ip);
        assert_eq!((stream.nodelay()?, stream.keepalive()?), (true, Some(idle)));
        // Linux doubles the requested sizes.
        assert_eq!((stream.recv_buffer_size()?, stream.send_buffer_size()?), (40_000, 60_000));

        let error = TcpStream::connect_with(addrs[0], options).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains("127.0.0.2:0"), "{error}");
        Ok(())
    });
}

#[test]
fn connect_with_shares_a_listening_port_only_with_reuse_port() {
    run(async {
        let server = TcpListener::bind("127.0.0.1:0")?;
        let local = TcpListener::bind_with("127.0.0.1:0", BindOptions::new().reuse_port(true))?;
        let (server_addr, local_addr) = (server.local_addr()?, local.local_addr()?);
        let options = ConnectOptions::new().local_addr(local_addr);
        let error = TcpStream::connect_with(server_addr, options).await.unwrap_err();
        assert_eq!(find_os_code(&error), Some(libc::EADDRINUSE));
        assert!(error.to_string().contains(&local_addr.to_string()), "{error}");
        let _stream = TcpStream::connect_with(server_addr, options.reuse_port(true)).await?;
        assert_eq!(server.accept().await?.1, local_addr);
        Ok(())
    });
}
