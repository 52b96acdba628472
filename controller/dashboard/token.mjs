// This keeps the admin token for as long as the tab is open, and asks for it.

const dialog = /** @type {HTMLDialogElement} */ (document.querySelector("dialog"));
const field = /** @type {HTMLInputElement} */ (dialog.querySelector("input"));
const complaint = /** @type {HTMLElement} */ (dialog.querySelector(".bad"));

/** @type {() => string | null} */
export const token = () => sessionStorage.getItem("token");

/** @type {() => boolean} */
export const wasTokenRefused = () => !complaint.hidden;

/**
 * A header cannot carry other characters than these, so a token that has any is sent as a wrong one.
 * @param {string} text The token, or the link that has it.
 */
export function keepToken(text) {
  sessionStorage.setItem("token", text.trim().replace(/^.*#token=/, "").replace(/[^!-~]/g, "?") || "?");
  complaint.hidden = true;
}

/** @param {string} refused Another may have been given since this one was sent. */
export function forgetToken(refused) {
  if (token() !== refused) return;
  sessionStorage.removeItem("token");
  complaint.hidden = false;
}

/** @returns {Promise<boolean>} Whether one was given. */
export async function askForToken() {
  dialog.returnValue = field.value = "";
  dialog.showModal();
  await new Promise((resolve) => dialog.addEventListener("close", resolve, { once: true }));
  const isGiven = dialog.returnValue === "accept";
  if (isGiven) keepToken(field.value);
  return isGiven;
}
