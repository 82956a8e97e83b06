// Everything is built from elements and text nodes, so a name can never become markup.

export const byID = (id) => document.getElementById(id);
const present = (children) => children.flat(2).filter((child) => child || child === 0);

// element takes a tag with its classes, as in 'td.number'.
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...present(children));
  return node;
}

export function marked(attributes, node) {
  Object.entries(attributes).forEach(([name, value]) => node.setAttribute(name, value));
  return node;
}

export const titled = (title, node) => marked({ title }, node);
export const pill = (text, tone) => element(`span.pill.${tone}`, text);
export const quiet = (text) => element('span.quiet', text);
export const empty = (text) => element('p.empty', text);

// copyable is a name in full, with a button that copies it.
export const copyable = (name) =>
  element('span.copyable', element('span', name), marked({ title: 'Copy', 'aria-label': `Copy ${name}` }, element('button.copy')));

// chooser is a button that sets one of the view's choices.
export const chooser = (name, value, text) => marked({ 'data-choice': name, value }, element('button.bare', text));

export function sized(selector, dimension, share) {
  const node = element(selector);
  node.style[dimension] = `${100 * Math.min(share || 0, 1)}%`;
  return node;
}

export const meter = (selector, parts) => element(selector, parts.map(([share, tone]) => share > 0 && sized(`div.${tone}`, 'width', share)));
export const gauge = (share, tone, label, selector = 'div.gauge') => element(selector, meter('div.meter', [[share, tone]]), element('span', label));

// table takes columns of a heading, a function that gives a row's cell, and perhaps classes. A column that is false is left out.
// Each cell carries its heading, which a phone shows beside it.
export function table(allColumns, rows) {
  const columns = allColumns.filter(Boolean);
  const cell = (tag, style, content) => element(style ? `${tag}.${style}` : tag, content);
  const bodyCell = (row, i, [heading, content, style]) => {
    const node = marked({ 'data-label': heading.textContent ?? heading }, cell('td', style, content(row, i)));
    node.classList.toggle('blank', ['', '–'].includes(node.textContent));
    return node;
  };
  return element('table',
    element('thead', element('tr', columns.map(([heading, , style]) => cell('th', style, heading)))),
    element('tbody', rows.map((row, i) => element('tr', columns.map((column) => bodyCell(row, i, column))))));
}

// show changes only what differs, so that a selection, the focus and an open list outlast an update.
export const show = (id, ...content) => patchChildren(byID(id), element('div', ...content));

function patchChildren(node, wanted) {
  const children = [...wanted.childNodes];
  children.forEach((child, i) => {
    const old = node.childNodes[i];
    if (!old) node.append(child);
    else if (old.nodeName !== child.nodeName) old.replaceWith(child);
    else if (!old.isEqualNode(child)) patch(old, child);
  });
  while (node.childNodes.length > children.length) node.lastChild.remove();
}

function patch(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    node.data = wanted.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...wanted.getAttributeNames()])) {
    if (name === 'style') node.style.cssText = wanted.style.cssText; // the page's policy forbids setting the attribute
    else if (wanted.hasAttribute(name)) node.setAttribute(name, wanted.getAttribute(name));
    else if (name !== 'open') node.removeAttribute(name);
  }
  patchChildren(node, wanted);
}

// hold returns a function that tells whether rows must keep their places, because a mouse, the keyboard or a selection is among them.
// Esc and closing the dialog let go, until the next move.
export function hold(id) {
  const part = byID(id);
  let held = false;
  const release = () => { held = false; };
  part.addEventListener('pointermove', ({ pointerType, target }) => { held = pointerType === 'mouse' && !!target.closest('tbody'); });
  part.addEventListener('focusin', ({ target }) => { held ||= target.matches('tbody :focus-visible'); });
  part.addEventListener('pointerleave', release);
  part.addEventListener('focusout', release);
  byID('explanation').addEventListener('close', release);
  addEventListener('keydown', ({ key }) => {
    if (key !== 'Escape') return;
    release();
    getSelection().removeAllRanges();
  });
  return () => held || (!getSelection().isCollapsed && part.contains(getSelection().anchorNode));
}
