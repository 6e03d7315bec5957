//! Rows for servers under load from another process.

use super::*;
use crate::{
    measure::Affinity,
    network::{
        LARGE_MESSAGE_SIZE, PIPELINE_DEPTH, SMALL_BUFFER_SIZE, SMALL_MESSAGE_SIZE,
        SUBSCRIBER_COUNT, Server, baseline, bind_tcp, callback, http,
        load::{self, connect_tcp, connect_udp, connect_unix},
        redis, stream, tasks, tls,
    },
    runtime::handbell::Defaults,
};

const HANDBELL_STREAM: &str = "handbell-stream";

pub fn build_rows() -> Vec<Row> {
    let mut rows = vec![
        build_echo_row(1, SMALL_MESSAGE_SIZE),
        build_echo_row(100, SMALL_MESSAGE_SIZE),
        build_echo_row(100, LARGE_MESSAGE_SIZE),
        build_echo_row(5000, LARGE_MESSAGE_SIZE),
        build_pipelined_row(),
        build_ping_pong_row(),
        build_tls_row(SMALL_MESSAGE_SIZE),
        build_tls_row(LARGE_MESSAGE_SIZE),
        build_hyper_row(1),
        build_hyper_row(PIPELINE_DEPTH),
        build_relay_row(),
        build_kv_row(1),
        build_kv_row(16),
        build_redis_client_row(1),
        build_redis_client_row(50),
    ];
    rows.extend(build_idle_memory_rows());
    rows.extend(build_other_echo_rows());
    rows
}

/// Appends `size` to the id and the title of `row`.
fn add_message_size(mut row: Row, size: usize) -> Row {
    let (count, unit) = if size < 1024 { (size, "B") } else { (size / 1024, "KiB") };
    row.id += &format!("/{count}{unit}");
    row.title += &format!(" × {count} {unit}");
    row
}

/// A read buffer that one message does not fill, so that a short read shows the socket is drained.
fn get_buffer_size(message_size: usize) -> usize {
    SMALL_BUFFER_SIZE.max(2 * message_size)
}

/// Adds every TCP echo server to `row`. The async servers allocate `buffer_size` per connection.
fn add_echo_servers(
    row: Row,
    buffer_size: usize,
    measure: impl Fn(Server) -> Sample + Copy + 'static,
) -> Row {
    row.entry(HANDBELL_CALLBACK, move || measure(Server::start(callback::serve_echo::<Defaults>)))
        .entry(HANDBELL_STREAM, move || measure(Server::start(stream::serve_echo)))
        .entries(
            async_entries!(R => measure(Server::start(|| tasks::serve_tcp_echo::<R>(buffer_size)))),
        )
        .entry(Calloop::NAME, move || measure(Server::start(callback::serve_calloop_echo)))
        .entries([create_entry(Libuv::NAME, move || {
            measure(Server::start(|| libuv::serve_echo(bind_tcp())))
        })])
        .entry(BASELINE, move || measure(Server::start(baseline::serve_tcp_echo)))
}

fn build_echo_row(connection_count: usize, size: usize) -> Row {
    let row = add_message_size(create_row("echo", connection_count as u64, "TCP echo, #"), size);
    add_echo_servers(row, get_buffer_size(size), move |server| {
        load::measure_echo(server, connect_tcp, connection_count, size)
    })
}

fn build_pipelined_row() -> Row {
    let measure = |serve: fn()| {
        load::measure_echo(
            Server::start(serve),
            connect_tcp,
            100,
            PIPELINE_DEPTH * SMALL_MESSAGE_SIZE,
        )
    };
    Row::new("pipelined", "16 pipelined requests with one write call per reply, per batch")
        .entry(HANDBELL_CALLBACK, move || measure(callback::serve_pipelined))
        .entry(HANDBELL_STREAM, move || measure(stream::serve_pipelined))
        .entry(Tokio::NAME, move || measure(tasks::serve_pipelined::<Tokio>))
        .entry("tokio+BufWriter", move || measure(tasks::serve_tokio_buffered_pipelined))
        .entry(BASELINE, move || measure(baseline::serve_tcp_echo))
}

fn build_ping_pong_row() -> Row {
    let measure = |serve: fn()| load::measure_ping_pong(Server::start(serve));
    let row = Row::new("ping-pong", "Round-trip time on one connection")
        .unit(Unit::MICROS.with_secondary("CPU ns"));
    add_echo_servers(row, SMALL_BUFFER_SIZE, load::measure_ping_pong)
        .entry(HandbellLoop::<BusyPoll>::NAME, move || measure(callback::serve_echo::<BusyPoll>))
}

fn build_idle_memory_rows() -> [Row; 2] {
    const CONNECTION_COUNT: usize = 8000;
    let measure =
        |serve: fn()| load::measure_idle_memory(Server::start(serve), CONNECTION_COUNT, 1024);
    let create_idle_row = |prefix| {
        create_row(prefix, CONNECTION_COUNT as u64, "Resident memory per idle connection, of #")
            .unit(Unit::BYTES)
    };
    [
        create_idle_row("idle-memory/callback")
            .entry(HANDBELL_CALLBACK, move || measure(callback::serve_echo::<Defaults>))
            .entry(Calloop::NAME, move || measure(callback::serve_calloop_echo))
            .entries([create_entry(Libuv::NAME, move || {
                measure(|| libuv::serve_echo(bind_tcp()))
            })]),
        create_idle_row("idle-memory/async")
            .entry(HANDBELL_STREAM, move || measure(stream::serve_echo))
            .entries(entries!(R in [Tokio] =>
                measure(|| tasks::serve_tcp_echo::<R>(LARGE_MESSAGE_SIZE)))),
    ]
}

fn build_tls_row(size: usize) -> Row {
    let measure = move |server| load::measure_echo(server, tls::connect_tls, 50, size);
    add_message_size(Row::new("tls", "TLS echo, 50"), size)
        .entry(HANDBELL_CALLBACK, move || measure(Server::start(tls::serve_callback_echo)))
        .entry(HANDBELL_STREAM, move || measure(Server::start(tls::serve_stream_echo)))
        .entry("tokio-rustls", move || {
            measure(Server::start(|| tls::serve_tokio_echo(get_buffer_size(size))))
        })
}

fn build_hyper_row(pipeline_depth: usize) -> Row {
    let measure = move |serve: fn()| http::measure_requests(Server::start(serve), pipeline_depth);
    create_row("hyper", pipeline_depth as u64, "hyper, 100 connections, pipeline depth #")
        .entry(HANDBELL_STREAM, move || measure(http::serve_on_handbell))
        .entry(Tokio::NAME, move || measure(|| http::serve_on_tokio(false)))
        .entry("tokio+pipeline_flush", move || measure(|| http::serve_on_tokio(true)))
}

fn build_relay_row() -> Row {
    let measure = |serve: fn()| load::measure_relay(Server::start(serve));
    Row::new("relay", "Relay between two TCP connections, per KiB")
        .entry(HANDBELL_ASYNC, move || measure(tasks::serve_handbell_relay))
        .entry(Tokio::NAME, move || measure(|| tasks::serve_tokio_relay(None)))
        .entry("tokio+256KiB", move || measure(|| tasks::serve_tokio_relay(Some(256 * 1024))))
}

fn build_kv_row(pipeline_depth: u64) -> Row {
    create_row("kv", pipeline_depth, "The kv example under redis-benchmark -P #")
        .prepare(redis::prepare_kv)
        .entry(HANDBELL_CALLBACK, move || redis::measure_server(redis::start_kv(), pipeline_depth))
        .entry("redis", move || redis::measure_server(redis::start_redis(), pipeline_depth))
}

fn build_redis_client_row(task_count: u64) -> Row {
    create_row("redis-get", task_count, "GET through the redis crate, # at a time")
        .prepare(redis::require_redis)
        .entries(entries!(R in [Handbell<WithTokio>, Tokio] =>
            redis::measure_client::<R>(task_count)))
        .entry("async-compat", move || redis::measure_compat_client(task_count))
}

fn build_other_echo_rows() -> [Row; 5] {
    let measure_udp = |serve: fn()| {
        load::measure_echo(Server::start(serve), connect_udp, 100, SMALL_MESSAGE_SIZE)
    };
    let measure_unix = |serve: fn()| {
        load::measure_echo(Server::start(serve), connect_unix, 100, SMALL_MESSAGE_SIZE)
    };
    let measure_broadcast = |serve: fn()| load::measure_broadcast(Server::start(serve));
    // The server is not pinned, so on two CPUs its threads compete with the load generator.
    let measure_two_threads = |serve: fn()| {
        let server = Server::start_with_affinity(Affinity::All, serve);
        load::measure_echo(server, connect_tcp, 100, SMALL_MESSAGE_SIZE)
    };
    [
        Row::new("udp-echo", "UDP echo, 100 × 64 B")
            .entries(async_entries!(R => measure_udp(tasks::serve_udp_echo::<R>)))
            .entry(BASELINE, move || measure_udp(baseline::serve_udp_echo)),
        Row::new("unix-echo", "Unix stream echo, 100 × 64 B")
            .entries(async_entries!(R => measure_unix(tasks::serve_unix_echo::<R>)))
            .entry(BASELINE, move || measure_unix(baseline::serve_unix_echo)),
        add_echo_servers(
            Row::new("churn", "Accept, echo once and close"),
            SMALL_BUFFER_SIZE,
            load::measure_churn,
        ),
        create_row(
            "broadcast",
            SUBSCRIBER_COUNT as u64,
            "Broadcast 64 B to # clients, per delivery",
        )
        .entry(HANDBELL_CALLBACK, move || measure_broadcast(callback::serve_broadcast))
        .entry(Tokio::NAME, move || measure_broadcast(tasks::serve_broadcast::<Tokio>))
        .entry(BASELINE, move || measure_broadcast(baseline::serve_broadcast)),
        Row::new("echo-two-threads", "TCP echo on two threads, 100 × 64 B")
            .entry(HANDBELL_CALLBACK, move || {
                measure_two_threads(callback::serve_echo_on_two_threads)
            })
            .entry(Tokio::NAME, move || {
                measure_two_threads(tasks::serve_tokio_echo_on_two_threads)
            }),
    ]
}
