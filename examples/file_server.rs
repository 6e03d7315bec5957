//! Serves the files under a directory. Its handler starts a task, which replies later.
//!
//! A request is a path and a newline. The reply is `OK SIZE`, a newline and the file's bytes, or
//! `ERROR REASON` and a newline. The arguments are `DIRECTORY [ADDRESS]`.
//!
//! ```text
//! cargo run --example file_server -- .
//! echo README.md | nc -N 127.0.0.1 2021
//! ```

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use handbell::EventLoop;
use handbell::task::spawn_blocking;
use handbell::tcp::{Buffer, Connection, Handler, TcpServer};

const MAX_PATH_BYTES: usize = 4096;

struct FileHandler {
    root: PathBuf,
}

impl Handler for FileHandler {
    fn on_message(&mut self, conn: &Connection, input: &mut Buffer) -> io::Result<()> {
        let Some(end) = input.iter().take(MAX_PATH_BYTES).position(|&byte| byte == b'\n') else {
            if input.len() >= MAX_PATH_BYTES {
                conn.send("ERROR the path is too long\n")?;
                conn.close();
            }
            return Ok(());
        };
        let path = PathBuf::from(OsStr::from_bytes(input.split_to(end + 1).trim_ascii_end()));

        // Later requests and EOF wait until this reply has been sent.
        conn.pause_reading();
        let (conn, root) = (conn.clone(), self.root.clone());
        handbell::spawn(async move {
            match send_reply(&conn, root, path).await {
                Ok(()) => conn.resume_reading(),
                Err(error) => {
                    eprintln!("{}: {error}", conn.peer_addr());
                    conn.abort();
                }
            }
        });
        Ok(())
    }
}

async fn send_reply(conn: &Connection, root: PathBuf, path: PathBuf) -> io::Result<()> {
    match spawn_blocking(move || open_file(&root, &path)).await? {
        Ok((file, size)) => {
            conn.send(format!("OK {size}\n"))?;
            conn.send_file(file, ..size)?;
        }
        Err(error) => conn.send(format!("ERROR {error}\n"))?,
    }
    // This limits each client to one open file.
    conn.drained().await
}

fn open_file(root: &Path, path: &Path) -> io::Result<(File, u64)> {
    // All failures get the same reply, and `..` is rejected, so that a client learns nothing about
    // paths outside `root`.
    let is_descendant =
        path.components().all(|c| matches!(c, Component::Normal(_) | Component::CurDir));
    let found = is_descendant.then(|| fs::canonicalize(root.join(path)).ok()).flatten();
    let found = found.filter(|path| path.starts_with(root) && path.is_file());
    let file = File::open(found.ok_or(io::Error::new(ErrorKind::NotFound, "no such file"))?)?;
    let size = file.metadata()?.len();
    // The reply begins with the size, and files in /proc and /sys report a nominal one.
    let last = size.saturating_sub(1);
    if file.read_at(&mut [0; 2], last)? as u64 != size - last && file.metadata()?.len() == size {
        return Err(io::Error::other("the size of the file is unknown"));
    }
    Ok((file, size))
}

fn main() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(1);
    let dir = args.next().context("usage: file_server DIRECTORY [ADDRESS]")?;
    let root = fs::canonicalize(&dir).with_context(|| format!("cannot serve {dir}"))?;
    anyhow::ensure!(root.is_dir(), "cannot serve {dir}: it is not a directory");
    let addr = args.next().unwrap_or("127.0.0.1:2021".into());

    let event_loop = EventLoop::new()?;
    let server = TcpServer::bind(addr)?
        .idle_timeout(Duration::from_secs(60))
        .serve(move || FileHandler { root: root.clone() })?;
    println!("listening on {}", server.local_addr());
    Ok(event_loop.run()?)
}
