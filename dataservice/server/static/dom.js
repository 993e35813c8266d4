// Builds elements and formats numbers. Strings only ever become text nodes, so no name can turn into markup.

export const $ = (id) => document.getElementById(id);

/** `h("p.quiet", {title}, ...children)`. The properties are optional; null and false children are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  if (children[0]?.constructor === Object) {
    const { style, ...properties } = children.shift();
    Object.assign(element, properties);
    Object.assign(element.style, style);
  }
  element.append(...children.flat(2).filter((child) => child != null && child !== false));
  return element;
}

const shown = new WeakMap();

/** Redraw only if `data` has changed, so that a selection or an open traceback survives polling. */
export function show(element, data, draw) {
  const key = JSON.stringify(data);
  if (shown.get(element) !== key) element.replaceChildren(...[draw(data)].flat());
  shown.set(element, key);
}

export const count = (number) => Math.round(number).toLocaleString("en");
export const plural = (number, word, many = `${word}s`) => `${count(number)} ${number === 1 ? word : many}`;
export const percent = (share) => `${Math.round(100 * share)}%`;

export function bytes(size) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(size, 1)) / 10));
  const value = size / 1024 ** power;
  return `${value.toFixed(power && value < 100 ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export const meter = (share) => h(".meter", h("i", { style: { width: `${100 * Math.min(1, share || 0)}%` } }));
