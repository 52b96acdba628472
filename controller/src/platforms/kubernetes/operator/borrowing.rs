//! This is the operator's side of someone else's workloads: telling the planner how each is sized and reached, storing
//! its record, and in the end having it given back.

use rouse_shared::config::{Annotations, Service, ServiceChoice, Workload, WorkloadKind};
use rouse_shared::name::ServiceId;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::{Operator, OperatorInput};
use crate::planner::Event;
use crate::platforms::kubernetes::borrowed::handback::Handback;
use crate::platforms::kubernetes::borrowed::{
    BorrowRecord, Borrowed, Bypass, ReviewInputs, WorkloadContext,
};
use crate::platforms::kubernetes::cache::WorkloadLookup;
use crate::platforms::kubernetes::state;

pub struct Borrowing {
    pub borrowed: Borrowed,
    /// The planner has been told these two.
    pub published: Option<Service>,
    bypass: Option<Bypass>,
    could_wake_others: bool,
    next_review: Option<Instant>,
    handback: Option<AbortOnDropHandle<()>>,
}

impl Borrowing {
    fn new(service: Service, record: BorrowRecord) -> Self {
        Self {
            borrowed: Borrowed::new(service, record),
            published: None,
            bypass: None,
            could_wake_others: false,
            next_review: None,
            handback: None,
        }
    }
}

impl Operator {
    /// Takes on a workload from an earlier controller. It is given back unless a service turns out to want it.
    pub(super) fn take_over(&mut self, service: &ServiceId, record: BorrowRecord) {
        for port in record.ports.values() {
            self.gateway_ports.keep(&record.workload, *port);
        }
        let workload = record.workload.clone();
        self.borrowings
            .insert(workload, Borrowing::new(Service::unconfigured(service.clone()), record));
    }

    pub(super) fn borrow(
        &mut self,
        service: Service,
        opt_in: Option<(Annotations, ServiceChoice)>,
    ) {
        let Some(workload) = service.release.workload().cloned() else { return };
        let id = service.id.clone();
        let new = || Borrowing::new(service.clone(), BorrowRecord::new(workload.clone()));
        let borrowing = self.borrowings.entry(workload.clone()).or_insert_with(new);
        let (annotations, choice) = opt_in.unzip();
        let earlier_id = std::mem::replace(&mut borrowing.borrowed.described, service).id;
        borrowing.borrowed.choice = choice;
        borrowing.borrowed.is_leaving = false;
        borrowing.handback = None;
        if earlier_id != id {
            borrowing.published = None;
            borrowing.bypass = None;
            self.is_catalog_due = true;
            self.remove_service(&earlier_id, &workload);
            self.store_record(&earlier_id, &workload, None);
        }
        self.services.change(&id, |record| {
            record.state.opt_in = annotations.map(|given| (workload.clone(), given))
        });
        self.cache.mark_changed([workload]);
    }

    /// Begins to give a workload back. Returns its service if that has to go on meanwhile, which it cannot if its name
    /// `is_taken`.
    pub(super) fn begin_giving_back(
        &mut self,
        workload: &Workload,
        is_taken: impl Fn(&ServiceId) -> bool,
    ) -> Option<ServiceId> {
        let borrowed = &mut self.borrowings.get_mut(workload)?.borrowed;
        borrowed.is_leaving = true;
        if is_taken(&borrowed.described.id) {
            borrowed.stop_serving();
        }
        self.cache.mark_changed([workload.clone()]);
        borrowed.is_served().then(|| borrowed.described.id.clone())
    }

    pub(super) fn review_borrowed(&mut self, workload: &Workload) {
        // It is taken out, so that it can look at the others.
        let Some(mut borrowing) = self.borrowings.remove(workload) else { return };
        if let Some(at) = borrowing.next_review.take() {
            self.reviews.remove(&(at, workload.clone()));
        }
        if let WorkloadLookup::Known(Some(observed), _) = self.cache.about(workload)
            && observed.marks().is_some()
        {
            let borrowings = &self.borrowings;
            let is_borrowed = |other: &Workload| {
                borrowings.get(other).is_some_and(|other| !other.borrowed.is_leaving)
            };
            let wakes_with_others = |service: &Service| {
                let first = Workload {
                    kind: WorkloadKind::Deployment,
                    name: String::new(),
                    ..workload.clone()
                };
                let neighbours = borrowings
                    .range(first..)
                    .take_while(|(other, _)| other.namespace == workload.namespace);
                let others = neighbours
                    .map(|(_, other)| (&other.borrowed.described, other.could_wake_others));
                is_woken_by_any(
                    service,
                    others.chain(self.own_services.iter().map(|own| (own, true))),
                )
            };
            let inputs = ReviewInputs {
                ports: &mut self.gateway_ports,
                is_restoring: self.is_restoring,
                is_borrowed: &is_borrowed,
                wakes_with_others: &wakes_with_others,
                now: Instant::now(),
            };
            let context = WorkloadContext {
                workload,
                observed,
                cache: &self.cache,
                install: &self.services.install,
            };
            borrowing.next_review = borrowing.borrowed.review(context, inputs);
            self.reviews.extend(borrowing.next_review.map(|at| (at, workload.clone())));
        }
        let could_wake_others =
            borrowing.borrowed.wakes_by_itself() && !borrowing.borrowed.is_leaving;
        if std::mem::replace(&mut borrowing.could_wake_others, could_wake_others)
            != could_wake_others
        {
            self.cache.mark_namespace_changed(&workload.namespace);
        }
        self.publish(workload, &mut borrowing);
        self.write(workload, &mut borrowing);
        self.borrowings.insert(workload.clone(), borrowing);
    }

    /// Tells the planner and the store what has changed.
    fn publish(&mut self, workload: &Workload, borrowing: &mut Borrowing) {
        let borrowed = &borrowing.borrowed;
        let id = &borrowed.described.id;
        self.store_record(id, workload, Some(&borrowed.record));
        if !borrowed.is_served() {
            borrowing.published = None;
            borrowing.bypass = None;
            return self.remove_service(id, workload);
        }
        let spec = borrowed.spec();
        if borrowing.published.as_ref() != Some(&spec) {
            if !self.is_catalog_due {
                self.services.events.push(Event::Added(Box::new(spec.clone())));
            }
            self.register(&spec);
            borrowing.published = Some(spec);
        }
        let policy = borrowed.gateway_policy(&self.services.install);
        if self.services.record(id).is_some_and(|record| record.gateway_policy != policy) {
            self.services.change(id, |record| record.gateway_policy = policy);
        }
        if borrowing.bypass != borrowed.bypass {
            borrowing.bypass = borrowed.bypass.clone();
            let cause = borrowed.bypass.as_ref().map(|bypass| bypass.cause().to_owned());
            self.services.events.push(Event::Bypassed(id.clone(), cause));
            if let Some(notice) = borrowed.bypass.as_ref().and_then(Bypass::notice) {
                self.record(workload, notice);
            }
        }
        let warning = borrowed.writer.api_error.as_ref().map(|api_error| api_error.message.clone());
        self.handles.warnings.set(Some(id), "writes", warning);
    }

    /// Nothing is written to a workload before its record is stored, since the next controller has to keep its ports.
    fn write(&mut self, workload: &Workload, borrowing: &mut Borrowing) {
        let borrowed = &mut borrowing.borrowed;
        if self.is_restoring || borrowed.writer.is_busy() {
            return;
        }
        if borrowed.is_leaving {
            if borrowing.handback.is_none() {
                borrowing.handback = Some(self.give_back(borrowed));
            }
            return;
        }
        if borrowed.is_recorded && !borrowed.writer.has_work() {
            return;
        }
        let install = &self.services.install;
        let name = state::name(install, &borrowed.described.id);
        if !self.services.inventory.is_settled(&name) {
            self.awaiting_state.insert(name, workload.clone());
            return;
        }
        borrowed.is_recorded |= borrowed.record.found.is_some();
        if borrowed.writer.has_work() {
            borrowed.writer.begin(workload, install, &self.handles, &self.writer_turns);
        }
    }

    fn give_back(&self, borrowed: &Borrowed) -> AbortOnDropHandle<()> {
        let handles = self.handles.clone();
        let handback = Handback {
            api: handles.api.clone(),
            install: self.services.install.clone(),
            record: borrowed.record.clone(),
            is_gateway_serving: borrowed.is_served(),
        };
        AbortOnDropHandle::new(tokio::spawn(async move {
            let workload = &handback.record.workload;
            let topic = format!("giving back {workload}");
            let on_released = || handles.operator.send(OperatorInput::Released(workload.clone()));
            let on_error = |api_error: &_| {
                handles.warnings.set(
                    None,
                    &topic,
                    Some(format!("{workload} cannot be given back: {api_error}")),
                );
            };
            handback.persist(on_released, on_error).await;
            handles.warnings.set(None, &topic, None);
            handles.operator.send(OperatorInput::GivenBack(workload.clone()));
        }))
    }

    pub(super) fn on_released(&mut self, workload: Workload) {
        if let Some(borrowing) =
            self.borrowings.get_mut(&workload).filter(|borrowing| borrowing.handback.is_some())
        {
            borrowing.borrowed.close_ports(Instant::now());
            self.cache.mark_changed([workload]);
        }
    }

    pub(super) fn on_given_back(&mut self, workload: Workload) {
        if self.borrowings.get(&workload).is_none_or(|borrowing| borrowing.handback.is_none()) {
            return;
        }
        let Some(Borrowing { borrowed, .. }) = self.borrowings.remove(&workload) else { return };
        for port in borrowed.record.ports.values() {
            self.gateway_ports.release(&workload, *port, Instant::now());
        }
        self.remove_service(&borrowed.described.id, &workload);
        self.store_record(&borrowed.described.id, &workload, None);
    }

    /// Removes a service, unless its name has gone to something other than this workload.
    fn remove_service(&mut self, id: &ServiceId, workload: &Workload) {
        let release = self.services.record(id).and_then(|record| record.configured.as_ref());
        if release.is_some_and(|release| release.workload() == Some(workload)) {
            if !self.is_catalog_due {
                self.services.events.push(Event::Removed(id.clone()));
            }
            self.withdraw(id);
        }
    }

    fn store_record(&mut self, id: &ServiceId, workload: &Workload, record: Option<&BorrowRecord>) {
        let stored = self.services.record(id).map_or(&[][..], |service| &service.state.borrowed);
        if stored.iter().find(|stored| stored.workload == *workload) != record {
            self.services.change(id, |service| {
                service.state.borrowed.retain(|stored| stored.workload != *workload);
                service.state.borrowed.extend(record.cloned());
            });
        }
    }
}

/// Each of the `others` comes with whether traffic can wake it. One that depends on the service is taken at its word.
fn is_woken_by_any<'a>(
    service: &Service,
    mut others: impl Iterator<Item = (&'a Service, bool)>,
) -> bool {
    others.any(|(other, has_traffic)| {
        other.depends_on.contains(&service.id)
            || (has_traffic && other.alternatives().any(|id| *id == service.id))
            || (has_traffic && service.group.is_some() && other.group == service.group)
    })
}
