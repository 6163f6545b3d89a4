// A sandbox's files. What a guest sends is shown as text or saved, and never opened as a page.
//
// Each path has a pane of its own, so a late answer never appears under another name. The pane is read again for as long
// as it is shown, and is empty after a read that failed.

import { callGuest, preview, toGuest } from './api.js'
import { button, bytes, cell, html, poll, refresh, report, setText, turns } from './dom.js'
import { isNotFound } from './errors.js'
import { rows } from './rows.js'

/** @typedef {{ name: string, path: string, type: string, size: string, permissions: string, owner: string }} Entry */

/** @param {Entry} entry */
const isDirectory = (entry) => entry.type === 'FILE_TYPE_DIRECTORY'
/** @param {string} path */
const route = (path) => `/files?${new URLSearchParams({ path })}`
/** @type {(id: string, path: string) => Promise<Entry>} */
const stat = async (id, path) => (await callGuest(id, 'filesystem.Filesystem/Stat', { path })).entry

/** @type {(id: string, entry: Entry) => Promise<void>} */
async function save(id, entry) {
  const data = await (await toGuest(id, route(entry.path))).blob()
  // With the guest's own type, the address would be a page of the console's origin.
  const href = URL.createObjectURL(new Blob([data], { type: 'application/octet-stream' }))
  html('a', { href, download: entry.name }).click()
  URL.revokeObjectURL(href)
}

/** @type {(id: string, directory: string, chosen: File[]) => Promise<void>} */
async function upload(id, directory, chosen) {
  for (const file of chosen) {
    const path = `${directory.replace(/\/$/, '')}/${file.name}`
    const exists = await stat(id, path).catch((error) => (isNotFound(error) ? false : Promise.reject(error)))
    if (exists && !confirm(`Replace ${path}?`)) continue
    await toGuest(id, route(path), { method: 'POST', headers: { 'Content-Type': 'application/octet-stream' }, body: file })
  }
}

/** @type {import('./state.js').View} */
export function files(subject, signal) {
  const [{ id }, failure, pane, next] = [subject, html('div', { role: 'alert' }), html('section'), turns(signal)]
  /** @type {HTMLInputElement} */
  const place = html('input', { class: 'grow mono', 'aria-label': 'Path', change: () => open(place.value) })
  /** What the pane shows. @type {Entry | undefined} */
  let shown

  /** @param {Entry} entry */
  function row(entry) {
    const facts = [cell('mono faint wide', entry.permissions), cell('narrow faint wide', entry.owner), cell('narrow faint', bytes(Number(entry.size)))]
    return html('a', { href: location.hash, click: () => open(entry.path) }, cell('grow mono', entry.name + (isDirectory(entry) ? '/' : '')), ...facts)
  }

  /** @param {Entry | undefined} entry */
  function offer(entry) {
    shown = entry
    send.hidden = !entry || !isDirectory(entry)
    download.hidden = !entry || isDirectory(entry)
    setText(download, `Download ${bytes(Number(entry?.size ?? 0))}`)
  }

  /** @param {string} path */
  function open(path) {
    const [turn, list, text] = [next(), rows(row), html('pre')]
    place.value = path
    failure.replaceChildren()
    offer(undefined)

    async function read() {
      if (!(await subject.update())) return
      const entry = await stat(id, path)
      if (isDirectory(entry)) list.show((await callGuest(id, 'filesystem.Filesystem/ListDir', { path })).entries ?? [])
      else setText(text, await preview(await toGuest(id, route(entry.path), { signal: turn })))
      if (turn.aborted) return
      ;[list.element.hidden, text.hidden] = [!isDirectory(entry), isDirectory(entry)]
      if (place.value === path) place.value = entry.path
      offer(entry)
    }

    list.element.hidden = text.hidden = true
    const alert = poll(turn, () =>
      read().catch((error) => {
        list.element.hidden = text.hidden = true
        if (!turn.aborted) offer(undefined)
        throw error
      }),
    )
    pane.replaceChildren(alert, list.element, text)
  }

  function uploadChosen() {
    const all = [...(chosen.files ?? [])]
    chosen.value = ''
    failure.replaceChildren()
    if (shown) upload(id, shown.path, all).catch((error) => report(failure, error)).finally(refresh)
  }

  const chosen = html('input', { type: 'file', multiple: true, hidden: true, change: uploadChosen })
  const send = html('button', { click: () => chosen.click() }, 'Upload')
  const download = button('Download', failure, async () => shown && save(id, shown))
  const up = html('button', { click: () => open(place.value.replace(/\/[^/]*\/?$/, '') || '/') }, 'Up')
  open('~')
  return [html('div', { class: 'bar' }, up, place, send, download, chosen), failure, pane]
}
