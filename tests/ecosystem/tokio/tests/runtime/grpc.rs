//! A tonic client and server. The service and codec are written out, which avoids `protoc`.

use std::convert::Infallible;
use std::future::ready;
use std::task::{Context, Poll};

use bytes::{Buf, BufMut};
use futures::channel::{mpsc, oneshot};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt};
use tonic::body::Body;
use tonic::codec::{Codec, DecodeBuf, Decoder, EncodeBuf, Encoder};
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::StreamingService;
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Endpoint, Server};
use tonic::{Code, Request, Response, Status, Streaming};

use crate::support::run_test_without_threads;

/// Each message is one big-endian `u64`.
struct IntegerCodec;

impl Codec for IntegerCodec {
    type Encode = u64;
    type Decode = u64;
    type Encoder = Self;
    type Decoder = Self;

    fn encoder(&mut self) -> Self {
        Self
    }

    fn decoder(&mut self) -> Self {
        Self
    }
}

impl Encoder for IntegerCodec {
    type Item = u64;
    type Error = Status;

    fn encode(&mut self, value: u64, output: &mut EncodeBuf<'_>) -> Result<(), Status> {
        output.put_u64(value);
        Ok(())
    }
}

impl Decoder for IntegerCodec {
    type Item = u64;
    type Error = Status;

    fn decode(&mut self, input: &mut DecodeBuf<'_>) -> Result<Option<u64>, Status> {
        input.try_get_u64().map(Some).map_err(|error| Status::internal(error.to_string()))
    }
}

/// One bidirectional streaming method, which doubles each value.
#[derive(Clone)]
struct Doubler;

impl StreamingService<u64> for Doubler {
    type Response = u64;
    type ResponseStream = BoxStream<'static, Result<u64, Status>>;
    type Future = std::future::Ready<Result<Response<Self::ResponseStream>, Status>>;

    fn call(&mut self, request: Request<Streaming<u64>>) -> Self::Future {
        let double = |value: Result<u64, Status>| {
            value?.checked_mul(2).ok_or_else(|| Status::out_of_range("the result overflows u64"))
        };
        ready(Ok(Response::new(request.into_inner().map(double).boxed())))
    }
}

impl Service<http::Request<Body>> for Doubler {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(async {
            Ok(tonic::server::Grpc::new(IntegerCodec).streaming(Self, request).await)
        })
    }
}

#[test]
fn tonic_streams_in_both_directions() {
    run_test_without_threads(async || {
        let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
        let endpoint = Endpoint::try_from(format!("http://{}", incoming.local_addr()?))?;
        let (shutdown_sender, shutdown_receiver) = oneshot::channel();
        let shutdown = shutdown_receiver.map(Result::unwrap);
        let server = Server::builder().serve_with_incoming_shutdown(Doubler, incoming, shutdown);
        let server = handbell::spawn(server);

        let mut client = tonic::client::Grpc::new(endpoint.connect().await?);
        client.ready().await?;
        let (sender, receiver) = mpsc::unbounded();
        let path = "/test.Doubler/Double".parse()?;
        let response = client.streaming(Request::new(receiver), path, IntegerCodec).await?;
        let mut replies = response.into_inner();

        // Each request follows the previous reply, so neither direction can be buffered whole.
        for value in 0..100 {
            sender.unbounded_send(value)?;
            assert_eq!(replies.message().await?, Some(2 * value));
        }
        (0..20_000).try_for_each(|value| sender.unbounded_send(value))?;
        for value in 0..20_000 {
            assert_eq!(replies.message().await?, Some(2 * value));
        }
        sender.unbounded_send(u64::MAX)?;
        assert_eq!(replies.message().await.unwrap_err().code(), Code::OutOfRange);

        drop((client, sender, replies));
        shutdown_sender.send(()).unwrap();
        Ok(server.await??)
    });
}
