// One service or function.

import { call, pathOf, read } from "./api.mjs";
import { bar, roundUp, timeline } from "./charts.mjs";
import { element, tag } from "./dom.mjs";
import { clock, counted, latency, number, span } from "./format.mjs";
import { card, facts, key, notices, serviceLink, state, table } from "./parts.mjs";

const LOG_LINES = 200;
const LEAST_CHART_SECONDS = 300;

/**
 * @param {string} name
 * @returns {Promise<Element>}
 */
export async function service(name) {
  const path = pathOf(name);
  /** @type {[Explanation, Activity, string]} */
  const [now, activity, log] = await Promise.all([
    read(`${path}/explain`),
    read(`${path}/activity`),
    call("GET", `${path}/logs?tail=${LOG_LINES}`).then((it) => it.text(), (error) => `The log cannot be read: ${error.message}`),
  ]);
  return tag(
    "main",
    tag("div.row", tag("h1", now.name), element("span", { role: "status" }, state(now.state)), commands(now)),
    tag("p.quiet", now.reason),
    notices(now.warnings),
    now.last_failure && card("Last failure", tag("p.bad", `It ${now.last_failure.message}.`), output(now.last_failure.last_lines.join("\n"), "Its last lines")),
    now.refusals.length > 0 && refusals(now.refusals),
    tag("div.columns", charts(now, activity.series)),
    tag("div.columns", runtime(now, activity), tag("div.stack", decision(now), route(now, activity.urls))),
    stack(now),
    wakes(activity.wakes),
    requests(activity.requests),
    card("Events", table(activity.events, "Nothing has happened yet.", [
      ["Time", ".quiet", (it) => clock(it.at)],
      ["Event", ".text.fill", (it) => tag(it.is_warning ? "span.bad" : "span", it.text)],
    ])),
    card("Logs", output(log, "Logs") || tag("p.quiet", "There is no output. A pod's goes with the pod.")),
  );
}

/** @type {(text: string, label: string) => Element | false} */
const output = (text, label) =>
  text !== "" && element("div.log", { tabindex: 0, role: "region", "aria-label": label }, tag("pre", text));

/**
 * @param {Refusals[]} all
 * @returns {Element}
 */
function refusals(all) {
  return card("Refused by a limit", table(all, "", [
    ["Requests", ".number", (it) => number(it.count)],
    ["Reason", "", (it) => it.reason],
    ["Last", ".quiet.minor", (it) => `${span(it.seconds_ago)} ago`],
    ["Raise", ".text.fill", (it) => tag("code", it.keys.join(" or "))],
  ]));
}

/**
 * A button that does not apply stays where it is, and keeps the focus.
 * @param {Explanation} now
 * @returns {Element}
 */
function commands({ name, state, min_replicas }) {
  const isService = name.split("/").length === 2;
  /** @type {[string, boolean][]} */
  const all = [
    ["Wake", isService && (state === "Sleeping" || state === "Failed")],
    ["Sleep", state === "Running" && !(isService && min_replicas > 0)],
    [state === "Stopped" ? "Resume" : "Stop", isService],
  ];
  return tag("div.actions", all.map(([label, applies]) =>
    element("button", { type: "button", "data-post": `${pathOf(name)}/${label.toLowerCase()}`, "aria-disabled": !applies && "true" }, label),
  ));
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
  const [requests, instances, ceiling] = [series.requests, series.instances, series.ceiling].map((it) => it.slice(-steps));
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
    `Last decision: ${counted(wanted, "instance")}`,
    table(advice, "No rule has spoken yet.", [
      ["Asks for", ".number", (it) => it.instances],
      ["Because", ".text.fill", (it) => tag(it.decides ? "span" : "span.quiet", it.reason)],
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
  /** @type {(it: Instance) => string} */
  const place = ({ placement, container, pid }) => {
    if (placement) return `pod ${placement.pod}${placement.node ? ` on ${placement.node}` : ""}`;
    if (container) return `container ${container}`;
    return pid ? `process ${pid}` : "";
  };
  return card(
    "Route and endpoints",
    urls.map((url) => tag("p", element(url.includes("*") || !url.startsWith("http") ? "span" : "a", { href: url, rel: "noreferrer" }, tag("code", url)))),
    table(instances, "It has no endpoint until it wakes.", [
      ["Endpoint", "", (it) => tag("code", it.address ?? "none yet")],
      ["State", "", (it) => (it.frozen ? "frozen" : it.spare ? "spare" : it.state)],
      ["Where", ".text", (it) => [place(it), it.obstacle && tag("p.bad", it.obstacle), it.last_probe && tag("p.quiet", `It ${it.last_probe}.`)]],
    ]),
  );
}

/**
 * Who keeps whom awake, and how they last woke together.
 * @param {Explanation} now
 * @returns {Element | false}
 */
function stack({ depends_on, group, kept_awake_by, stack_wake }) {
  /** @type {(names: string[]) => Element | false} */
  const links = (names) => names.length > 0 && tag("span.names", names.map(serviceLink));
  const relations = facts([["Depends on", links(depends_on)], ["Group", group], ["Kept awake by", links(kept_awake_by)]]);
  return (relations.hasChildNodes() || stack_wake !== null) && card("Stack", relations, stack_wake && stackWake(stack_wake));
}

/**
 * @param {StackWake} wake
 * @returns {Element[]}
 */
function stackWake({ at, steps }) {
  const whole = Math.max(...steps.map((it) => it.ended_ms ?? it.began_ms));
  /** @type {(it: StackWakeStep) => Element} */
  const stages = (it) => bar([{ amount: it.began_ms, hue: 3 }, { amount: (it.ended_ms ?? whole) - it.began_ms, hue: 1 }], whole);
  return [
    tag("p.quiet", `Its latest wake, at ${clock(at)}:`),
    table(steps, "", [
      ["Service", "", (it) => serviceLink(it.service)],
      ["Why", ".text.minor", (it) => it.reason],
      ["Timeline", "", stages],
      ["Started at", ".number.minor", (it) => latency(it.began_ms)],
      ["Ready at", ".number", (it) => (it.has_failed ? tag("span.bad", "failed") : it.ended_ms === null ? "not ready" : latency(it.ended_ms))],
    ]),
    tag("p.legend", key(3, "Waiting for a turn, for room or for its dependencies"), key(1, "Starting")),
  ];
}

/**
 * @param {Wake[]} all
 * @returns {Element}
 */
function wakes(all) {
  /** @type {(it: Wake) => number[]} */
  const stages = (it) => [it.queued_ms, it.launch_ms ?? 0, it.start_ms ?? 0];
  /** @type {(it: Wake) => number} */
  const total = (it) => stages(it).reduce((sum, stage) => sum + stage);
  const [longest, hues] = [Math.max(...all.map(total)), [3, 0, 1]];
  const legend = ["Queued for a turn, for room or for its dependencies", "Launching, until it has an address", "Starting, until it is ready"];
  return card(
    "Recent wakes",
    table(all, "It has not been woken yet.", [
      ["Time", ".quiet", (it) => clock(it.at)],
      ["Why", ".text.minor", (it) => it.reason],
      ["Stages", "", (it) => bar(stages(it).map((amount, index) => ({ amount, hue: hues[index] })), longest)],
      ["Queued", ".number.minor", (it) => latency(it.queued_ms)],
      ["Launching", ".number.minor", (it) => it.launch_ms !== null && latency(it.launch_ms)],
      ["Starting", ".number.minor", (it) => it.start_ms !== null && latency(it.start_ms)],
      ["Total", ".number", (it) => (it.has_failed ? tag("span.bad", "failed") : it.start_ms === null ? "not ready" : latency(total(it)))],
    ]),
    all.length > 0 && tag("p.legend", legend.map((label, index) => key(hues[index], label))),
  );
}

/**
 * @param {Served[]} all
 * @returns {Element}
 */
function requests(all) {
  return card(
    "Recent requests",
    table(all, "There have been none yet.", [
      ["Time", ".quiet.minor", (it) => clock(it.at)],
      ["Request", ".text.fill", (it) => tag("code", `${it.method} ${it.path}`)],
      ["Status", "", (it) => tag(it.status >= 500 ? "span.bad" : "span", it.status, it.reason && tag("span.minor", ` ${it.reason}`))],
      ["Held", ".number.minor", (it) => it.held_ms !== null && latency(it.held_ms)],
      ["Took", ".number", (it) => latency(it.duration_ms)],
    ]),
    all.length > 0 && tag("p.legend.quiet", "Up to ten a second. Queries, headers and bodies are never kept."),
  );
}
