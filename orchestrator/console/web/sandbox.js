// One sandbox: what can be done to it, and its log, terminal and files.

import { everyPage, get, post, request } from './api.js'
import { age, cell, html, poll, refresh, report } from './dom.js'
import { files } from './files.js'
import { labels } from './sandboxes.js'
import { terminal } from './terminal.js'

/** @typedef {{ timestamp: string, level: string, message: string }} LogEntry */

/** @type {(signal: AbortSignal, load: () => Promise<LogEntry[]>) => Node[]} */
export function logView(signal, load) {
  const text = html('pre')
  const alert = poll(signal, async () => {
    const lines = (await load()).map(({ timestamp, message }) => `${new Date(timestamp).toLocaleTimeString()}  ${message}`)
    const isAtEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4
    // Writing the same text again would undo the user's selection.
    if (text.textContent !== lines.join('\n')) text.textContent = lines.join('\n')
    if (isAtEnd) text.scrollTop = text.scrollHeight
  })
  return [alert, text]
}

/** @type {Record<string, (id: string, signal: AbortSignal) => Node[]>} */
const TABS = {
  Log: (id, signal) => logView(signal, async () => (await get(`/v2/sandboxes/${id}/logs`)).logs),
  Terminal: terminal,
  Files: files,
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
function tabs(id, signal) {
  const [links, pane] = [html('nav', { class: 'bar' }), html('section')]
  let shown = new AbortController()
  /** @param {string} name */
  const open = (name) => {
    shown.abort()
    shown = new AbortController()
    const link = (/** @type {string} */ to) => html('a', { href: location.hash, 'aria-current': to === name, click: () => open(to) }, to)
    links.replaceChildren(...Object.keys(TABS).map(link))
    pane.replaceChildren(...TABS[name](id, AbortSignal.any([signal, shown.signal])))
  }
  open('Log')
  return [links, pane]
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function sandbox(id, signal) {
  const path = `/sandboxes/${id}`
  const [summary, failure] = [html('div', { class: 'bar' }, cell('mono', id)), html('div', { role: 'alert' })]
  const count = html('input', { type: 'number', min: 1, max: 100, value: 1, 'aria-label': 'Children' })
  const target = html('select', { 'aria-label': 'Snapshot to rewind to' })

  /** @type {(label: string, act: () => Promise<unknown>, question?: string) => HTMLButtonElement} */
  function button(label, act, question) {
    const click = async () => {
      if (question && !confirm(question)) return
      failure.replaceChildren()
      element.disabled = true
      await act().catch((error) => report(failure, error))
      element.disabled = false
      refresh()
    }
    const element = html('button', { click, class: question ? 'danger' : false }, label)
    return element
  }

  async function fork() {
    /** @type {{ error?: { message: string } }[]} */
    const children = await (await post(`${path}/fork`, { count: count.valueAsNumber })).json()
    const failed = children.filter((child) => child.error)
    if (failed.length) throw new Error(`${failed.length} of ${children.length} did not start: ${failed[0].error?.message}`)
  }

  async function listSnapshots() {
    /** @type {{ snapshotID: string, names: string[] }[]} */
    const snapshots = await everyPage('/snapshots')
    target.replaceChildren(...snapshots.map(({ snapshotID, names }) => html('option', { value: snapshotID }, names[0] ?? snapshotID)))
    rewind.hidden = target.hidden = snapshots.length === 0
  }

  const pause = button('Pause', () => post(`${path}/pause`))
  const resume = button('Resume', () => post(`/v2${path}/connect`))
  const rewind = button('Rewind to', () => post(`${path}/rewind`, { snapshotID: target.value }), `Lose the present state of ${id}?`)
  const snapshot = button('Snapshot', () => post(`${path}/snapshots`).then(listSnapshots))
  const kill = button('Kill', () => request(path, { method: 'DELETE' }), `Kill ${id}?`)
  rewind.hidden = target.hidden = true
  listSnapshots().catch((error) => report(failure, error))

  const alert = poll(signal, async () => {
    /** @type {import('./api.js').Sandbox} */
    const found = await get(path)
    const facts = `${found.cpuCount} vCPU, ${found.memoryMB} MiB, started ${age(found.startedAt)} ago`
    summary.replaceChildren(cell('mono', id), cell(found.state, found.state), cell('faint', facts), cell('', labels(found)))
    pause.hidden = found.state === 'paused'
    resume.hidden = !pause.hidden
  })
  const actions = html('div', { class: 'bar' }, pause, resume, snapshot, button('Fork', fork), count, rewind, target, kill)
  return [summary, actions, alert, failure, ...tabs(id, signal)]
}
