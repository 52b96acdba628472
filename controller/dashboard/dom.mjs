// Building and updating the page. Text only ever becomes text nodes, so nothing can be read as markup.

/** @typedef {Node | string | number | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[] | Leaf[][]} Content */
/** @typedef {Record<string, string | number | false | undefined>} Attributes */

const SVG_TAGS = ["svg", "path", "rect"];

/**
 * @param {string} selector A tag, and classes after dots.
 * @param {Attributes} attributes
 * @param {Content[]} content
 * @returns {Element}
 */
export function element(selector, attributes, ...content) {
  const [tag, ...classes] = selector.split(".");
  const made = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  made.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) made.setAttribute(name, String(value));
  }
  for (const leaf of content.flat(2)) {
    if (leaf instanceof Node) made.append(leaf);
    else if (leaf || leaf === 0) made.append(String(leaf));
  }
  return made;
}

/**
 * @param {string} selector
 * @param {Content[]} content
 * @returns {Element}
 */
export function tag(selector, ...content) {
  return element(selector, {}, ...content);
}

/**
 * Gives `shown` the children of `next` by changing only what differs, which keeps focus and scrolling. A child that has a
 * `data-key` stays itself when others come and go around it. One in which text is selected is left as it is, for copying.
 * @param {Element} shown
 * @param {Element} next
 */
export function update(shown, next) {
  const wanted = [...next.childNodes];
  wanted.forEach((node, index) => {
    const key = keyOf(node);
    // Moving a node would lose its scrolling, so what stands in its place goes instead.
    if (key !== null && [...shown.childNodes].slice(index).some((old) => keyOf(old) === key)) {
      while (keyOf(shown.childNodes[index]) !== key) shown.childNodes[index].remove();
    }
    const old = shown.childNodes[index];
    if (!old || keyOf(old) !== key) shown.insertBefore(node, old ?? null);
    else if (key === null || !hasSelection(old)) updateNode(old, node);
  });
  for (const left of [...shown.childNodes].slice(wanted.length)) left.remove();
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} next
 */
function updateNode(old, next) {
  if (old.nodeName !== next.nodeName) {
    old.replaceWith(next);
  } else if (old instanceof Element && next instanceof Element) {
    for (const name of old.getAttributeNames()) {
      if (!next.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of next.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    update(old, next);
  } else if (old.nodeValue !== next.nodeValue) {
    old.nodeValue = next.nodeValue;
  }
}

/** @type {(node: Node) => string | null} */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * @param {Node} node
 * @returns {boolean}
 */
export function hasSelection(node) {
  const selection = getSelection();
  return selection?.type === "Range" && node.contains(selection.anchorNode);
}
