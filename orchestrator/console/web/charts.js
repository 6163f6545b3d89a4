// Charts of the node's metrics, from when the view was opened. Prometheus is for longer histories.

import { request } from './api.js'
import { bytes, cell, html, poll, svg } from './dom.js'

/**
 * @typedef {Map<string, number>} Reading Each sample's value, by its name and labels.
 * @typedef {(now: Reading, before: Reading) => number} Series
 * @typedef {{ title: string, unit: (value: number) => string, series: Record<string, Series> }} Chart
 */

const [WIDTH, HEIGHT, SPAN_MS] = [480, 150, 300_000]

/** @type {(name: string) => Series} */
const level = (name) => (now) => now.get(name) ?? NaN
/** @type {(name: string) => Series} */
const growth = (name) => (now, before) => (now.get(name) ?? 0) - (before.get(name) ?? 0)

/** The mean over the operations that ended between two readings. @type {(operation: string) => [string, Series]} */
function latency(operation) {
  const [sum, count] = ['sum', 'count'].map((part) => growth(`aenv_stage_duration_seconds_${part}{operation="${operation}",stage="total"}`))
  return [operation, (now, before) => sum(now, before) / count(now, before)]
}

/** @type {(name: string, label: string, values: string[]) => Record<string, Series>} */
const levels = (name, label, values) => Object.fromEntries(values.map((value) => [value, level(`${name}{${label}="${value}"}`)]))

const whole = (/** @type {number} */ value) => String(Math.round(value))

/** @type {Chart[]} */
const CHARTS = [
  { title: 'Guest memory', unit: bytes, series: levels('aenv_guest_memory_bytes', 'kind', ['private', 'shared']) },
  {
    title: 'Latency',
    unit: (seconds) => `${Number((seconds * 1000).toPrecision(3))} ms`,
    series: Object.fromEntries(['create', 'fork', 'pause', 'resume', 'snapshot', 'rewind'].map(latency)),
  },
  { title: 'Sandboxes', unit: whole, series: { ...levels('aenv_sandboxes', 'state', ['running', 'paused']), 'warm VMMs': level('aenv_warm_vmms') } },
  { title: 'Cache', unit: bytes, series: { cached: level('aenv_cache_bytes') } },
  { title: 'Upload backlog', unit: whole, series: { captures: level('aenv_upload_backlog') } },
]

/** @type {(text: string) => Reading} */
const parse = (text) => new Map([...text.matchAll(/^([^#\s]\S*) (\S+)$/gm)].map(([, name, value]) => [name, Number(value)]))

/** @type {(chart: Chart, history: { time: number, reading: Reading }[]) => HTMLElement} */
function draw({ title, unit, series }, history) {
  const start = history[0].time
  const span = Math.max(30_000, history[history.length - 1].time - start)
  const lines = Object.entries(series).map(([name, value]) => {
    const points = history.map(({ time, reading }, at) => [time, value(reading, history[Math.max(0, at - 1)].reading)])
    return { name, points: points.filter(([, value]) => Number.isFinite(value)) }
  })
  const most = Math.max(0, ...lines.flatMap(({ points }) => points.map(([, value]) => value)))
  const place = (/** @type {number[]} */ [time, value]) =>
    `${4 + ((time - start) / span) * (WIDTH - 8)} ${HEIGHT - 4 - (value / (most || 1)) * (HEIGHT - 24)}`
  const paths = lines.map(({ points }, at) => svg('path', { class: `series${at}`, d: points.length ? `M${points.map(place).join('L')}h2` : '' }))
  const legend = lines.map(({ name, points }, at) => cell(`series${at}`, `${name} ${points.length ? unit(points[points.length - 1][1]) : '–'}`))
  const scale = [svg('text', { x: 6, y: 13 }, unit(most)), svg('text', { x: WIDTH - 6, y: 13, 'text-anchor': 'end' }, `${whole(span / 1000)} s`)]
  const plot = svg('svg', { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': title }, ...paths, ...scale)
  return html('figure', {}, html('h2', {}, title), plot, html('figcaption', {}, ...legend))
}

/** @param {AbortSignal} signal */
export function charts(signal) {
  /** @type {{ time: number, reading: Reading }[]} */
  let history = []
  const grid = html('div', { class: 'charts' })
  const alert = poll(signal, async () => {
    const reading = parse(await (await request('/metrics')).text())
    history = [...history.filter(({ time }) => time > Date.now() - SPAN_MS), { time: Date.now(), reading }]
    grid.replaceChildren(...CHARTS.map((chart) => draw(chart, history)))
  })
  return [alert, grid]
}
