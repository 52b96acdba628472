//! This says which route and service a request would take, and why. It asks the proxy's own router, with the routes
//! that are in force.

use anyhow::Result;
use rouse_controller::api::{ServiceStatus, State, Status};
use rouse_shared::config::Affinity;
use rouse_shared::name::ServiceId;
use rouse_shared::route::{
    AmbiguousPath, Draw, Found, MOST_IN_FALLBACK_CHAIN, Mismatch, Request, Route, RouteEditor,
    Split,
};
use serde::Serialize;

use super::monitors::MonitorMatch;
use super::request::ExampleRequest;
use crate::args::Output;
use crate::client::Client;
use crate::terminal::{self, plain};

const MOST_OTHERS_SHOWN: usize = 20;

#[derive(Default, Serialize)]
struct RequestExplanation<'a> {
    /// The request would first be redirected to HTTPS on this port. All else is about the request that follows.
    redirect_port: Option<u16>,
    /// The gateway would refuse the request, with this `X-Rouse-Reason`.
    refusal: Option<&'static str>,
    /// This says what decides, in plain words.
    reason: String,
    route: Option<&'a Route>,
    /// The service would get this path.
    path: Option<String>,
    services: Vec<Side<'a>>,
    /// These are the other routes of the request's host, in order of precedence.
    other_routes: Vec<OtherRoute<'a>>,
}

#[derive(Serialize)]
struct Side<'a> {
    name: &'a ServiceId,
    /// The service gets this share of such requests, from 0 to 1.
    share: f64,
    state: State,
    /// This fallback answers at present, since the service is stopped or has failed.
    answered_by: Option<&'a ServiceId>,
    /// By these rules of the service, the request would not wake it.
    monitors: Vec<MonitorMatch>,
}

#[derive(Serialize)]
struct OtherRoute<'a> {
    route: &'a Route,
    /// This says where the route was declared.
    source: String,
    why_not: String,
}

/// This is a route with one of the services that have it.
type Held<'a> = (&'a Route, &'a ServiceStatus);

pub async fn run(client: &Client, request: &ExampleRequest, output: Output) -> Result<()> {
    let status = client.status().await?;
    let mut explanation = by_own_port(&status, request).unwrap_or_else(|| RequestExplanation {
        redirect_port: status.redirect_port.filter(|_| request.is_plain),
        ..by_route(&status, request)
    });
    let forwarded = request.with_path(explanation.path.as_deref().unwrap_or_default());
    for side in explanation.services.iter_mut().filter(|side| side.share > 0.0) {
        side.monitors = MonitorMatch::find(&client.explain(side.name).await?.monitors, &forwarded);
        // A monitor is there to notice that the service is down, and so never gets the fallback.
        if side.monitors.iter().any(MonitorMatch::is_certain) {
            side.answered_by = None;
        }
    }
    if output == Output::Json {
        return terminal::say_json(&explanation);
    }
    terminal::say(&text(&explanation));
    Ok(())
}

fn by_own_port<'a>(status: &'a Status, request: &ExampleRequest) -> Option<RequestExplanation<'a>> {
    let port = request.port?;
    let has_port = |service: &&ServiceStatus| service.listen.is_some_and(|own| own.port() == port);
    let service = status.services.iter().find(has_port)?;
    Some(RequestExplanation {
        reason: format!("Port {port} is {}'s own, and no route applies there.", service.name),
        path: Some(String::from_utf8_lossy(request.path()).into()),
        services: vec![Side::new(status, service, 1.0)],
        ..RequestExplanation::default()
    })
}

fn by_route<'a>(status: &'a Status, request: &ExampleRequest) -> RequestExplanation<'a> {
    let mut editor = RouteEditor::default();
    let mut candidates: Vec<Held<'a>> = Vec::new();
    for service in &status.services {
        let routes = || service.routes.iter().filter(|route| route.has_host(&request.host));
        editor.change(&service.name, &(), [], routes());
        candidates.extend(routes().map(|route| (route, service)));
    }
    candidates.sort_by(|(one, _), (other, _)| one.precedence().cmp(&other.precedence()));
    candidates.dedup_by_key(|(route, _)| *route);

    let table = editor.commit().unwrap_or_default();
    let (chosen, path) = match table.find(&request.host, request) {
        Ok(Some(Found { rule, path })) => {
            let index = candidates.iter().position(|(route, _)| **route == *rule.route);
            (index.map(|index| candidates.remove(index)), path)
        }
        Ok(None) => (None, None),
        Err(AmbiguousPath) => {
            let reason = "The request gets 400: its path has an escaped slash, a backslash or a semicolon, by which \
                          a server could take it for another route's.";
            return RequestExplanation {
                refusal: Some("bad_request"),
                reason: reason.into(),
                ..Default::default()
            };
        }
    };
    let other = |held: &Held<'a>| OtherRoute {
        route: held.0,
        source: source(*held),
        why_not: why_not(held.0, chosen.map(|(route, _)| route), request),
    };
    let other_routes: Vec<_> = candidates.iter().map(other).collect();
    let Some(held @ (route, _)) = chosen else {
        let lack = if other_routes.is_empty() {
            "there is no route for"
        } else {
            "it matches no route of"
        };
        let reason = format!("The request gets 404: {lack} {}.", request.host);
        return RequestExplanation {
            refusal: Some("unknown_host"),
            reason,
            other_routes,
            ..Default::default()
        };
    };
    RequestExplanation {
        reason: format!(
            "The request takes the route {route} ({}).{}",
            source(held),
            affinity_note(route, request)
        ),
        route: Some(route),
        path: Some(String::from_utf8_lossy(path.as_deref().unwrap_or(request.path())).into()),
        services: sides(status, held, request),
        other_routes,
        ..Default::default()
    }
}

fn source((route, holder): Held<'_>) -> String {
    route.origin.as_ref().map_or_else(|| format!("a host of {}", holder.name), ToString::to_string)
}

fn why_not(route: &Route, chosen: Option<&Route>, request: &ExampleRequest) -> String {
    let lost_by = |chosen: &Route| {
        if route.host != chosen.host {
            "its host is less specific"
        } else if chosen.is_exact && !route.is_exact {
            "an exact path comes before a prefix"
        } else if route.depth() != chosen.depth() {
            "its prefix is shorter"
        } else if route.methods.is_empty() != chosen.methods.is_empty() {
            "it names no method"
        } else if route.headers.len() != chosen.headers.len() {
            "it names fewer headers"
        } else {
            "it is listed later"
        }
    };
    match route.mismatch(request) {
        Some(Mismatch::Path) => "the path does not match".into(),
        Some(Mismatch::Method) => format!("the method is {}", request.method()),
        Some(Mismatch::Header(name)) if request.header_values(name).next().is_some() => {
            format!("the header {name} has another value")
        }
        Some(Mismatch::Header(name)) => format!("the header {name} is missing"),
        None => format!("it matches too, but {}", chosen.map_or("comes later", lost_by)),
    }
}

fn affinity_note(route: &Route, request: &ExampleRequest) -> String {
    let Some(split) = Split::of(route) else { return String::new() };
    let carrier = match &split.affinity {
        Some(Affinity::Header(name)) => format!("the header {name}"),
        Some(Affinity::Cookie(name)) => format!("the cookie {name}"),
        None => return String::new(),
    };
    match split.client_of(request) {
        Some(_) => format!("\nThe value of {carrier} keeps it on one side."),
        None if split.set_cookie => {
            format!("\nThe client is given {carrier}, which then keeps it on one side.")
        }
        None => format!("\nWith {carrier}, it would be kept on one side."),
    }
}

fn sides<'a>(
    status: &'a Status,
    (route, holder): Held<'a>,
    request: &ExampleRequest,
) -> Vec<Side<'a>> {
    let Some(split) = Split::of(route) else { return vec![Side::new(status, holder, 1.0)] };
    let exists = |id: &ServiceId| named(status, id).is_some();
    let kept_on = split.client_of(request).and_then(|key| split.choose(Draw::Client(key), exists));
    let total: u32 =
        route.services.iter().filter(|(id, _)| exists(id)).map(|(_, weight)| weight).sum();
    let side = |(id, weight): (&ServiceId, &u32)| {
        let share = match kept_on {
            Some(kept_on) => u8::from(kept_on == id).into(),
            None => f64::from(*weight) / f64::from(total.max(1)),
        };
        Some(Side::new(status, named(status, id)?, share))
    };
    route.services.iter().filter_map(side).collect()
}

fn named<'a>(status: &'a Status, id: &ServiceId) -> Option<&'a ServiceStatus> {
    status.services.iter().find(|service| service.name == *id)
}

impl<'a> Side<'a> {
    fn new(status: &'a Status, service: &'a ServiceStatus, share: f64) -> Self {
        let chain =
            std::iter::successors(Some(service), |own| named(status, own.fallback.as_ref()?));
        let answering = chain.take(MOST_IN_FALLBACK_CHAIN).find(|own| !is_down(own.state));
        let answered_by = answering.map(|own| &own.name).filter(|name| **name != service.name);
        Self { name: &service.name, share, state: service.state, answered_by, monitors: Vec::new() }
    }

    fn monitor_note(&self, MonitorMatch { index, status, only_if }: &MonitorMatch) -> String {
        let subject =
            only_if.as_ref().map_or("It".into(), |condition| format!("If {condition}, it"));
        let answer = if is_down(self.state) {
            "the service's own refusal".into()
        } else {
            format!("{status} unless an instance is free")
        };
        format!(
            "{subject} matches monitors[{index}] of {}, so it wakes nothing, and gets {answer}.",
            self.name
        )
    }
}

fn is_down(state: State) -> bool {
    matches!(state, State::Stopped | State::Failed)
}

fn text(explanation: &RequestExplanation<'_>) -> String {
    let RequestExplanation { redirect_port, reason, route, path, services, other_routes, .. } =
        explanation;
    let mut parts = Vec::from_iter(redirect_port.map(|port| {
        format!(
            "Plain HTTP is redirected to HTTPS on port {port}, unless a trusted proxy in front has ended TLS. \
             What follows is for HTTPS."
        )
    }));
    parts.push(reason.clone());
    if let Some(path) = path {
        let stripped = route.filter(|route| route.strip_prefix);
        let prefix = stripped.map(|route| format!(", and X-Forwarded-Prefix: {}", route.prefix));
        let row = |side: &Side<'_>| {
            [
                format!("  {:>5.1}%", side.share * 100.0),
                side.name.to_string(),
                terminal::state(side.state),
                side.answered_by
                    .map(|name| format!("so its fallback {name} answers"))
                    .unwrap_or_default(),
            ]
        };
        parts.push(format!(
            "It goes on with the path {}{}, to:\n{}",
            plain(path),
            prefix.unwrap_or_default(),
            terminal::table(&services.iter().map(row).collect::<Vec<_>>())
        ));
    }
    for side in services {
        parts.extend(side.monitors.iter().map(|found| side.monitor_note(found)));
    }
    if !other_routes.is_empty() {
        let row = |other: &OtherRoute<'_>| {
            [format!("  {}", other.route), plain(&other.source), other.why_not.clone()]
        };
        let rows: Vec<_> = other_routes.iter().take(MOST_OTHERS_SHOWN).map(row).collect();
        let more = match other_routes.len() - rows.len() {
            0 => String::new(),
            hidden => format!("\n  and {hidden} more, which --output json lists"),
        };
        parts.push(format!(
            "It does not take these routes of its host:\n{}{more}",
            terminal::table(&rows)
        ));
    }
    parts.join("\n\n")
}
