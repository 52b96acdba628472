// Each node's room, and who has it.

import { read } from "./api.mjs";
import { bar } from "./charts.mjs";
import { tag } from "./dom.mjs";
import { bytes, cores, number } from "./format.mjs";
import { card, heading, key, pager, serviceLink, table } from "./parts.mjs";

const HUES = 5;

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function capacity(query) {
  /** @type {Capacity} */
  const { nodes, paging, is_local } = await read(`capacity?${query}`);
  const scope = is_local
    ? "What running instances count for. Without a budget in [capacity], only services with a size, resources or \"auto\" count."
    : "What pods request of each node, less the headroom. Rouse's services are in colour, and other pods go by their namespace.";
  return tag(
    "main",
    heading("Capacity", "a node", query),
    tag("p.quiet", scope),
    nodes.length > 0 ? tag("div.columns", nodes.map(node)) : tag("p.card.quiet", "No node matches."),
    pager(paging),
  );
}

/**
 * @param {NodeUse} use
 * @returns {Element}
 */
function node({ name, cpu_milli, memory_bytes, holders }) {
  const coloured = holders.map((holder, index) => ({ ...holder, hue: holder.is_own ? index % HUES : "other" }));
  /** @type {(label: string, total: number, amount: (holder: Holder) => number, spell: (amount: number) => string) => Element} */
  const gauge = (label, total, amount, spell) => {
    const free = Math.max(0, holders.reduce((left, holder) => left - amount(holder), total));
    const figures = tag("div.row", tag("span", label), tag("span.quiet", `${spell(free)} free of ${spell(total)}`));
    return tag("div.gauge", figures, bar(coloured.map((holder) => ({ amount: amount(holder), hue: holder.hue })), total));
  };
  return card(
    name,
    gauge("Cores", cpu_milli, (holder) => holder.cpu_milli, cores),
    gauge("Memory", memory_bytes, (holder) => holder.memory_bytes, bytes),
    table(coloured, "Nothing counts against it now.", [
      ["Who", ".text", (holder) => key(holder.hue, holder.is_own ? serviceLink(holder.name) : holder.name)],
      ["Instances", ".number.minor", (holder) => number(holder.instances)],
      ["Cores", ".number", (holder) => cores(holder.cpu_milli)],
      ["Memory", ".number", (holder) => bytes(holder.memory_bytes)],
    ]),
  );
}
