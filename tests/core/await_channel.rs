//! Awaiting a `Channel`.

use std::future::poll_fn;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::pin;
use std::rc::Rc;

use futures::future::select_all;
use futures::poll;
use handbell::{Channel, Interest};

use crate::support::*;

#[test]
fn reader_of_an_empty_pipe_gets_zero_when_the_writer_closes() {
    let event_loop = create_real_loop();
    let (reader, writer) = io::pipe().unwrap();
    let reader = Channel::new(reader).unwrap();
    let task =
        event_loop.spawn(async move { reader.read_with(|mut pipe| pipe.read(&mut [0])).await });
    event_loop.run_iterations(2);
    assert!(!task.is_finished());
    drop(writer);
    assert_eq!(event_loop.block_on(task).unwrap().unwrap(), 0);
    event_loop.assert_clean();
}

#[test]
fn writer_of_a_full_pipe_gets_broken_pipe_when_the_reader_closes() {
    let event_loop = create_real_loop();
    let (reader, writer) = io::pipe().unwrap();
    let writer = Channel::new(writer).unwrap();
    write_until_full(writer.get_ref());
    let task =
        event_loop.spawn(async move { writer.write_with(|mut pipe| pipe.write(b"x")).await });
    event_loop.run_iterations(2);
    assert!(!task.is_finished());
    drop(reader);
    assert_eq!(event_loop.block_on(task).unwrap().unwrap_err().kind(), ErrorKind::BrokenPipe);
}

#[test]
fn data_and_fin_before_the_first_await_yield_all_data_then_eof() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_tcp_pair();
    peer.write_all(b"0123456789").unwrap();
    drop(peer);
    let socket = Channel::new(socket).unwrap();
    let sizes = [(); 5]
        .map(|()| event_loop.block_on(socket.read_with(|mut socket| socket.read(&mut [0; 4]))));
    assert_eq!(sizes.map(Result::unwrap), [4, 4, 2, 0, 0]);
}

#[test]
fn every_task_that_awaits_one_channel_wakes() {
    let event_loop = create_real_loop();
    for count in [2, 100] {
        let (socket, mut peer) = create_socket_pair();
        let socket = Rc::new(Channel::new(socket).unwrap());
        let spawn = |_| {
            let socket = socket.clone();
            event_loop.spawn(async move { socket.readable().await })
        };
        let tasks: Vec<_> = (0..count).map(spawn).collect();
        event_loop.run_iterations(2);
        assert!(tasks.iter().all(|task| !task.is_finished()));
        peer.write_all(b"x").unwrap();
        for task in tasks {
            event_loop.block_on(task).unwrap().unwrap();
        }
    }
}

#[test]
fn aborted_waiter_does_not_lose_the_wake_of_other_waiters() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    let socket = Rc::new(Channel::new(socket).unwrap());
    let [first, second, third] = [(); 3].map(|()| {
        let socket = socket.clone();
        event_loop.spawn(async move { socket.readable().await })
    });
    event_loop.run_iterations(2);
    first.abort();
    third.abort();
    event_loop.run_iterations(2);
    peer.write_all(b"x").unwrap();
    event_loop.block_on(second).unwrap().unwrap();
}

#[test]
fn one_task_reads_while_another_writes() {
    const SIZE: usize = 2 << 20;
    let event_loop = create_real_loop();
    let (socket, peer) = create_socket_pair();
    let echo = std::thread::spawn(move || io::copy(&mut (&peer).take(SIZE as u64), &mut &peer));
    let reader = Rc::new(Channel::new(socket).unwrap());
    let writer = reader.clone();
    let sent: Vec<u8> = (0..SIZE).map(|i| (i % 251) as u8).collect();
    let payload = sent.clone();
    event_loop.spawn(async move {
        let mut remaining = &payload[..];
        while !remaining.is_empty() {
            remaining = &remaining
                [writer.write_with(|mut socket| socket.write(remaining)).await.unwrap()..];
        }
    });
    let mut received = Vec::new();
    event_loop.block_on(reader.read_with(|mut socket| socket.read_to_end(&mut received))).unwrap();
    assert!(received == sent);
    echo.join().unwrap().unwrap();
}

#[test]
fn readable_stays_ready_until_a_read_would_block() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    event_loop.block_on(async {
        socket.readable().await.unwrap();
        socket.readable().await.unwrap();
        assert_eq!(socket.try_read(&mut [0]).unwrap(), 1);
        let blocked = socket.try_io(Interest::READABLE, |mut socket| socket.read(&mut [0]));
        assert_eq!(blocked.unwrap_err().kind(), ErrorKind::WouldBlock);
        assert!(poll!(pin!(socket.readable())).is_pending());
        peer.write_all(b"y").unwrap();
        poll_fn(|cx| socket.poll_readable(cx)).await.unwrap();
        assert_eq!(socket.try_read(&mut [0]).unwrap(), 1);
    });
}

#[test]
fn readable_waits_again_after_a_read_that_bypassed_the_channel() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    event_loop.block_on(async {
        socket.readable().await.unwrap();
        socket.get_ref().read_exact(&mut [0]).unwrap();
        assert!(poll!(pin!(socket.readable())).is_pending());
    });
}

#[test]
fn writable_waits_for_buffer_space() {
    let event_loop = create_real_loop();
    let (socket, mut peer) = create_socket_pair();
    let socket = Channel::new(socket).unwrap();
    while socket.try_write(&[0; 4096]).is_ok() {}
    let task = event_loop.spawn(async move { poll_fn(|cx| socket.poll_writable(cx)).await });
    event_loop.run_iterations(3);
    assert!(!task.is_finished());
    peer.set_nonblocking(true).unwrap();
    peer.read_to_end(&mut Vec::new()).unwrap_err();
    event_loop.block_on(task).unwrap().unwrap();
}

#[test]
fn ready_channel_without_waiters_lets_the_loop_sleep() {
    let event_loop = create_real_loop();
    let (socket, peer) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    event_loop.block_on(async { socket.readable().await.and(socket.writable().await) }).unwrap();
    drop(peer);
    assert!(event_loop.run_for(ms(20)) <= 5);
}

#[test]
#[cfg(target_os = "linux")]
fn fifo_is_readable_again_after_a_hangup() {
    use rustix::fs::{CWD, Mode, OFlags};
    let event_loop = create_real_loop();
    let path = get_temp_path();
    rustix::fs::mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let open = |flags| {
        let flags = flags | OFlags::NONBLOCK | OFlags::CLOEXEC;
        std::fs::File::from(rustix::fs::open(&path, flags, Mode::empty()).unwrap())
    };
    let reader = Channel::new(open(OFlags::RDONLY)).unwrap();
    event_loop.block_on(async {
        for _ in 0..2 {
            let mut writer = open(OFlags::WRONLY);
            let mut read = pin!(reader.read_with(|mut fifo| fifo.read(&mut [0])));
            assert!(poll!(&mut read).is_pending());
            writer.write_all(b"x").unwrap();
            assert_eq!(read.await.unwrap(), 1);
            let mut read = pin!(reader.read_with(|mut fifo| fifo.read(&mut [0])));
            assert!(poll!(&mut read).is_pending());
            drop(writer);
            assert_eq!(read.await.unwrap(), 0);
        }
    });
    std::fs::remove_file(path).unwrap();
}

#[test]
fn close_wakes_waiters_with_an_error() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_socket_pair();
    let socket = Rc::new(Channel::new(socket).unwrap());
    let waiter = socket.clone();
    let task = event_loop.spawn(async move { waiter.readable().await });
    event_loop.run_iterations(2);
    socket.close();
    socket.close();
    assert!(event_loop.block_on(task).unwrap().is_err());
    event_loop.assert_clean();
}

#[test]
fn channel_that_outlives_its_loop_fails_and_does_not_affect_the_next_loop() {
    let (socket, _far) = create_socket_pair();
    let first = create_real_loop();
    let orphan = Channel::new(socket).unwrap();
    drop(first);
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    assert!(event_loop.block_on(orphan.readable()).is_err());
    drop(orphan);
    event_loop.block_on(socket.readable()).unwrap();
}

#[test]
fn channel_without_a_loop_panics_at_the_callers_line() {
    assert_panics_here("on this thread", || Channel::new(create_socket_pair().0));
}

#[test]
fn task_that_waits_on_hundreds_of_reads_sleeps_and_is_woken_by_the_last() {
    let event_loop = create_real_loop();
    let ((idle, _idle_peer), (socket, mut peer)) = (create_socket_pair(), create_socket_pair());
    let [idle, socket] = [idle, socket].map(|fd| Channel::new(fd).unwrap());
    event_loop.run_after(ms(20), move |_| peer.write_all(b"x").unwrap());
    let waits = std::iter::repeat_n(&idle, 300).chain([&socket]).map(|c| Box::pin(c.readable()));
    let (_, index, _) =
        event_loop.block_on(handbell::time::timeout(ms(20_000), select_all(waits))).unwrap();
    assert_eq!(index, 300);
    assert!(event_loop.stats().turns <= 10);
}

#[test]
fn thousands_of_tasks_that_poll_one_channel_sleep_and_all_wake() {
    let event_loop = create_virtual_loop();
    let (socket, mut peer) = create_socket_pair();
    let socket = Rc::new(Channel::new(socket).unwrap());
    let mut tasks = Vec::new();
    for _ in 0..3 {
        tasks.extend(
            std::iter::repeat_n(socket.clone(), 2000)
                .map(|socket| event_loop.spawn(poll_fn(move |cx| socket.poll_readable(cx)))),
        );
        assert!(event_loop.run_for(HOUR) <= 20);
    }
    peer.write_all(b"x").unwrap();
    for task in tasks {
        event_loop.block_on(task).unwrap().unwrap();
    }
}

#[test]
fn first_wait_sees_input_that_arrived_before_it() {
    let event_loop = create_real_loop();
    let (socket, _far) = create_readable_pair();
    let socket = Channel::new(socket).unwrap();
    for _ in 0..2 {
        event_loop.block_on(socket.readable()).unwrap();
    }
    assert!(socket.try_read(&mut [0; 64]).unwrap() > 0);
}

#[test]
fn zero_timeout_does_not_elapse_if_input_arrived_before_the_first_wait() {
    for create_loop in [create_real_loop, create_virtual_loop] {
        let (event_loop, (socket, _far)) = (create_loop(), create_readable_pair());
        let socket = Channel::new(socket).unwrap();
        event_loop.block_on(handbell::time::timeout(ms(0), socket.readable())).unwrap().unwrap();
    }
}
