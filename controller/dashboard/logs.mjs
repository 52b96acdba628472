// This shows what a service's programs have printed, in a way that can be read and copied while more comes.

import { call } from "./api.mjs";
import { element, hasSelection, tag } from "./dom.mjs";

const LINES = 200;
/** An engine or a node may be slow with a log. The page waits this long for it, and otherwise shows what it had. */
const PATIENCE_MS = 500;

/** These are a terminal's control sequences, such as colours, and its commands, such as titles and links. */
// eslint-disable-next-line no-control-regex
const ESCAPES = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[ -/]*[0-~]?)/g;

/** @type {{ path: string, text: string | null, reading: Promise<void> | null }} */
let latest = { path: "", text: null, reading: null };

/**
 * @param {string} path
 * @returns {Promise<Element>}
 */
export async function logs(path) {
  if (latest.path !== path) latest = { path, text: null, reading: null };
  const own = latest;
  own.reading ??= fetchLog(path).then((text) => {
    own.text = text;
    own.reading = null;
  });
  await Promise.race([own.reading, new Promise((resolve) => setTimeout(resolve, PATIENCE_MS))]);

  const held = heldText(path);
  const text = held ?? own.text;
  const hint = held === null ? `The last ${LINES} lines` : "Paused while you read. Scroll to the end to go on.";
  const ifNone = text === null ? "Reading…" : "There is no output. A pod's goes with the pod.";
  return element(
    "section.card",
    { id: "logs", "data-key": "Logs", "data-path": path },
    tag("div.row", tag("h2", "Logs"), tag("span.quiet", hint)),
    text ? output(text, "Logs") : tag("p.quiet", ifNone),
  );
}

/**
 * @param {string} text
 * @param {string} label
 * @returns {Element}
 */
export function output(text, label) {
  return element("div.log", { tabindex: 0, role: "region", "aria-label": label }, tag("pre", text.replace(ESCAPES, "")));
}

/**
 * @param {string} path
 * @returns {Promise<string>}
 */
function fetchLog(path) {
  return call("GET", `${path}/logs?tail=${LINES}`)
    .then((response) => response.text())
    .catch((error) => `The log cannot be read: ${error.message}`);
}

/**
 * Returns the text that is shown, if the reader has scrolled up in it or selected some.
 * @param {string} path
 * @returns {string | null}
 */
function heldText(path) {
  const shown = document.querySelector(`#logs[data-path="${CSS.escape(path)}"] .log`);
  // The box is reversed, so its end is at 0 and the rest is below that.
  return shown && (shown.scrollTop < -1 || hasSelection(shown)) ? shown.textContent : null;
}
