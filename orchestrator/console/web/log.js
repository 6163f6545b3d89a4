// A log, in the colours that its lines ask for.

import { createAnsiSequenceParser, createColorPalette } from './ansi.js'
import { clock, html, poll } from './dom.js'

/** @typedef {{ timestamp: string, level: string, message: string, isMarked?: boolean }} LogEntry */

const palette = createColorPalette()
/** Titles, links, cursor moves and all else but colours. */
// eslint-disable-next-line no-control-regex
const OTHER_SEQUENCES = /\x1b(?!\[[\d;]*m)(?:\][^\x07\x1b]*(?:\x07|\x1b\\)?|\[[0-?]*[ -/]*[@-~]?|[ -/]*[0-~]?)/g

/** @param {import('./ansi.js').ParseToken} token */
function paint({ value, foreground, decorations }) {
  // A progress bar draws over itself.
  const span = html('span', { class: [...decorations].map((name) => `ansi-${name}`).join(' ') }, value.replace(/^.*\r(?=.)/gm, ''))
  // The named colours follow the page's theme.
  if (foreground?.type === 'named') span.classList.add(`ansi-${foreground.name.replace('bright', '').toLowerCase()}`)
  else if (foreground) span.style.color = palette.value(foreground)
  return span
}

/** @type {(signal: AbortSignal, load: () => Promise<LogEntry[]>) => Node[]} */
export function logView(signal, load) {
  const text = html('pre', { class: 'log' })
  /** @type {LogEntry[]} */
  let shown = []
  let parser = createAnsiSequenceParser()

  /** @param {LogEntry} entry */
  function line({ timestamp, level, message }) {
    const parts = parser.parse(message.replace(OTHER_SEQUENCES, '')).map(paint)
    return html('div', { class: `level-${level}` }, html('span', { class: 'faint' }, `${clock(timestamp)}  `), ...parts)
  }

  const alert = poll(signal, async () => {
    const entries = await load()
    const isAtEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4
    // Lines that are there already stay, and with them the user's selection.
    if (shown.some(({ timestamp, message }, at) => timestamp !== entries[at]?.timestamp || message !== entries[at].message)) {
      ;[shown, parser] = [[], createAnsiSequenceParser()]
      text.replaceChildren()
    }
    for (const entry of entries.slice(shown.length)) text.append(line(entry))
    text.children[entries.findIndex((entry) => entry.isMarked)]?.classList.add('marked')
    shown = [...entries]
    if (isAtEnd) text.scrollTop = text.scrollHeight
  })
  return [alert, text]
}
