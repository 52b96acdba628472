// These two pages say what leads to the services: routes for HTTP, and ports of their own.

import { read } from "./api.mjs";
import { tag } from "./dom.mjs";
import { number, percent } from "./format.mjs";
import { address, heading, pager, PROTOCOLS, serviceLink, state, table } from "./parts.mjs";

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function routes(query) {
  /** @type {RoutePage} */
  const { routes, paging } = await read(`routes?${query}`);
  const list = table(routes, query.has("search") ? "No route matches." : "There are no routes. Every HTTP service has one.", [
    ["Requests for", ".text", ({ url, route }) => [address(url), ...conditions(route).map((text) => tag("p.quiet", text))]],
    ["Go to", ".text.note", ({ sides }) => sides.map((one) => side(one, sides.length > 1))],
  ]);
  return tag(
    "main",
    heading("Routes", "a service or URL", query),
    tag("p.quiet", "Of a host's routes, the first that matches a request gets it."),
    tag("section.card", list, pager(paging)),
  );
}

/**
 * @param {Route} route
 * @returns {string[]}
 */
function conditions({ is_exact, methods, headers, strip_prefix, affinity }) {
  const all = [
    is_exact && "Only this exact path",
    methods && `Only ${methods.join(" and ")}`,
    ...Object.entries(headers ?? {}).map(([name, value]) => `Only with ${name}: ${value}`),
    strip_prefix && "The prefix is stripped",
    ...Object.entries(affinity ?? {}).map(([kind, name]) => `Clients stay with their side, by the ${kind} ${name}`),
  ];
  return all.filter((text) => typeof text === "string");
}

/**
 * @param {Side} side
 * @param {boolean} isSplit
 * @returns {Element}
 */
function side({ service, state: name, share, fallback }, isSplit) {
  const otherwise = fallback && tag("span.quiet", "falls back on ", serviceLink(fallback));
  return tag("p.names", isSplit && tag("strong", percent(share)), serviceLink(service), state(name), otherwise);
}

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function ports(query) {
  /** @type {PortPage} */
  const { ports, paging } = await read(`ports?${query}`);
  const ifNone = query.has("search") ? "No port matches." : "No service has a port of its own. A TCP or PostgreSQL service gets one.";
  const list = table(ports, ifNone, [
    ["Service", ".name", (port) => serviceLink(port.service.name)],
    ["State", "", (port) => state(port.service.state)],
    ["Speaks", "", (port) => PROTOCOLS[port.protocol]],
    ["Listens at", ".text.note", (port) => [tag("code", port.address), ...restrictions(port, ports).map((text) => tag("p.quiet", text))]],
    ["Open now", ".number.minor", (port) => number(port.service.requests)],
  ]);
  return tag(
    "main",
    heading("Ports", "a service or port", query),
    tag("p.quiet", "The gateway listens at these ports for one service each, awake or not. A connection wakes it."),
    tag("section.card", list, pager(paging)),
  );
}

/**
 * @param {Port} port
 * @param {Port[]} all
 * @returns {string[]}
 */
function restrictions({ address, databases, allowed_networks }, all) {
  const isShared = all.filter((other) => other.address === address).length > 1;
  const texts = [
    isShared && `Only the databases ${databases.join(", ")}`,
    allowed_networks.length > 0 && `Only from ${allowed_networks.join(", ")}`,
  ];
  return texts.filter((text) => typeof text === "string");
}
