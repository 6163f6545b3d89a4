// The live list of sandboxes.

import { everyPage } from './api.js'
import { age, bytes, cell, duration, html, poll } from './dom.js'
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
    cell('narrow wide', sandbox.alias ?? sandbox.templateID),
    cell('narrow faint wide', bytes(sandbox.memoryMB * 2 ** 20)),
    cell('narrow faint wide', age(sandbox.startedAt)),
    cell('medium faint widest', sandbox.state === 'running' ? `${duration((Date.parse(sandbox.endAt) - Date.now()) / 1000)} left` : ''),
    cell('grow', labels(sandbox)),
  )
}

/** @typedef {{ sandbox: Sandbox, text: string }} Listed */

/** `key=value` matches exactly, and any other word anywhere. @type {(term: string) => (listed: Listed) => boolean} */
function matcher(term) {
  const [, key, value] = /^([^=]+)=(.*)$/s.exec(term) ?? []
  if (key === undefined) return ({ text }) => text.includes(term.toLowerCase())
  return ({ sandbox: { metadata, state, alias, templateID } }) => {
    const own = key === 'state' ? [state] : key === 'template' ? [alias, templateID] : []
    return metadata[key] === value || own.includes(value.toLowerCase())
  }
}

/** @param {AbortSignal} signal */
export function sandboxes(signal) {
  /** @type {Listed[]} */
  let all = []
  const [list, count] = [rows(row), html('span', { class: 'faint', role: 'status' })]
  const search = html('input', { type: 'search', class: 'grow', placeholder: 'Any text, or state=paused template=base key=value', input: filter })

  function filter() {
    // Quotes keep spaces within a term.
    const matchers = (search.value.match(/(?:"[^"]*"?|[^\s"])+/g) ?? []).map((term) => matcher(term.replaceAll('"', '')))
    const found = all.filter((listed) => matchers.every((matches) => matches(listed)))
    list.show(found.map(({ sandbox }) => sandbox))
    count.textContent = `${found.length.toLocaleString('en')} of ${all.length.toLocaleString('en')}`
  }

  const alert = poll(signal, async () => {
    const { items, warning } = await everyPage('/v2/sandboxes')
    all = items.map((/** @type {Sandbox} */ sandbox) => {
      const text = [sandbox.sandboxID, sandbox.state, sandbox.alias, sandbox.templateID, labels(sandbox)].join(' ')
      return { sandbox, text: text.toLowerCase() }
    })
    filter()
    return warning
  })
  return [alert, html('div', { class: 'bar' }, search, count), list.element]
}
