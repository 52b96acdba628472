//! This is a service's side of dependencies and groups: what it makes of its directives, and what it tells the
//! coordinator.

use rouse_shared::link::QuietGroup;

use super::scaling::Reason;
use super::{Instance, Lifecycle};
use crate::planner::alarm::Alarm;
use crate::planner::coordinator::{Blocker, Condition, Keeper, Wakefulness};
use crate::planner::model::{InstanceState, StackRoom};

impl Lifecycle {
    /// Lets a service whose start has failed try again at once. A release that was turned down stays so.
    pub fn retry_for_dependent(&mut self) {
        if !self.instances.any(Instance::is_ready) && self.rollout.rejected().is_none() {
            self.allow_retry();
        }
    }

    /// Returns the dependency for want of which the service gives up, and refuses its requests.
    pub(super) fn failed_dependency(&self) -> Option<&Blocker> {
        let is_serving = self.instances.any(Instance::is_ready);
        let is_needed = is_serving && self.directives.must_stay;
        self.directives
            .blocker
            .as_ref()
            .filter(|blocker| blocker.ends_dependent(is_serving) && !is_needed)
    }

    /// Says whether the rest of the stack lets an instance start.
    pub(super) fn may_start(&self) -> bool {
        self.directives.blocker.is_none() && self.directives.room == StackRoom::Granted
    }

    /// A program may call the services that it names as soon as it starts. Their ports are open once a proxy has
    /// answered a snapshot.
    pub(super) fn awaits_ports(&self) -> bool {
        !self.spec.release.links.is_empty() && !self.traffic.has_any_report()
    }

    /// Says whether the service is awake only for the sake of others.
    pub(super) fn is_only_kept(&self) -> bool {
        self.directives.keeper.is_some() && self.idleness.active_at().is_none()
    }

    /// On loopback an address tells nobody apart.
    pub(super) fn quiet_group(&self) -> Option<QuietGroup> {
        let id = self.spec.group.as_ref().filter(|_| !self.spec.scaling.group_calls_count)?.clone();
        let addresses = self.instances.iter().filter_map(|instance| Some(instance.address?.ip()));
        Some(QuietGroup {
            id,
            callers: addresses.filter(|address| !address.is_loopback()).collect(),
        })
    }

    /// This is the last step of a plan. The turn, the rank and the wakefulness have been stated along the way.
    pub(super) fn state_needs(&mut self, alarm: &mut Alarm) {
        if self.is_proving(alarm) && self.needs.wakefulness == Wakefulness::Asleep {
            self.needs.wakefulness = Wakefulness::Alone;
        }
        self.needs.condition = self.condition(alarm);
        self.needs.is_up = self.instances.any(Instance::is_up);
        self.needs.has_instances = !self.instances.is_empty();
        self.needs.is_exiting = self
            .instances
            .any(|instance| instance.state == InstanceState::Stopping && instance.is_healthy);
        self.needs.rooms = self.bidder.stack_rooms();
    }

    fn condition(&self, alarm: &mut Alarm) -> Condition {
        let release = self.rollout.current().or(self.rollout.pending());
        if self.is_removed {
            // It is in nobody's way, and goes when the last of its dependents has.
            Condition::Ready
        } else if self.is_stopped || self.spec.suspended {
            Condition::Stopped
        } else if self.traffic.port_error().is_some() {
            Condition::Failed
        } else if self.instances.any(Instance::is_ready) {
            Condition::Ready
        } else if self.failure_gate(alarm).is_some() {
            Condition::Failed
        } else if release.is_some_and(|release| release.cannot_start) {
            Condition::Doubtful
        } else {
            Condition::NotReady
        }
    }

    /// Puts a reason into words, with the name of any other service that it concerns.
    pub(super) fn describe(&self, reason: Reason) -> String {
        match (reason, &self.directives.keeper, &self.directives.blocker) {
            (Reason::Kept, Some(Keeper::Dependent(name)), _) => {
                format!("kept awake by {name}, which depends on it")
            }
            (Reason::Kept, Some(Keeper::GroupMember(name)), _) => {
                format!("kept awake by {name}, which is in its group")
            }
            (Reason::Dependency, _, Some(Blocker { service, condition })) => match condition {
                Condition::Stopped => format!("its dependency {service} is stopped"),
                Condition::Failed | Condition::Doubtful => {
                    format!("its dependency {service} has failed")
                }
                Condition::NotReady | Condition::Ready => {
                    format!("waiting for its dependency {service}")
                }
            },
            (Reason::InUse, ..) if let Some(user) = &self.direct_user => {
                format!("{user} depends on it and is running, and is not Rouse's to stop")
            }
            (Reason::Bypassed, ..) if let Some(cause) = &self.bypass => {
                format!("does not sleep, because {cause}")
            }
            _ => reason.to_string(),
        }
    }
}
