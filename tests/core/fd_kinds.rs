//! Every common fd type works with callbacks and with `await`.

use std::fs::File;
use std::io::{self, Write};
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use handbell::{Channel, Interest};

use crate::support::*;

/// Asserts that `fd` is readable only after `trigger` runs, with a callback and with `await`.
pub fn assert_reports_input(fd: impl AsFd, mut trigger: impl FnMut()) {
    let event_loop = create_real_loop();
    let duplicate = || -> OwnedFd { fd.as_fd().try_clone_to_owned().unwrap() };
    let sizes = Log::new();
    let id = event_loop.watch(duplicate(), Interest::READABLE, move |_, fd| {
        sizes.push(fd.try_read(&mut [0; 512]).unwrap());
        Ok(())
    });
    event_loop.run_iterations(2);
    assert_eq!(sizes.len(), 0);
    trigger();
    event_loop.run_until(|| sizes.len() > 0);
    event_loop.run_iterations(2);
    let size = sizes.take_single();
    assert!(size > 0 && event_loop.unwatch(id.unwrap()));

    let channel = Channel::new(duplicate()).unwrap();
    let task = event_loop.spawn(async move {
        channel.read_with(|fd| Ok(rustix::io::read(fd, &mut [0; 512])?)).await
    });
    event_loop.run_iterations(2);
    assert!(!task.is_finished());
    trigger();
    assert_eq!(event_loop.block_on(task).unwrap().unwrap(), size);
    event_loop.assert_clean();
}

#[test]
fn unix_socket_reports_input() {
    let (socket, mut peer) = create_socket_pair();
    assert_reports_input(socket, || peer.write_all(b"x").unwrap());
}

#[test]
fn tcp_socket_reports_input() {
    let (socket, mut peer) = create_tcp_pair();
    assert_reports_input(socket, || peer.write_all(b"x").unwrap());
}

#[test]
fn udp_socket_reports_input() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.connect(socket.local_addr().unwrap()).unwrap();
    assert_reports_input(&socket, || assert_eq!(socket.send(b"x").unwrap(), 1));
}

#[test]
fn pipe_reports_input() {
    let (reader, mut writer) = io::pipe().unwrap();
    assert_reports_input(reader, || writer.write_all(b"x").unwrap());
}

#[test]
fn terminal_reports_input() {
    let (mut master, tty) = open_pty();
    assert_reports_input(tty, || master.write_all(b"line\n").unwrap());
}

#[test]
fn listener_reports_a_connection() {
    let event_loop = create_real_loop();
    let listener = Channel::new(TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
    let client = TcpStream::connect(listener.get_ref().local_addr().unwrap()).unwrap();
    let (_, peer) = event_loop.block_on(listener.read_with(TcpListener::accept)).unwrap();
    assert_eq!(peer, client.local_addr().unwrap());
}

#[cfg(target_os = "linux")]
mod linux {
    use rustix::event::{EventfdFlags, eventfd};
    use rustix::fs::inotify;
    use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

    use super::*;

    #[test]
    fn eventfd_reports_input() {
        let fd = File::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        assert_reports_input(&fd, || (&fd).write_all(&1u64.to_ne_bytes()).unwrap());
    }

    #[test]
    fn timerfd_reports_input() {
        let fd = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).unwrap();
        let it_value = ms(1).try_into().unwrap();
        let one_shot = Itimerspec { it_interval: Default::default(), it_value };
        assert_reports_input(&fd, || {
            time::timerfd_settime(&fd, TimerfdTimerFlags::empty(), &one_shot).unwrap();
        });
    }

    #[test]
    fn inotify_reports_input() {
        let path = get_temp_path();
        let mut file = File::create(&path).unwrap();
        let fd = inotify::init(inotify::CreateFlags::CLOEXEC).unwrap();
        inotify::add_watch(&fd, &path, inotify::WatchFlags::MODIFY).unwrap();
        assert_reports_input(fd, || file.write_all(b"x").unwrap());
        std::fs::remove_file(path).unwrap();
    }
}

fn open_always_ready_files() -> [File; 2] {
    [create_temp_file(b""), File::options().read(true).write(true).open("/dev/null").unwrap()]
}

#[test]
fn regular_file_and_dev_null_are_always_ready() {
    let event_loop = create_real_loop();
    for file in open_always_ready_files() {
        let observed = Log::new();
        let id = event_loop.watch(file, Interest::READABLE | Interest::WRITABLE, move |_, file| {
            observed.push(file.ready().is_readable() && file.ready().is_writable());
            Ok(())
        });
        for _ in 0..3 {
            event_loop.turn(None).unwrap();
        }
        assert_eq!(observed.take(), [true; 3]);
        assert!(event_loop.unwatch(id.unwrap()));
    }
    assert!(event_loop.run_for(ms(10)) <= 5);
}

#[test]
fn paused_file_lets_the_loop_sleep_and_resumes() {
    let event_loop = create_real_loop();
    for file in open_always_ready_files() {
        let calls = leak_cell(0);
        let id = event_loop.watch(file, Interest::READABLE, move |_, file| {
            increment(calls);
            file.disable_reading()
        });
        assert!(event_loop.run_for(ms(10)) <= 5);
        assert_eq!(calls.get(), 1);
        event_loop.set_interest(id.unwrap(), Interest::READABLE).unwrap();
        event_loop.turn(None).unwrap();
        assert_eq!(calls.get(), 2);
    }
}

#[test]
fn file_paused_and_resumed_repeatedly_is_called_once_per_iteration() {
    let event_loop = create_real_loop();
    let calls = leak_cell(0);
    event_loop
        .watch(create_temp_file(b""), Interest::READABLE, move |_, file| {
            increment(calls);
            (0..2).try_for_each(|_| file.disable_reading().and_then(|()| file.enable_reading()))
        })
        .unwrap();
    event_loop.run_iterations(5);
    assert_eq!(calls.get(), 5);
}

#[test]
fn regular_file_and_dev_null_can_be_awaited() {
    let event_loop = create_real_loop();
    for file in open_always_ready_files() {
        let file = Channel::new(file).unwrap();
        event_loop.block_on(async {
            file.readable().await.unwrap();
            file.writable().await.unwrap();
            assert_eq!(file.write_with(|mut file| file.write(b"abc")).await.unwrap(), 3);
        });
        assert!(event_loop.run_for(ms(10)) <= 5);
    }
}

#[test]
fn regular_file_is_read_to_eof_by_callback() {
    let event_loop = create_real_loop();
    let total = leak_cell(0);
    event_loop
        .watch(create_temp_file(&[7; 10_000]), Interest::READABLE, move |event_loop, file| {
            match file.try_read(&mut [0; 999])? {
                0 => event_loop.quit(),
                n => total.set(total.get() + n),
            }
            Ok(())
        })
        .unwrap();
    event_loop.run().unwrap();
    assert_eq!(total.get(), 10_000);
}

#[test]
fn second_watch_of_one_file_is_rejected() {
    let event_loop = create_real_loop();
    let file = std::rc::Rc::new(create_temp_file(b""));
    event_loop.watch(file.clone(), Interest::READABLE, |_, _| Ok(())).unwrap();
    let second = event_loop.watch(file, Interest::READABLE, |_, _| Ok(()));
    assert_eq!(second.unwrap_err().kind(), io::ErrorKind::AlreadyExists);
}
