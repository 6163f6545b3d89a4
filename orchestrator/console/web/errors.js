// Failures, and the sentences that tell the user what to do about them.

/** The node or a guest has refused a request. */
export class Refusal extends Error {
  /**
   * @param {number} status That of HTTP.
   * @param {string} message
   */
  constructor(status, message) {
    super(message)
    this.status = status
  }
}

/** @type {Record<number, string>} */
const ADVICE = {
  400: 'Change the request, and try again.',
  401: 'Sign in with a key of this node: "aenv env" prints a local node\'s.',
  403: 'Check its permissions in the terminal.',
  404: 'Check the name, or choose another.',
  409: 'Check its state, and try again.',
  413: 'Ask for less at once.',
  422: 'Choose another snapshot.',
  429: 'Wait a moment, or kill sandboxes that you no longer need.',
  502: "Check the sandbox's state and its log.",
  503: 'Try again in a moment.',
  507: 'Make room on its disk.',
}

/** @param {string} text */
export const sentence = (text) => text.replace(/^./, (first) => first.toUpperCase()).replace(/[^.!?]$/, '$&.')

/** @param {unknown} error */
export function explain(error) {
  if (error instanceof Refusal) return `${sentence(error.message)} ${ADVICE[error.status] ?? "The node's log has more."}`
  // That is how a fetch fails.
  if (error instanceof TypeError) return 'The node cannot be reached. Check that it runs, and your connection to it.'
  return error instanceof Error ? error.message : String(error)
}

/** @type {(error: unknown) => boolean} */
export const isNotFound = (error) => error instanceof Refusal && error.status === 404
