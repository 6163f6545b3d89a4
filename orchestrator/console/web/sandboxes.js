// The live list of sandboxes.

import { everyPage } from './api.js'
import { age, bytes, cell, html, poll } from './dom.js'
import { rows } from './rows.js'

/** @typedef {import('./api.js').Sandbox} Sandbox */

/** @param {Sandbox} sandbox */
export const labels = (sandbox) => Object.entries(sandbox.metadata).map((pair) => pair.join('=')).join(' ')

/** @param {Sandbox} sandbox */
function row(sandbox) {
  const href = `#sandboxes/${sandbox.sandboxID}`
  return html(
    'a',
    { href, 'aria-current': href === location.hash },
    cell('mono', sandbox.sandboxID),
    cell(`narrow ${sandbox.state}`, sandbox.state),
    cell('narrow', sandbox.alias ?? sandbox.templateID),
    cell('narrow faint', bytes(sandbox.memoryMB * 2 ** 20)),
    cell('narrow faint', age(sandbox.startedAt)),
    cell('grow', labels(sandbox)),
  )
}

/** @param {AbortSignal} signal */
export function sandboxes(signal) {
  /** @type {{ sandbox: Sandbox, text: string }[]} */
  let all = []
  const [list, count] = [rows(row), html('span', { class: 'faint', role: 'status' })]
  const search = html('input', { type: 'search', class: 'grow', placeholder: 'Search IDs, states, templates and metadata', input: filter })

  function filter() {
    const words = search.value.toLowerCase().split(/\s+/)
    const found = all.filter(({ text }) => words.every((word) => text.includes(word)))
    list.show(found.map(({ sandbox }) => sandbox))
    count.textContent = `${found.length.toLocaleString('en')} of ${all.length.toLocaleString('en')}`
  }

  const alert = poll(signal, async () => {
    all = (await everyPage('/v2/sandboxes')).map((/** @type {Sandbox} */ sandbox) => {
      const text = [sandbox.sandboxID, sandbox.state, sandbox.alias, sandbox.templateID, labels(sandbox)].join(' ')
      return { sandbox, text: text.toLowerCase() }
    })
    filter()
  })
  return [alert, html('div', { class: 'bar' }, search, count), list.element]
}
