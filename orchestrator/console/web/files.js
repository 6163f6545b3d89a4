// A sandbox's files. What a guest sends is shown as text or saved, and never opened as a page.

import { callGuest, toGuest } from './api.js'
import { bytes, cell, html, report } from './dom.js'
import { rows } from './rows.js'

/** @typedef {{ name: string, path: string, type: string, size: string, permissions: string, owner: string }} Entry */

const PREVIEW_BYTES = 256 << 10

/** Reads no further than it shows, since a file may be huge, or a device without end. @param {Response} response */
async function preview(response) {
  const reader = /** @type {ReadableStream<Uint8Array>} */ (response.body).getReader()
  const decoder = new TextDecoder()
  let text = ''
  for (let chunk; text.length < PREVIEW_BYTES && (chunk = (await reader.read()).value); ) {
    text += decoder.decode(chunk, { stream: true })
  }
  await reader.cancel()
  if (text.includes('\0')) return 'This file is not text.'
  return text.length < PREVIEW_BYTES ? text : `${text.slice(0, PREVIEW_BYTES)}\n[The rest is not shown.]`
}

/** @type {(id: string, signal: AbortSignal) => Node[]} */
export function files(id, signal) {
  const [alert, pane] = [html('div', { role: 'alert' }), html('section')]
  /** @type {HTMLInputElement} */
  const place = html('input', { class: 'grow mono', 'aria-label': 'Path', change: () => open(place.value) })
  const route = (/** @type {string} */ path) => `/files?${new URLSearchParams({ path })}`
  const failed = (/** @type {unknown} */ error) => report(alert, error)

  /** @param {Entry} entry */
  function row(entry) {
    const name = entry.type === 'FILE_TYPE_DIRECTORY' ? `${entry.name}/` : entry.name
    const facts = [cell('mono faint', entry.permissions), cell('narrow faint', entry.owner), cell('narrow faint', bytes(Number(entry.size)))]
    return html('a', { href: location.hash, click: () => open(entry.path) }, cell('grow mono', name), ...facts)
  }

  /** @param {Entry} entry */
  async function save(entry) {
    const data = await (await toGuest(id, route(entry.path))).blob()
    // With the guest's own type, the address would be a page of the console's origin.
    const href = URL.createObjectURL(new Blob([data], { type: 'application/octet-stream' }))
    html('a', { href, download: entry.name }).click()
    URL.revokeObjectURL(href)
  }

  /** @param {string} path */
  async function show(path) {
    /** @type {{ entry: Entry }} */
    const { entry } = await callGuest(id, 'filesystem.Filesystem/Stat', { path })
    place.value = entry.path
    upload.hidden = entry.type !== 'FILE_TYPE_DIRECTORY'
    if (upload.hidden) {
      const download = html('button', { click: () => save(entry).catch(failed) }, `Download ${bytes(Number(entry.size))}`)
      const text = await preview(await toGuest(id, route(entry.path), { signal }))
      return pane.replaceChildren(html('div', { class: 'bar' }, download), html('pre', {}, text))
    }
    const list = rows(row)
    list.show((await callGuest(id, 'filesystem.Filesystem/ListDir', { path })).entries ?? [])
    pane.replaceChildren(list.element)
  }

  /** @param {string} path */
  function open(path) {
    alert.replaceChildren()
    show(path).catch(failed)
  }

  async function send() {
    const [directory, headers] = [place.value, { 'Content-Type': 'application/octet-stream' }]
    for (const file of chosen.files ?? []) await toGuest(id, route(`${directory}/${file.name}`), { method: 'POST', headers, body: file })
    chosen.value = ''
    open(directory)
  }

  const chosen = html('input', { type: 'file', multiple: true, hidden: true, change: () => send().catch(failed) })
  const upload = html('button', { click: () => chosen.click() }, 'Upload')
  const up = html('button', { click: () => open(place.value.replace(/\/[^/]*$/, '') || '/') }, 'Up')
  open('~')
  return [html('div', { class: 'bar' }, up, place, upload, chosen), alert, pane]
}
