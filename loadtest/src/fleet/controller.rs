//! This is the real planner and link, on a platform where a start costs nothing: every instance is
//! the one backend.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use futures_util::{FutureExt, SinkExt, StreamExt};
use rouse_controller::planner::{Action, Event, Observation, PersistedState, Planner};
use rouse_controller::planner::{Command, Failure};
use rouse_shared::config::{Config, Document, Documents, Overrides, Service};
use rouse_shared::link::{Codec, Down, Up};
use rouse_shared::name::{InstanceId, ProxyId, ServiceId};
use rouse_shared::route::Route;
use tokio::net::{UnixListener, UnixStream};
use tokio_util::codec::Framed;

const MOST_PER_PLAN: usize = 256;

struct Controller {
    planner: Planner,
    proxy: ProxyId,
    link: Framed<UnixStream, Codec<Up>>,
    owners: HashMap<InstanceId, ServiceId>,
    /// Each service goes to sleep as soon as it has answered.
    are_sleepy: bool,
    backend: SocketAddr,
}

pub fn host(number: u32) -> String {
    format!("s{number}.fleet.localhost")
}

/// Serves one proxy, whose state directory is the default one, until it leaves.
pub fn serve((services, are_sleepy, backend): (u32, bool, SocketAddr)) -> Result<()> {
    let text = format!(
        "name = \"fleet\"\nlimits = {{ max_requests = 1000, max_starts = 1000 }}\n\
         services.s = {{ command = [\"none\"], serverless = {{ max_concurrency = 64, upstream_idle_seconds = 60, min_replicas = {} }} }}",
        u8::from(!are_sleepy)
    );
    let documents =
        Documents { main: Document { path: "/rouse.toml".into(), text }, apps: Vec::new() };
    let Config { limits, services: models, .. } = Config::check(&documents, &Overrides::default())?;
    let model = models.first().context("no service")?;
    let service = |number| {
        let routes = vec![Route::of_host(host(number))];
        Ok(Service { id: format!("fleet/s{number}").parse()?, routes, ..model.clone() })
    };
    let services: Vec<Service> = (0..services).map(service).collect::<Result<_>>()?;
    let proven =
        PersistedState { good: Some(Arc::new(model.release.clone())), ..PersistedState::default() };
    let persisted_states =
        services.iter().map(|service| (service.id.clone(), proven.clone())).collect();
    let now = Instant::now();
    let mut planner = Planner::new(persisted_states, Duration::from_secs(60), 0, now, now);
    planner.handle(Event::Configured(limits, services), now);

    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let mut link = Framed::new(
            UnixListener::bind(".rouse/link.sock")?.accept().await?.0,
            Codec::default(),
        );
        let Some(Up::Hello(hello)) = link.next().await.transpose()? else { bail!("no hello") };
        let proxy = hello.proxy;
        planner.handle(Event::ProxyJoined { hello, is_relayed: false }, now);
        let mut controller =
            Controller { planner, proxy, link, owners: HashMap::new(), are_sleepy, backend };
        controller.link.feed(Down::Limits(limits.into())).await?;
        controller.act().await?;
        controller.link.send(Down::Synced).await?;
        controller.run().await
    })
}

impl Controller {
    async fn run(&mut self) -> Result<()> {
        loop {
            let deadline = self
                .planner
                .next_deadline()
                .unwrap_or_else(|| Instant::now() + Duration::from_secs(60));
            let first = tokio::time::timeout_at(deadline.into(), self.link.next()).await.ok();
            let more = std::iter::from_fn(|| self.link.next().now_or_never());
            let now = Instant::now();
            for message in first.into_iter().chain(more).take(MOST_PER_PLAN) {
                match message.transpose()? {
                    Some(Up::Demand(demand)) => {
                        self.planner.handle(Event::Demand(self.proxy, demand), now)
                    }
                    Some(Up::Synced | Up::Beat(_) | Up::Served(_) | Up::Refused(_)) => {}
                    None | Some(Up::Hello(_) | Up::Draining | Up::Gone) => return Ok(()),
                }
            }
            self.act().await?;
        }
    }

    async fn act(&mut self) -> Result<()> {
        while let now = Instant::now()
            && let actions = self.planner.plan(now)
            && !actions.is_empty()
        {
            for action in actions {
                let (service, instance, seen) = match action {
                    Action::Start(service, instance, _) => {
                        self.owners.insert(instance, service.clone());
                        if self.are_sleepy {
                            self.planner.command(&service, Command::Sleep, now)?;
                        }
                        (
                            service,
                            instance,
                            [
                                Observation::Launched { address: self.backend, pid: None },
                                Observation::Ready,
                            ],
                        )
                    }
                    Action::Stop(instance) => {
                        let service =
                            self.owners.remove(&instance).context("an unknown instance")?;
                        (
                            service,
                            instance,
                            [Observation::Exited(Failure::default()), Observation::Gone],
                        )
                    }
                    Action::Publish(snapshot) => {
                        self.link.feed(Down::Snapshot(snapshot)).await?;
                        continue;
                    }
                    _ => continue,
                };
                for observation in seen {
                    self.planner
                        .handle(Event::Observed(service.clone(), instance, observation), now);
                }
            }
        }
        Ok(SinkExt::<Down>::flush(&mut self.link).await?)
    }
}
