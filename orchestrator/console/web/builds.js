// Templates' builds, and their logs.

import { everyPage, get } from './api.js'
import { age, cell, html, poll, refresh, setText } from './dom.js'
import { logView } from './log.js'
import { rows } from './rows.js'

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
    cell('narrow faint wide', template.buildCount === 1 ? '1 build' : `${template.buildCount} builds`),
    cell('narrow faint', age(template.updatedAt)),
  )
}

/** @param {AbortSignal} signal */
export function builds(signal) {
  const list = rows(row)
  const alert = poll(signal, async () => {
    const { items, warning } = await everyPage('/v2/templates', { includeFailed: 'true' })
    list.show(items)
    return warning
  })
  return [alert, list.element]
}

/**
 * The line with which a failed step began. What commands print is indented.
 * @type {(entries: import('./log.js').LogEntry[], step: string) => import('./log.js').LogEntry | undefined}
 */
const startOf = (entries, step) =>
  entries.find(({ message }) => message.startsWith(`[${step}/`)) ??
  entries.findLast(({ level, message }) => level === 'info' && !message.startsWith('  '))

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function buildLog(id, signal) {
  /** @type {Map<string, import('./log.js').LogEntry[]>} */
  const logs = new Map()
  const [choice, outcome] = [html('select', { class: 'grow', 'aria-label': 'Build', change: refresh }), html('span')]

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
      outcome.className = status
      setText(outcome, reason ? `failed at step ${reason.step}` : status)
      entries.push(...logEntries)
      if (logEntries.length > 0) continue
      const failed = reason && startOf(entries, reason.step)
      if (failed) failed.isMarked = true
      break
    }
    return entries ?? []
  }

  return [html('div', { class: 'bar' }, choice, outcome), ...logView(signal, load)]
}
