//! This says whether a workload opts in and with which settings, from its own label and annotations and those of its
//! namespace. It does no I/O.

use rouse_shared::config::{Annotated, Annotations, MainDefaults, Port, Program, Service, to_name};
use rouse_shared::name::ServiceId;

use super::borrowed::WorkloadContext;
use super::render::label;
use super::workload::DELETES_CLAIMS;

/// The workloads of a namespace that opts in as a whole are in the group of this name.
const NAMESPACES_GROUP: &str = "all";

/// This is what Rouse knows of a workload from before.
#[derive(Clone, Copy)]
pub struct PriorState {
    pub is_accepted: bool,
    /// An earlier release has managed it, so no later default applies.
    pub is_inherited: bool,
}

/// Returns the settings of a workload that opts in, or why it cannot.
pub fn request(
    context: WorkloadContext<'_>,
    prior: PriorState,
    main: &MainDefaults,
) -> Option<Result<Annotations, String>> {
    let marks = context.observed.marks()?;
    let namespace = context.surroundings().selected.as_ref();
    let is_with_namespace = context.surroundings().opts_in_all();
    let may_opt_in = namespace.is_some()
        || context.install.watch_namespaces.contains(&context.workload.namespace);
    let refusal = match (marks.enabled.as_deref(), &marks.controller) {
        _ if !may_opt_in => return None,
        (Some("false"), _) => return None,
        (None, _) if !is_with_namespace => return None,
        (Some("true"), _) | (None, None) => None,
        (Some(_), _) => Some(format!("the label {} must be \"true\" or \"false\"", label::ENABLED)),
        (None, Some(kind)) => Some(format!(
            "it belongs to a {kind:.64}, whose operator may undo a sleep or take it for a failure; label it {}=true if that is safe",
            label::ENABLED
        )),
    };
    // One that is already a service keeps its routes, and its target stops scaling it.
    let loses_data = context.observed.deletes_claims && !prior.is_accepted;
    if let Some(why) = refusal.or(loses_data.then(|| DELETES_CLAIMS.into())) {
        return Some(Err(why));
    }

    let mut settings = marks.settings.clone();
    for (name, text) in namespace.iter().flat_map(|namespace| &namespace.defaults) {
        set_default(&mut settings, name, text);
    }
    if is_with_namespace {
        set_default(&mut settings, "rouse/group", NAMESPACES_GROUP);
        // A readiness probe that asks the database would otherwise keep the namespace awake for ever.
        set_default(&mut settings, "rouse/group-calls-count", "false");
        set_default(&mut settings, "rouse/profile", "app");
    } else if prior.is_inherited {
        return Some(Ok(settings));
    }
    let is_left_alone = settings.get("rouse/service").is_some_and(|names| names.trim() == "none");
    // Its Services' callers have never been held to a function's limits.
    if !main.names_profile && !is_left_alone && context.services().next().is_some() {
        set_default(&mut settings, "rouse/profile", "app");
    }
    // A host name on the gateway's own port would lead to it from wherever that port can be reached.
    let is_only_for_services =
        marks.enabled.is_none() || (settings.contains_key("rouse/service") && !is_left_alone);
    if is_only_for_services && !settings.contains_key("rouse/hosts") {
        set_default(&mut settings, "rouse/own-host", "false");
    }
    Some(Ok(settings))
}

/// Refuses settings that the workload or its surroundings rule out.
pub fn validate(
    context: WorkloadContext<'_>,
    prior: PriorState,
    annotated: &Annotated,
) -> Result<(), String> {
    if let Program::Workload { port: Some(port @ Port::Name(name)), .. } =
        &annotated.service.release.program
        && context.observed.number_of(port).is_none()
    {
        return Err(format!(
            "rouse/port: its pods declare no port named {name}; use one of their ports' names, or a number"
        ));
    }
    let exists = |name: &&String| {
        context
            .cache
            .workloads_in(&context.workload.namespace)
            .any(|(other, _)| other.name == **name)
    };
    if let Some(name) = annotated.dependencies.iter().find(|name| !exists(name)) {
        return Err(format!(
            "rouse/depends-on: this namespace has no Deployment or StatefulSet {name}; create it, or correct the name"
        ));
    }
    validate_alternatives(context, &annotated.service)?;
    // One that has routes, or a Service that counts on the gateway, is served though it cannot sleep.
    let is_needed = prior.is_accepted
        || !annotated.service.routes.is_empty()
        || context.services().any(|(_, service)| service.is_redirected);
    match context.survey(&annotated.choice).problem {
        Some(problem) if !is_needed => Err(problem),
        _ => Ok(()),
    }
}

/// The others need only ask to be services, since two may name each other and one has to be accepted first.
fn validate_alternatives(context: WorkloadContext<'_>, service: &Service) -> Result<(), String> {
    let asks_to_opt_in = |id: &ServiceId| {
        context.cache.workloads_in(&context.workload.namespace).any(|(workload, observed)| {
            let label = observed.marks().map(|marks| marks.enabled.as_deref());
            to_name(&workload.name) == id.service()
                && (label == Some(Some("true"))
                    || (label == Some(None) && context.surroundings().opts_in_all()))
        })
    };
    let Some(id) = service.alternatives().find(|id| !asks_to_opt_in(id)) else { return Ok(()) };
    let annotation =
        if service.policy.fallback.as_ref() == Some(id) { "fallback" } else { "routes" };
    Err(format!(
        "rouse/{annotation}: this namespace has no Deployment or StatefulSet {} that has opted in; label it {}=true, or correct the name",
        id.service(),
        label::ENABLED
    ))
}

/// A key may be spelled with hyphens or with underscores.
fn set_default(settings: &mut Annotations, name: &str, text: &str) {
    if settings.keys().all(|given| given.replace('_', "-") != name.replace('_', "-")) {
        settings.insert(name.into(), text.into());
    }
}
