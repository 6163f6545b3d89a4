// Making elements. A string always becomes a text node, so nothing that users or guests write is markup.

/** @typedef {Record<string, string | number | boolean | ((event: any) => unknown)>} Attributes */

/**
 * @template {Element} E
 * @param {E} element
 * @param {Attributes} attributes A function is a listener, as in `{ click }`.
 * @param {(Node | string)[]} children
 */
function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === 'function') element.addEventListener(name, value)
    else if (value !== false) element.setAttribute(name, String(value))
  }
  element.append(...children)
  return element
}

/**
 * @template {keyof HTMLElementTagNameMap} T
 * @param {T} tag
 * @param {Attributes} attributes
 * @param {...(Node | string)} children
 */
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children)
}

/** @type {(tag: string, attributes: Attributes, ...children: (Node | string)[]) => SVGElement} */
export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, children)

/** @type {(classes: string, text: string) => HTMLElement} */
export const cell = (classes, text) => html('span', { class: classes, title: text }, text)

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10))
  return `${Number((count / 1024 ** power).toPrecision(3))} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`
}

/** @param {string} time */
export function age(time) {
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000)
  if (seconds < 120) return `${Math.floor(seconds)} s`
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`
}

/** @type {(alert: HTMLElement, error: unknown) => void} */
export const report = (alert, error) => alert.replaceChildren(error instanceof Error ? error.message : String(error))

const changes = new EventTarget()

/** Has every view load its data again at once. */
export const refresh = () => changes.dispatchEvent(new Event('change'))

/**
 * Runs `load` until `signal` ends, and returns the element that shows its failures. Slow loads are made
 * less often, and a hidden tab makes none, so that a console never takes much of its node's time.
 * @param {AbortSignal} signal
 * @param {() => Promise<unknown>} load
 */
export function poll(signal, load) {
  const alert = html('div', { role: 'alert' })
  let isStale = false
  let wake = () => {}
  changes.addEventListener('change', () => ((isStale = true), wake()), { signal })
  const loop = async () => {
    while (!signal.aborted) {
      const began = performance.now()
      isStale = false
      if (!document.hidden) await load().then(() => alert.replaceChildren(), (error) => report(alert, error))
      const pause = isStale ? 0 : Math.max(2000, 5 * (performance.now() - began))
      await new Promise((resolve) => setTimeout((wake = () => resolve(null)), pause))
    }
  }
  loop()
  return alert
}
