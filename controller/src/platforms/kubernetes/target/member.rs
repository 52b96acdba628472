//! This is one instance of a workload, and the pod that it has.

use std::net::SocketAddr;
use std::sync::Arc;

use rouse_shared::config::Port;
use rouse_shared::name::InstanceId;

use crate::planner::InstanceState;
use crate::planner::{Observation, Obstacle, Severity};
use crate::platforms::kubernetes::identity::known_as;
use crate::platforms::kubernetes::pod::{Container, ObservedPod};

pub struct Member {
    pub id: InstanceId,
    /// An instance is wanted until it is stopped, or its pod is lost.
    pub is_wanted: bool,
    pub pod: Option<Arc<ObservedPod>>,
    /// Ordinals here count from the workload's first.
    pub ordinal: Option<u32>,
    pub health: Health,
    /// This many exits of its container are not held against it.
    pub earlier_exits: u32,
    /// This comes from the events of a pod that is being created.
    pub hint: Option<Obstacle>,
    pub obstacle: Option<Obstacle>,
    /// The pod has served, and no longer answers attempts to connect.
    pub is_out_of_reach: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Starting,
    /// The pod would serve, and the planner has yet to be told.
    Passed {
        has_served: bool,
    },
    Serving,
    /// The pod no longer passes its probes.
    Failing,
}

impl Member {
    pub fn new(id: InstanceId, ordinal: Option<u32>) -> Self {
        Self {
            id,
            is_wanted: true,
            pod: None,
            ordinal,
            health: Health::Starting,
            earlier_exits: 0,
            hint: None,
            obstacle: None,
            is_out_of_reach: false,
        }
    }

    /// Notes that the pod is up, so that its container's next exit is a crash.
    pub fn mark_up(&mut self, health: Health, port: Option<&Port>) {
        self.earlier_exits = self.server(port).map_or(0, |(container, _)| container.exits);
        self.health = health;
        self.is_out_of_reach = false;
    }

    pub fn is_serving(&self) -> bool {
        self.health == Health::Serving
    }

    /// Says whether the instance has ever served. If so it may have requests, even if it is no
    /// longer serving.
    pub fn has_served(&self) -> bool {
        !matches!(self.health, Health::Starting | Health::Passed { has_served: false })
    }

    pub fn server(&self, port: Option<&Port>) -> Option<(&Container, Option<SocketAddr>)> {
        let pod = self.pod.as_ref()?;
        let (container, port) = pod.server(port)?;
        Some((container, pod.ip.map(|ip| SocketAddr::new(ip, port))))
    }

    /// Says whether a new pod would be ready sooner than this one. A StatefulSet replaces no pod on a lost node, since
    /// that may still be running.
    pub fn is_stuck(&self) -> bool {
        self.pod.as_ref().is_some_and(|pod| {
            let has_lost_node = self.is_out_of_reach && !pod.is_ready() && self.ordinal.is_none();
            !self.is_serving() && (pod.back_off.is_some() || has_lost_node)
        })
    }

    pub fn identity(&self, port: Option<&Port>) -> Option<(InstanceId, Observation)> {
        let (container, _) = self.server(port)?;
        Some((self.id, Observation::KnownAs(known_as(&self.pod.as_ref()?.uid, container.exits))))
    }

    pub fn find_obstacle(&self, pod: &ObservedPod, port: Option<&Port>) -> Option<Obstacle> {
        let Some((container, _)) = pod.server(port) else {
            return Some(Obstacle::fatal(
                "has no such port as the service names, or none at all; set `port`",
            ));
        };
        match container.exits {
            _ if container.is_running || container.last_exit.is_none() => {
                let hint = self.hint.clone().filter(|_| pod.is_being_created);
                pod.obstacle.as_deref().cloned().or(hint)
            }
            exits if exits > self.earlier_exits => Some(Obstacle {
                failure: container.failure(InstanceState::Starting),
                severity: Severity::Fatal,
            }),
            // It did serve, and the kubelet will start it again.
            _ => None,
        }
    }
}
