//! This converts the planner's types to the API's, which are a contract and so are kept apart.

use rouse_shared::config::Service;

use super::{
    Advice, Command, Explanation, Failure, InstanceState, InstanceStatus, MonitorRule, NodeReport,
    Placement, ServiceStatus, State, Summary,
};
use crate::capacity::NodeReplicas;
use crate::planner;

impl From<planner::ServiceStatus<'_>> for ServiceStatus {
    fn from(status: planner::ServiceStatus<'_>) -> Self {
        let routes = &status.spec.routes;
        Self {
            name: status.spec.id.clone(),
            state: status.state.into(),
            reason: status.reason,
            hosts: routes.iter().map(|route| route.host.clone()).collect(),
            routes: routes.clone(),
            fallback: status.spec.policy.fallback.clone(),
            protocol: status.spec.release.protocol,
            listen: status.spec.ports.first().map(|port| port.address),
            depends_on: status.spec.depends_on.clone(),
            group: status.spec.group.as_ref().map(ToString::to_string),
            kept_awake_by: status.kept_awake_by,
            requests_in_flight: status.requests.saturating_sub(status.held),
            requests_held: status.held,
            streams: status.streams,
            on_probation: status.is_on_probation,
            refusals: Vec::new(),
            wanted: status.wanted,
            ceiling: status.ceiling,
            instances: status.instances.iter().map(InstanceStatus::from).collect(),
            release: status.release.map(|release| release.to_string()),
            pending_release: status.pending_release.map(|release| release.to_string()),
            last_failure: status.last_failure.map(Failure::from),
            warnings: Vec::new(),
        }
    }
}

impl State {
    /// Returns the state under which lists show a service. They are searched for what needs mending, which an earlier
    /// release that still runs would hide.
    pub(crate) fn in_lists(status: &planner::ServiceStatus<'_>) -> Self {
        if status.is_failing { Self::Failed } else { status.state.into() }
    }
}

impl From<&planner::ServiceStatus<'_>> for Summary {
    fn from(status: &planner::ServiceStatus<'_>) -> Self {
        Self {
            name: status.spec.id.clone(),
            state: State::in_lists(status),
            reason: status.reason.clone(),
            protocol: status.spec.release.protocol,
            ready: status.instances.iter().filter(|instance| instance.is_ready()).count(),
            ceiling: status.ceiling,
            requests: status.requests,
            saved_seconds: None,
        }
    }
}

impl From<planner::Explanation<'_>> for Explanation {
    fn from(explanation: planner::Explanation<'_>) -> Self {
        let Service { scaling, policy, .. } = explanation.status.spec;
        let advice =
            |planner::Advice { instances, reason, decides }| Advice { instances, reason, decides };
        Self {
            service: explanation.status.into(),
            min_replicas: scaling.min_replicas,
            max_replicas: (!scaling.is_auto).then_some(scaling.max_replicas),
            advice: explanation.advice.into_iter().map(advice).collect(),
            prewarm: explanation.prewarm,
            room: None,
            stack_wake: None,
            monitors: policy.monitor_rules().map(MonitorRule::from).collect(),
        }
    }
}

impl From<&planner::Instance> for InstanceStatus {
    fn from(instance: &planner::Instance) -> Self {
        Self {
            id: instance.id.to_string(),
            state: instance.state.into(),
            frozen: instance.is_frozen(),
            spare: instance.is_ready() && instance.is_spare,
            release: instance.release.to_string(),
            pid: instance.pid,
            address: instance.listens_at(),
            container: instance.container.as_deref().map(String::from),
            placement: instance.placement.as_deref().cloned().map(Placement::from),
            obstacle: instance.obstacle.as_ref().map(|obstacle| obstacle.failure.message.clone()),
            last_probe: instance.last_probe.clone(),
        }
    }
}

impl From<planner::Placement> for Placement {
    fn from(planner::Placement { namespace, name, container, node }: planner::Placement) -> Self {
        Self { namespace, pod: name, container, node }
    }
}

impl From<NodeReplicas> for NodeReport {
    fn from(NodeReplicas { node, replicas, bound_by }: NodeReplicas) -> Self {
        Self { node, replicas, bound_by }
    }
}

impl From<planner::LastFailure<'_>> for Failure {
    fn from(planner::LastFailure { failure, age, is_over }: planner::LastFailure<'_>) -> Self {
        let planner::Failure { message, exit_status, signal, last_lines } = failure.clone();
        let seconds_ago = age.map(|age| age.as_secs());
        Self { message, exit_status, signal, last_lines, seconds_ago, is_over }
    }
}

impl From<planner::ServiceState> for State {
    fn from(state: planner::ServiceState) -> Self {
        match state {
            planner::ServiceState::Sleeping => Self::Sleeping,
            planner::ServiceState::Waking => Self::Waking,
            planner::ServiceState::Running => Self::Running,
            planner::ServiceState::Stopped => Self::Stopped,
            planner::ServiceState::Failed => Self::Failed,
        }
    }
}

impl From<planner::InstanceState> for InstanceState {
    fn from(state: planner::InstanceState) -> Self {
        match state {
            planner::InstanceState::Starting => Self::Starting,
            planner::InstanceState::Ready => Self::Ready,
            planner::InstanceState::Draining => Self::Draining,
            planner::InstanceState::Stopping => Self::Stopping,
        }
    }
}

impl From<Command> for planner::Command {
    fn from(command: Command) -> Self {
        match command {
            Command::Stop => Self::Stop,
            Command::Resume => Self::Resume,
            Command::Wake => Self::Wake,
            Command::Sleep => Self::Sleep,
        }
    }
}
