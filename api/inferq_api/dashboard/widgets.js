// The small parts that several panels use.

import { find, h } from "./dom.js";
import { refresh } from "./poll.js";

export const badge = (state) => h("span", { class: `badge ${state}` }, state.replace("_", " "));

export const problem = (error) => error && h("p", { class: "error" }, error.message);

export const empty = (...words) => h("li", { class: "muted" }, words);

/** Each fact is an element of its own, so that one can change while another is selected. */
export const facts = (...texts) => h("p", { class: "facts" }, texts.map((text) => text && h("span", {}, text)));

const underWay = new Set();

/** Does what the user asked for, once however often they click, and shows the outcome or the refusal. */
export async function act(name, work) {
  if (underWay.has(name)) return;
  underWay.add(name);
  const notice = find("#notice");
  notice.togglePopover(false);
  try {
    await work();
  } catch (error) {
    notice.textContent = error.message;
    notice.togglePopover(true);
  }
  underWay.delete(name);
  refresh();
}

/** The key keeps a refresh from turning the focused button into one that does something else. */
export function button(label, subject, work) {
  const name = `${label} ${subject}`;
  return h("button", { type: "button", "data-key": name, "aria-label": name, onclick: () => act(name, work) }, label);
}
