use std::cmp::Reverse;

use crate::capacity::View;
use rouse_shared::function::Function;
use serde_json::{Value, json};

use super::*;
use crate::capacity::{Rank, ReplicaDemand};

const IDLE: Rank = Rank::Idle(Reverse(None));

/// The fixture has two nodes, `m` and `n`, each with room for two instances.
#[derive(Default)]
struct Fixture {
    state: AllocatorState,
    pods: Vec<Value>,
}

impl Fixture {
    /// Adds a service with an instance on each of `nodes`, whose pods are named `NAME0` and so on.
    fn service(
        mut self,
        name: &str,
        wanted: u32,
        rank: Rank,
        nodes: &[&str],
        pinned_to: Option<&str>,
    ) -> Self {
        let id = id(name);
        let labels = json!({ "app": name });
        let template = json!({ "metadata": { "labels": labels }, "spec": spec(pinned_to) });
        let template = Template::of_workload(
            "a",
            [("app", name)].into_iter(),
            &serde_json::from_value(template).unwrap(),
        );
        self.state.templates.insert(Consumer::Service(id.clone()), Arc::new(template.unwrap()));
        let pods = self.place(name, &labels, nodes);
        self.bid(id, wanted, rank, pods)
    }

    /// Adds a service that only has a release to prove. If that `has_begun`, its pod has not been seen yet.
    fn proof(self, name: &str, has_begun: bool) -> Self {
        let mut fixture = self.service(name, 1, IDLE, &[], None);
        let replicas = &mut fixture.state.bids.get_mut(&id(name)).unwrap().replicas;
        (replicas.optional, replicas.has) = (1, has_begun.into());
        fixture
    }

    fn pool(mut self, unassigned: &[&str]) -> Self {
        self.state.templates.insert(
            Consumer::Pool("a/pool".into()),
            Arc::new(Template::of_pool("a", ("pool", "pool"), "skipper/tenant")),
        );
        self.place("pool", &json!({ "pool": "pool" }), unassigned);
        self
    }

    fn function(mut self, tenant: &str, wanted: u32, nodes: &[&str]) -> Self {
        let pods = self.place(tenant, &json!({ "pool": "pool", "skipper/tenant": tenant }), nodes);
        self.bid(function(tenant), wanted, Rank::Busy, pods)
    }

    fn place(&mut self, name: &str, labels: &Value, nodes: &[&str]) -> Vec<String> {
        let names = Vec::from_iter((0..nodes.len()).map(|number| format!("{name}{number}")));
        for (name, node) in names.iter().zip(nodes) {
            let metadata = json!({ "namespace": "a", "name": name, "labels": labels });
            self.pods
                .push(json!({ "kind": "Pod", "metadata": metadata, "spec": spec(Some(node)) }));
        }
        names
    }

    fn bid(mut self, id: ServiceId, wanted: u32, rank: Rank, pods: Vec<String>) -> Self {
        let needed = if rank == IDLE { 0 } else { wanted };
        let replicas = ReplicaDemand {
            least: 0,
            needed,
            wanted,
            optional: 0,
            has: pods.len() as u32,
            weight: 1,
            rank,
        };
        self.state.bids.insert(
            id,
            Bid {
                replicas,
                is_pool: false,
                most: 1000,
                surge: 0,
                serving: pods,
                stacks: Vec::new(),
            },
        );
        self
    }

    fn allocation(&self, beyond: u32) -> Allocation {
        let status = json!({ "allocatable": { "cpu": 2, "pods": 9 }, "conditions": [{ "type": "Ready", "status": "True" }] });
        let nodes = ["m", "n"]
            .map(|name| json!({ "kind": "Node", "metadata": { "name": name }, "status": status }));
        let list = json!({ "items": nodes.iter().chain(&self.pods).collect::<Vec<_>>() });
        let view = View::of_list(list.to_string().as_bytes()).unwrap();
        self.state.allocation(&Room::of(&view, Model::Scheduler, 0), beyond)
    }

    /// Returns each ceiling, with `!` if it is refused, and the pods that are displaced.
    fn outcome(&self) -> Vec<String> {
        let show = |allowance: Allowance| {
            format!(
                "{}{} {}",
                allowance.ceiling,
                if allowance.is_refused { "!" } else { "" },
                allowance.displaced.join(" ")
            )
        };
        self.allocation(0)
            .services
            .into_values()
            .map(|allowance| show(allowance).trim().into())
            .collect()
    }
}

fn spec(node: Option<&str>) -> Value {
    json!({ "nodeName": node, "containers": [{ "name": "c", "resources": { "limits": { "cpu": "1" }, "requests": { "cpu": "1" } } }] })
}

fn id(name: &str) -> ServiceId {
    ServiceId::new("a", name).unwrap()
}

fn function(tenant: &str) -> ServiceId {
    let json = json!({ "namespace": "a", "deployment": "pool", "tenant": tenant, "scale": { "max_instances": 9 } });
    Function::parse(json.to_string().as_bytes()).unwrap().id()
}

fn full(rank: Rank) -> Fixture {
    Fixture::default().service("a", 4, rank, &["m", "m", "n", "n"], None)
}

#[test]
fn each_may_have_all_that_nobody_wants_and_a_sleeper_that_could_be_given_room_is_not_refused() {
    let asleep =
        Fixture::default().service("a", 0, IDLE, &[], None).service("b", 0, IDLE, &[], Some("n"));
    assert_eq!(asleep.service("c", 0, IDLE, &[], Some("absent")).outcome(), ["4", "2", "0!"]);
    assert_eq!(full(Rank::Busy).service("b", 0, IDLE, &[], None).outcome(), ["4", "0"]);
}

#[test]
fn room_is_taken_from_an_idle_service_first_and_then_from_one_that_is_over_its_share() {
    assert_eq!(full(IDLE).service("b", 9, Rank::Busy, &[], None).outcome(), ["0 a0 a1 a2 a3", "4"]);
    assert_eq!(full(Rank::Busy).service("b", 9, Rank::Busy, &[], None).outcome(), ["2 a2 a3", "2"]);
}

#[test]
fn the_pod_that_goes_is_one_on_the_node_where_room_is_needed_and_none_within_its_share_is_moved() {
    assert_eq!(
        full(Rank::Busy).service("b", 1, Rank::Busy, &[], Some("m")).outcome(),
        ["3 a1", "1"]
    );
    let fixture = Fixture::default().service("a", 1, Rank::Busy, &[], None).service(
        "b",
        2,
        Rank::Busy,
        &["m", "m"],
        None,
    );
    assert_eq!(fixture.service("c", 2, IDLE, &["n", "n"], None).outcome(), ["1", "2", "1 c1"]);
}

#[test]
fn a_first_instance_is_refused_only_if_every_other_is_in_use_and_not_even_then_with_an_autoscaler()
{
    let crowd = |last: Rank| {
        let others = [
            ("b", "m", Rank::Busy),
            ("c", "m", Rank::Busy),
            ("d", "n", Rank::Busy),
            ("e", "n", last),
        ];
        let newcomer = Fixture::default().service("a", 1, Rank::Busy, &[], None);
        others.into_iter().fold(newcomer, |fixture, (name, node, rank)| {
            fixture.service(name, 1, rank, &[node], None)
        })
    };
    assert_eq!(crowd(Rank::Busy).outcome(), ["0!", "1", "1", "1", "1"]);
    assert_eq!(crowd(Rank::RecentlyBusy).outcome(), ["1", "1", "1", "1", "0 e0"]);
    let open = Allowance {
        ceiling: 1,
        is_too_large: false,
        is_refused: false,
        displaced: Vec::new(),
        stacks: None,
    };
    let in_no_stack = Allowance { stacks: Some(Arc::default()), ..open.clone() };
    assert_eq!(crowd(Rank::Busy).allocation(1).services[&id("a")], in_no_stack);
    assert_eq!(crowd(Rank::Busy).allocation(0).without_room().services[&id("a")], open);
}

#[test]
fn a_pool_counts_as_one_however_many_tenants_it_has_and_they_divide_its_ceiling() {
    let pool =
        || Fixture::default().pool(&["m"]).function("x", 9, &["m", "n", "n"]).function("y", 9, &[]);
    assert_eq!(pool().outcome(), ["2", "2"]);
    assert_eq!(pool().allocation(0).pools["a/pool"], PoolCeiling { total: 4, unassigned: 2 });
    let shared = pool().service("b", 9, Rank::Busy, &[], None).allocation(0);
    assert_eq!([shared.services[&id("b")].ceiling, shared.pools["a/pool"].total], [2, 2]);
}

#[test]
fn a_proof_that_has_begun_gives_way_to_a_wake_but_not_to_another_proof() {
    let room_for_one = || Fixture::default().service("a", 3, Rank::Busy, &["m", "m", "n"], None);
    assert_eq!(room_for_one().proof("b", true).proof("c", false).outcome(), ["3", "1", "0"]);
    let both = || room_for_one().proof("b", true).proof("c", true);
    assert_eq!(both().outcome(), ["3", "1", "1"]);
    assert_eq!(both().service("d", 1, Rank::Busy, &[], None).outcome(), ["3", "0", "0", "1"]);
}
