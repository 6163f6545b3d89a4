// One sandbox: its state, what can be done to it, and a tab for each way to look into it.

import { actions } from './actions.js'
import { get } from './api.js'
import { desktop } from './desktop.js'
import { age, cell, duration, html, poll, setText, turns } from './dom.js'
import { files } from './files.js'
import { logView } from './log.js'
import { network } from './network.js'
import { labels } from './sandboxes.js'
import { Subject, whileRunning } from './state.js'
import { terminal } from './terminal.js'
import { timeline } from './timeline.js'

const UPDATE_MS = 500

/** @type {Record<string, import('./state.js').View>} */
const TABS = {
  Log: ({ path }, signal) => logView(signal, async () => (await get(`/v2${path}/logs`)).logs),
  Timeline: timeline,
  Network: network,
  Terminal: whileRunning(terminal),
  Files: whileRunning(files),
  Screen: whileRunning(desktop),
}

/** @type {import('./state.js').View} */
function tabs(subject, signal) {
  const [links, pane, next] = [html('nav', { class: 'bar' }), html('section'), turns(signal)]
  /** @param {string} name */
  const open = (name) => {
    const link = (/** @type {string} */ to) => html('a', { href: location.hash, 'aria-current': to === name, click: () => open(to) }, to)
    links.replaceChildren(...Object.keys(TABS).map(link))
    pane.replaceChildren(...TABS[name](subject, next()))
  }
  open('Log')
  return [links, pane]
}

/** @type {import('./state.js').View} */
function summary(subject, signal) {
  const [state, facts, metadata] = [html('span'), html('span', { class: 'faint' }), html('span')]
  subject.watch(signal, () => {
    const { detail, ending } = subject
    state.className = detail?.state ?? 'error'
    setText(state, detail?.state ?? (ending && 'ended'))
    if (!detail) return setText(facts, ending)
    const { timeLeft, onTimeout } = detail.lifecycle
    const then = timeLeft !== undefined ? 'once it is resumed' : `until it is ${onTimeout === 'kill' ? 'killed' : 'paused'}`
    setText(facts, `${detail.cpuCount} vCPU, ${detail.memoryMB} MiB, started ${age(detail.startedAt)} ago, ${duration(subject.timeLeft)} left ${then}`)
    setText(metadata, labels(detail))
  })
  return [html('div', { class: 'bar summary' }, cell('mono', subject.id), state, facts, metadata)]
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function sandbox(id, signal) {
  const subject = new Subject(id)
  const alert = poll(signal, async () => void (await subject.update()), UPDATE_MS)
  return [alert, ...[summary, actions, tabs].flatMap((view) => view(subject, signal))]
}
