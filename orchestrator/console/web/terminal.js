// A shell in a sandbox: its pseudo-terminal, joined to the keyboard and drawn as text.

import { callGuest, streamFromGuest } from './api.js'
import { html, report } from './dom.js'
import { Screen } from './screen.js'

/** @typedef {import('./screen.js').Cell} Cell */

const [LINE_HEIGHT, PADDING, HISTORY_LINES] = [17, 8, 2000]
const [INK, PAPER] = ['#dde2e8', '#101317']
const CURSOR_KEYS = new Map(Object.entries({ ArrowUp: 'A', ArrowDown: 'B', ArrowRight: 'C', ArrowLeft: 'D', Home: 'H', End: 'F' }))
const OTHER_KEYS = new Map(
  Object.entries({ Enter: '\r', Backspace: '\x7f', Tab: '\t', Escape: '\x1b', Insert: '\x1b[2~', Delete: '\x1b[3~', PageUp: '\x1b[5~', PageDown: '\x1b[6~' }),
)

/** What a key sends, unless it types text or is the browser's. @type {(event: KeyboardEvent, screen: Screen) => string | undefined} */
function encode({ key, ctrlKey, altKey, shiftKey, metaKey, isComposing }, screen) {
  // Shift-Tab leaves the terminal; Ctrl-V, and Ctrl-C on a selection, use the clipboard.
  const isClipboard = ctrlKey && (shiftKey || key === 'v' || (key === 'c' && Boolean(getSelection()?.toString())))
  if (metaKey || isComposing || isClipboard || (shiftKey && key === 'Tab')) return
  if (CURSOR_KEYS.has(key)) return `\x1b${ctrlKey ? '[1;5' : screen.usesApplicationKeys ? 'O' : '['}${CURSOR_KEYS.get(key)}`
  if (ctrlKey && !altKey && /^[ @-_a-z]$/.test(key)) return String.fromCharCode(key.charCodeAt(0) & 31)
  return altKey && !ctrlKey && /^[ -~]$/.test(key) ? `\x1b${key}` : OTHER_KEYS.get(key)
}

/** @type {(cells: Cell[], cursor?: number) => HTMLElement} */
function drawLine(cells, cursor) {
  /** @type {Cell[]} */
  const runs = []
  cells.forEach(({ text, style }, x) => {
    const last = runs.at(-1)
    if (last?.style === style && x !== cursor) last.text += text
    else runs.push({ text, style: x === cursor ? { ...style, inverse: !style.inverse } : style })
  })
  const spans = runs.map(({ text, style: { ink = INK, paper = PAPER, bold, underline, inverse } }) => {
    const span = html('span', {}, text)
    const colours = inverse ? { color: paper, backgroundColor: ink } : { color: ink, backgroundColor: paper }
    Object.assign(span.style, colours, { fontWeight: bold ? 'bold' : '', textDecoration: underline ? 'underline' : '' })
    return span
  })
  return html('div', {}, ...spans)
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function terminal(id, signal) {
  const [alert, history, live] = [html('div', { role: 'alert' }), html('span'), html('span')]
  const view = html('pre', { click: () => getSelection()?.toString() || keyboard.focus() }, history, live)
  const screen = new Screen(80, 24)
  const size = () => ({ cols: screen.columns, rows: screen.lines.length })
  /** @type {number | undefined} */
  let pid
  let [unsent, isSending, frame] = ['', false, 0]
  const call = (/** @type {string} */ method, /** @type {object} */ message) =>
    callGuest(id, `process.Process/${method}`, { process: { pid }, ...message }).catch((error) => report(alert, error))

  /** One request at a time keeps the keys in order. @param {string} text */
  async function type(text) {
    unsent += text
    view.scrollTop = view.scrollHeight
    while (unsent && pid && !isSending) {
      const pty = btoa(Array.from(new TextEncoder().encode(unsent), (byte) => String.fromCharCode(byte)).join(''))
      ;[unsent, isSending] = ['', true]
      await call('SendInput', { input: { pty } })
      isSending = false
    }
  }

  function draw() {
    const isAtEnd = view.scrollTop + view.clientHeight >= view.scrollHeight - LINE_HEIGHT
    history.append(...screen.scrolledOff.splice(0).map((cells) => drawLine(cells)))
    while (history.childElementCount > HISTORY_LINES) history.firstChild?.remove()
    live.replaceChildren(...screen.lines.map((cells, y) => drawLine(cells, screen.showsCursor && y === screen.y ? screen.x : undefined)))
    if (isAtEnd) view.scrollTop = view.scrollHeight
    frame = 0
  }

  function fit() {
    const ruler = view.appendChild(html('span', {}, 'm'.repeat(100)))
    const columns = Math.floor((view.clientWidth - 2 * PADDING) / (ruler.getBoundingClientRect().width / 100))
    ruler.remove()
    if (!(columns > 1)) return
    screen.resize(columns, Math.max(2, Math.floor((view.clientHeight - 2 * PADDING) / LINE_HEIGHT)))
    if (pid) call('Update', { pty: { size: size() } })
    draw()
  }

  async function run() {
    const process = { cmd: '/bin/sh', args: ['-c', 'exec "$(command -v bash || echo sh)" -il'], envs: { TERM: 'xterm-256color', LANG: 'C.UTF-8' } }
    const decoder = new TextDecoder()
    for await (const { event } of streamFromGuest(id, 'process.Process/Start', { process, pty: { size: size() } }, signal)) {
      if (event.start) {
        pid = event.start.pid
        fit()
        type('')
      }
      screen.write(decoder.decode(Uint8Array.from(atob(event.data?.pty ?? ''), (byte) => byte.charCodeAt(0)), { stream: true }))
      screen.scrolledOff.splice(0, screen.scrolledOff.length - HISTORY_LINES)
      frame ||= requestAnimationFrame(draw)
    }
    throw new Error('The shell has ended.')
  }

  const keyboard = html('textarea', {
    'aria-label': 'Terminal',
    keydown: (/** @type {KeyboardEvent} */ event) => {
      const text = encode(event, screen)
      if (text === undefined) return
      event.preventDefault()
      type(text)
    },
    paste: (/** @type {ClipboardEvent} */ event) => {
      event.preventDefault()
      const text = (event.clipboardData?.getData('text') ?? '').replace(/\r?\n/g, '\r').replaceAll('\x1b', '')
      type(screen.bracketsPaste ? `\x1b[200~${text}\x1b[201~` : text)
    },
    input: (/** @type {InputEvent} */ event) => event.isComposing || takeText(),
    compositionend: takeText,
  })

  function takeText() {
    type(keyboard.value)
    keyboard.value = ''
  }

  const sizes = new ResizeObserver(fit)
  sizes.observe(view)
  signal.addEventListener('abort', () => {
    sizes.disconnect()
    if (pid) call('SendSignal', { signal: 'SIGNAL_SIGKILL' })
  })
  queueMicrotask(() => {
    fit()
    keyboard.focus()
    run().catch((error) => ((pid = undefined), report(alert, error)))
  })
  return [alert, html('div', { class: 'terminal' }, view, keyboard)]
}
