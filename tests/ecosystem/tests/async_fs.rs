//! File I/O with async-fs, which shares its thread pool with `spawn_blocking`.

use std::io::ErrorKind;
use std::path::Path;

use futures::future::try_join;
use futures::{AsyncWriteExt, TryStreamExt};

use crate::support::{MIB, Result, create_tcp_pair, generate_pattern, run_test};

#[test]
fn file_is_copied_through_a_socket_to_another_file() -> Result {
    run_test(async |_| {
        let dir =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("files-{}", std::process::id()));
        async_fs::create_dir_all(&dir).await?;
        async_fs::write(dir.join("from"), generate_pattern(9, 4 * MIB)).await?;

        let (mut client_io, server_io) = create_tcp_pair().await?;
        let from = async_fs::File::open(dir.join("from")).await?;
        let mut to = async_fs::File::create(dir.join("to")).await?;
        let send = async move { futures::io::copy(from, &mut client_io).await };
        try_join(send, futures::io::copy(server_io, &mut to)).await?;
        to.close().await?;

        assert!(async_fs::read(dir.join("to")).await? == generate_pattern(9, 4 * MIB));
        assert_eq!(async_fs::read_dir(&dir).await?.try_collect::<Vec<_>>().await?.len(), 2);
        async_fs::remove_dir_all(&dir).await?;
        assert_eq!(async_fs::metadata(&dir).await.unwrap_err().kind(), ErrorKind::NotFound);
        Ok(())
    })
}
