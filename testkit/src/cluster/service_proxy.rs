//! This stands in for kube-proxy: a connection to a Service goes to one of the ready endpoints in its EndpointSlices.
//!
//! As on a real node, a change takes a moment to arrive, a connection stays with the endpoint that it got, and one that
//! fails is not tried on another.

use std::collections::HashMap;
use std::net::{SocketAddr, TcpListener};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use parking_lot::Mutex;
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

const LAG: Duration = Duration::from_millis(200);

/// The slices are keyed by uid.
#[derive(Default)]
pub struct ServiceProxy(Mutex<HashMap<String, EndpointSlice>>);

/// This is one port of a Service, for callers of one family.
#[derive(Clone)]
pub struct ServicePort {
    pub namespace: String,
    pub service: String,
    pub port_name: String,
    pub is_ipv6: bool,
}

impl ServiceProxy {
    pub async fn follow(self: Arc<Self>, client: Client) {
        let (delayed, mut due) = mpsc::unbounded_channel();
        let watch = async {
            let slices = watcher::watcher(Api::<EndpointSlice>::all(client), Default::default());
            let mut events = pin!(slices.default_backoff());
            while let Some(event) = events.next().await {
                let _ = delayed.send((Instant::now() + LAG, event));
            }
        };
        let apply = async {
            while let Some((at, event)) = due.recv().await {
                sleep_until(at).await;
                let mut slices = self.0.lock();
                match event {
                    Ok(Event::Apply(slice) | Event::InitApply(slice)) => {
                        slices.extend([(slice.uid().unwrap(), slice)])
                    }
                    Ok(Event::Delete(slice)) => drop(slices.remove(&slice.uid().unwrap())),
                    Ok(Event::Init) => slices.clear(),
                    Ok(Event::InitDone) | Err(_) => {}
                }
            }
        };
        tokio::join!(watch, apply);
    }

    pub fn endpoints(&self, port: &ServicePort) -> Vec<SocketAddr> {
        let mut found = Vec::new();
        for slice in self.0.lock().values() {
            let is_of_service = slice.namespace().as_ref() == Some(&port.namespace)
                && slice.labels().get("kubernetes.io/service-name") == Some(&port.service)
                && (slice.address_type == "IPv6") == port.is_ipv6;
            let mut ports = slice.ports.iter().flatten();
            let own = ports.find(|own| {
                is_of_service && own.name.as_deref().unwrap_or_default() == port.port_name
            });
            let Some(number) = own.and_then(|own| own.port) else { continue };
            let ready = slice.endpoints.iter().filter(|endpoint| {
                endpoint.conditions.as_ref().and_then(|conditions| conditions.ready) != Some(false)
            });
            found.extend(ready.map(|endpoint| {
                SocketAddr::new(endpoint.addresses[0].parse().unwrap(), number as u16)
            }));
        }
        found.sort();
        found
    }

    pub async fn serve(self: Arc<Self>, listener: TcpListener, port: ServicePort) {
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        while let Ok((mut client, _)) = listener.accept().await {
            let Some(endpoint) = fastrand::choice(self.endpoints(&port)) else { continue };
            tokio::spawn(async move {
                let mut server = TcpStream::connect(endpoint).await?;
                client.set_nodelay(true).and(server.set_nodelay(true))?;
                tokio::io::copy_bidirectional(&mut client, &mut server).await
            });
        }
    }
}
