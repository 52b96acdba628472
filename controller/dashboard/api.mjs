// This calls the admin API.

import { forgetToken, token } from "./token.mjs";

const TIMEOUT_MS = 15000;

export class ApiError extends Error {
  /**
   * @param {number} status
   * @param {string} message
   */
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/**
 * @param {string} method
 * @param {string} path
 * @returns {Promise<Response>}
 */
export async function call(method, path) {
  const sent = token();
  const headers = sent ? { Authorization: `Bearer ${sent}` } : undefined;
  const response = await fetch(`api/v1/${path}`, { method, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.ok) return response;
  if (response.status === 401 && sent) forgetToken(sent);
  const said = await response.json().catch(() => ({ error: `status ${response.status}` }));
  throw new ApiError(response.status, said.error);
}

/**
 * @template T
 * @param {string} path
 * @returns {Promise<T>}
 */
export async function read(path) {
  return (await call("GET", path)).json();
}

/**
 * The further slashes of a function's name are escaped.
 * @param {string} name
 * @returns {string}
 */
export function pathOf(name) {
  const [app, ...rest] = name.split("/");
  return `services/${encodeURIComponent(app)}/${encodeURIComponent(rest.join("/"))}`;
}
