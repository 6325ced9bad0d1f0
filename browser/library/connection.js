// The page's end of worker.js.

/** @typedef {import('./worker.js').Reply} Reply */
/** @typedef {{replies: Reply[], wake: () => void}} Inbox */

export class Connection {
  #worker = new Worker(new URL('./worker.js', import.meta.url), {type: 'module', name: 'skiff'});
  /** @type {Map<number, Inbox>} */ #inboxes = new Map();
  /** @type {Error | undefined} */ #closedBy;
  #lastId = 0;

  constructor() {
    this.#worker.onmessage = (/** @type {MessageEvent<Reply>} */ {data}) => {
      if (data.fatal) return this.close(new Error(data.error));
      this.#inboxes.get(data.id)?.replies.push(data);
      this.#inboxes.get(data.id)?.wake();
    };
    this.#worker.onerror = (event) => {
      event.preventDefault();
      this.close(new Error(`Skiff's worker failed: ${event.message ?? 'its scripts could not be loaded'}`));
    };
  }

  /** @param {Error} reason What all requests then fail with. */
  close(reason) {
    this.#closedBy ??= reason;
    this.#worker.terminate();
    for (const inbox of this.#inboxes.values()) inbox.wake();
  }

  /**
   * Yields a request's pieces, and returns its value.
   * @param {import('./worker.js').Method} method
   * @param {object} operands
   * @param {AbortSignal} [signal]
   * @returns {AsyncGenerator<any, any>}
   */
  async* stream(method, operands, signal) {
    signal?.throwIfAborted();
    const id = ++this.#lastId;
    /** @type {Inbox} */
    const inbox = {replies: [], wake() {}};
    const cancel = () => {
      this.#worker.postMessage({id, method: 'cancel'});
      inbox.wake();
    };
    try {
      this.#inboxes.set(id, inbox);
      signal?.addEventListener('abort', cancel);
      this.#worker.postMessage({id, method, operands});
      for (;;) {
        signal?.throwIfAborted();
        if (this.#closedBy) throw this.#closedBy;
        const reply = inbox.replies.shift();
        if (!reply) await new Promise((resolve) => (inbox.wake = () => resolve(null)));
        else if (reply.error !== undefined) throw new Error(reply.error);
        else if ('piece' in reply) yield reply.piece;
        else return reply.value;
      }
    } finally {
      this.#inboxes.delete(id);
      signal?.removeEventListener('abort', cancel);
      cancel();  // a request that has ended ignores it
    }
  }

  /**
   * @param {import('./worker.js').Method} method
   * @param {object} operands
   * @param {AbortSignal} [signal]
   * @param {(piece: any) => void} [onPiece]
   */
  async ask(method, operands, signal, onPiece) {
    const stream = this.stream(method, operands, signal);
    for (;;) {
      const {done, value} = await stream.next();
      if (done) return value;
      onPiece?.(value);
    }
  }
}
