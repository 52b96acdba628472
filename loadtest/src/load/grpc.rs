//! This makes unary gRPC calls, and checks the message and the status of every answer.

use std::net::SocketAddr;
use std::time::Instant;

use anyhow::{Result, ensure};
use bytes::Bytes;
use h2::client::SendRequest;
use http::{Request, Uri};
use tokio::net::TcpStream;
use tokio::task::JoinSet;

use super::LoadResult;
use crate::grpc::{MESSAGE, read_to_end};

/// Each connection makes its next call when it has an answer.
#[tokio::main(flavor = "current_thread")]
pub async fn run(
    address: SocketAddr,
    host: &str,
    connections: usize,
    seconds: f64,
) -> Result<LoadResult> {
    let method: Uri = format!("http://{host}/bench.Echo/Call").parse()?;
    let began = Instant::now();
    let mut clients = JoinSet::new();
    for _ in 0..connections {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let (mut channel, connection) = h2::client::handshake(socket).await?;
        tokio::spawn(connection);
        let method = method.clone();
        clients.spawn(async move {
            let mut calls = 0.0;
            while began.elapsed().as_secs_f64() < seconds {
                call(&mut channel, &method).await?;
                calls += 1.0;
            }
            Ok(calls)
        });
    }
    let requests = clients.join_all().await.into_iter().sum::<Result<f64>>()?;
    Ok(LoadResult { requests, seconds: began.elapsed().as_secs_f64(), ..LoadResult::default() })
}

async fn call(channel: &mut SendRequest<Bytes>, method: &Uri) -> Result<()> {
    let request =
        Request::post(method).header("content-type", "application/grpc").header("te", "trailers");
    std::future::poll_fn(|cx| channel.poll_ready(cx)).await?;
    let (response, mut body) = channel.send_request(request.body(())?, false)?;
    body.send_data(Bytes::from_static(MESSAGE), true)?;
    let (head, mut body) = response.await?.into_parts();
    ensure!(head.status == 200, "a call got {}", head.status);
    ensure!(read_to_end(&mut body).await? == MESSAGE, "a message did not come back as it was sent");
    let trailers = body.trailers().await?.unwrap_or_default();
    ensure!(trailers.get("grpc-status").is_some_and(|status| status == "0"), "a call failed");
    Ok(())
}
