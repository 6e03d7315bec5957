//! The Redis protocol: the `kv` example under redis-benchmark, and the redis crate as a client.

use std::{
    env,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    process::Command,
};

use async_compat::Compat;
use redis::{AsyncCommands, aio::MultiplexedConnection};

use super::{Server, process::require_program};
use crate::{
    measure::{Sample, SampleLength, divide_nanos, get_sample_length, measure_cpu},
    runtime::{Runtime, handbell::Handbell},
};

pub fn require_redis() -> Result<(), String> {
    require_program("redis-server")
}

fn get_kv_path() -> PathBuf {
    env::current_exe().unwrap().with_file_name("kv")
}

/// Checks for the Redis programs and the `kv` binary. `cargo run` builds only the binary that it
/// runs, so under Cargo this builds `kv` first.
pub fn prepare_kv() -> Result<(), String> {
    require_redis()?;
    require_program("redis-benchmark")?;
    if let Some(cargo) = env::var_os("CARGO") {
        let status = Command::new(cargo)
            .args(["build", "--quiet", "--release", "--bin", "kv", "--manifest-path"])
            .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("Cargo.toml"))
            .status();
        if !status.is_ok_and(|status| status.success()) {
            return Err("`cargo build --bin kv` failed".into());
        }
    }
    let path = get_kv_path();
    if path.exists() { Ok(()) } else { Err(format!("{path:?} does not exist")) }
}

pub fn start_kv() -> Server {
    Server::start_program(|address| {
        let mut command = Command::new(get_kv_path());
        command.arg(address.to_string());
        command
    })
}

pub fn start_redis() -> Server {
    Server::start_program(|address| {
        let mut command = Command::new("redis-server");
        command.args(["--bind", &address.ip().to_string(), "--port", &address.port().to_string()]);
        command.args(["--save", "", "--appendonly", "no"]);
        command
    })
}

/// Measures the server's CPU time per request, half `SET` and half `GET`.
pub fn measure_server(server: Server, pipeline_depth: u64) -> Sample {
    let batch_count = match get_sample_length() {
        SampleLength::Time(duration) => 100 * duration.as_millis() as u64,
        SampleLength::Iterations(count) => count,
    };
    let requests_per_command = batch_count * pipeline_depth;
    let (host, port) = server.address.split_once(':').unwrap();
    let cpu_start = server.read_cpu_time();
    let output = Command::new("redis-benchmark")
        .args(["-h", host, "-p", port, "-t", "set,get", "--csv"])
        .args(["-n", &requests_per_command.to_string(), "-P", &pipeline_depth.to_string()])
        .output()
        .unwrap();
    let cpu_time = server.read_cpu_time() - cpu_start;
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    verify_stored_value(&server);
    Sample::new(divide_nanos(cpu_time, 2 * requests_per_command))
}

fn verify_stored_value(server: &Server) {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.write_all(b"*2\r\n$3\r\nGET\r\n$16\r\nkey:__rand_int__\r\n").unwrap();
    let mut header = [0; 4];
    stream.read_exact(&mut header).unwrap();
    assert_eq!(&header, b"$3\r\n", "expected the 3-byte value that redis-benchmark stores");
}

/// Measures the client's CPU time per `GET`, with `task_count` tasks on one connection.
pub fn measure_client<R: Runtime>(task_count: u64) -> Sample {
    let server = start_redis();
    let address = server.address.clone();
    R::run_in_task(async move {
        let connection = connect_client(address).await;
        measure_gets::<R, _>(task_count, |count| run_gets(connection.clone(), count)).await
    })
}

/// [`measure_client`] on handbell, with tokio running on async-compat's background thread.
pub fn measure_compat_client(task_count: u64) -> Sample {
    let server = start_redis();
    let address = server.address.clone();
    <Handbell>::run_in_task(async move {
        let connection = Compat::new(connect_client(address)).await;
        let run_task = |count| Compat::new(run_gets(connection.clone(), count));
        measure_gets::<Handbell, _>(task_count, run_task).await
    })
}

async fn measure_gets<R: Runtime, F>(task_count: u64, run_task: impl Fn(u64) -> F) -> Sample
where
    F: Future<Output = ()> + 'static,
{
    measure_cpu(task_count, async |count| {
        for task in (0..task_count).map(|_| R::spawn(run_task(count))).collect::<Vec<_>>() {
            R::unwrap_output(task.await);
        }
    })
    .await
}

async fn connect_client(address: String) -> MultiplexedConnection {
    let client = redis::Client::open(format!("redis://{address}")).unwrap();
    let mut connection = client.get_multiplexed_async_connection().await.unwrap();
    connection.set::<_, _, ()>("key", 42).await.unwrap();
    connection
}

async fn run_gets(mut connection: MultiplexedConnection, count: u64) {
    for _ in 0..count {
        assert_eq!(connection.get::<_, u64>("key").await.unwrap(), 42);
    }
}
