//! File reads of 4 KiB. The CPU time of the blocking pool is included.

use std::{
    env,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use futures_lite::AsyncReadExt;
use rustix::fs::{Advice, fadvise};

use super::scatter_index;
use crate::{
    measure::{Sample, measure_call, measure_cpu},
    runtime::{Runtime, handbell::Handbell, smol::Smol, tokio::Tokio},
};

const BLOCK_SIZE: usize = 4096;
const BUFFER_SIZE: usize = 256 * 1024;
const LARGE_BLOCK_COUNT: u64 = 256;

/// A temporary file in which every byte of block `n` is `n`.
struct TempFile {
    path: PathBuf,
    file: File,
}

impl TempFile {
    /// Creates the file beside the executable, because `/tmp` may be a tmpfs with no page eviction.
    fn create(block_count: u64) -> Self {
        let name = format!("handbell-bench-{}.tmp", std::process::id());
        let path = env::current_exe().unwrap().with_file_name(name);
        let mut file = File::create(&path).unwrap();
        (0..block_count).for_each(|index| file.write_all(&[index as u8; BLOCK_SIZE]).unwrap());
        Self { path, file }
    }
}

impl Drop for TempFile {
    fn drop(&mut self) {
        fs::remove_file(&self.path).unwrap();
    }
}

fn verify_block(block: &[u8], index: u64) {
    assert_eq!(
        (block.len(), block[0], block[BLOCK_SIZE - 1]),
        (BLOCK_SIZE, index as u8, index as u8)
    );
}

pub fn measure_handbell_by_path(is_cached: bool) -> Sample {
    measure_by_path::<Handbell>(is_cached, async |path| handbell::fs::read(path).await)
}

pub fn measure_tokio_by_path(is_cached: bool) -> Sample {
    measure_by_path::<Tokio>(is_cached, async |path| tokio::fs::read(path).await)
}

pub fn measure_async_fs_by_path(is_cached: bool) -> Sample {
    measure_by_path::<Smol>(is_cached, async |path| async_fs::read(path).await)
}

/// The fewest system calls that read the file: a blocking open, read and close.
pub fn measure_baseline_by_path() -> Sample {
    let (temp, mut block) = (TempFile::create(1), [0; BLOCK_SIZE]);
    measure_call(|| {
        let len = File::open(&temp.path).unwrap().read_at(&mut block, 0).unwrap();
        verify_block(&block[..len], 0);
    })
}

/// Reads a whole file. Unless `is_cached`, the cost includes evicting it from the page cache.
fn measure_by_path<R: Runtime>(
    is_cached: bool,
    read: impl AsyncFn(&Path) -> io::Result<Vec<u8>> + 'static,
) -> Sample {
    let temp = TempFile::create(1);
    if !is_cached {
        // Dirty pages cannot be evicted.
        temp.file.sync_data().unwrap();
    }
    R::run_in_task(measure_cpu(1, async move |iteration_count| {
        let TempFile { path, file } = &temp;
        for _ in 0..iteration_count {
            if !is_cached {
                fadvise(file, 0, None, Advice::DontNeed).unwrap();
            }
            verify_block(&read(path).await.unwrap(), 0);
        }
    }))
}

pub fn measure_handbell_at_offset() -> Sample {
    let temp = TempFile::create(LARGE_BLOCK_COUNT);
    let path = temp.path.clone();
    <Handbell>::run_in_task(async move {
        let (file, mut block) = (handbell::fs::File::open(path).await.unwrap(), [0; BLOCK_SIZE]);
        measure_at_offset(async |index| {
            let len = file.read_at(&mut block, index * BLOCK_SIZE as u64).await.unwrap();
            verify_block(&block[..len], index);
        })
        .await
    })
}

/// tokio and async-fs have no positional read. One blocking job with `pread` is cheaper than their
/// `seek` followed by `read`.
pub fn measure_blocking_at_offset<R: Runtime>() -> Sample {
    let temp = TempFile::create(LARGE_BLOCK_COUNT);
    let file = Arc::new(File::open(&temp.path).unwrap());
    R::run_in_task(measure_at_offset(async move |index| {
        let file = file.clone();
        R::spawn_blocking(move || {
            let mut block = [0; BLOCK_SIZE];
            let len = file.read_at(&mut block, index * BLOCK_SIZE as u64).unwrap();
            verify_block(&block[..len], index);
            index
        })
        .await;
    }))
}

async fn measure_at_offset(mut read_block: impl AsyncFnMut(u64)) -> Sample {
    measure_cpu(1, async |iteration_count| {
        for index in 0..iteration_count {
            read_block(scatter_index(index, 0..LARGE_BLOCK_COUNT)).await;
        }
    })
    .await
}

pub fn measure_handbell_sequential() -> Sample {
    measure_sequential::<Handbell, _>(
        async |path| handbell::fs::File::open(path).await.unwrap(),
        async |file, block| file.read_exact(block).await.unwrap(),
    )
}

pub fn measure_handbell_buffered() -> Sample {
    use futures_lite::io::BufReader;
    use handbell::fs::File;
    measure_sequential::<Handbell, _>(
        async |path| BufReader::with_capacity(BUFFER_SIZE, File::open(path).await.unwrap()),
        async |file, block| file.read_exact(block).await.unwrap(),
    )
}

/// tokio's `File` has no read-ahead, so it is wrapped in a `BufReader`.
pub fn measure_tokio_sequential() -> Sample {
    use tokio::{
        fs::File,
        io::{AsyncReadExt, BufReader},
    };
    measure_sequential::<Tokio, _>(
        async |path| BufReader::with_capacity(BUFFER_SIZE, File::open(path).await.unwrap()),
        async |file, block| _ = file.read_exact(block).await.unwrap(),
    )
}

pub fn measure_async_fs_sequential() -> Sample {
    measure_sequential::<Smol, _>(
        async |path| async_fs::File::open(path).await.unwrap(),
        async |file, block| file.read_exact(block).await.unwrap(),
    )
}

/// Opens a cached file of 1 MiB and reads it block by block.
fn measure_sequential<R: Runtime, F: 'static>(
    open: impl AsyncFn(&Path) -> F + 'static,
    read_exact: impl AsyncFn(&mut F, &mut [u8]) + 'static,
) -> Sample {
    let temp = TempFile::create(LARGE_BLOCK_COUNT);
    let path = temp.path.clone();
    R::run_in_task(measure_cpu(LARGE_BLOCK_COUNT, async move |iteration_count| {
        let mut block = [0; BLOCK_SIZE];
        for _ in 0..iteration_count {
            let mut file = open(&path).await;
            for index in 0..LARGE_BLOCK_COUNT {
                read_exact(&mut file, &mut block).await;
                verify_block(&block, index);
            }
        }
    }))
}
