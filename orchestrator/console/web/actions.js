// The buttons that change a sandbox.

import { everyPage, get, post, request } from './api.js'
import { button, html, report } from './dom.js'

/** @typedef {{ snapshotID: string, sandboxID: string, names: string[], createdAt: string }} Snapshot */

/** @type {(subject: import('./state.js').Subject, snapshotID: string) => Promise<unknown>} */
export function rewind(subject, snapshotID) {
  // One that runs keeps its deadline.
  const timeout = subject.detail?.state === 'paused' ? subject.timeout : undefined
  return post(`${subject.path}/rewind`, { snapshotID, timeout })
}

/** @type {(label: string, snapshots: Snapshot[]) => HTMLElement[]} */
function group(label, snapshots) {
  const options = snapshots.map(({ snapshotID, names, createdAt }) =>
    html('option', { value: snapshotID }, `${names[0] ?? snapshotID}, ${new Date(createdAt).toLocaleString()}`),
  )
  return options.length ? [html('optgroup', { label }, ...options)] : []
}

/** @type {import('./state.js').View} */
export function actions(subject, signal) {
  const { id, path } = subject
  const alert = html('div', { role: 'alert' })
  const count = html('input', { type: 'number', min: 1, max: 100, value: 1, 'aria-label': 'Children' })
  const spans = Object.entries({ '10 min': 600, '1 h': 3600, '1 day': 86400 })
  const extra = html('select', { 'aria-label': 'Time to add' }, ...spans.map(([label, value]) => html('option', { value }, label)))
  const target = html('select', { 'aria-label': 'Snapshot to rewind to', focus: () => listSnapshots() })
  let listed = ''

  async function fork() {
    /** @type {{ error?: { message: string } }[]} */
    const children = await (await post(`${path}/fork`, { count: count.valueAsNumber, timeout: subject.timeout })).json()
    const failed = children.filter((child) => child.error)
    if (failed.length === 0) return
    throw new Error(`${failed.length} of ${children.length} forks did not start: ${failed[0].error?.message}. Try again with fewer.`)
  }

  async function extend() {
    await subject.update()
    await post(`${path}/refreshes`, { duration: subject.timeLeft + Number(extra.value) })
  }

  async function rewindToTarget() {
    if (!target.value) throw new Error('Choose a snapshot first, or a step in the timeline.')
    if (confirm(`Lose the present state of ${id}?`)) await rewind(subject, target.value)
  }

  function listSnapshots() {
    const load = async () => {
      const [{ items }, latest] = await Promise.all([everyPage('/snapshots', { sandboxID: id }), get('/snapshots')])
      const others = latest.filter((/** @type {Snapshot} */ snapshot) => snapshot.sandboxID !== id)
      const [chosen, found] = [target.value, JSON.stringify([...items, ...others].map(({ snapshotID, names }) => [snapshotID, names]))]
      // New options would close the open list.
      if (found === listed) return
      listed = found
      const none = html('option', { value: '' }, 'Choose a snapshot')
      target.replaceChildren(none, ...group('Of this sandbox', items), ...group('The latest of others', others))
      target.selectedIndex = Math.max(0, [...target.options].findIndex(({ value }) => value === chosen))
    }
    return load().catch((error) => report(alert, error))
  }

  const together = (/** @type {Node[]} */ ...parts) => html('span', { class: 'together' }, ...parts)
  const resume = button('Resume', alert, () => post(`/v2${path}/connect`, { timeout: subject.timeout }))
  const ofRunning = [
    button('Pause', alert, () => post(`${path}/pause`)),
    together(button('Extend by', alert, extend), extra),
  ]
  const bar = html(
    'div',
    { class: 'bar' },
    resume,
    ...ofRunning,
    button('Snapshot', alert, () => post(`${path}/snapshots`).then(listSnapshots)),
    together(button('Fork', alert, fork), count),
    together(button('Rewind to', alert, rewindToTarget), target),
    button('Kill', alert, () => request(path, { method: 'DELETE' }), `Kill ${id}?`),
  )
  subject.watch(signal, () => {
    bar.hidden = !subject.detail
    resume.hidden = subject.detail?.state !== 'paused'
    for (const element of ofRunning) element.hidden = !resume.hidden
  })
  listSnapshots()
  return [bar, alert]
}
