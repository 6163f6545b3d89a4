// Making elements. A string always becomes a text node, so nothing that users or guests write is markup.

import { explain } from './errors.js'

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

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 120) return `${Math.floor(Math.max(0, seconds))} s`
  if (seconds < 7200) return `${Math.floor(seconds / 60)} min`
  return seconds < 172800 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`
}

/** @param {string} time */
export const age = (time) => duration((Date.now() - Date.parse(time)) / 1000)

/** @param {string} time */
export const clock = (time) => new Date(time).toLocaleTimeString()

/** Writing the same text again would undo the user's selection. @type {(element: Element, text: string) => void} */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text
}

/** @type {(alert: HTMLElement, error: unknown) => void} */
export const report = (alert, error) => setText(alert, explain(error))

const changes = new EventTarget()

/** Has every view load its data again at once. */
export const refresh = () => changes.dispatchEvent(new Event('change'))

/**
 * A button that is disabled while it acts, and says in `alert` why it failed. One with a question asks that first.
 * @type {(label: string, alert: HTMLElement, act: () => Promise<unknown>, question?: string) => HTMLButtonElement}
 */
export function button(label, alert, act, question) {
  const click = async () => {
    if (question && !confirm(question)) return
    alert.replaceChildren()
    element.disabled = true
    await act().catch((error) => report(alert, error))
    element.disabled = false
    refresh()
  }
  const element = html('button', { click, class: question ? 'danger' : false }, label)
  return element
}

/** A signal for each item that is shown in turn. Taking the next ends the last. @param {AbortSignal} signal */
export function turns(signal) {
  let last = new AbortController()
  return () => {
    last.abort()
    last = new AbortController()
    return AbortSignal.any([signal, last.signal])
  }
}

/**
 * Runs `load` until `signal` ends, and returns the element that shows its failure, or the warning that it returns.
 * Slow loads are made less often, and a hidden tab makes none, so that a console never takes much of its node's time.
 * @param {AbortSignal} signal
 * @param {() => Promise<string | void>} load
 */
export function poll(signal, load, leastPauseMs = 2000) {
  const alert = html('div', { role: 'alert' })
  let isStale = false
  let wake = () => {}
  changes.addEventListener('change', () => ((isStale = true), wake()), { signal })
  const loop = async () => {
    while (!signal.aborted) {
      const began = performance.now()
      isStale = false
      if (!document.hidden) await load().then((warning) => setText(alert, warning ?? ''), (error) => report(alert, error))
      const pause = isStale ? 0 : Math.max(leastPauseMs, 5 * (performance.now() - began))
      await new Promise((resolve) => setTimeout((wake = () => resolve(null)), pause))
    }
  }
  loop()
  return alert
}
