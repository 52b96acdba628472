// This page says what is asleep, what that saves and what is wrong, and then lists every service and pool. The controller
// searches and pages, so 10,000 cost the page no more than 50.

import { read } from "./api.mjs";
import { element, tag } from "./dom.mjs";
import { bytes, cores, counted, moment, number, percent, sentence, span } from "./format.mjs";
import { card, heading, here, notices, pager, PROTOCOLS, serviceLink, state, table } from "./parts.mjs";

/** @type {State[]} */
const STATES = ["Sleeping", "Running", "Waking", "Stopped", "Failed"];

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function overview(query) {
  /** @type {Overview} */
  const all = await read(`overview?${query}`);
  const isFiltered = query.has("search") || query.has("state");
  const ifNone = isFiltered
    ? "No service matches."
    : "There are no services yet. Add one to rouse.toml, or label a container or a namespace, and it appears here.";
  const list = table(all.services, ifNone, [
    ["Service", ".name", ({ name, protocol }) => [serviceLink(name), protocol !== "http" && tag("span.badge", PROTOCOLS[protocol])]],
    ["State", "", (service) => state(service.state)],
    ["Ready", ".number.minor", (service) => `${service.ready} of ${number(service.ceiling)}`],
    ["Requests", ".number.minor", (service) => number(service.requests)],
    ["Saved", ".number.minor", (service) => service.saved_seconds !== null && span(service.saved_seconds)],
    ["Why", ".text.note.quiet", (service) => service.reason],
  ]);
  return tag(
    "main",
    heading("Services", "a service or URL", query),
    tag("div.headlines", asleep(all), saved(all), wrong(all)),
    notices(all.warnings),
    all.troubles.length > 0 && troubles(all),
    element("div.filters", { "data-key": "filters" }, STATES.map((name) => filter(name, all.counts[name] ?? 0, query))),
    element("section.card", { id: "services", "data-key": "services" }, list, pager(all.paging)),
    all.pools.length > 0 && card("Pools", poolTable(all.pools)),
  );
}

/**
 * @param {Overview} all
 * @returns {Element}
 */
function asleep({ asleep, can_sleep, freed }) {
  const amounts = [freed.memory_bytes > 0 && `${bytes(freed.memory_bytes)} of memory`, freed.cpu_milli > 0 && `${cores(freed.cpu_milli)} cores`];
  const scope = freed.services < asleep ? `, counting the ${counted(freed.services, "service")} with a stated size` : "";
  const effect = freed.services > 0 ? `That frees ${amounts.filter(Boolean).join(" and ")}${scope}.` : "A sleeping service uses no memory and no CPU.";
  return card("Asleep now", tag("strong", `${number(asleep)} of ${number(can_sleep)}`), tag("p.quiet", effect));
}

/**
 * @param {Overview} all
 * @returns {Element}
 */
function saved({ saved_seconds, awake_seconds, since }) {
  const whole = saved_seconds + awake_seconds;
  const effect = whole > 0
    ? `Services have slept for ${percent(saved_seconds / whole)} of their time since ${moment(since)}.`
    : "A service's time asleep counts once it has run.";
  return card("Running time saved", tag("strong", span(saved_seconds)), tag("p.quiet", effect));
}

/**
 * @param {Overview} all
 * @returns {Element}
 */
function wrong({ trouble_count, warnings }) {
  const count = trouble_count + warnings.length;
  return count > 0
    ? card("Needs attention", tag("strong.bad", counted(count, "problem")), tag("p.quiet", "The causes are below."))
    : card("Needs attention", tag("strong", "Nothing"), tag("p.quiet", "No service is failing, and no limit has been met for an hour."));
}

/**
 * @param {Overview} all
 * @returns {Element}
 */
function troubles({ troubles, trouble_count }) {
  const rest = trouble_count - troubles.length;
  /** @type {(name: string) => Element} */
  const find = (name) => element("a", { href: here({ search: name, state: "" }) }, name);
  return card(
    "Problems",
    table(troubles, "", [
      ["Where", ".name", ({ service, is_service }) => (service === null ? "The gateway" : is_service ? serviceLink(service) : find(service))],
      ["What", ".text.fill.note", (trouble) => tag("span.bad", sentence(trouble.text))],
    ]),
    rest > 0 && tag("p.quiet", `There are ${number(rest)} more. `, tag("code", "rouse status"), " lists them all."),
  );
}

/**
 * @param {State} name
 * @param {number} count
 * @param {URLSearchParams} query
 * @returns {Element}
 */
function filter(name, count, query) {
  const isChosen = query.get("state") === name;
  const attributes = { href: here({ state: isChosen ? "" : name }), "aria-current": isChosen && "true" };
  return element("a.filter", attributes, state(name), ` ${number(count)}`);
}

/**
 * @param {Overview["pools"]} pools
 * @returns {Element}
 */
function poolTable(pools) {
  return table(pools, "", [
    ["Pool", ".text", (pool) => element("a", { href: here({ search: pool.name, state: "" }) }, pool.name)],
    ["State", "", (pool) => state(pool.state)],
    ["Unassigned", ".number", (pool) => number(pool.unassigned)],
    ["Assigned", ".number.minor", (pool) => number(pool.assigned)],
    ["Functions", ".number.minor", (pool) => number(pool.functions)],
    ["Waiting", ".number.minor", (pool) => number(pool.waiting)],
    ["Ceiling", ".number.minor", (pool) => (pool.ceiling === null ? "none" : number(pool.ceiling))],
  ]);
}
