//! This is a service's instances: which of them stay, and when the others are frozen or stopped.
//!
//! Nothing is frozen or stopped until every proxy has reported it drained, so no request is ever left with
//! a process that cannot answer.

use std::cmp::Reverse;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use rouse_shared::config::{ReleaseId, Service, UpdateStrategy};
use rouse_shared::name::InstanceId;

use super::PlanContext;
use super::instance::{Instance, Pause};
use super::outbox::Outbox;
use super::release_state::ReleaseState;
use super::rollout::Releases;
use super::traffic::Traffic;
use crate::planner::alarm::Alarm;
use crate::planner::event::{Action, Note};
use crate::planner::model::InstanceState;
use crate::planner::proxies::Proxies;

/// Requests are held while a recreated service drains, so its streams get no longer than this.
const STREAMS_BEFORE_RECREATING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct InstanceSet(Vec<Instance>);

/// A plan keeps this many instances.
pub struct InstanceTargets<'a> {
    /// So many should be in routing.
    pub wanted: u32,
    /// This also counts the spare ones.
    pub with_spares: u32,
    /// The room of the instances with these names has gone to another service.
    pub displaced: &'a [String],
}

/// This says how long draining instances are waited for.
pub struct DrainRules {
    request_limit: Option<Duration>,
    stream_limit: Duration,
    /// This instance is not stopped at all.
    pub standby: Option<InstanceId>,
}

impl Deref for InstanceSet {
    type Target = [Instance];

    fn deref(&self) -> &[Instance] {
        &self.0
    }
}

impl DerefMut for InstanceSet {
    fn deref_mut(&mut self) -> &mut [Instance] {
        &mut self.0
    }
}

impl InstanceSet {
    pub fn add(&mut self, instance: Instance) {
        self.0.push(instance);
    }

    pub fn remove(&mut self, index: usize) {
        self.0.remove(index);
    }

    pub fn index_of(&self, id: InstanceId) -> Option<usize> {
        self.iter().position(|instance| instance.id == id)
    }

    pub fn any(&self, holds: impl Fn(&Instance) -> bool) -> bool {
        self.iter().any(holds)
    }

    pub fn count(&self, holds: impl Fn(&Instance) -> bool) -> u32 {
        self.iter().filter(|instance| holds(instance)).count() as u32
    }

    pub fn ready(&self) -> impl Iterator<Item = &Instance> {
        self.iter().filter(|instance| instance.is_ready())
    }

    /// Returns how many instances of a release can usefully be started now.
    pub fn missing(&self, release_state: &ReleaseState, wanted: u32, alarm: &mut Alarm) -> u32 {
        let up = self.count(|instance| instance.release == release_state.id && instance.is_up());
        let missing = wanted.saturating_sub(up);
        let port = release_state.release.local_port;
        let is_port_taken = port.is_some() && self.any(|instance| instance.port == port);
        if release_state.poll_retry(alarm).is_pending() || is_port_taken {
            return 0;
        }
        let goes_one_at_a_time = release_state.cannot_start || port.is_some();
        if !goes_one_at_a_time {
            missing
        } else if self
            .any(|instance| instance.release == release_state.id && instance.is_starting())
        {
            0
        } else {
            missing.min(1)
        }
    }

    /// Keeps or puts back the most useful of the instances that exist, and drains the rest.
    ///
    /// Those of the serving release count first. Those of any other stay only to make up for ones
    /// that are not ready yet, which is all there is to a rollout.
    pub fn keep_most_useful(
        &mut self,
        releases: &Releases,
        targets: &InstanceTargets<'_>,
        traffic: &Traffic,
        alarm: &Alarm,
    ) {
        let mut places = Countdown(targets.with_spares);
        let mut routed = Countdown(targets.wanted);
        let mut proofs = Countdown(1);
        for instance in self.by_usefulness(releases.serving, targets.displaced, traffic) {
            let keep = if Some(instance.release) == releases.serving {
                let has_place = places.take();
                instance.is_spare = has_place && !instance.is_starting() && !routed.take();
                has_place
            } else if instance.is_starting() {
                Some(instance.release) == releases.proving && proofs.take()
            } else {
                let is_in_the_way = releases.is_exclusive
                    || releases.fixed_ports.iter().any(|&(release, port)| {
                        release != instance.release && instance.port == Some(port)
                    });
                instance.is_spare = false;
                !is_in_the_way && routed.take()
            };
            if keep && !instance.is_up() {
                instance.enter(InstanceState::Ready, alarm.now);
            } else if !keep && instance.is_up() {
                instance.enter(InstanceState::Draining, alarm.now);
            }
        }
    }

    /// Takes the ready instances out of routing, so that they can be frozen.
    pub fn announce_freeze(&mut self) {
        for instance in self.iter_mut() {
            if instance.is_ready() && instance.pause == Pause::None {
                instance.pause = Pause::Announced(None);
            }
        }
    }

    /// Resumes the ready instances, and puts them back in routing.
    pub fn thaw(&mut self, outbox: &mut Outbox) {
        for instance in self.iter_mut().filter(|instance| instance.is_ready()) {
            if instance.pause == Pause::Frozen {
                outbox.push(Action::Thaw(instance.id));
            }
            instance.pause = Pause::None;
        }
    }

    /// Freezes what was announced and has drained. This comes after publishing.
    pub fn freeze_announced(&mut self, traffic: &Traffic, proxies: &Proxies, outbox: &mut Outbox) {
        for instance in self.iter_mut().filter(|instance| instance.is_ready()) {
            let Pause::Announced(left_out_of) = &mut instance.pause else { continue };
            let left_out_of = *left_out_of.get_or_insert(outbox.generation());
            if traffic.has_drained(instance.known_as, left_out_of, proxies) {
                instance.pause = Pause::Frozen;
                outbox.push(Action::Freeze(instance.id));
            }
        }
    }

    /// Stops what has drained, and says whether any of that was healthy. This comes after publishing,
    /// and is the only place where an instance is stopped.
    pub fn stop_drained(
        &mut self,
        rules: &DrainRules,
        traffic: &Traffic,
        context: &mut PlanContext<'_>,
        outbox: &mut Outbox,
    ) -> bool {
        let alarm = &mut context.alarm;
        let mut has_stopped_healthy = false;
        for instance in self.iter_mut().filter(|instance| instance.state == InstanceState::Draining)
        {
            let left_out_of = *instance.left_out_of.get_or_insert(outbox.generation());
            if Some(instance.id) == rules.standby
                || instance.kept_until.is_some_and(|until| alarm.poll(until).is_pending())
            {
                continue;
            }
            let may_have_requests = instance.was_published
                && !traffic.has_drained(instance.known_as, left_out_of, context.proxies);
            if may_have_requests {
                let has_only_streams = traffic.in_flight_on(instance.known_as) == 0
                    && traffic.is_using(instance.known_as);
                let limit =
                    if has_only_streams { Some(rules.stream_limit) } else { rules.request_limit };
                if limit.is_none_or(|limit| alarm.poll(instance.since + limit).is_pending()) {
                    continue;
                }
                outbox.note(Note::DrainLimit(instance.id));
            }
            has_stopped_healthy |= instance.is_healthy;
            instance.enter(InstanceState::Stopping, alarm.now);
            outbox.push(Action::Stop(instance.id));
        }
        has_stopped_healthy
    }

    /// Among equals the busy ones come first, so that the idle ones are the ones to go.
    fn by_usefulness(
        &mut self,
        serving: Option<ReleaseId>,
        displaced: &[String],
        traffic: &Traffic,
    ) -> Vec<&mut Instance> {
        let mut usable: Vec<&mut Instance> =
            self.iter_mut().filter(|instance| instance.is_up() || instance.can_return()).collect();
        usable.sort_by_cached_key(|instance| {
            (
                Some(instance.release) != serving,
                instance.ordinal.unwrap_or(u32::MAX),
                instance.placement.as_ref().is_some_and(|place| displaced.contains(&place.name)),
                instance.is_starting(),
                instance.obstacle.is_some(),
                !instance.is_ready(),
                instance.is_spare,
                Reverse(traffic.in_flight_on(instance.known_as)),
                !traffic.is_using(instance.known_as),
            )
        });
        usable
    }
}

impl DrainRules {
    /// A drain is long enough for any request that has a deadline, so that only endless ones are cut. One
    /// that only has to keep moving gets as long as it may be silent, unless somebody is waiting for the
    /// instance to go. A oneshot instance drains from the start of its request, which may take as long as
    /// it likes.
    pub fn of(spec: &Service, is_halted: bool, drain_seconds: Duration) -> Self {
        let is_recreated = spec.update_strategy == UpdateStrategy::Recreate;
        let silence = spec.policy.silence_timeout.filter(|_| !is_halted && !is_recreated);
        let request_limit = match spec.policy.request_timeout.or(silence) {
            None if spec.is_oneshot() => None,
            timeout => {
                Some(drain_seconds.max(timeout.unwrap_or_default() + Duration::from_secs(1)))
            }
        };
        let stream_limit =
            if is_recreated { drain_seconds.min(STREAMS_BEFORE_RECREATING) } else { drain_seconds };
        Self { request_limit, stream_limit, standby: None }
    }
}

struct Countdown(u32);

impl Countdown {
    /// Takes one, and says whether there was one left.
    fn take(&mut self) -> bool {
        let is_left = self.0 > 0;
        self.0 = self.0.saturating_sub(1);
        is_left
    }
}
