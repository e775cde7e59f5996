// DOM helpers. Data reaches the page only as text nodes and properties, never as markup.

export const getElement = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

export const createLink = (text, onclick, properties = {}) =>
  createElement("button", { className: "link", onclick, ...properties }, text);

/** Make `children` the content of `parent`. Equal nodes are kept, so they keep focus and selection. */
export function updateChildren(parent, children) {
  const existing = [...parent.childNodes];
  for (const [index, child] of children.entries()) {
    const node = existing[index];
    if (!node) parent.append(child);
    else if (!node.cloneNode().isEqualNode(child.cloneNode())) node.replaceWith(child);
    else if (node instanceof Element) {
      node.onclick = child.onclick;
      updateChildren(node, [...child.childNodes]);
    }
  }
  for (const node of existing.slice(children.length)) node.remove();
}

/** Set the text only if it differs, because a screen reader announces each write to a live region. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** Select `value`, which is added to `choices` if they lack it. */
export function setOptions(select, choices, value, formatChoice = String) {
  const values = choices.includes(value) ? choices : [...choices, value];
  const options = values.map((choice) => createElement("option", { value: choice }, formatChoice(choice)));
  updateChildren(select, options);
  select.value = value;
}
