// Builds elements, and brings the page in line with them in place, so that focus and selection survive.
// Strings only ever become text nodes.

export const find = (selector) => document.querySelector(selector);

const SVG_TAGS = new Set(["svg", "path"]);
const present = (children) => children.flat(Infinity).filter((child) => child || child === 0);

export function h(tag, { onclick, ...attributes }, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && value !== false) element.setAttribute(name, value);
  }
  element.onclick = onclick;
  element.append(...present(children));
  return element;
}

/** Elements are matched by `data-key`, or else by tag and order. */
export function render(parent, ...children) {
  const unmatched = new Set(parent.childNodes);
  const pairs = [...h("div", {}, children).childNodes].map((wanted) => {
    const match = [...unmatched].find((node) => node.nodeName === wanted.nodeName && keyOf(node) === keyOf(wanted));
    unmatched.delete(match);
    return [match, wanted];
  });
  unmatched.forEach(retire);
  let next = parent.firstChild;
  for (const [match, wanted] of pairs) {
    while (unmatched.has(next)) next = next.nextSibling;
    if (match) update(match, wanted);
    if (match && match === next) next = next.nextSibling;
    else parent.insertBefore(match ?? wanted, next);
  }
}

const keyOf = (node) => node.dataset?.key;

function update(node, wanted) {
  if (node instanceof Text) {
    // Appending, unlike assigning, leaves a selection in streaming text alone.
    if (!wanted.data.startsWith(node.data)) node.data = wanted.data;
    else if (wanted.length > node.length) node.appendData(wanted.data.slice(node.length));
    return;
  }
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  node.onclick = wanted.onclick;
  render(node, ...wanted.childNodes);
}

/** A row that has left its list stays, dimmed, for as long as the user is in it. */
function retire(node) {
  const focused = node.contains(document.activeElement);
  const selected = !getSelection().isCollapsed && getSelection().containsNode(node, true);
  if (node.nodeName === "LI" && keyOf(node) && (focused || selected)) return node.classList.add("stale");
  if (focused) node.parentElement.closest("[tabindex]")?.focus({ preventScroll: true });
  node.remove();
}
