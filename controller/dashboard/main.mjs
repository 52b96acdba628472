// This shows the page that the address names, keeps it up to date, and carries out what is asked.

import { ApiError, call } from "./api.mjs";
import { capacity } from "./capacity.mjs";
import { element, tag, update } from "./dom.mjs";
import { sentence } from "./format.mjs";
import { instances } from "./instances.mjs";
import { overview } from "./overview.mjs";
import { here } from "./parts.mjs";
import { ports, routes } from "./routes.mjs";
import { service } from "./service.mjs";
import { stacks } from "./stacks.mjs";
import { askForToken, keepToken, wasTokenRefused } from "./token.mjs";

const REFRESH_MS = 1000;
/** The page says that it is out of date when an answer has taken this long. */
const PATIENCE_MS = 2000;

/** @type {Record<string, (query: URLSearchParams) => Promise<Element>>} */
const LISTS = { "/": overview, "/stacks": stacks, "/routes": routes, "/ports": ports, "/instances": instances, "/capacity": capacity };

const main = /** @type {HTMLElement} */ (document.querySelector("main"));
const trouble = /** @type {HTMLElement} */ (document.querySelector("#trouble"));

/** This counts refreshes, so that a slow answer cannot overwrite a later one. */
let latest = 0;
let shownPath = "";
let shownPageNumber = "";
/** This says why the last command was not done. It stays until the next, or until another page is opened. */
let rejection = "";
let isPosting = false;

async function refresh() {
  if (location.hash.startsWith("#token=")) {
    keepToken(location.hash);
    history.replaceState(null, "", "#/");
  }
  const turn = ++latest;
  const began = performance.now();
  const [path, search] = (location.hash.slice(1) || "/").split("?");
  const query = new URLSearchParams(search);
  const impatience = setTimeout(() => turn === latest && showTrouble("it does not answer"), PATIENCE_MS);
  const outcome = await draw(path, query).catch((error) => /** @type {Error} */ (error));
  clearTimeout(impatience);
  if (turn !== latest) return;
  show(path, query.get("page") ?? "", outcome);
  // A controller that is slow to answer is asked less often.
  const pause = outcome instanceof Error ? REFRESH_MS : Math.max(REFRESH_MS, 5 * (performance.now() - began));
  setTimeout(() => turn === latest && !document.hidden && refresh(), Math.min(pause, 5 * REFRESH_MS));
}

/**
 * @param {string} path
 * @param {URLSearchParams} query
 * @returns {Promise<Element>}
 */
async function draw(path, query) {
  const name = path.match(/^\/services\/(.+)/)?.[1];
  const page = await (name ? service(name) : (LISTS[path] ?? overview)(query));
  document.title = `${page.querySelector("h1")?.textContent} · Rouse`;
  return page;
}

/**
 * @param {string} path
 * @param {string} pageNumber
 * @param {Element | Error} outcome
 */
function show(path, pageNumber, outcome) {
  if (path !== shownPath) {
    main.replaceChildren();
    rejection = "";
  }
  const isFinal = outcome instanceof ApiError && outcome.status < 500;
  if (outcome instanceof Element) update(main, outcome);
  else if (isFinal) update(main, refusal(outcome));
  showTrouble(outcome instanceof Error && !isFinal ? outcome.message : "");
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${path in LISTS ? path : "/"}` ? "page" : null;
  }
  // Typing into the search goes back to the first page, and must keep the focus.
  const isTyping = document.activeElement instanceof HTMLInputElement;
  if (shownPath && (path !== shownPath || pageNumber !== shownPageNumber)) {
    if (!isTyping) main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
  shownPath = path;
  shownPageNumber = pageNumber;
}

/** @param {string} silence This says why there is no news, or is empty if there is. */
function showTrouble(silence) {
  main.classList.toggle("stale", silence !== "");
  const text = silence ? `No news from the controller (${silence}). What is shown may be out of date. Trying again.` : rejection;
  if (trouble.textContent !== text) trouble.textContent = text;
  trouble.hidden = !text;
}

/**
 * @param {ApiError} error
 * @returns {Element}
 */
function refusal({ status, message }) {
  const needsToken = status === 401;
  const text = needsToken && wasTokenRefused() ? tag("p.bad", "That is not the admin token.") : tag("p", sentence(message));
  const way = needsToken
    ? element("button.primary", { type: "button", "data-action": "sign-in" }, "Enter the token")
    : element("a", { href: "#/" }, "All services");
  return tag("main", tag("section.card", text, tag("p", way)));
}

/**
 * Asks for the token until the gateway takes it, or none is given.
 * @param {string} path
 * @returns {Promise<Error | null>}
 */
async function post(path) {
  const error = await call("POST", path).then(() => null, (error) => /** @type {Error} */ (error));
  return error instanceof ApiError && error.status === 401 && (await askForToken()) ? post(path) : error;
}

/** @param {HTMLButtonElement} button */
async function sendCommand({ ariaDisabled, dataset, title }) {
  if (isPosting || !dataset.post) return;
  if (ariaDisabled === "true") {
    // A touch screen shows no title.
    rejection = title;
  } else {
    isPosting = true;
    const error = await post(dataset.post);
    isPosting = false;
    rejection = error ? `That was not done: ${error.message}.` : "";
  }
  await refresh();
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const isDark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = isDark ? "light" : "dark";
  localStorage.setItem("theme", dataset.theme);
}

document.addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  if (target.dataset.post) sendCommand(target);
  if (target.dataset.action === "theme") switchTheme();
  if (target.dataset.action === "sign-in") askForToken().then(refresh);
});
main.addEventListener("input", ({ target }) => {
  if (!(target instanceof HTMLInputElement)) return;
  history.replaceState(null, "", here({ search: target.value }));
  refresh();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  main.querySelector("input")?.focus();
});
addEventListener("hashchange", () => {
  const field = main.querySelector("input");
  if (field) field.value = new URLSearchParams(location.hash.split("?")[1]).get("search") ?? "";
  refresh();
});
document.addEventListener("visibilitychange", () => document.hidden || refresh());

document.documentElement.dataset.theme = localStorage.getItem("theme") ?? "";
refresh();
