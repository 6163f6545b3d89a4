// Templates' builds, and their logs.

import { everyPage, get } from './api.js'
import { age, cell, html, poll, refresh } from './dom.js'
import { rows } from './rows.js'
import { logView } from './sandbox.js'

/**
 * @typedef {{ templateID: string, names: string[], buildStatus: string, buildCount: number, updatedAt: string }} Template
 * @typedef {{ buildID: string, status: string, createdAt: string }} Build
 */

/** @param {Template} template */
function row(template) {
  const href = `#builds/${template.templateID}`
  return html(
    'a',
    { href, 'aria-current': href === location.hash },
    cell('grow mono', template.names[0] ?? template.templateID),
    cell(`narrow ${template.buildStatus}`, template.buildStatus),
    cell('narrow faint', template.buildCount === 1 ? '1 build' : `${template.buildCount} builds`),
    cell('narrow faint', age(template.updatedAt)),
  )
}

/** @param {AbortSignal} signal */
export function builds(signal) {
  const list = rows(row)
  return [poll(signal, async () => list.show(await everyPage('/v2/templates'))), list.element]
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function buildLog(id, signal) {
  /** @type {Map<string, import('./sandbox.js').LogEntry[]>} */
  const logs = new Map()
  const [choice, outcome] = [html('select', { class: 'grow', 'aria-label': 'Build', change: refresh }), html('div', { class: 'bar' })]

  async function load() {
    /** @type {Build[]} */
    const all = await get(`/templates/${id}/builds`)
    for (const { buildID, createdAt } of all.reverse().filter(({ buildID }) => !logs.has(buildID))) {
      logs.set(buildID, [])
      choice.prepend(html('option', { value: buildID, selected: true }, `${new Date(createdAt).toLocaleString()}, ${buildID}`))
    }
    const [build, entries] = [choice.value, logs.get(choice.value)]
    while (entries) {
      const { status, reason, logEntries } = await get(`/templates/${id}/builds/${build}/status?logsOffset=${entries.length}`)
      outcome.replaceChildren(cell(status, status), reason ? `at step ${reason.step}: ${reason.message}` : '')
      if (logEntries.length === 0) break
      entries.push(...logEntries)
    }
    return entries ?? []
  }

  return [html('div', { class: 'bar' }, choice), outcome, ...logView(signal, load)]
}
