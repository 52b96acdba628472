//! This is someone else's workload while it is one of Rouse's services: its size, its Services, and what has to be
//! given back.
//!
//! A Service is led through the gateway in three steps. Each of its ports gets one of the gateway's, which is stored
//! and opened (`stand_in`). An EndpointSlice then lists those, and last the Service's selector gets a label that no pod
//! has (`writes`, `selector`). Giving it back goes the other way (`handback`).

mod gateway_ports;
pub mod handback;
mod network_policy;
mod selector;
mod stand_in;
mod survey;
mod writes;

use std::collections::BTreeMap;
use std::time::Duration;

use rouse_shared::config::{MOST_REPLICAS, Service, ServiceChoice, Workload};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

pub use gateway_ports::GatewayPorts;
pub use survey::WorkloadContext;
pub use writes::{Writer, WritesDone};

use super::InstallationInfo;
use super::notices::Notice;
use super::render::RenderedObject;
use super::target::Rights;
use stand_in::StandIns;
use survey::Survey;

/// Every node and ingress has this long to learn that a Service's endpoints have changed.
pub const SPREADING: Duration = Duration::from_secs(5);

/// This is stored, so that any later controller can give the workload back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BorrowRecord {
    pub workload: Workload,
    /// This is the object's uid, and the count that its owner gave it.
    pub found: Option<(String, u32)>,
    /// An earlier release has managed the workload. That noted no count, and left Services alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inherited: bool,
    /// These are the gateway's ports, by `SERVICE/PORT NAME`.
    #[serde(default)]
    pub ports: BTreeMap<String, u16>,
}

pub struct Borrowed {
    /// This is the service as its file or its annotations describe it.
    pub described: Service,
    /// Only a workload that has opted in has this.
    pub choice: Option<ServiceChoice>,
    pub record: BorrowRecord,
    /// The workload has opted out, or its service has been removed.
    pub is_leaving: bool,
    /// The record has been stored with a count in it.
    pub is_recorded: bool,
    /// This is the count while the workload is awake, if that is not Rouse's to choose.
    owners_size: Option<u32>,
    stand_ins: StandIns,
    pub bypass: Option<Bypass>,
    pub writer: Writer,
}

/// This says why traffic can get round the gateway, so that the workload has to stay awake.
#[derive(Clone, Debug, PartialEq)]
pub enum Bypass {
    /// Its Services are on their way to the gateway, or back.
    InTransit(&'static str),
    Unsafe(String),
    Other(String),
}

/// A review of a workload needs this much from outside.
pub struct ReviewInputs<'a> {
    pub ports: &'a mut GatewayPorts,
    /// `rouse restore` is giving everything back.
    pub is_restoring: bool,
    /// This says whether another workload leads its Services through the gateway.
    pub is_borrowed: &'a dyn Fn(&Workload) -> bool,
    /// This says whether traffic to another service would wake this one too.
    pub wakes_with_others: &'a dyn Fn(&Service) -> bool,
    pub now: Instant,
}

impl BorrowRecord {
    pub fn new(workload: Workload) -> Self {
        Self { workload, found: None, is_inherited: false, ports: BTreeMap::new() }
    }

    /// Returns the count to give back, unless the workload has never been seen.
    pub fn count(&self) -> Option<u32> {
        self.found.as_ref().map(|(_, count)| *count)
    }
}

impl Borrowed {
    pub fn new(described: Service, record: BorrowRecord) -> Self {
        Self {
            described,
            choice: None,
            is_leaving: false,
            is_recorded: record.found.is_some() || record.is_inherited,
            record,
            owners_size: None,
            stand_ins: StandIns::default(),
            bypass: None,
            writer: Writer::default(),
        }
    }

    /// One that is leaving goes on serving through its Services until those have been given back.
    pub fn is_served(&self) -> bool {
        !self.is_leaving || !self.stand_ins.is_empty()
    }

    pub fn stop_serving(&mut self) {
        self.stand_ins = StandIns::default();
    }

    /// Has the HTTP clients of its ports open new connections, which then go to the pods.
    pub fn close_ports(&mut self, now: Instant) {
        self.stand_ins.retire_all(now);
    }

    pub fn rights(&self) -> Rights {
        Rights { owners_size: self.owners_size, must_not_shrink: !self.is_recorded }
    }

    pub fn gateway_policy(&self, install: &InstallationInfo) -> Option<RenderedObject> {
        self.stand_ins.policy(install, &self.described.id)
    }

    /// Returns the service as the planner is to know it.
    pub fn spec(&self) -> Service {
        let mut spec = self.described.clone();
        let scaling = &mut spec.scaling;
        if let Some(size) = self.owners_size {
            let size = size.min(MOST_REPLICAS);
            scaling.is_sized_by_owner = true;
            scaling.awake_replicas = size;
            scaling.max_replicas = size;
            scaling.min_replicas = scaling.min_replicas.min(size);
            scaling.is_auto = false;
            scaling.spare = 0;
        } else if let Some(found) = self.record.count() {
            scaling.awake_replicas = found.clamp(1, scaling.max_replicas);
        }
        if self.is_leaving {
            spec.routes.clear();
            spec.suspended = false;
        }
        self.stand_ins.add_to(&mut spec);
        spec
    }

    /// Takes in what has changed about the workload, and decides what to write. Returns when to look again.
    pub fn review(
        &mut self,
        context: WorkloadContext<'_>,
        inputs: ReviewInputs<'_>,
    ) -> Option<Instant> {
        let is_handed_over = self.is_leaving || inputs.is_restoring;
        self.follow_size(context, is_handed_over);
        let is_awake = context.observed.replicas > 0;
        if is_handed_over && (self.is_leaving || !self.stand_ins.is_empty()) {
            self.writer.forget_services();
            self.bypass = is_awake.then_some(Bypass::InTransit("it is being given back"));
            return None;
        }

        let mut survey = match &self.choice {
            Some(choice) if !self.record.is_inherited || choice.names.is_some() => {
                context.survey(choice)
            }
            _ => Survey::default(),
        };
        // A workload that cannot sleep anyway is left as it is.
        if survey.problem.is_some() || is_handed_over {
            survey.services.retain(|service| service.observed.is_redirected);
        }
        let ReviewInputs { ports, now, .. } = inputs;
        if let Err(problem) =
            self.stand_ins.follow(&survey.services, context, &mut self.record, ports, now)
        {
            survey = Survey { services: Vec::new(), problem: Some(problem) };
        }
        if is_handed_over {
            self.bypass = is_awake.then_some(Bypass::InTransit("it is being given back"));
            return None;
        }
        let next_write = self.writer.plan(
            context,
            &survey.services,
            &self.stand_ins,
            &self.record,
            inputs.is_borrowed,
            now,
        );

        // A file may have it woken by hand, or by a service in any other namespace.
        let can_be_woken = || {
            self.choice.is_none()
                || self.wakes_by_itself()
                || (inputs.wakes_with_others)(&self.described)
        };
        let detour = survey.services.iter().find(|service| !service.observed.is_redirected);
        let bypass = match (survey.problem, detour) {
            (Some(problem), _) => Some(Bypass::Unsafe(problem)),
            (None, Some(service)) => Some(self.writer.why_not_redirected(service)),
            (None, None) if !can_be_woken() => Some(Bypass::Other(
                "nothing could wake it; give it a Service or rouse/hosts, or put it in a group with a workload that has one".into(),
            )),
            (None, None) => None,
        };
        // Rouse wakes only what it has put to sleep itself.
        let has_slept = self.record.count() != Some(0);
        self.bypass = bypass
            .filter(|bypass| is_awake || (has_slept && !matches!(bypass, Bypass::InTransit(_))));
        next_write.into_iter().chain(self.stand_ins.next_deadline()).min()
    }

    pub fn wakes_by_itself(&self) -> bool {
        let Service { routes, ports, scaling, .. } = &self.described;
        !routes.is_empty()
            || !ports.is_empty()
            || !self.stand_ins.is_empty()
            || scaling.awake_hours.is_some()
    }

    fn follow_size(&mut self, context: WorkloadContext<'_>, is_handed_over: bool) {
        let observed = context.observed;
        let noted = observed.marks().and_then(|marks| marks.found_replicas);
        self.record.found.take_if(|(uid, _)| *uid != observed.uid);
        // Rouse may have put an inherited one to sleep, before its namespace opted in.
        let least = u32::from(self.record.is_inherited);
        self.record.is_inherited &= noted.is_none() && !context.surroundings().opts_in_all();
        if self.record.found.is_none() && !self.record.is_inherited {
            let count = noted.unwrap_or(observed.replicas.max(least));
            self.record.found = Some((observed.uid.clone(), count));
            self.is_recorded = false;
        }
        self.is_recorded |= noted.is_some();

        let autoscalers_minimum = context.surroundings().autoscalers_minimum(context.workload);
        let is_kept = !self.record.is_inherited && !self.described.scaling.is_maximum_chosen;
        if is_kept
            && autoscalers_minimum.is_none()
            && !is_handed_over
            && let Some((_, found)) = &mut self.record.found
            && observed.replicas > 0
            && observed.replicas != (*found).max(1)
        {
            *found = observed.replicas;
        }
        let size = match observed.replicas {
            0 => autoscalers_minimum.or(self.record.count()).unwrap_or(1).max(1),
            replicas => replicas,
        };
        self.owners_size =
            (is_kept || is_handed_over || autoscalers_minimum.is_some()).then_some(size);
    }
}

impl Bypass {
    pub fn cause(&self) -> &str {
        match self {
            Self::InTransit(cause) => cause,
            Self::Unsafe(cause) | Self::Other(cause) => cause,
        }
    }

    pub fn notice(&self) -> Option<Notice> {
        match self {
            Self::InTransit(_) => None,
            Self::Unsafe(cause) => {
                Some(Notice::refused(format!("It does not sleep, because {cause}")))
            }
            Self::Other(cause) => Some(Notice::kept_awake(cause)),
        }
    }
}
