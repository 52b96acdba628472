// These show where the time of a wake went: for one service stage by stage, and for a stack service by service.

import { bar } from "./charts.mjs";
import { tag } from "./dom.mjs";
import { latency, moment } from "./format.mjs";
import { card, key, serviceLink, table } from "./parts.mjs";

const STAGES = [
  { name: "Queued", hue: 3, meaning: "Queued for a turn, for room or for its dependencies" },
  { name: "Launching", hue: 0, meaning: "Launching, until it has an address" },
  { name: "Starting", hue: 1, meaning: "Starting, until it is ready" },
];
const [QUEUED, , STARTING] = STAGES;

/**
 * A row has the time of each stage that was reached, and an outcome unless the wake succeeded.
 * @typedef {{ at: number, reason: string, stages: (number | null)[], outcome: string }} Row
 */

/**
 * @param {Activity} activity
 * @returns {Element}
 */
export function wakes({ wakes, queued_ms }) {
  const rows = wakes.map(rowOf);
  if (queued_ms !== null) {
    rows.unshift({ at: Date.now() - queued_ms, reason: "waiting to begin", stages: [queued_ms, null, null], outcome: "so far" });
  }
  /** @type {(row: Row) => number} */
  const total = (row) => row.stages.reduce((/** @type {number} */ sum, stage) => sum + (stage ?? 0), 0);
  const longest = Math.max(...rows.map(total));
  /** @type {(index: number) => [string, string, (row: Row) => string | false]} */
  const column = (index) => [STAGES[index].name, ".number.minor", ({ stages }) => stages[index] !== null && latency(stages[index])];
  return card(
    "Recent wakes",
    table(rows, "It has not been woken yet.", [
      ["Time", ".quiet", (row) => moment(row.at)],
      ["Why", ".text.note", (row) => row.reason],
      ["Stages", "", (row) => bar(row.stages.map((amount, index) => ({ amount: amount ?? 0, hue: STAGES[index].hue })), longest)],
      column(0),
      column(1),
      column(2),
      ["Total", ".number", (row) => tag(row.outcome === "failed" ? "span.bad" : "span", latency(total(row)), row.outcome && `, ${row.outcome}`)],
    ]),
    rows.length > 0 && tag("p.legend", STAGES.map(({ hue, meaning }) => key(hue, meaning))),
  );
}

/**
 * @param {Wake} wake
 * @returns {Row}
 */
function rowOf({ at, reason, queued_ms, launch_ms, start_ms, unfinished_ms, is_underway, has_failed }) {
  if (unfinished_ms === null) return { at, reason, stages: [queued_ms, launch_ms, start_ms], outcome: "" };
  const stages = launch_ms === null ? [queued_ms, unfinished_ms, null] : [queued_ms, launch_ms, unfinished_ms];
  return { at, reason, stages, outcome: is_underway ? "so far" : has_failed ? "failed" : "broken off" };
}

/**
 * @param {StackWake} wake
 * @returns {Element[]}
 */
export function stackWake({ at, steps }) {
  const whole = Math.max(...steps.map((step) => step.ended_ms ?? step.began_ms));
  /** @type {(step: StackWakeStep) => Element} */
  const stages = ({ began_ms, ended_ms }) =>
    bar([{ amount: began_ms, hue: QUEUED.hue }, { amount: (ended_ms ?? whole) - began_ms, hue: STARTING.hue }], whole);
  /** @type {(step: StackWakeStep) => Element | string} */
  const end = ({ has_failed, ended_ms }) => (has_failed ? tag("span.bad", "failed") : ended_ms === null ? "not ready" : latency(ended_ms));
  return [
    tag("p.quiet", `Its latest wake, at ${moment(at)}:`),
    table(steps, "", [
      ["Service", ".name", (step) => serviceLink(step.service)],
      ["Why", ".text.note", (step) => step.reason],
      ["Timeline", "", stages],
      ["Started at", ".number.minor", (step) => latency(step.began_ms)],
      ["Ready at", ".number", end],
    ]),
    tag("p.legend", key(QUEUED.hue, QUEUED.meaning), key(STARTING.hue, "Launching and starting")),
  ];
}
