// Charts of the history that the node keeps. Prometheus is for longer ones.

import { get } from './api.js'
import { bytes, cell, duration, html, poll, svg } from './dom.js'

/**
 * @typedef {{ end: number, operations: Record<string, { count: number, seconds: number }> } & Record<string, any>} Interval
 * @typedef {(interval: Interval) => number} Series
 * @typedef {{ title: string, unit: (value: number) => string, series: Record<string, Series> }} Chart
 */

const [WIDTH, HEIGHT, SPAN_SECONDS] = [480, 150, 1800]

/** @type {(name: string) => Series} */
const level = (name) => (interval) => interval[name]

/** The mean over the operations that ended in an interval. @type {(name: string) => [string, Series]} */
const latency = (name) => [name, ({ operations }) => operations[name]?.seconds / operations[name]?.count]

const whole = (/** @type {number} */ value) => String(Math.round(value))

/** @type {Chart[]} */
const CHARTS = [
  { title: 'Guest memory', unit: bytes, series: { private: level('privateBytes'), shared: level('sharedBytes') } },
  {
    title: 'Latency',
    unit: (seconds) => `${Number((seconds * 1000).toPrecision(3))} ms`,
    series: Object.fromEntries(['create', 'fork', 'pause', 'resume', 'snapshot', 'rewind'].map(latency)),
  },
  { title: 'Sandboxes', unit: whole, series: { running: level('running'), paused: level('paused'), 'warm VMMs': level('warmVmms') } },
  { title: 'Cache', unit: bytes, series: { cached: level('cacheBytes') } },
  { title: 'Upload backlog', unit: whole, series: { captures: level('uploadBacklog') } },
]

/** @type {(chart: Chart, history: Interval[]) => HTMLElement} */
function draw({ title, unit, series }, history) {
  const start = history[0].end
  const span = Math.max(30, history[history.length - 1].end - start)
  const lines = Object.entries(series).map(([name, value]) => {
    const points = history.map((interval) => [interval.end, value(interval)])
    return { name, points: points.filter(([, value]) => Number.isFinite(value)) }
  })
  const most = Math.max(0, ...lines.flatMap(({ points }) => points.map(([, value]) => value)))
  const place = (/** @type {number[]} */ [time, value]) =>
    `${4 + ((time - start) / span) * (WIDTH - 8)} ${HEIGHT - 4 - (value / (most || 1)) * (HEIGHT - 24)}`
  const paths = lines.map(({ points }, at) => svg('path', { class: `series${at}`, d: points.length ? `M${points.map(place).join('L')}h2` : '' }))
  const legend = lines.map(({ name, points }, at) => cell(`series${at}`, `${name} ${points.length ? unit(points[points.length - 1][1]) : '–'}`))
  const scale = [svg('text', { x: 6, y: 13 }, unit(most)), svg('text', { x: WIDTH - 6, y: 13, 'text-anchor': 'end' }, duration(span))]
  const plot = svg('svg', { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: 'img', 'aria-label': title }, ...paths, ...scale)
  return html('figure', {}, html('h2', {}, title), plot, html('figcaption', {}, ...legend))
}

/** @param {AbortSignal} signal */
export function charts(signal) {
  /** @type {Interval[]} */
  let history = []
  const grid = html('div', { class: 'charts' })
  const alert = poll(signal, async () => {
    /** @type {Interval[]} */
    const latest = await get(`/metrics/history?since=${history.at(-2)?.end ?? 0}`)
    const oldest = latest[latest.length - 1].end - SPAN_SECONDS
    history = [...history.filter(({ end }) => end >= oldest && end < latest[0].end), ...latest]
    grid.replaceChildren(...CHARTS.map((chart) => draw(chart, history)))
  })
  return [alert, grid]
}
