// What several pages are made of.

import { element, tag } from "./dom.mjs";
import { number } from "./format.mjs";

/** @import { Content } from "./dom.mjs" */

/** @type {(title: string, ...content: Content[]) => Element} */
export const card = (title, ...content) => element("section.card", { "data-key": title }, tag("h2", title), ...content);

/** @type {(name: State) => Element} */
export const state = (name) => tag(`span.state.${name}`, name);

/** @type {(name: string) => Element} */
export const serviceLink = (name) => element("a", { href: `#/services/${name}` }, name);

/** @type {(names: string[]) => Element | false} */
export const serviceLinks = (names) => names.length > 0 && tag("span.names", names.map(serviceLink));

/** @type {Record<Protocol, string>} */
export const PROTOCOLS = { http: "HTTP", tcp: "TCP", postgres: "PostgreSQL" };

/**
 * Only a web address that stands for one host becomes a link.
 * @param {string} url
 * @returns {Element}
 */
export function address(url) {
  const text = tag("code", url);
  return url.startsWith("http") && !url.includes("*") ? element("a", { href: url, rel: "noreferrer" }, text) : text;
}

/** @type {(texts: string[]) => Element | false} */
export const notices = (texts) => texts.length > 0 && tag("div.stack", texts.map((text) => tag("p.notice", text)));

/** @type {(hue: number | string, label: Content) => Element} */
export const key = (hue, label) => tag(`span.key.hue-${hue}`, label);

/**
 * The address of this page with some parameters changed, and back at its first part unless one says otherwise.
 * @param {Record<string, string>} changes An empty value removes one.
 * @returns {string}
 */
export function here(changes) {
  const [path, query] = (location.hash || "#/").split("?");
  const all = Object.entries({ ...Object.fromEntries(new URLSearchParams(query)), page: "", ...changes });
  return `${path}?${new URLSearchParams(all.filter(([, value]) => value))}`.replace(/\?$/, "");
}

/**
 * On a narrow screen, a column of the class `minor` is left out, and one of the class `note` goes below its row.
 * @template T
 * @param {T[]} rows
 * @param {string} ifNone
 * @param {[head: string, classes: string, cell: (row: T) => Content][]} columns
 * @returns {Element}
 */
export function table(rows, ifNone, columns) {
  if (rows.length === 0) return tag("p.quiet", ifNone);
  return tag(
    "table",
    tag("thead", tag("tr", columns.map(([head, classes]) => tag(`th${classes}`, head)))),
    tag("tbody", rows.map((row) => tag("tr", columns.map(([, classes, cell]) => tag(`td${classes}`, cell(row)))))),
  );
}

/**
 * Those without a value are left out.
 * @param {[label: string, value: Content][]} pairs
 * @returns {Element}
 */
export function facts(pairs) {
  const known = pairs.filter(([, value]) => value || value === 0);
  return tag("dl", known.map(([label, value]) => [tag("dt", label), tag("dd", value)]));
}

/**
 * @param {string} title
 * @param {string} what Can be searched for.
 * @param {URLSearchParams} query
 * @returns {Element}
 */
export function heading(title, what, query) {
  const label = `Find ${what}`;
  const attributes = { type: "search", placeholder: `${label}  ( / )`, "aria-label": label, value: query.get("search") ?? "" };
  return tag("div.row", tag("h1", title), element("input", attributes));
}

/**
 * @param {Paging} paging
 * @returns {Element | false}
 */
export function pager({ page, pages, matching }) {
  /** @type {(label: string, to: number) => Element} */
  const step = (label, to) =>
    to < 1 || to > pages ? tag("span.quiet", label) : element("a", { href: here({ page: String(to) }) }, label);
  const place = tag("span.quiet", `Page ${page} of ${pages}, ${number(matching)} in all`);
  return pages > 1 && tag("p.row", step("Previous", page - 1), step("Next", page + 1), place);
}
