// Builds elements, and patches the document in place so that focus, selection and scroll position survive a refresh.
// Strings become text nodes or attribute values. Nothing is parsed as HTML.

const SVG_TAGS = ["svg", "g", "line", "path", "rect", "title"];
const EVENT_PROPERTIES = /** @type {const} */ (["onclick", "oninput", "onchange", "onsubmit"]);
/** Control, zero-width and bidirectional formatting characters, which could disguise a name or reorder adjacent text. */
const UNPRINTABLE_CHARACTER = /[\p{Cc}\u061c\u200b-\u200f\u2028-\u202e\u2060-\u2069\ufeff]/gu;

/**
 * One element factory per tag: `tags.p({ class: "muted" }, "text")`. The attributes are optional. `data-key` identifies
 * an element among its siblings.
 * @type {Record<string, (attributes?: Attributes | Content, ...children: Content[]) => Element>}
 */
export const tags = new Proxy({}, { get: (_, tag) => createElement.bind(null, String(tag)) });

/** @param {string} character */
export const escapeCharacter = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;

/** @param {string} tag @param {any} attributes @param {...Content} children */
function createElement(tag, attributes, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const hasAttributes = attributes?.constructor === Object;
  for (const [name, value] of Object.entries(hasAttributes ? attributes : {})) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...createNodes(hasAttributes ? children : [attributes, children]));
  return element;
}

/** @param {Content} content @returns {Node[]} */
function createNodes(content) {
  if (Array.isArray(content)) return content.flatMap(createNodes);
  if (content instanceof Node) return [content];
  return content ? [new Text(content.replace(UNPRINTABLE_CHARACTER, escapeCharacter))] : [];
}

/** Reading the selection forces a layout, so it must not be done between changes to the document. */
function findSelectedNode() {
  const selection = getSelection();
  return selection && !selection.isCollapsed ? selection.anchorNode : null;
}

/**
 * Makes the children of `parent` equal to `content`.
 * @param {Element} parent @param {Content} content @param {Node | null} selectedNode
 */
export function patchChildren(parent, content, selectedNode = findSelectedNode()) {
  const reusableNodes = Map.groupBy(parent.childNodes, getIdentity);
  const nodes = createNodes(content).map((source) => {
    const target = reusableNodes.get(getIdentity(source))?.shift();
    return target ? patchNode(target, source, selectedNode) : source;
  });
  reusableNodes.forEach((unusedNodes) => unusedNodes.forEach((node) => node.remove()));
  // Moving a node clears its selection and focus. So the siblings of one such node move instead of it.
  const focusedElement = document.activeElement;
  const findAncestor = (/** @type {Node | null} */ descendant) =>
    descendant && nodes.find((node) => node.contains(descendant));
  const fixedNode = findAncestor(selectedNode) || findAncestor(focusedElement);
  let cursor = parent.firstChild;
  for (const node of nodes) {
    if (node === cursor || node === fixedNode) {
      cursor = node.nextSibling;
      continue;
    }
    parent.insertBefore(node, cursor);
    if (focusedElement instanceof HTMLElement && node.contains(focusedElement))
      focusedElement.focus({ preventScroll: true });
  }
}

/** @param {Node} node */
const getIdentity = (node) =>
  node instanceof Element ? `${node.nodeName} ${node.getAttribute("data-key") ?? node.id}` : "";

/** @param {Node} target @param {Node} source @param {Node | null} selectedNode */
function patchNode(target, source, selectedNode) {
  if (!(target instanceof Element && source instanceof Element)) {
    if (target.nodeValue !== source.nodeValue) target.nodeValue = source.nodeValue;
    return target;
  }
  // A control shows what the user has entered until the rendered value changes.
  const value = source.getAttribute("value");
  const hasNewValue = value !== null && value !== target.getAttribute("value");
  for (const name of target.getAttributeNames()) if (!source.hasAttribute(name)) target.removeAttribute(name);
  for (const { name, value } of source.attributes)
    if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  for (const name of EVENT_PROPERTIES) Reflect.set(target, name, Reflect.get(source, name));
  patchChildren(target, [...source.childNodes], selectedNode);
  if (
    hasNewValue &&
    (target instanceof HTMLInputElement || target instanceof HTMLSelectElement) &&
    target.value !== value
  )
    target.value = value;
  return target;
}

/** @param {string} id */
export const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** Returns the value of the control that fired `event`. @param {Event} event */
export const getControlValue = (event) => /** @type {HTMLInputElement} */ (event.target).value;

/** @param {HTMLFormElement} form */
export const readFields = (form) => /** @type {Fields} */ (Object.fromEntries(new FormData(form)));
