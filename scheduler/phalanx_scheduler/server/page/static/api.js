// Asking the scheduler. The token stays in this tab's storage, and travels only in a header.

const TIMEOUT_MS = 15000;
const RETRY_S = 1;

export class Refused extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (secret) => sessionStorage.setItem("token", secret.trim().replace(/[^!-~]/g, "?")),
  forget: () => sessionStorage.removeItem("token"),
};

/**
 * Reads `path()` again and again while the tab can be seen, until the function that it returns is called.
 * `onData` may say how many seconds to wait.
 */
export function follow(path, onData, onError) {
  let isStopped = false;
  (async () => {
    while (!isStopped) {
      let waitS = RETRY_S;
      try {
        const data = await get(path());
        if (!isStopped) waitS = onData(data) ?? RETRY_S;
      } catch (error) {
        if (!isStopped) onError(error);
      }
      await new Promise((resume) => setTimeout(resume, 1000 * waitS));
      while (document.hidden) {
        await new Promise((resume) => document.addEventListener("visibilitychange", resume, { once: true }));
      }
    }
  })();
  return () => (isStopped = true);
}

async function get(path) {
  let response, body;
  try {
    const headers = { Authorization: `Bearer ${token.get()}` };
    response = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    body = await response.json();
  } catch {
    throw new Refused(0, "the scheduler does not answer");
  }
  if (!response.ok) throw new Refused(response.status, body.error);
  return body;
}
