//! Sends datagrams over loopback and receives them on the same thread. Both sides are counted.

use std::net::{SocketAddr, UdpSocket};

use handbell::net::RecvBatch;

use crate::{
    measure::{Sample, measure_cpu},
    runtime::{Buffer, Datagram, Net, Runtime, handbell::Handbell},
};

const DATAGRAM_SIZE: usize = 1200;
const PAYLOAD_BYTE: u8 = 7;

/// Returns a sender, a receiver and the receiver's address.
fn bind_sockets() -> (UdpSocket, UdpSocket, SocketAddr) {
    let [sender, receiver] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
    let target = receiver.local_addr().unwrap();
    (sender, receiver, target)
}

fn verify_datagram(datagram: &[u8]) {
    assert_eq!((datagram.len(), datagram[DATAGRAM_SIZE - 1]), (DATAGRAM_SIZE, PAYLOAD_BYTE));
}

/// Sends `batch_size` datagrams and then receives them, with one call per datagram.
pub fn measure_single_calls<R: Net>(batch_size: u64) -> Sample {
    let (sender, receiver, target) = bind_sockets();
    R::run_in_task(async move {
        let (sender, receiver) = (R::register_udp(sender), R::register_udp(receiver));
        let mut payload = Buffer::from([PAYLOAD_BYTE; DATAGRAM_SIZE]);
        let mut buffer = Buffer::from([0; 2048]);
        measure_cpu(batch_size, async |iteration_count| {
            for _ in 0..iteration_count {
                for _ in 0..batch_size {
                    sender.send_datagram(&mut payload, DATAGRAM_SIZE, target).await.unwrap();
                }
                for _ in 0..batch_size {
                    let (len, _) = receiver.receive_datagram(&mut buffer).await.unwrap();
                    verify_datagram(&buffer[..len]);
                }
            }
        })
        .await
    })
}

/// [`measure_single_calls`] with handbell's batch calls, which use segmentation offload.
pub fn measure_batch_calls(batch_size: u64) -> Sample {
    let (sender, receiver, target) = bind_sockets();
    <Handbell>::run_in_task(async move {
        let [sender, receiver] =
            [sender, receiver].map(|socket| handbell::net::UdpSocket::from_std(socket).unwrap());
        let payload = vec![PAYLOAD_BYTE; batch_size as usize * DATAGRAM_SIZE];
        let mut batch = RecvBatch::new();
        measure_cpu(batch_size, async |iteration_count| {
            for _ in 0..iteration_count {
                sender.send_segments_to(&payload, DATAGRAM_SIZE, target).await.unwrap();
                let mut remaining = batch_size as usize;
                while remaining > 0 {
                    remaining -= receiver.recv_batch(&mut batch).await.unwrap();
                    batch.iter().for_each(|(datagram, _)| verify_datagram(datagram));
                }
            }
        })
        .await
    })
}
