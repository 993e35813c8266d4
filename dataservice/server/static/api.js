// Requests to the server. The token stays in this tab, and travels only as a header.

const KEY = "dataservice-token";

export const token = {
  get: () => sessionStorage.getItem(KEY) ?? "",
  set: (value) => sessionStorage.setItem(KEY, value.trim().replace(/[^ -~]/g, "?")),
};

/** `path` is relative to the page, so that a proxy may serve it under a prefix. */
export function request(path, { headers, ...options } = {}) {
  const authorization = token.get() ? { Authorization: `Bearer ${token.get()}` } : {};
  return fetch(`./${path}`, { ...options, cache: "no-store", headers: { ...headers, ...authorization } });
}

export async function get(path, signal) {
  const reply = await request(path, { signal });
  if (reply.ok) return reply.json();
  const problem = await reply.json().catch(() => ({ detail: `the server answered ${reply.status}` }));
  throw Object.assign(new Error(problem.detail), { status: reply.status });
}
