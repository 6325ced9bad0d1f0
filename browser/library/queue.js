/** Gives a function that starts each piece of work when all earlier ones have ended. */
export function makeQueue() {
  /** @type {Promise<unknown>} */
  let last = Promise.resolve();
  /** @type {<T>(work: () => Promise<T>) => Promise<T>} */
  const enqueue = (work) => {
    const result = last.then(work);
    last = result.then(() => {}, () => {});
    return result;
  };
  return enqueue;
}
