// A shell in a sandbox, shown by xterm.js.
//
// The shell belongs to the sandbox, where its tag finds it. The view only attaches to it, and does so again when its
// stream breaks. What the shell prints meanwhile waits in the guest.

import { callGuest, fromBase64, streamFromGuest } from './api.js'
import { html, poll, refresh, report } from './dom.js'
import { FitAddon } from './xterm-fit.js'
import { Unicode11Addon } from './xterm-unicode.js'
import { Terminal } from './xterm.js'

const SHELL = { tag: 'aenv-console' }
const COMMAND = { cmd: '/bin/sh', args: ['-c', 'exec "$(command -v bash || echo sh)" -il'], envs: { TERM: 'xterm-256color', LANG: 'C.UTF-8' } }
const KEPT_SCREENS = 10

/** The screens of the sandboxes that were shown last. @type {Map<string, { xterm: Terminal, fit: FitAddon, element: HTMLElement }>} */
const screens = new Map()

function newScreen() {
  const fontFamily = getComputedStyle(document.body).getPropertyValue('--mono')
  const xterm = new Terminal({ allowProposedApi: true, fontFamily, fontSize: 13, scrollback: 5000 })
  const fit = new FitAddon()
  xterm.loadAddon(fit)
  xterm.loadAddon(new Unicode11Addon())
  xterm.unicode.activeVersion = '11'
  // Shift-Tab leaves the terminal; Ctrl-V, and Ctrl-C on a selection, use the clipboard.
  xterm.attachCustomKeyEventHandler(
    ({ key, ctrlKey, shiftKey }) => !((shiftKey && key === 'Tab') || (ctrlKey && (key === 'v' || (key === 'c' && xterm.hasSelection())))),
  )
  return { xterm, fit, element: html('div', { class: 'shell' }) }
}

/** @param {string} id */
function screenOf(id) {
  const screen = screens.get(id) ?? newScreen()
  screens.delete(id)
  screens.set(id, screen)
  for (const [old, { xterm }] of [...screens].slice(0, -KEPT_SCREENS)) {
    xterm.dispose()
    screens.delete(old)
  }
  return screen
}

/** @type {import('./state.js').View} */
export function terminal(subject, signal) {
  const { id } = subject
  let isBlank = !screens.has(id)
  const [{ xterm, fit, element }, failure] = [screenOf(id), html('div', { role: 'alert' })]
  /** @type {'detached' | 'attaching' | 'attached' | 'ended'} */
  let state = 'detached'
  /** One character for each byte. */
  let unsent = ''
  let isSending = false

  /** @type {(method: string, message: object) => Promise<unknown>} */
  const call = (method, message) => callGuest(id, `process.Process/${method}`, { process: SHELL, ...message }).catch((error) => report(failure, error))
  const pty = (cols = xterm.cols) => ({ size: { cols, rows: xterm.rows } })

  /** One request at a time keeps the keys in order. @param {string} bytes */
  async function type(bytes) {
    if (state === 'ended') return ((state = 'detached'), refresh())
    unsent += bytes
    while (unsent && state === 'attached' && !isSending) {
      const input = { pty: btoa(unsent) }
      ;[unsent, isSending] = ['', true]
      await call('SendInput', { input })
      isSending = false
    }
  }

  /** @type {(method: string, message: object) => Promise<void>} */
  async function follow(method, message) {
    for await (const { event } of streamFromGuest(id, `process.Process/${method}`, message, signal)) {
      if (event.start) {
        failure.replaceChildren()
        // A change of size makes the shell draw its prompt again.
        if (isBlank && method === 'Connect') await call('Update', { pty: pty(xterm.cols + 1) })
        ;[state, isBlank] = ['attached', false]
        await call('Update', { pty: pty() })
        type('')
      }
      // Waiting for the screen keeps a flood from filling the browser's memory.
      if (event.data?.pty) await new Promise((resolve) => xterm.write(fromBase64(event.data.pty), () => resolve(null)))
    }
    state = 'ended'
    xterm.write('\r\n[The shell has ended. Press a key for a new one.]\r\n')
  }

  async function attach() {
    const { processes = [] } = await callGuest(id, 'process.Process/List', {})
    const exists = processes.some((/** @type {{ tag?: string }} */ { tag }) => tag === SHELL.tag)
    await (exists ? follow('Connect', { process: SHELL }) : follow('Start', { ...SHELL, process: COMMAND, pty: pty() }))
  }

  const alert = poll(signal, async () => {
    if (state !== 'detached' || !(await subject.update())) return
    state = 'attaching'
    attach().catch((error) => {
      // A pause or a rewind breaks the stream, and the next round mends it.
      if (state === 'attaching') report(failure, error)
      state = 'detached'
    })
  }, 500)

  const listeners = [
    xterm.onData((text) => type(Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join(''))),
    xterm.onBinary(type),
    xterm.onResize(() => state === 'attached' && call('Update', { pty: pty() })),
  ]
  const sizes = new ResizeObserver(() => fit.fit())
  signal.addEventListener('abort', () => {
    sizes.disconnect()
    for (const listener of listeners) listener.dispose()
  })
  // It can only be measured once it is in the page.
  queueMicrotask(() => {
    if (!xterm.element) xterm.open(element)
    fit.fit()
    sizes.observe(element)
    xterm.focus()
  })
  return [alert, failure, element]
}
