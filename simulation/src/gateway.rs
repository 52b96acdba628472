//! This is a gateway: a proxy and a controller, each of which is started again when it dies.

use std::collections::BTreeSet;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_controller::controller::{Controller, Startup};
use rouse_controller::link::{Links, OwnerConnector, PeerError, Stream};
use rouse_controller::platform::Owner;
use rouse_proxy::headless::{Destination, Proxy, Refused};
use rouse_shared::name::ProxyId;
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::network::{self, Switch};
use crate::platform::Simulated;
use crate::process::{Process, Watched, delay};
use crate::program::{Answer, Machine, Work};
use crate::world::Installation;

/// A new proxy leaves connections in its backlog for this long, while it waits for its controller.
const FIRST_SYNC_WAIT: Duration = Duration::from_secs(1);

pub struct Gateway {
    number: usize,
    installation: Weak<Installation>,
    proxy: Mutex<Option<ProxyProcess>>,
    /// An upgrade has replaced these, and they live until their requests have ended.
    replaced_proxies: Mutex<Vec<ProxyProcess>>,
    controller: Mutex<Option<ControllerProcess>>,
    /// This outlasts the controller, as its file in the state directory does.
    has_peers: watch::Sender<bool>,
    /// The gateway reaches the platform through this.
    pub api: Switch,
    /// The gateway reaches the other gateways through this.
    pub peers: Switch,
}

#[derive(Clone)]
pub struct ProxyProcess {
    pub process: Process,
    pub proxy: Proxy,
    is_accepting: Arc<Watched<bool>>,
    requests: Arc<Watched<u32>>,
}

#[derive(Clone)]
pub struct ControllerProcess {
    pub process: Process,
    pub links: Links,
    stopping: CancellationToken,
}

/// A client sees its request end in one of these ways.
#[derive(Clone, Debug)]
pub enum Response {
    Answered { answer: Answer, was_held: bool },
    Refused(Refused),
    Broken,
}

/// Dropping this is hanging up.
pub struct PendingResponse(oneshot::Receiver<Response>);

impl PendingResponse {
    pub async fn response(self) -> Response {
        self.0.await.unwrap_or(Response::Broken)
    }
}

impl Gateway {
    pub fn new(number: usize, installation: Weak<Installation>) -> Arc<Self> {
        Arc::new(Self {
            number,
            installation,
            proxy: Mutex::default(),
            replaced_proxies: Mutex::default(),
            controller: Mutex::default(),
            has_peers: watch::Sender::new(false),
            api: Switch::default(),
            peers: Switch::default(),
        })
    }

    pub fn proxy(&self) -> Option<ProxyProcess> {
        self.proxy.lock().clone().filter(|proxy| proxy.process.is_alive())
    }

    /// Returns the current proxy, and any that are draining.
    pub fn all_proxies(&self) -> Vec<ProxyProcess> {
        let replaced = self.replaced_proxies.lock().clone();
        replaced.into_iter().filter(|proxy| proxy.process.is_alive()).chain(self.proxy()).collect()
    }

    pub fn controller(&self) -> Option<ControllerProcess> {
        self.controller.lock().clone().filter(|controller| controller.process.is_alive())
    }

    pub fn is_owner(&self) -> bool {
        self.controller().is_some_and(|controller| *controller.links.owner.borrow() == Owner::This)
    }

    /// Starts whichever part is not running.
    pub async fn revive(self: &Arc<Self>) {
        if self.controller().is_none() {
            self.start_controller().await;
        }
        if self.proxy().is_none() {
            let proxy = self.start_proxy(BTreeSet::new());
            *self.proxy.lock() = Some(proxy);
        }
    }

    /// Replaces both parts as `rouse upgrade` does, and returns when the old proxy has drained.
    pub async fn upgrade(self: &Arc<Self>) {
        if let Some(old) = self.controller() {
            old.stopping.cancel();
            while old.process.is_alive() {
                sleep(Duration::from_millis(10)).await;
            }
        }
        self.revive().await;
        let Some(old) = self.proxy() else { return };
        let new = self.start_proxy(old.proxy.roster());
        let is_synced = timeout(Duration::from_secs(10), new.proxy.synced()).await.is_ok();
        let is_still_current =
            self.proxy().is_some_and(|current| Arc::ptr_eq(&current.requests, &old.requests));
        if !is_synced || !is_still_current {
            return new.process.kill();
        }
        *self.proxy.lock() = Some(new);
        self.replaced_proxies.lock().push(old.clone());
        old.proxy.drain();
        old.requests.until(|requests| *requests == 0).await;
        old.process.kill();
    }

    pub fn send(&self, destination: Destination, work: Work) -> PendingResponse {
        let (mut respond, response) = oneshot::channel();
        if let Some(ProxyProcess { process, proxy, is_accepting, requests }) = self.proxy() {
            let machine = self.installation().machine.clone();
            requests.change(|requests| *requests += 1);
            process.spawn(async move {
                is_accepting.until(|is_accepting| *is_accepting).await;
                tokio::select! {
                    biased;
                    () = respond.closed() => {}
                    outcome = forward(proxy, &machine, &destination, work) => {
                        let _ = respond.send(outcome.unwrap_or_else(Response::Refused));
                    }
                }
                requests.change(|requests| *requests -= 1);
            });
        }
        PendingResponse(response)
    }

    fn installation(&self) -> Arc<Installation> {
        self.installation.upgrade().unwrap()
    }

    fn start_proxy(self: &Arc<Self>, roster: BTreeSet<ProxyId>) -> ProxyProcess {
        let gateway = self.clone();
        let connect = move || {
            let controller = gateway.controller().ok_or(io::ErrorKind::ConnectionRefused)?;
            let (near, far) = network::connect(1, Vec::new());
            controller.process.spawn(controller.links.serve_local(far));
            Ok(near)
        };
        let pools = self.installation().config().server.pools;
        let (proxy, link) = Proxy::new(pools, roster, connect).unwrap();
        let process = Process::start_with(link);
        let is_accepting = Arc::new(Watched::new(false));
        let opening = is_accepting.clone();
        process.spawn(async move {
            let _ = timeout(FIRST_SYNC_WAIT, proxy.synced()).await;
            opening.change(|is_accepting| *is_accepting = true);
        });
        ProxyProcess { process, proxy, is_accepting, requests: Arc::default() }
    }

    async fn start_controller(self: &Arc<Self>) {
        let installation = self.installation();
        let server = installation.config().server;
        let (allocator, allocator_task) =
            oneshot::channel::<Option<rouse_controller::allocator::AllocatorTask>>();
        let process = Process::start_with(async move {
            if let Ok(Some(task)) = allocator_task.await {
                task.run().await;
            }
        });
        let platform = Simulated {
            machine: installation.machine.clone(),
            capacity: server.capacity.clone(),
            lease: installation.lease.clone(),
            gateway: self.number,
            api: self.api.clone(),
            process: process.clone(),
        };
        let connector =
            (installation.gateways.len() > 1).then(|| self.clone() as Arc<dyn OwnerConnector>);
        let (controller, task) = Controller::connect(&server, &platform, connector).await.unwrap();
        let _ = allocator.send(task);

        let running = ControllerProcess {
            process,
            links: controller.links.clone(),
            stopping: CancellationToken::new(),
        };
        *self.controller.lock() = Some(running.clone());
        let epoch = installation.machine.epoch();
        let startup = Startup {
            config: Box::new(move |driver| installation.follow_config(driver)),
            assigner: None,
            epoch,
            has_peers: self.has_peers.clone(),
        };
        running.process.clone().spawn(async move {
            // Whether it is told to stop or loses the lease, the process exits.
            let _ = controller.run(startup, &running.stopping).await;
            running.process.kill();
        });
    }
}

#[async_trait]
impl OwnerConnector for Gateway {
    async fn open_link(&self, address: SocketAddr) -> Result<Box<dyn Stream>, PeerError> {
        delay(5).await;
        let other = self.installation().gateways[usize::from(address.port())].clone();
        let is_reachable = self.peers.is_on() && other.peers.is_on() && other.is_owner();
        let Some(owner) = other.controller().filter(|_| is_reachable) else {
            return Err(PeerError::Unreachable(address, "it does not answer".into()));
        };
        let (near, far) = network::connect(3, vec![self.peers.clone(), other.peers.clone()]);
        owner.process.spawn(owner.links.serve_relayed(far));
        Ok(Box::new(near))
    }
}

/// This does what the proxy's dispatcher does, with the simulation's connections.
async fn forward(
    proxy: Proxy,
    machine: &Arc<Machine>,
    destination: &Destination,
    work: Work,
) -> Result<Response, Refused> {
    let mut request = proxy.admit(destination)?;
    let program = loop {
        let address = request.hold().await?;
        delay(2).await;
        match machine.connect(address) {
            Some(program) => break program,
            None => request.connection_refused()?,
        }
    };
    let limit = request.request_timeout().unwrap_or(Duration::MAX);
    let served =
        timeout(limit, machine.serve(program, work)).await.map_err(|_| request.time_out())?;
    let answer = served.ok_or_else(|| request.fail())?;
    let was_held = request.was_held();
    request.answer(200);
    Ok(Response::Answered { answer, was_held })
}
