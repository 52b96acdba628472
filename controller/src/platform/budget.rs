//! This is one machine's CPU and memory, for a platform that has no scheduler.
//!
//! The budget is the room that the allocator shares out. It also does the scheduler's part: an
//! instance that does not fit waits until others have gone, and the ceilings see to it that they do.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::Mutex;
use procfs::{Current, Meminfo};
use rouse_shared::config::{Capacity, CapacityModel, Footprint, ReleaseId, Service};
use rouse_shared::name::{InstanceId, ServiceId};
use tokio::sync::oneshot;

use crate::allocator::{Allocator, Consumer, LiveView, RoomSource};
use crate::capacity::{Model, Template, View};
use crate::planner::{Observation, Obstacle};

#[derive(Clone)]
pub struct Budget {
    cpu_milli: u64,
    memory_bytes: u64,
    settings: Capacity,
    accounts: Arc<Mutex<Accounts>>,
}

#[derive(Default)]
struct Accounts {
    /// Only these services and pools count against the budget.
    footprints: HashMap<ServiceId, (Consumer, Footprint)>,
    running: BTreeMap<InstanceId, (Start, Option<Footprint>)>,
    used_cpu_milli: u128,
    used_memory_bytes: u128,
    waiting: VecDeque<(Start, oneshot::Sender<Reservation>)>,
}

/// This is an instance that is to be started, or was.
#[derive(Clone)]
pub struct Start {
    pub service: ServiceId,
    pub instance: InstanceId,
    pub release: ReleaseId,
}

/// An instance's part of the budget is given back when this is dropped.
#[must_use]
pub struct Reservation {
    budget: Budget,
    instance: InstanceId,
}

impl Budget {
    /// What the settings do not give is the machine's, or the container's where that is less.
    pub fn new(settings: &Capacity) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let installed = Meminfo::current().ok().map(|info| info.mem_total);
        let memory_bytes = installed.into_iter().chain(group_memory()).min();
        Self::of_machine(settings, cores, memory_bytes.unwrap_or(u64::MAX))
    }

    /// What the settings do not give is that of a machine of this size.
    pub fn of_machine(settings: &Capacity, cores: u64, memory_bytes: u64) -> Self {
        Self {
            cpu_milli: settings.cpu_milli.unwrap_or(cores.saturating_mul(1000)),
            memory_bytes: settings.memory_bytes.unwrap_or(memory_bytes),
            settings: settings.clone(),
            accounts: Arc::default(),
        }
    }

    /// Takes in what each service's instances count for, and tells the allocator.
    pub fn configure(&self, services: &[Service], allocator: &Allocator) {
        let mut accounts = self.accounts.lock();
        let mut earlier = std::mem::take(&mut accounts.footprints);
        for service in services {
            let Some(footprint) = service.footprint.filter(|footprint| self.counts(footprint))
            else {
                continue;
            };
            let consumer = Consumer::of(&service.id, service.is_pool);
            let template = Template::of_request(footprint.cpu_milli, footprint.memory_bytes);
            allocator.describe(consumer.clone(), Some(Arc::new(template)));
            accounts.footprints.insert(service.id.clone(), (consumer, footprint));
            earlier.remove(&service.id);
        }
        drop(accounts);
        for (consumer, _) in earlier.into_values() {
            allocator.describe(consumer, None);
        }
        self.admit_waiting();
    }

    /// Waits until an instance fits. If it has to wait, `report` is given what the planner should know.
    pub async fn reserve(&self, start: Start, report: impl Fn(Observation)) -> Reservation {
        let admitted = {
            let mut accounts = self.accounts.lock();
            if self.has_room(&accounts, &start) || accounts.is_first_of_rollout(&start) {
                return self.charge(&mut accounts, start);
            }
            let (admit, admitted) = oneshot::channel();
            accounts.waiting.push_back((start, admit));
            admitted
        };
        let obstacle = Obstacle::transient("waits for room in the CPU and memory budget");
        report(Observation::Obstructed(Some(obstacle)));
        // The sender is dropped only with the accounts, which this borrows.
        let Ok(reservation) = admitted.await else { return std::future::pending().await };
        report(Observation::Obstructed(None));
        reservation
    }

    /// Counts an instance that is already running, whether or not it fits.
    pub fn adopt(&self, start: Start) -> Reservation {
        self.charge(&mut self.accounts.lock(), start)
    }

    /// Says why an instance could never fit, even alone.
    pub fn why_too_large(&self, service: &Service) -> Option<String> {
        let footprint = service.footprint.filter(|footprint| self.counts(footprint))?;
        let usable =
            |whole: u64| u128::from(whole) * u128::from(100 - self.settings.headroom_percent) / 100;
        let (resource, request, budget) =
            if u128::from(footprint.memory_bytes) > usable(self.memory_bytes) {
                let mebibytes = |bytes: u128| format!("{} MiB", bytes >> 20);
                (
                    "memory",
                    mebibytes(footprint.memory_bytes.into()),
                    mebibytes(usable(self.memory_bytes)),
                )
            } else if u128::from(footprint.cpu_milli) > usable(self.cpu_milli) {
                ("cpu", format!("{}m", footprint.cpu_milli), format!("{}m", usable(self.cpu_milli)))
            } else {
                return None;
            };
        Some(format!(
            "its {resource}_request of {request} is above the whole budget of {budget}; lower it, or raise `{resource}` in [capacity]"
        ))
    }

    fn counts(&self, footprint: &Footprint) -> bool {
        let has_stated_size = self.settings.cpu_milli.or(self.settings.memory_bytes).is_some();
        (footprint.is_stated || has_stated_size) && self.settings.model != CapacityModel::None
    }

    fn has_room(&self, accounts: &Accounts, start: &Start) -> bool {
        accounts.footprint(start).is_none_or(|more| {
            accounts.used_cpu_milli + u128::from(more.cpu_milli) <= self.cpu_milli.into()
                && accounts.used_memory_bytes + u128::from(more.memory_bytes)
                    <= self.memory_bytes.into()
        })
    }

    fn charge(&self, accounts: &mut Accounts, start: Start) -> Reservation {
        let instance = start.instance;
        let footprint = accounts.footprint(&start);
        if let Some(footprint) = footprint {
            accounts.used_cpu_milli += u128::from(footprint.cpu_milli);
            accounts.used_memory_bytes += u128::from(footprint.memory_bytes);
        }
        accounts.running.insert(instance, (start, footprint));
        Reservation { budget: self.clone(), instance }
    }

    fn admit_waiting(&self) {
        let mut accounts = self.accounts.lock();
        let mut admitted = Vec::new();
        for (start, admit) in std::mem::take(&mut accounts.waiting) {
            if admit.is_closed() {
                continue;
            }
            if self.has_room(&accounts, &start) {
                admitted.push((admit, self.charge(&mut accounts, start)));
            } else {
                accounts.waiting.push_back((start, admit));
            }
        }
        // A reservation that nobody waits for any more is dropped, which takes the lock again.
        drop(accounts);
        for (admit, reservation) in admitted {
            let _ = admit.send(reservation);
        }
    }
}

impl Accounts {
    fn footprint(&self, start: &Start) -> Option<Footprint> {
        self.footprints.get(&start.service).map(|(_, footprint)| *footprint)
    }

    /// The first instance of a rollout may exceed the budget, or a service that fills it could never change.
    fn is_first_of_rollout(&self, start: &Start) -> bool {
        let running = self.running.values().map(|(running, _)| running);
        let mut siblings = running.filter(|running| running.service == start.service).peekable();
        siblings.peek().is_some() && siblings.all(|sibling| sibling.release != start.release)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut accounts = self.budget.accounts.lock();
        if let Some((_, Some(footprint))) = accounts.running.remove(&self.instance) {
            accounts.used_cpu_milli -= u128::from(footprint.cpu_milli);
            accounts.used_memory_bytes -= u128::from(footprint.memory_bytes);
            drop(accounts);
            self.budget.admit_waiting();
        }
    }
}

#[async_trait(?Send)]
impl RoomSource for Budget {
    fn is_one_machine(&self) -> bool {
        true
    }

    async fn follow(&self, _model: Model, room: &LiveView) {
        room.set_complete(View::of_one_node(
            "this machine",
            self.cpu_milli,
            self.memory_bytes,
            u64::MAX,
        ));
    }
}

/// Returns the lowest limit of this process's control group and those above it.
fn group_memory() -> Option<u64> {
    let groups = fs::read_to_string("/proc/self/cgroup").ok()?;
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let limit = |group: &Path| {
        fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max"))
            .ok()?
            .trim()
            .parse()
            .ok()
    };
    Path::new(own).ancestors().filter_map(limit).min()
}
