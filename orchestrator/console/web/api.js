// Calls to the node's API, and through its proxy to a sandbox's daemon.

import { Refusal } from './errors.js'

/**
 * @typedef {object} Sandbox
 * @property {string} sandboxID
 * @property {string} templateID
 * @property {string} [alias]
 * @property {'running' | 'paused'} state
 * @property {string} startedAt
 * @property {number} cpuCount
 * @property {number} memoryMB
 * @property {Record<string, string>} metadata
 * @property {string} endAt
 * @property {{ after: string, keep: number }} checkpoints
 */

/** @typedef {Sandbox & { parentID: string | null, lifecycle: { timeLeft?: number, onTimeout: string } }} Detail */

const KEY = 'aenv-api-key'
const END_OF_STREAM = 2
/** A guest may be hostile, and must not fill the browser's memory. */
const LONGEST_MESSAGE = 16 << 20
const PREVIEW_BYTES = 256 << 10

export const hasKey = () => sessionStorage.getItem(KEY) !== null

/** @param {string | null} key */
export function setKey(key) {
  if (key === null) sessionStorage.removeItem(KEY)
  else sessionStorage.setItem(KEY, key.trim())
}

/** @type {(path: string, init?: RequestInit) => Promise<Response>} */
export async function request(path, init = {}) {
  const headers = { 'X-API-Key': sessionStorage.getItem(KEY) ?? '', ...init.headers }
  // A guest's redirect would take the key along to wherever it points.
  const response = await fetch(path, { ...init, headers, redirect: 'error', cache: 'no-store' })
  if (response.ok) return response
  const failure = await response.json().catch(() => ({}))
  throw new Refusal(response.status, String(failure.message ?? `The node answered ${response.status}.`))
}

/** @type {(path: string) => Promise<any>} */
export const get = async (path) => (await request(path)).json()

/** @type {(path: string, body?: object) => Promise<Response>} */
export const post = (path, body = {}) => request(path, { method: 'POST', body: JSON.stringify(body) })

/**
 * A whole list. Through a gateway it may lack nodes that did not answer, and `warning` then names them.
 * @type {(path: string, filter?: Record<string, string>) => Promise<{ items: any[], warning: string }>}
 */
export async function everyPage(path, filter = {}) {
  const [items, missing] = [/** @type {any[]} */ ([]), new Set()]
  /** @type {string | null} */
  let token = ''
  while (token !== null) {
    const response = await request(`${path}?${new URLSearchParams({ ...filter, limit: '1000', nextToken: token })}`)
    items.push(...(await response.json()))
    for (const name of response.headers.get('X-Missing-Nodes')?.split(',') ?? []) missing.add(decodeURIComponent(name))
    token = response.headers.get('X-Next-Token')
  }
  return { items, warning: missing.size ? `This list lacks nodes that did not answer. Check ${[...missing].join(', ')}.` : '' }
}

/** Reads no further than is shown, since a file may be huge, or a device without end. @param {Response} response */
export async function preview(response) {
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

/** @type {(base64: string) => Uint8Array<ArrayBuffer>} */
export const fromBase64 = (base64) => Uint8Array.from(atob(base64), (byte) => byte.charCodeAt(0))

/** @type {(id: string, path: string, init?: RequestInit) => Promise<Response>} */
export const toGuest = (id, path, init = {}) => request(path, { ...init, headers: { 'E2b-Sandbox-Id': id, ...init.headers } })

/** @type {(id: string, method: string, message: object) => Promise<any>} */
export async function callGuest(id, method, message) {
  const init = { method: 'POST', headers: { 'Content-Type': 'application/json' }, body: JSON.stringify(message) }
  return (await toGuest(id, `/${method}`, { ...init, keepalive: init.body.length < 1024 })).json()
}

/**
 * The messages of a streaming call. Each frame is a flag, a length and JSON.
 * @type {(id: string, method: string, message: object, signal: AbortSignal) => AsyncGenerator<any>}
 */
export async function* streamFromGuest(id, method, message, signal) {
  const json = new TextEncoder().encode(JSON.stringify(message))
  const head = new DataView(new ArrayBuffer(5))
  head.setUint32(1, json.length)
  const headers = { 'Content-Type': 'application/connect+json' }
  const response = await toGuest(id, `/${method}`, { method: 'POST', headers, body: new Blob([head, json]), signal })
  const reader = /** @type {ReadableStream<Uint8Array>} */ (response.body).getReader()
  let held = new Uint8Array()
  for (let chunk; (chunk = (await reader.read()).value); ) {
    const joined = new Uint8Array(held.length + chunk.length)
    joined.set(held)
    joined.set(chunk, held.length)
    held = joined
    while (held.length >= 5) {
      const end = 5 + new DataView(held.buffer, held.byteOffset).getUint32(1)
      if (end > LONGEST_MESSAGE) throw new Refusal(502, 'The sandbox sent a message that is too long.')
      if (held.length < end) break
      const received = JSON.parse(new TextDecoder().decode(held.subarray(5, end)))
      if (received.error) throw new Refusal(received.error.code === 'not_found' ? 404 : 502, String(received.error.message))
      if (held[0] & END_OF_STREAM) return
      yield received
      held = held.subarray(end)
    }
  }
}
