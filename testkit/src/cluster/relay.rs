//! This is a way to the API server that can be cut, or whose answers can be delayed.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio_util::io::InspectReader;

/// While `is_open` is false, every connection is dropped. While `is_delayed` is true, the answers that had
/// already begun get no further, which is how a watch lags. Ends with the senders.
///
/// The client speaks HTTP/1.1, so an answer begins with the first bytes that follow the client's own.
pub async fn run(
    listener: std::net::TcpListener,
    server: SocketAddr,
    mut is_open: watch::Receiver<bool>,
    is_delayed: watch::Receiver<bool>,
) {
    listener.set_nonblocking(true).unwrap();
    let listener = TcpListener::from_std(listener).unwrap();
    loop {
        let mut client = tokio::select! {
            Ok((client, _)) = listener.accept() => client,
            _ = is_open.wait_for(|_| false) => return,
        };
        let mut is_open = is_open.clone();
        let mut is_delayed = is_delayed.clone();
        tokio::spawn(async move {
            let pass_on = async {
                let mut server = TcpStream::connect(server).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                let (from_client, mut to_client) = client.split();
                let (mut from_server, mut to_server) = server.split();
                let has_asked = AtomicBool::new(false);
                let mut from_client =
                    InspectReader::new(from_client, |_| has_asked.store(true, Ordering::Relaxed));
                let answer = async {
                    let mut bytes = vec![0; 16_384];
                    let mut is_exempt = false;
                    while let count @ 1.. = from_server.read(&mut bytes).await? {
                        if has_asked.swap(false, Ordering::Relaxed) {
                            is_exempt = *is_delayed.borrow();
                        }
                        let _ = is_delayed.wait_for(|is_delayed| is_exempt || !is_delayed).await;
                        to_client.write_all(&bytes[..count]).await?;
                    }
                    Ok(())
                };
                tokio::select! {
                    asked = tokio::io::copy(&mut from_client, &mut to_server) => asked.map(drop),
                    answered = answer => answered,
                }
            };
            tokio::select! {
                biased;
                _ = is_open.wait_for(|is_open| !is_open) => {}
                _ = pass_on => {}
            }
        });
    }
}
