//! An RPC server that computes on a thread pool, and replies in request order. Each frame is a
//! 32-bit big-endian length and a payload. The reply to a request is its bytes, sorted.
//!
//! ```text
//! cargo run --example rpc_server -- 127.0.0.1:7000
//! ```

use std::{env, pin::pin, thread};

use futures::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, TryStreamExt, io::BufReader, stream};
use handbell::net::{TcpListener, TcpStream};
use handbell::task::ThreadPool;

const MAX_FRAME_LEN: u32 = 16 << 20;
const MAX_PIPELINED_REQUESTS: usize = 16;

fn main() -> anyhow::Result<()> {
    let pool = ThreadPool::new(thread::available_parallelism()?.get(), 64)?;
    handbell::block_on(async {
        let listener = TcpListener::bind(env::args().nth(1).unwrap_or("127.0.0.1:7000".into()))?;
        println!("listening on {}", listener.local_addr()?);
        loop {
            let ((stream, peer), pool) = (listener.accept().await?, pool.clone());
            handbell::spawn(async move {
                serve(&stream, &pool).await.unwrap_or_else(|error| eprintln!("{peer}: {error}"));
            });
        }
    })
}

async fn serve(mut stream: &TcpStream, pool: &ThreadPool) -> anyhow::Result<()> {
    let requests = stream::try_unfold(BufReader::new(stream), async |mut reader| {
        anyhow::Ok(read_frame(&mut reader).await?.map(|request| (request, reader)))
    });
    let jobs = requests.map_ok(async |request| Ok(pool.spawn(|| compute_reply(request)).await?));
    // The jobs run concurrently, and `try_buffered` yields their results in order.
    let mut replies = pin!(jobs.try_buffered(MAX_PIPELINED_REQUESTS));
    while let Some(reply) = replies.try_next().await? {
        stream.write_all(&reply).await?;
    }
    Ok(())
}

async fn read_frame(reader: &mut BufReader<&TcpStream>) -> anyhow::Result<Option<Vec<u8>>> {
    let mut header = [0; 4];
    let [_, ..] = reader.fill_buf().await? else { return Ok(None) };
    reader.read_exact(&mut header).await?;
    let len = u32::from_be_bytes(header);
    anyhow::ensure!(len <= MAX_FRAME_LEN, "frame length {len} exceeds {MAX_FRAME_LEN}");
    let mut payload = vec![0; len as usize];
    reader.read_exact(&mut payload).await?;
    Ok(Some(payload))
}

fn compute_reply(mut payload: Vec<u8>) -> Vec<u8> {
    payload.sort_unstable();
    [&(payload.len() as u32).to_be_bytes(), &payload[..]].concat()
}
