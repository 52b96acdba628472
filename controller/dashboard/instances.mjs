// This page lists the processes, containers or pods of all services.

import { read } from "./api.mjs";
import { tag } from "./dom.mjs";
import { heading, pager, serviceLink, state, table } from "./parts.mjs";

/** @import { Content } from "./dom.mjs" */

const WORDS = {
  process: { title: "Processes", sought: "a service", scope: "A service that sleeps has none." },
  container: { title: "Containers", sought: "a service or container", scope: "Your own are listed while they sleep too. Those that Rouse makes are removed." },
  pod: { title: "Pods", sought: "a service or pod", scope: "A workload of yours is listed while it sleeps too." },
};

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function instances(query) {
  /** @type {InstancePage} */
  const { kind, instances, paging } = await read(`instances?${query}`);
  const { title, sought, scope } = WORDS[kind];
  const list = table(instances, query.has("search") ? "Nothing matches." : "Nothing is running.", [
    ["Service", ".name", (entry) => serviceLink(entry.service)],
    ["State", "", (entry) => (entry.instance ? instanceState(entry.instance) : state(entry.state))],
    ["Runs", ".text.note", (entry) => tag("code", entry.runs)],
    ["Where", ".text.note", (entry) => entry.instance && place(entry.instance)],
    ["Endpoint", ".minor", (entry) => entry.instance?.address && tag("code", entry.instance.address)],
  ]);
  return tag("main", heading(title, sought, query), tag("p.quiet", scope), tag("section.card", list, pager(paging)));
}

/**
 * @param {Instance} instance
 * @returns {Element}
 */
export function instanceState({ state, frozen, spare }) {
  const name = frozen ? "frozen" : spare ? "spare" : state;
  const colour = { ready: "Running", starting: "Waking", frozen: "Sleeping" }[name] ?? "Stopped";
  return tag(`span.state.${colour}`, name[0].toUpperCase() + name.slice(1));
}

/**
 * Says what an instance is on its platform, and what holds it up.
 * @param {Instance} instance
 * @returns {Content}
 */
export function place({ placement, container, pid, obstacle, last_probe }) {
  let name = pid && `process ${pid}`;
  if (container) name = `container ${container}`;
  if (placement) name = `pod ${placement.pod}${placement.node ? ` on ${placement.node}` : ""}`;
  return [name, obstacle && tag("p.bad", `It ${obstacle}.`), last_probe && tag("p.quiet", `It ${last_probe}.`)];
}
