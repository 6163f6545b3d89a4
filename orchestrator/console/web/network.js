// What a sandbox has contacted.

import { get } from './api.js'
import { bytes, cell, clock, html, poll } from './dom.js'
import { rows } from './rows.js'

/**
 * @typedef {object} Contact
 * @property {string} time
 * @property {'lookup' | 'connection' | 'request'} kind
 * @property {boolean} allowed
 * @property {string | null} host
 * @property {string | null} address
 * @property {number | null} port
 * @property {string | null} protocol
 * @property {string | null} method
 * @property {string | null} path
 * @property {number | null} status
 * @property {string | null} source
 * @property {number} bytesSent
 * @property {number} bytesReceived
 * @property {string | null} error
 */

/** @param {Contact} contact */
function row(contact) {
  const { kind, allowed, host, address, port, method, path, status, source, error } = contact
  const outcome = {
    lookup: address ?? '',
    connection: `${bytes(contact.bytesSent)} out, ${bytes(contact.bytesReceived)} in`,
    request: status ? `${status} from the ${source}` : '',
  }[kind]
  const verdict = allowed ? (error ? 'failed' : 'allowed') : 'denied'
  return html(
    'div',
    {},
    cell('faint wide', clock(contact.time)),
    cell(`narrow ${verdict === 'allowed' ? 'ready' : 'error'}`, verdict),
    cell('narrow faint wide', method ?? contact.protocol ?? kind),
    cell('grow mono', `${host ?? address}${port ? `:${port}` : ''}${path ?? ''}`),
    cell('broad faint wide', error ?? outcome),
  )
}

/** @type {import('./state.js').View} */
export function network({ path }, signal) {
  const [list, note] = [rows(row), html('div', { class: 'bar faint' })]
  const alert = poll(signal, async () => {
    const { since, dropped, entries } = await get(`${path}/network/log`)
    const lack = dropped ? ` There was no room for ${dropped} more.` : ''
    note.textContent = `${entries.length || 'No'} lookups, connections and requests since ${new Date(since).toLocaleString()}.${lack}`
    list.show(entries)
  })
  return [alert, note, list.element]
}
