// A sandbox's checkpoints: what each step ran and changed, and the ways to go on from it.

import { rewind } from './actions.js'
import { get, post, preview, request } from './api.js'
import { button, cell, clock, html, poll, report, turns } from './dom.js'
import { rows } from './rows.js'

/**
 * @typedef {{ snapshotID: string, parentID: string | null, step: number, command: string | null, exitCode: number | null, createdAt: string }} Checkpoint
 * @typedef {{ path: string, change: string, type: string }} Change
 * @typedef {import('./state.js').Subject} Subject
 */

/** @type {Record<string, string>} */
const LINE_CLASSES = { '+': 'added', '-': 'deleted', '@': 'faint' }

/** @param {Checkpoint} checkpoint */
const title = ({ command }) => command ?? 'Taken on request'

/** The files that a checkpoint has changed, and the patch of the chosen one. @type {(id: string, signal: AbortSignal) => Node[]} */
function changes(id, signal) {
  const [alert, patch, next] = [html('div', { role: 'alert' }), html('pre', {}, 'Reading the changes…'), turns(signal)]

  /** @type {(query: Record<string, string>, show: (response: Response) => Promise<(Node | string)[]>) => void} */
  function load(query, show) {
    const turn = next()
    alert.replaceChildren()
    request(`/snapshots/${id}/diff?${new URLSearchParams(query)}`, { signal: turn })
      .then(show)
      .then((nodes) => turn.aborted || patch.replaceChildren(...nodes))
      .catch((error) => turn.aborted || (patch.replaceChildren(), report(alert, error)))
  }

  /** @param {string} path */
  function open(path) {
    patch.replaceChildren(`Reading ${path}…`)
    load({ path, format: 'patch' }, async (response) => {
      const text = (await preview(response)) || 'No contents have changed.'
      // The header repeats what the list says.
      const lines = text.slice(text.indexOf('\n@@') + 1).split('\n', 5000)
      return lines.map((line) => html('div', { class: LINE_CLASSES[line[0]] ?? '' }, line))
    })
  }

  const list = rows((/** @type {Change} */ { path, change }) =>
    html('a', { href: location.hash, click: () => open(path) }, cell(`narrow ${change}`, change), cell('grow mono', path)),
  )
  list.element.classList.add('changes')
  load({}, async (response) => {
    const found = await response.json()
    list.show(found)
    return [found.length ? 'Choose a file to see what changed in it.' : 'No file has changed.']
  })
  return [list.element, alert, patch]
}

/** @type {(subject: Subject, checkpoint: Checkpoint, parent: Checkpoint | undefined, signal: AbortSignal) => Node[]} */
function step(subject, checkpoint, parent, signal) {
  const [alert, { snapshotID }] = [html('div', { role: 'alert' }), checkpoint]

  async function fork() {
    const { metadata, checkpoints, lifecycle } = subject.detail ?? {}
    const copy = { templateID: snapshotID, timeout: subject.timeout, metadata, checkpoints, autoPause: lifecycle?.onTimeout === 'pause' }
    const { sandboxID } = await (await post('/v2/sandboxes', copy)).json()
    location.hash = location.hash.replace(subject.id, sandboxID)
  }

  const bar = html(
    'div',
    { class: 'bar' },
    html('b', {}, `Step ${checkpoint.step}`),
    cell('grow faint', parent ? `after step ${parent.step}` : `after ${checkpoint.parentID}`),
    button('Fork from here', alert, fork),
    button('Rewind to here', alert, () => rewind(subject, snapshotID), `Put ${subject.id} back to step ${checkpoint.step}?`),
  )
  return [bar, alert, html('pre', { class: 'command' }, title(checkpoint)), ...changes(snapshotID, signal)]
}

/** @type {import('./state.js').View} */
export function timeline(subject, signal) {
  const [path, failure, pane, next] = [`${subject.path}/checkpoints`, html('div', { role: 'alert' }), html('section', { class: 'step' }), turns(signal)]
  /** @type {Map<string | null, Checkpoint>} */
  let all = new Map()
  let chosen = ''

  /** @param {Checkpoint} checkpoint */
  function choose(checkpoint) {
    chosen = checkpoint.snapshotID
    list.show([...all.values()])
    pane.replaceChildren(...step(subject, checkpoint, all.get(checkpoint.parentID), next()))
  }

  /** @param {Checkpoint} checkpoint */
  function row(checkpoint) {
    const { snapshotID, step, exitCode } = checkpoint
    const parent = all.get(checkpoint.parentID)
    const notes = [parent && parent.step !== step - 1 && `from step ${parent.step}`, snapshotID === subject.detail?.parentID && 'current']
    return html(
      'a',
      { href: location.hash, 'aria-current': snapshotID === chosen, click: () => choose(checkpoint) },
      cell('number faint', String(step)),
      cell('grow mono', title(checkpoint)),
      cell('checkpoint', notes.filter(Boolean).join(', ')),
      cell(`narrow ${exitCode ? 'error' : 'faint'}`, exitCode === null ? '' : `exit ${exitCode}`),
      cell('faint wide', clock(checkpoint.createdAt)),
    )
  }

  const list = rows(row)
  const turnOn = button('Checkpoint after every command', failure, () => request(path, { method: 'PATCH', body: '{"after":"command"}' }))
  const bar = html('div', { class: 'bar' }, button('Checkpoint now', failure, () => post(path)), turnOn)
  subject.watch(signal, () => {
    bar.hidden = !subject.detail
    turnOn.hidden = subject.detail?.checkpoints.after === 'command'
  })
  const alert = poll(signal, async () => {
    /** @type {Checkpoint[]} */
    const found = subject.ending ? [] : await get(path)
    all = new Map(found.map((checkpoint) => [checkpoint.snapshotID, checkpoint]))
    list.show(found)
    if (!all.has(chosen)) pane.replaceChildren()
    if (subject.ending) return 'Checkpoints end with their sandbox. To keep one next time, promote it to a snapshot.'
  })
  return [alert, bar, failure, list.element, pane]
}
