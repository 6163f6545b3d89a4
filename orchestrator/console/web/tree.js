// The tree of templates, snapshots and sandboxes, drawn like a graph of commits.

import { get } from './api.js'
import { age, bytes, cell, html, poll, svg } from './dom.js'
import { ROW_HEIGHT, rows } from './rows.js'

/**
 * @typedef {{ id: string, kind: string, parentID: string | null, name?: string, state?: string, createdAt: string, ownBytes: number, sharedBytes: number }} Item
 * @typedef {{ item: Item, children: Branch[], weight: number }} Branch
 * @typedef {object} Line
 * @property {Branch} branch
 * @property {number} lane
 * @property {number | null} from The parent's lane.
 * @property {number[]} passing Lanes whose line goes on below this row.
 */

const LANE_WIDTH = 18

/**
 * Rows in order. The child with the most descendants goes on in its parent's lane, below the others, so a
 * chain of any length needs one lane, and any tree few.
 * @param {Item[]} items
 */
function layOut(items) {
  /** @type {Map<string | null, Branch>} */
  const branches = new Map(items.map((item) => [item.id, { item, children: [], weight: 1 }]))
  const parentOf = (/** @type {Branch} */ branch) => branches.get(branch.item.parentID)
  const roots = [...branches.values()].filter((branch) => !parentOf(branch)?.children.push(branch))
  const byDepth = [...roots]
  for (const branch of byDepth) for (const child of branch.children) byDepth.push(child)
  for (const branch of byDepth.reverse()) {
    const parent = parentOf(branch)
    if (parent) parent.weight += branch.weight
  }

  /** @type {Line[]} */
  const waiting = roots.reverse().map((branch) => ({ branch, lane: 0, from: null, passing: [] }))
  const lines = []
  for (let line; (line = waiting.pop()); ) {
    lines.push(line)
    const { branch, lane, passing } = line
    branch.children.toSorted((a, b) => a.weight - b.weight).reverse().forEach((child, fromLast) => {
      const goesOn = fromLast === 0 && child.weight > 1
      waiting.push({ branch: child, lane: goesOn ? lane : lane + 1, from: lane, passing: fromLast === 0 ? passing : [...passing, lane] })
    })
  }
  return lines
}

/** @param {Line} line */
function row({ branch: { item, children }, lane, from, passing }) {
  const [x, middle] = [(/** @type {number} */ at) => 6 + at * LANE_WIDTH, ROW_HEIGHT / 2]
  const strokes = passing.map((at) => `M${x(at)} 0V${ROW_HEIGHT}`)
  if (from !== null) strokes.push(`M${x(from)} 0Q${x(from)} ${middle} ${x(lane)} ${middle}`)
  if (children.length) strokes.push(`M${x(lane)} ${middle}V${ROW_HEIGHT}`)
  const kind = item.state ?? item.kind
  const graph = svg(
    'svg',
    { width: x(lane) + 8, height: ROW_HEIGHT, class: kind },
    svg('path', { class: 'branch', d: strokes.join('') }),
    svg('circle', { cx: x(lane), cy: middle, r: 4.5 }),
  )
  const href = item.kind === 'sandbox' && `#tree/${item.id}`
  return html(
    'a',
    { href, 'aria-current': href === location.hash },
    graph,
    cell('grow mono', item.name ?? item.id),
    cell(`narrow ${kind}`, kind),
    cell('medium faint wide', `${bytes(item.ownBytes)} own`),
    cell('medium faint widest', `${bytes(item.sharedBytes)} shared`),
    cell('faint narrow wide', age(item.createdAt)),
  )
}

/** @param {AbortSignal} signal */
export function tree(signal) {
  const list = rows(row)
  return [poll(signal, async () => list.show(layOut(await get('/lineage')))), list.element]
}
