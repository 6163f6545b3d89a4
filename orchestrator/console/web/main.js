// The page's frame. The address after # names a view and, in it, the chosen item: #tree/ID.

import { get, hasKey, setKey } from './api.js'
import { buildLog, builds } from './builds.js'
import { charts } from './charts.js'
import { html, refresh, report } from './dom.js'
import { sandbox } from './sandbox.js'
import { sandboxes } from './sandboxes.js'
import { tree } from './tree.js'

/**
 * @typedef {object} View
 * @property {string} title
 * @property {(signal: AbortSignal) => Node[]} whole
 * @property {(id: string, signal: AbortSignal) => Node[]} [item]
 */

/** @type {Map<string, View>} */
const VIEWS = new Map([
  ['sandboxes', { title: 'Sandboxes', whole: sandboxes, item: sandbox }],
  ['tree', { title: 'Tree', whole: tree, item: sandbox }],
  ['builds', { title: 'Builds', whole: builds, item: buildLog }],
  ['charts', { title: 'Charts', whole: charts }],
])

function askForKey() {
  const key = html('input', { type: 'password', 'aria-label': 'API key', placeholder: 'API key', autofocus: true })
  const alert = html('div', { role: 'alert' })
  /** @param {Event} event */
  const submit = (event) => {
    event.preventDefault()
    setKey(key.value)
    enter().catch((error) => report(alert, error))
  }
  const hint = html('span', { class: 'faint' }, 'On a local node, "aenv env" prints the key.')
  const form = html('form', { class: 'login', submit }, html('h2', {}, 'aenv'), key, html('button', {}, 'Open'), hint, alert)
  document.body.replaceChildren(form)
}

async function enter() {
  /** @type {{ id: string }[]} */
  const nodes = await get('/nodes')
  const [links, left, right] = [html('nav'), html('section'), html('aside')]
  const leave = html('button', { click: () => (setKey(null), location.reload()) }, 'Sign out')
  const names = html('span', { class: 'grow faint' }, nodes.length === 1 ? nodes[0].id : `${nodes.length} nodes`)
  document.body.replaceChildren(html('header', {}, html('b', {}, 'aenv'), names, links, leave), html('main', {}, left, right))

  let [shown, whole, item] = ['', new AbortController(), new AbortController()]
  const route = () => {
    const [, asked = '', id] = /^#(\w+)(?:\/([\w/-]+)$)?/.exec(location.hash) ?? []
    const name = VIEWS.has(asked) ? asked : 'sandboxes'
    const view = /** @type {View} */ (VIEWS.get(name))
    if (name === shown) refresh()
    else {
      whole.abort()
      ;[shown, whole] = [name, new AbortController()]
      left.replaceChildren(...view.whole(whole.signal))
      links.replaceChildren(...[...VIEWS].map(([to, { title }]) => html('a', { href: `#${to}`, 'aria-current': to === name }, title)))
    }
    item.abort()
    item = new AbortController()
    const back = html('a', { class: 'back', href: `#${name}` }, `← ${view.title}`)
    right.replaceChildren(...(id && view.item ? [back, ...view.item(id, item.signal)] : []))
  }
  addEventListener('hashchange', route)
  document.addEventListener('visibilitychange', refresh)
  route()
}

if (hasKey()) enter().catch(askForKey)
else askForKey()
