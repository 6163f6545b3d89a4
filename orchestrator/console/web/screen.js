// A terminal's screen: the part of xterm that shells, pagers and editors use. It knows nothing of the page.
//
// The guest may be hostile. No sequence does more than move the cursor or change cells, every count is
// bounded by the screen's size, and nothing is ever sent back.

/**
 * @typedef {{ ink?: string, paper?: string, bold?: boolean, underline?: boolean, inverse?: boolean }} Style
 * @typedef {{ text: string, style: Style }} Cell
 */

const PALETTE = '20242b e5605a 56c27d dcb04a 5b9ff0 b98af0 4dc1cc c9cfd6 707a87 ff8580 7fe3a2 f5d06e 86bcff d4aeff 7be0ea ffffff'.split(' ')
const LONGEST_SEQUENCE = 4096
/** A control sequence, a string to ignore, a short escape, or one character. */
// eslint-disable-next-line no-control-regex
const TOKEN = /\x1b\[([?>=<]?)([\d;:]*)[ -/]*([@-~])|\x1b[\]P_^X][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b(?![[\]P_^X])([ -/]*[0-~])|([^\x1b])/uy
// eslint-disable-next-line no-control-regex
const UNFINISHED = /\x1b(?:\[[ -?]*|[\]P_^X][^\x07\x1b]*\x1b?|[ -/]*)$/y
const WIDE = /[\p{Emoji_Presentation}\u1100-\u115f\u2e80-\ua4cf\uac00-\ud7a3\uf900-\ufaff\uff00-\uff60]/u

/** One of xterm's 256 colours. @param {number} number */
function colour(number) {
  if (number < 16) return `#${PALETTE[number]}`
  const cube = [36, 6, 1].map((step) => Math.floor((number - 16) / step) % 6).map((level) => level && 55 + 40 * level)
  return `rgb(${number < 232 ? cube : Array(3).fill(8 + 10 * (number - 232))})`
}

/** @type {(style: Style, codes: number[]) => Style} */
function restyle(style, codes) {
  const extended = () => (codes.shift() === 5 ? colour(codes.shift() ?? 0) : `rgb(${codes.splice(0, 3)})`)
  for (let code; (code = codes.shift()) !== undefined; ) {
    const [group, shade] = [Math.floor(code / 10), code % 10]
    const side = group === 3 || group === 9 ? 'ink' : 'paper'
    if (code === 0) style = {}
    else if (code === 1 || code === 22) style = { ...style, bold: code === 1 }
    else if (code === 4 || code === 24) style = { ...style, underline: code === 4 }
    else if (code === 7 || code === 27) style = { ...style, inverse: code === 7 }
    else if ([3, 4, 9, 10].includes(group)) {
      style = { ...style, [side]: shade === 9 ? undefined : shade === 8 ? extended() : colour(shade + (group > 4 ? 8 : 0)) }
    }
  }
  return style
}

export class Screen {
  x = 0
  y = 0
  showsCursor = true
  usesApplicationKeys = false
  bracketsPaste = false
  /** Lines that have left the top, for the caller to take. @type {Cell[][]} */
  scrolledOff = []
  /** @type {Cell[][]} */
  lines = []
  /** @type {Style} */
  #style = {}
  #saved = [0, 0]
  /** The shell's screen, while a program has the other one. @type {Cell[][] | null} */
  #main = null
  #top = 0
  #bottom = 0
  #unread = ''

  /** @param {number} columns @param {number} rows */
  constructor(columns, rows) {
    this.columns = columns
    this.resize(columns, rows)
  }

  /** @param {number} columns @param {number} rows */
  resize(columns, rows) {
    const surplus = this.lines.splice(0, Math.max(0, this.y + 1 - rows))
    this.scrolledOff.push(...surplus)
    this.columns = columns
    this.lines = Array.from({ length: rows }, (_, y) => [...(this.lines[y] ?? []), ...this.#blanks(columns)].slice(0, columns))
    ;[this.#top, this.#bottom] = [0, rows - 1]
    this.#move(this.x, this.y - surplus.length)
  }

  /** @param {string} text */
  write(text) {
    text = this.#unread + text
    this.#unread = ''
    for (let at = 0; at < text.length; ) {
      TOKEN.lastIndex = UNFINISHED.lastIndex = at
      const [token, prefix, numbers, command, escape, character] = TOKEN.exec(text) ?? []
      if (!token && text.length - at < LONGEST_SEQUENCE && UNFINISHED.test(text)) return void (this.#unread = text.slice(at))
      at += token?.length ?? 1
      if (character) this.#character(character)
      else if (escape) this.#escape(escape)
      else if (command && !prefix) this.#command(command, numbers.split(/[;:]/).map(Number))
      else if (prefix === '?' && 'hl'.includes(command)) numbers.split(';').forEach((mode) => this.#mode(mode, command === 'h'))
    }
  }

  /** @type {(count: number) => Cell[]} */
  #blanks(count) {
    return Array(count).fill({ text: ' ', style: { paper: this.#style.paper } })
  }

  /** @type {(x: number, y: number) => void} */
  #move(x, y) {
    this.x = Math.max(0, Math.min(x, this.columns - 1))
    this.y = Math.max(0, Math.min(y, this.lines.length - 1))
  }

  /** Moves the lines from `top` to the region's end up, or down for a negative count. @type {(top: number, count: number) => Cell[][]} */
  #scroll(top, count) {
    const fresh = Array.from({ length: Math.min(Math.abs(count), this.#bottom + 1 - top) }, () => this.#blanks(this.columns))
    const last = this.#bottom + 1 - fresh.length
    const gone = this.lines.splice(count > 0 ? top : last, fresh.length)
    this.lines.splice(count > 0 ? last : top, 0, ...fresh)
    return gone
  }

  #feed() {
    if (this.y !== this.#bottom) return this.#move(this.x, this.y + 1)
    const gone = this.#scroll(this.#top, 1)
    if (this.#top === 0 && !this.#main) this.scrolledOff.push(...gone)
  }

  /** @param {string} text */
  #character(text) {
    if (text === '\n') this.#feed()
    else if (text === '\r') this.x = 0
    else if (text === '\b') this.#move(this.x - 1, this.y)
    else if (text === '\t') this.#move((this.x | 7) + 1, this.y)
    else if (/\p{M}/u.test(text)) {
      const before = this.lines[this.y][this.x - 1]
      if (before && before.text.length < 8) this.lines[this.y][this.x - 1] = { ...before, text: before.text + text }
    } else if (!/\p{C}/u.test(text)) {
      const cells = WIDE.test(text) ? [text, ''] : [text]
      // A full line wraps only when the next character comes.
      if (this.x + cells.length > this.columns) {
        this.x = 0
        this.#feed()
      }
      for (const text of cells) this.lines[this.y][this.x++] = { text, style: this.#style }
    }
  }

  /** @param {string} name */
  #escape(name) {
    if (name === '7') this.#saved = [this.x, this.y]
    else if (name === '8') this.#move(this.#saved[0], this.#saved[1])
    else if (name === 'D') this.#feed()
    else if (name === 'E') [...'\r\n'].forEach((text) => this.#character(text))
    else if (name === 'M' && this.y === this.#top) this.#scroll(this.#top, -1)
    else if (name === 'M') this.#move(this.x, this.y - 1)
    else if (name === 'c') [...'mrJ'].forEach((command) => this.#command(command, [0]))
  }

  /** @type {(mode: string, isOn: boolean) => void} */
  #mode(mode, isOn) {
    if (mode === '1') this.usesApplicationKeys = isOn
    else if (mode === '25') this.showsCursor = isOn
    else if (mode === '2004') this.bracketsPaste = isOn
    else if (mode === '1049' && isOn !== Boolean(this.#main)) {
      const rows = this.lines.length
      this.#escape(isOn ? '7' : '8')
      ;[this.lines, this.#main] = isOn ? [[], this.lines] : [this.#main ?? [], null]
      this.resize(this.columns, rows)
    }
  }

  /** @type {(name: string, numbers: number[]) => unknown} */
  #command(name, numbers) {
    const { y, columns, lines } = this
    const [x, [first, second], line] = [Math.min(this.x, columns - 1), numbers, lines[y]]
    const count = first || 1
    const cells = Math.min(count, columns - x)
    const erase = (/** @type {number} */ from, /** @type {number} */ to) => line.fill(this.#blanks(1)[0], from, to)
    switch (name) {
      case 'A': return this.#move(x, y - count)
      case 'B': return this.#move(x, y + count)
      case 'C': return this.#move(x + count, y)
      case 'D': return this.#move(x - count, y)
      case 'E': return this.#move(0, y + count)
      case 'F': return this.#move(0, y - count)
      case 'G': return this.#move(count - 1, y)
      case 'd': return this.#move(x, count - 1)
      case 'H': case 'f': return this.#move((second || 1) - 1, count - 1)
      case 'K': return erase(first ? 0 : x, first === 1 ? x + 1 : columns)
      case 'X': return erase(x, x + cells)
      case 'P': return line.push(...this.#blanks(line.splice(x, cells).length))
      case '@': return line.splice(x, columns, ...this.#blanks(cells), ...line.slice(x, columns - cells))
      case 'L': case 'M': return y >= this.#top && y <= this.#bottom && this.#scroll(y, name === 'M' ? count : -count)
      case 'S': case 'T': return this.#scroll(this.#top, name === 'S' ? count : -count)
      case 'b': return [...Array(cells)].forEach(() => this.#character(line[x - 1]?.text || ' '))
      case 'm': return (this.#style = restyle(this.#style, numbers))
      case 's': case 'u': return this.#escape(name === 's' ? '7' : '8')
      case 'J':
        if (first > 2) return
        lines.forEach((_, at) => (first === 2 || (first ? at < y : at > y)) && (lines[at] = this.#blanks(columns)))
        return this.#command('K', numbers)
      case 'r':
        this.#bottom = Math.min(second || lines.length, lines.length) - 1
        this.#top = Math.min(count - 1, this.#bottom)
        return this.#move(0, 0)
    }
  }
}
