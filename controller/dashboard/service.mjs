// One service or function.

import { pathOf, read } from "./api.mjs";
import { roundUp, timeline } from "./charts.mjs";
import { element, tag } from "./dom.mjs";
import { counted, latency, moment, number, sentence, span } from "./format.mjs";
import { instanceState, place } from "./instances.mjs";
import { logs, output } from "./logs.mjs";
import { address, card, facts, key, notices, PROTOCOLS, serviceLink, serviceLinks, state, table } from "./parts.mjs";
import { stackWake, wakes } from "./wakes.mjs";

const LEAST_CHART_SECONDS = 300;

/**
 * @param {string} name
 * @returns {Promise<Element>}
 */
export async function service(name) {
  const path = pathOf(name);
  /** @type {[Explanation, Activity, Element]} */
  const [now, activity, log] = await Promise.all([read(`${path}/explain`), read(`${path}/activity`), logs(path)]);
  const failure = now.last_failure;
  const resumeRefusal = activity.refused_commands.resume;
  return tag(
    "main",
    tag("div.row", tag("h1", now.name), element("span", { role: "status" }, state(now.state)), commands(path, now.state, activity.refused_commands)),
    tag("p.quiet", sentence(now.reason), now.state === "Stopped" && resumeRefusal && ` It cannot be resumed from here: ${resumeRefusal}.`),
    notices(now.warnings),
    failure?.is_over === false && lastFailure(failure),
    now.refusals.length > 0 && refusals(now.refusals),
    element("div.columns", { "data-key": "charts" }, charts(now, activity.series)),
    element("div.columns", { "data-key": "facts" }, runtime(now, activity), tag("div.stack", decision(now), route(now, activity.urls))),
    stack(now),
    wakes(activity),
    requests(activity.requests),
    card("Events", table(activity.events, "Nothing has happened yet.", [
      ["Time", ".quiet", (event) => moment(event.at)],
      ["Event", ".text.fill", (event) => tag(event.is_warning ? "span.bad" : "span", event.text)],
    ])),
    failure?.is_over && lastFailure(failure),
    log,
  );
}

/**
 * @param {Failure} failure
 * @returns {Element}
 */
function lastFailure({ message, last_lines, seconds_ago, is_over }) {
  const when = seconds_ago === null ? "This was before the controller last started." : `This was ${span(seconds_ago)} ago.`;
  return card(
    is_over ? "Earlier failure" : "Failure",
    tag(is_over ? "p" : "p.bad", `It ${message}.`),
    tag("p.quiet", when, is_over && " It has started well since."),
    last_lines.length > 0 && output(last_lines.join("\n"), "Its last lines"),
  );
}

/**
 * @param {Refusals[]} all
 * @returns {Element}
 */
function refusals(all) {
  return card("Refused by a limit", table(all, "", [
    ["Requests", ".number", (refusal) => number(refusal.count)],
    ["Reason", "", (refusal) => refusal.reason],
    ["Last", ".quiet.minor", (refusal) => `${span(refusal.seconds_ago)} ago`],
    ["Raise", ".text.fill.note", (refusal) => tag("code", refusal.keys.join(" or "))],
  ]));
}

/**
 * Each button keeps its place and its meaning, so that a second click cannot undo the first. One that the gateway would
 * refuse says why.
 * @param {string} path
 * @param {State} state
 * @param {Activity["refused_commands"]} refused
 * @returns {Element}
 */
function commands(path, state, refused) {
  /** @type {[label: string, hasEffect: boolean][]} */
  const all = [
    ["Wake", state === "Sleeping" || state === "Failed"],
    ["Sleep", state === "Running"],
    ["Stop", state !== "Stopped"],
    ["Resume", state === "Stopped"],
  ];
  return tag("div.actions", all.map(([label, hasEffect]) => {
    const command = label.toLowerCase();
    const title = hasEffect && refused[command] && `Not possible: ${refused[command]}.`;
    const isDisabled = !hasEffect || command in refused;
    return element("button", { type: "button", "data-post": `${path}/${command}`, "aria-disabled": isDisabled && "true", title }, label);
  }));
}

/**
 * @param {Explanation} now
 * @param {Activity["series"]} series
 * @returns {Element[]}
 */
function charts(now, series) {
  const { step_seconds } = series;
  // Nothing is known from before the controller started, and all three are zero there.
  const first = series.ceiling.findIndex((limit, at) => limit + series.instances[at] + series.requests[at] > 0);
  const steps = Math.max(first < 0 ? 0 : series.ceiling.length - first, LEAST_CHART_SECONDS / step_seconds);
  const [requests, instances, ceiling] = [series.requests, series.instances, series.ceiling].map((values) => values.slice(-steps));
  const rates = requests.map((count) => count / step_seconds);
  const [mostRequests, mostInstances] = [Math.max(...rates), Math.max(...instances)];
  // A ceiling of hundreds would flatten a count of two.
  const top = roundUp(Math.max(mostInstances, Math.min(Math.max(...ceiling), 4 * Math.max(mostInstances, 2))));
  const lines = [{ values: ceiling, hue: "other", isLimit: true }, { values: instances, hue: 2 }];
  return [
    card(
      "Requests per second",
      timeline(`At most ${number(mostRequests)} requests per second`, step_seconds, [{ values: rates, hue: 0 }], roundUp(mostRequests)),
      tag("p.legend", key(0, `${now.requests_in_flight} in flight and ${now.requests_held} held now`), now.streams > 0 && counted(now.streams, "open stream")),
    ),
    card(
      "Instances",
      timeline(`At most ${counted(mostInstances, "instance")}`, step_seconds, lines, top),
      tag("p.legend", key(2, `${now.instances.length} now`), key("other", `Ceiling ${number(now.ceiling)}`)),
    ),
  ];
}

/**
 * @param {Explanation} now
 * @param {Activity} activity
 * @returns {Element}
 */
function runtime(now, { runtime, saved_seconds }) {
  return card("Runtime", facts([
    ["Runs", tag("code", runtime.runs)],
    ["Speaks", PROTOCOLS[now.protocol]],
    ["Falls back on", now.fallback && serviceLink(now.fallback)],
    ["Placement", [runtime.node ?? "wherever there is room", runtime.architecture].filter(Boolean).join(", ")],
    ["Each asks for", runtime.requests],
    [now.on_probation ? "On probation" : "Release", now.release && tag("code", now.release)],
    ["Not yet proven", now.pending_release && tag("code", now.pending_release)],
    ["Instances", `${now.min_replicas} to ${now.max_replicas ?? "as many as fit"}`],
    ["Requests", `${number(runtime.max_concurrency)} per instance`],
    ["Queue", runtime.queue_depth > 0 && `up to ${number(runtime.queue_depth)}`],
    ["Sleeps after", span(runtime.idle_seconds)],
    ["Freezes after", runtime.freeze_seconds !== null && span(runtime.freeze_seconds)],
    ["Holds for up to", span(runtime.startup_timeout_seconds)],
    ["Request timeout", runtime.request_timeout_seconds === null ? "none" : span(runtime.request_timeout_seconds)],
    ["Health check", runtime.healthcheck && tag("code", runtime.healthcheck)],
    ["Time saved", saved_seconds !== null && span(saved_seconds)],
  ]));
}

/**
 * @param {Explanation} now
 * @returns {Element}
 */
function decision({ wanted, advice, room, prewarm }) {
  return card(
    "Last decision",
    tag("p", `It should have ${counted(wanted, "instance")}.`),
    table(advice, "No rule has spoken yet.", [
      ["Asks for", ".number", (rule) => rule.instances],
      ["Because", ".text.fill", (rule) => tag(rule.decides ? "span" : "span.quiet", rule.reason)],
    ]),
    room && tag("p.quiet", `There is room for ${number(room.fit)}, bound by ${room.bound_by}.`),
    prewarm && tag("p.quiet", `Prewarm: ${prewarm}.`),
  );
}

/**
 * @param {Explanation} now
 * @param {string[]} urls
 * @returns {Element}
 */
function route({ instances }, urls) {
  return card(
    "Addresses and instances",
    urls.map((url) => tag("p", address(url))),
    table(instances, "It has no instance until it wakes.", [
      ["Endpoint", "", (instance) => tag("code", instance.address ?? "none yet")],
      ["State", "", instanceState],
      ["Where", ".text", place],
    ]),
  );
}

/**
 * Who keeps whom awake, and how they last woke together.
 * @param {Explanation} now
 * @returns {Element | false}
 */
function stack({ depends_on, group, kept_awake_by, stack_wake }) {
  const relations = facts([["Depends on", serviceLinks(depends_on)], ["Group", group], ["Kept awake by", serviceLinks(kept_awake_by)]]);
  return (relations.hasChildNodes() || stack_wake !== null) && card("Stack", relations, stack_wake && stackWake(stack_wake));
}

/**
 * @param {Served[]} all
 * @returns {Element}
 */
function requests(all) {
  return card(
    "Recent requests",
    table(all, "There have been none yet.", [
      ["Time", ".quiet.minor", (request) => moment(request.at)],
      ["Request", ".text.fill", (request) => tag("code", `${request.method} ${request.path}`)],
      ["Status", "", (request) => tag(request.status >= 500 ? "span.bad" : "span", request.status, request.reason && tag("span.reason", ` ${request.reason}`))],
      ["Held", ".number.minor", (request) => request.held_ms !== null && latency(request.held_ms)],
      ["Took", ".number", (request) => latency(request.duration_ms)],
    ]),
    all.length > 0 && tag("p.legend.quiet", "Up to ten a second. Queries, headers and bodies are never kept."),
  );
}
