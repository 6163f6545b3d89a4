// The live screen of a sandbox that has a display.
//
// A process in the guest answers each line with a picture. So a slow browser gets fewer, and the process ends by itself
// when nobody asks. It has a terminal, since a terminal is no step of the sandbox, and it writes no file.

import { callGuest, fromBase64, streamFromGuest } from './api.js'
import { html, poll, report } from './dom.js'
import { Refusal } from './errors.js'

const NO_DISPLAY = 3
const SCRIPT = `stty -echo
while DISPLAY=\${DISPLAY:-:0} scrot --pointer - 2>/dev/null | base64 -w0; [ "\${PIPESTATUS[0]}" = 0 ] || exit ${NO_DISPLAY}
do echo; read -t 10 || break; done`
const FRAME_MS = 250
/** In base64. A guest may be hostile. */
const LARGEST_PICTURE = 48 << 20

/** @type {import('./state.js').View} */
export function desktop(subject, signal) {
  const [failure, canvas] = [html('div', { role: 'alert' }), html('canvas', { role: 'img', 'aria-label': 'Screen', hidden: true })]
  let isWatching = false

  /** @param {string} base64 */
  async function draw(base64) {
    const picture = await createImageBitmap(new Blob([fromBase64(base64)]))
    Object.assign(canvas, { width: picture.width, height: picture.height, hidden: false })
    canvas.getContext('bitmaprenderer')?.transferFromImageBitmap(picture)
    failure.replaceChildren()
  }

  async function watch() {
    const start = { process: { cmd: '/bin/bash', args: ['-c', SCRIPT] }, pty: { size: { cols: 80, rows: 24 } } }
    let [pid, line] = [0, '']
    for await (const { event } of streamFromGuest(subject.id, 'process.Process/Start', start, signal)) {
      pid = event.start?.pid ?? pid
      if (event.end?.exitCode === NO_DISPLAY) {
        canvas.hidden = true
        throw new Error('This sandbox shows no desktop. Create one from the desktop template, with the e2b-desktop package.')
      }
      const more = atob(event.data?.pty ?? '')
      line += more
      if (line.length > LARGEST_PICTURE) throw new Refusal(502, 'The sandbox sent a picture that is too large.')
      if (!more.endsWith('\n')) continue
      await draw(line.trim())
      line = ''
      await new Promise((resolve) => setTimeout(resolve, FRAME_MS))
      if (document.hidden || signal.aborted || !(await subject.update())) return
      await callGuest(subject.id, 'process.Process/SendInput', { process: { pid }, input: { pty: btoa('\n') } })
    }
  }

  const alert = poll(signal, async () => {
    if (isWatching || !(await subject.update())) return
    isWatching = true
    watch().catch((error) => report(failure, error)).finally(() => (isWatching = false))
  })
  return [alert, failure, html('div', { class: 'desktop' }, canvas)]
}
