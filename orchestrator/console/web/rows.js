// A list of any length, of which only the rows in view exist as elements.

import { html } from './dom.js'

export const ROW_HEIGHT = 28

/**
 * @template T
 * @param {(item: T) => HTMLElement} render
 */
export function rows(render) {
  /** @type {T[]} */
  let items = []
  let isPressed = false
  const sheet = html('div')
  const element = html('div', { class: 'rows', scroll: draw, pointerdown: () => (isPressed = true) }, sheet)
  for (const release of ['pointerup', 'pointercancel', 'pointerleave']) {
    element.addEventListener(release, () => setTimeout(() => (isPressed = false)))
  }

  function draw() {
    const first = Math.floor(element.scrollTop / ROW_HEIGHT)
    const focused = sheet.querySelector(':focus')?.getAttribute('href')
    const shown = items.slice(first, first + Math.ceil(screen.height / ROW_HEIGHT) + 1).map((item, at) => {
      const row = render(item)
      row.classList.add('row')
      row.style.top = `${(first + at) * ROW_HEIGHT}px`
      return row
    })
    sheet.replaceChildren(...shown)
    if (focused) shown.find((row) => row.getAttribute('href') === focused)?.focus({ preventScroll: true })
  }

  /** @param {T[]} next */
  function show(next) {
    items = next
    sheet.style.height = `${items.length * ROW_HEIGHT}px`
    // A row that is replaced between press and release gets no click.
    if (!isPressed) draw()
  }

  return { element, show }
}
