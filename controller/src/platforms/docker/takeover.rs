//! A controller takes over here: it adopts what the records describe, and starts the platform's tasks.

use std::io;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use rouse_shared::config::{Docker, Server};
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::info;

use super::changes::Changes;
use super::container::Container;
use super::discovery::{self, Discovery};
use super::durable::DurableState;
use super::engine::Engine;
use super::instances::{self, Containers};
use super::location::GatewayLocation;
use super::logs::ContainerLogs;
use super::made::{self, Networks, Owner};
use super::monitor::Monitor;
use super::record::{Record, Stage};
use super::shared::Shared;
use super::{borrowed, events};
use crate::planner::Event;
use crate::platform::assignment::{AssignmentRecord, FoundClaim};
use crate::platform::budget::Budget;
use crate::platform::persisted::{self, StateWriter};
use crate::platform::{Context, Parts, PlatformError, Report, Takeover};
use crate::pools::{Assignment, FoundMember, PoolReport};
use crate::task::unblock;
use crate::warnings::Warnings;

pub struct DockerTakeover {
    pub server: Server,
    pub settings: Docker,
    pub engine: Engine,
    pub location: Arc<GatewayLocation>,
    pub budget: Budget,
    pub logs: ContainerLogs,
    pub warnings: Warnings,
}

/// An earlier controller left this instance.
struct Survivor {
    monitor: Monitor,
    container: Container,
    claim: FoundClaim,
}

#[async_trait]
impl Takeover for DockerTakeover {
    async fn take_over(self: Box<Self>, context: Context) -> Result<Parts, PlatformError> {
        let Self { server, settings, engine, location, budget, logs, warnings } = *self;
        let Context { config, inbox, allocator, assigner } = context;
        let state_dir = server.state_dir.clone();
        let (persisted_states, records) = unblock(move || {
            let with_claim = |record: Record| {
                (
                    AssignmentRecord::read(&Record::assignment_of(record.instance, &state_dir)),
                    record,
                )
            };
            let records: Vec<_> =
                Record::read_all(&state_dir)?.into_iter().map(with_claim).collect();
            io::Result::Ok((persisted::load_state(&state_dir)?, records))
        })
        .await?;
        let owner = Owner::new(&settings, &server.state_dir);
        let shared = Arc::new(Shared {
            engine: engine.patient(),
            impatient_engine: engine.clone(),
            networks: Networks::new(&settings, &owner, location.clone()),
            location,
            owner,
            changes: Changes::default(),
            durable: DurableState::open(&server.state_dir).await?,
            state_dir: server.state_dir.clone(),
            secrets_dir: server.secrets_dir,
            inbox,
            warnings,
            budget,
            assigner,
            registry: Mutex::default(),
            registry_changes: watch::Sender::new(()),
            discovery_due: Notify::new(),
            launches: TaskTracker::new(),
            closed: CancellationToken::new(),
        });
        logs.0.get_or_init(|| shared.clone());

        let mut survivors = Vec::new();
        for (claim, record) in records {
            survivors.extend(Survivor::find(&shared, record, claim).await?);
        }
        let own_shared = shared.clone();
        shared.spawn(events::follow(engine, move |news| discovery::on_news(&own_shared, news)));
        let borrowed = survivors.iter().filter(|survivor| survivor.monitor.record.is_borrowed);
        let known = borrowed.map(|survivor| survivor.container.clone()).collect();
        let mut discovery = Discovery::new(shared.clone(), allocator, config, known);
        let mut reports: Vec<Report> =
            discovery.begin().await?.into_iter().map(Report::Event).collect();
        reports.extend(survivors.into_iter().filter_map(Survivor::adopt));
        reports.extend(discovery.take_in_running().into_iter().map(Report::Event));
        shared.inbox.send_all(reports);
        shared.spawn(discovery.run());

        let state_dir = server.state_dir.clone();
        let history = unblock(move || persisted::load_history(&state_dir)).await;
        let state_writer = StateWriter::start(server.state_dir, persisted_states.clone())?;
        let containers = Arc::new(Containers { shared, state_writer });
        Ok(Parts {
            persisted_states,
            history,
            discovery: containers.clone(),
            instances: containers.clone(),
            pools: containers.clone(),
            store: containers,
        })
    }
}

impl Survivor {
    /// Registers the instance of a record, or removes the record if nothing is left to do for it.
    async fn find(
        shared: &Arc<Shared>,
        mut record: Record,
        claim: FoundClaim,
    ) -> Result<Option<Self>, PlatformError> {
        let found = shared.impatient_engine.inspect(&record.container).await?;
        let is_same_run = |container: &Container| {
            container.has_processes()
                && record.started_at.is_none_or(|at| at == container.started_at)
        };
        let Some(container) =
            found.filter(|container| is_same_run(container) || !record.is_borrowed)
        else {
            let state_dir = shared.state_dir.clone();
            unblock(move || record.remove(&state_dir)).await;
            return Ok(None);
        };
        if !is_same_run(&container) {
            record.stage = Stage::Stopping;
        }
        let control =
            shared.registry.lock().register(&record.service, record.instance, Some(&container.id));
        Ok(Some(Self {
            monitor: Monitor { shared: shared.clone(), control, record },
            container,
            claim,
        }))
    }

    /// Starts the instance's task, and returns what the planner is to know. A member whose assignment is in doubt is
    /// nobody's. It is not reported, and its task ends it.
    fn adopt(self) -> Option<Report> {
        let Self { mut monitor, container, claim } = self;
        let record = &mut monitor.record;
        info!(service = %record.service, instance = %record.instance, container = container.name(), "adopted");
        let adopted = instances::adopted(record, record.stage.into());
        *monitor.control.address.lock() = adopted.address;
        let report = match (claim, adopted.address.filter(|_| monitor.shared.assigner.is_some())) {
            (FoundClaim::None, _) => Some(Report::Event(Event::Adopted(adopted))),
            (FoundClaim::Assigned(function), Some(address)) => {
                let name = Some(container.name().into());
                Some(Report::Pool(PoolReport::Found(Box::new(FoundMember {
                    member: record.instance,
                    function: Arc::new(function),
                    assignment: Assignment {
                        address,
                        known_as: record.instance,
                        pid: None,
                        placement: None,
                        container: name,
                    },
                    release: Some(record.release),
                }))))
            }
            (FoundClaim::Assigned(_) | FoundClaim::InDoubt, _) => {
                record.stage = Stage::Stopping;
                None
            }
        };
        if record.is_borrowed {
            instances::spawn(monitor, |monitor| borrowed::adopt(monitor, container));
        } else {
            let reservation = monitor.shared.budget.adopt(made::start_of(record));
            instances::spawn(monitor, |monitor| made::adopt(monitor, container, reservation));
        }
        report
    }
}
