//! Forwards bytes around a ring of socket pairs, like libevent's benchmark.
//!
//! A hop is one readiness event, one read and one write. Every implementation writes with a direct
//! system call, so only the dispatch of reads differs.

use std::{
    cell::Cell,
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    rc::Rc,
};

use futures_lite::future::block_on;
use mio::{Events, Interest, Poll, Token, unix::SourceFd};

use crate::{
    latch,
    measure::{Sample, measure_cpu},
    runtime::{Buffer, CallbackLoop, Net, Stream, handbell::HandbellLoop},
};

const BYTES_IN_FLIGHT: usize = 100;
/// Large enough that one short read always drains a socket.
const BUFFER_SIZE: usize = BYTES_IN_FLIGHT + 1;

struct Ring {
    writers: Vec<UnixStream>,
    remaining_hops: Cell<u64>,
}

impl Ring {
    /// Returns the ring, and its read ends with their indices.
    fn new(pair_count: u64) -> (Rc<Self>, impl Iterator<Item = (usize, UnixStream)>) {
        let (readers, writers): (Vec<_>, _) =
            (0..pair_count).map(|_| UnixStream::pair().unwrap()).unzip();
        (Rc::new(Self { writers, remaining_hops: Cell::new(0) }), readers.into_iter().enumerate())
    }

    /// Writes the initial bytes. The latch reaches zero after `hop_count` hops in total.
    fn start(&self, hop_count: u64) {
        self.remaining_hops.set(hop_count - BYTES_IN_FLIGHT as u64);
        latch::count_up(BYTES_IN_FLIGHT as u64);
        for index in 0..BYTES_IN_FLIGHT {
            self.send_byte(index * self.writers.len() / BYTES_IN_FLIGHT);
        }
    }

    fn send_byte(&self, index: usize) {
        (&self.writers[index]).write_all(&[index as u8]).unwrap();
    }

    /// Forwards `bytes` from socket `index` to the next. Returns how many exceeded the hop count.
    fn forward_bytes(&self, index: usize, bytes: &[u8]) -> usize {
        let mut finished_count = 0;
        for &byte in bytes {
            assert_eq!(byte, index as u8, "a byte reached the wrong reader");
            if self.remaining_hops.get() == 0 {
                latch::count_down(1);
                finished_count += 1;
            } else {
                self.remaining_hops.update(|hop_count| hop_count - 1);
                self.send_byte((index + 1) % self.writers.len());
            }
        }
        finished_count
    }

    fn read_and_forward(&self, index: usize, mut reader: &UnixStream) -> usize {
        let mut buffer = [0; BUFFER_SIZE];
        let len = reader.read(&mut buffer).unwrap();
        self.forward_bytes(index, &buffer[..len])
    }

    async fn measure_hop(&self, mut wait_for_completion: impl AsyncFnMut()) -> Sample {
        // One iteration visits every socket once, so the warm-up covers all of them.
        let pair_count = self.writers.len() as u64;
        measure_cpu(pair_count, async |iteration_count| {
            self.start(iteration_count * pair_count);
            wait_for_completion().await;
        })
        .await
    }
}

pub fn measure_callbacks<L: CallbackLoop>(pair_count: u64) -> Sample {
    let (ring, readers) = Ring::new(pair_count);
    L::run(async |event_loop| {
        for (index, reader) in readers {
            let ring = ring.clone();
            event_loop
                .watch_readable(reader, move |reader| _ = ring.read_and_forward(index, reader));
        }
        ring.measure_hop(latch::wait).await
    })
}

/// [`measure_callbacks`] on handbell, edge-triggered like the baseline.
pub fn measure_edge_callbacks(pair_count: u64) -> Sample {
    let (ring, readers) = Ring::new(pair_count);
    <HandbellLoop>::run(async |event_loop| {
        for (index, reader) in readers {
            let ring = ring.clone();
            event_loop
                .0
                .watch(reader, handbell::Interest::READABLE.edge(), move |_, reader| {
                    ring.read_and_forward(index, reader.get_ref());
                    Ok(())
                })
                .unwrap();
        }
        ring.measure_hop(latch::wait).await
    })
}

pub fn measure_tasks<R: Net>(pair_count: u64) -> Sample {
    R::run_in_task(async move { spawn_readers::<R>(pair_count).measure_hop(latch::wait).await })
}

/// Keeps I/O ready on the current loop for as long as it runs.
pub fn start_background_io<R: Net>() {
    spawn_readers::<R>(2 * BYTES_IN_FLIGHT as u64).start(u64::MAX);
}

fn spawn_readers<R: Net>(pair_count: u64) -> Rc<Ring> {
    let (ring, readers) = Ring::new(pair_count);
    for (index, reader) in readers {
        let (ring, mut reader) = (ring.clone(), R::register_unix(reader));
        R::spawn_detached(async move {
            let mut buffer = Buffer::from([0; BUFFER_SIZE]);
            loop {
                let len = reader.read(&mut buffer).await.unwrap();
                ring.forward_bytes(index, &buffer[..len]);
            }
        });
    }
    ring
}

pub fn measure_baseline(pair_count: u64) -> Sample {
    let (ring, readers) = Ring::new(pair_count);
    let readers: Vec<_> = readers.collect();
    let (mut poll, mut events) = (Poll::new().unwrap(), Events::with_capacity(1024));
    for (index, reader) in &readers {
        reader.set_nonblocking(true).unwrap();
        let source = &mut SourceFd(&reader.as_raw_fd());
        poll.registry().register(source, Token(*index), Interest::READABLE).unwrap();
    }
    block_on(ring.measure_hop(async || {
        let mut finished_count = 0;
        while finished_count < BYTES_IN_FLIGHT {
            poll.poll(&mut events, None).unwrap();
            for Token(index) in events.iter().map(|event| event.token()) {
                finished_count += ring.read_and_forward(index, &readers[index].1);
            }
        }
    }))
}
