// This page lists the services that wake and sleep together.

import { read } from "./api.mjs";
import { tag } from "./dom.mjs";
import { number } from "./format.mjs";
import { card, heading, pager, PROTOCOLS, serviceLink, serviceLinks, state, table } from "./parts.mjs";

/**
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
export async function stacks(query) {
  /** @type {StackPage} */
  const { stacks, paging } = await read(`stacks?${query}`);
  const ifNone = query.has("search")
    ? "No stack matches."
    : "There are no stacks. Services form one through depends_on or group, or as a Compose project or a namespace.";
  return tag(
    "main",
    heading("Stacks", "a service or URL", query),
    tag("p.quiet", "A service wakes what it depends on, and the members of a group wake and sleep together."),
    stacks.length > 0 ? stacks.map(stack) : tag("p.card.quiet", ifNone),
    pager(paging),
  );
}

/**
 * A stack is named after its group, or else after its first service on which nothing depends.
 * @param {Stack} stack
 * @returns {Element}
 */
function stack({ members, member_count, asleep }) {
  const dependencies = new Set(members.flatMap((member) => member.depends_on));
  const top = members.find((member) => !dependencies.has(member.name)) ?? members[0];
  const name = members.find((member) => member.group)?.group ?? top.name;
  const hasGroups = members.some((member) => member.group !== members[0].group);
  return card(
    name,
    tag("p.quiet", `${number(asleep)} of ${number(member_count)} asleep`, member_count > members.length && `; these are the first ${members.length}`),
    table(members, "", [
      ["Service", ".name", (member) => [serviceLink(member.name), hasGroups && member.group && tag("span.badge", member.group)]],
      ["State", "", (member) => state(member.state)],
      ["Speaks", ".minor", (member) => PROTOCOLS[member.protocol]],
      ["Depends on", ".name.minor", (member) => serviceLinks(member.depends_on)],
      ["Why", ".text.note.quiet", (member) => member.reason],
    ]),
  );
}
