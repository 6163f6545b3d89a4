// What is known of the chosen sandbox, for the views that show it.
//
// Traffic may resume a paused sandbox, and looking at one must not. So a view reaches the guest only while it runs.

import { get } from './api.js'
import { html, turns } from './dom.js'
import { isNotFound, sentence } from './errors.js'

/** @typedef {(subject: Subject, signal: AbortSignal) => Node[]} View */

export class Subject extends EventTarget {
  /** Absent at first, and once it has ended. @type {import('./api.js').Detail | undefined} */
  detail
  /** Why it is not there. */
  ending = ''
  #asked = 0
  #shown = 0

  /** @param {string} id */
  constructor(id) {
    super()
    this.id = id
    this.path = `/sandboxes/${id}`
  }

  /** Asks the node, and says whether it runs. */
  async update() {
    const number = ++this.#asked
    const [detail, ending] = await get(this.path).then(
      (detail) => [detail, ''],
      (error) => (isNotFound(error) ? [undefined, sentence(error.message)] : Promise.reject(error)),
    )
    // Answers may overtake each other.
    if (number > this.#shown) {
      ;[this.detail, this.ending, this.#shown] = [detail, ending, number]
      this.dispatchEvent(new Event('change'))
    }
    return this.detail?.state === 'running'
  }

  /** Calls `show` now, and after each update. @type {(signal: AbortSignal, show: () => void) => void} */
  watch(signal, show) {
    this.addEventListener('change', show, { signal })
    show()
  }

  /** Seconds of its lifetime. */
  get timeLeft() {
    if (!this.detail) return 0
    return this.detail.lifecycle.timeLeft ?? Math.max(0, Math.floor((Date.parse(this.detail.endAt) - Date.now()) / 1000))
  }

  /** The `timeout` with which it, or a copy, keeps its lifetime. With none the node gives five minutes. */
  get timeout() {
    return this.timeLeft > 300 ? this.timeLeft : undefined
  }
}

/** `view` while the sandbox runs, made anew after each pause. @type {(view: View) => View} */
export const whileRunning = (view) => (subject, signal) => {
  const [pane, next] = [html('section'), turns(signal)]
  let shown = ''
  subject.watch(signal, () => {
    const state = subject.ending ? 'ended' : (subject.detail?.state ?? '')
    if (state === shown) return
    shown = state
    const [turn, why] = [next(), state === 'paused' ? 'The sandbox is paused. Resume it to go on.' : 'The sandbox has ended.']
    pane.replaceChildren(...(state === 'running' ? view(subject, turn) : [html('p', { class: 'faint' }, why)]))
  })
  return [pane]
}
