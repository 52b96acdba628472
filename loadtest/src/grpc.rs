//! This is a gRPC backend with one unary method, which returns its message.

use std::net::SocketAddr;

use anyhow::Result;
use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{HeaderMap, HeaderValue, Response};
use tokio::net::{TcpListener, TcpStream};

/// This is a flag, a length, and protobuf with one field of text.
pub const MESSAGE: &[u8] = b"\0\0\0\0\x18\x0a\x16Hello from the client.";

#[tokio::main(flavor = "current_thread")]
pub async fn serve(address: SocketAddr) -> Result<()> {
    let listener = TcpListener::bind(address).await?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(serve_connection(stream));
    }
}

/// The limit on streams is that which most servers have.
async fn serve_connection(stream: TcpStream) -> Result<()> {
    let handshake = h2::server::Builder::new().max_concurrent_streams(100).handshake(stream);
    let mut connection = handshake.await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(answer(request.into_body(), respond));
    }
    Ok(())
}

async fn answer(mut request: RecvStream, mut respond: SendResponse<Bytes>) -> Result<()> {
    let message = read_to_end(&mut request).await?;
    let head = Response::builder().header("content-type", "application/grpc").body(())?;
    let mut body = respond.send_response(head, false)?;
    body.send_data(message.into(), false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    Ok(body.send_trailers(trailers)?)
}

pub async fn read_to_end(body: &mut RecvStream) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(data) = body.data().await.transpose()? {
        body.flow_control().release_capacity(data.len())?;
        bytes.extend_from_slice(&data);
    }
    Ok(bytes)
}
