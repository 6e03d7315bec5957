//! Drives a C library through its raw fds: libcurl downloads URLs concurrently on one thread.
//! To fetch from the HTTP example:
//!
//! ```text
//! cargo run -p handbell-ecosystem --example http_server
//! cargo run -p handbell-ecosystem --example fetch -- http://127.0.0.1:8080/hello/you
//! ```
//!
//! `glue.rs` holds the whole integration with the loop. This build of libcurl has no TLS.

mod client;
mod glue;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::{env, io};

use client::Client;
use curl::easy::Easy;
use futures::StreamExt;
use futures::stream::FuturesUnordered;

fn main() -> io::Result<ExitCode> {
    if env::args().len() < 2 {
        eprintln!("usage: fetch URL...");
        return Ok(ExitCode::FAILURE);
    }
    handbell::block_on(async {
        let client = Client::new()?;
        let mut downloads: FuturesUnordered<_> =
            env::args().skip(1).map(async |url| (download(&client, &url).await, url)).collect();

        let mut code = ExitCode::SUCCESS;
        while let Some((result, url)) = downloads.next().await {
            match result {
                Ok((status, bytes)) => println!("{url}: status {status}, {bytes} bytes"),
                Err(error) => {
                    eprintln!("{url}: {error}");
                    code = ExitCode::FAILURE;
                }
            }
        }
        Ok(code)
    })
}

/// Returns the HTTP status and the body length in bytes.
async fn download(client: &Client, url: &str) -> io::Result<(u32, usize)> {
    let mut easy = Easy::new();
    easy.url(url)?;
    easy.follow_location(true)?;
    let bytes = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&bytes);
    easy.write_function(move |data| {
        counter.fetch_add(data.len(), Relaxed);
        Ok(data.len())
    })?;
    let easy = client.perform(easy).await?;
    Ok((easy.response_code()?, bytes.load(Relaxed)))
}
